"""Adapters and base weights: equal to peft's result, atomic, and never mixed."""

import copy
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import flowtick
from flowtick.checkpoint import DEMO
from flowtick.client import uploads
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from tests.support.checks import assert_same_bits, eventually, refused
from tools import reference

REQUEST = {
    "prompt": "a red circle",
    "negative_prompt": "",
    "seed": 2,
    "num_inference_steps": 3,
    "height": 32,
    "width": 48,
}
LAYER = "transformer_blocks.0.attn.to_q"


def lora(seed, layers=((LAYER, 96, 96), ("transformer_blocks.1.img_mod.1", 96, 576))):
    random, weights = torch.Generator().manual_seed(seed), {}
    for layer, inputs, outputs in layers:
        weights[f"{layer}.lora_A.weight"] = torch.randn(2, inputs, generator=random) / 10
        weights[f"{layer}.lora_B.weight"] = torch.randn(outputs, 2, generator=random) / 10
    return weights


def with_transformer(stock, transformer):
    return type(stock)(**{**stock.components, "transformer": transformer})


def trained(stock, **config):
    """peft's own model, with a LoRA on every linear layer."""
    transformer = copy.deepcopy(stock.transformer)
    layers = [name for name, module in transformer.named_modules() if isinstance(module, torch.nn.Linear)]
    torch.manual_seed(0)
    model = peft.get_peft_model(transformer, peft.LoraConfig(target_modules=layers, **config))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.02)
    return model


def assert_matches(result, pipeline):
    np.testing.assert_allclose(
        result.all_latents[:, 1:], reference.rollout(pipeline, **REQUEST)["after"], atol=1e-4, rtol=0
    )


@pytest.fixture
def base(client):
    """The base model's result, which must be the same again after the test."""
    yield (expected := client.rollout(**REQUEST))
    for name in client.status().adapters:
        client.unload_adapter(name)
    assert_same_bits(client.rollout(**REQUEST), expected)


def test_several_adapters_by_keyword_flag_and_prompt_file(client, base, tmp_path):
    versions = [client.load_adapter(name, lora(seed), alpha=2) for seed, name in enumerate("ab")]
    both = client.rollout(**REQUEST, adapter=["a", "b"], lora_scale=[0.5, 2])
    assert (both.adapter_version, both.parameters["adapter"]) == (versions, ["a", "b"])
    joined = {
        key: torch.cat([0.5 * first, 2 * lora(1)[key]], 1) if "lora_B" in key else torch.cat([first, lora(1)[key]])
        for key, first in lora(0).items()
    }
    client.load_adapter("joined", joined, alpha=4)
    np.testing.assert_allclose(both.all_latents, client.rollout(**REQUEST, adapter="joined").all_latents, atol=1e-4)

    rows = [REQUEST, REQUEST | {"adapter": ["a", "b"], "lora_scale": [0.5, 2]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--prompts=rows.jsonl", "-o", "out", "--adapter=a", "--adapter=b", "--lora-scale=0.5", "--lora-scale=2"]
    command = [sys.executable, "-m", "flowtick", "rollout", *flags, "--server", client.address]
    subprocess.run(command, cwd=tmp_path, check=True)
    first, second = map(flowtick.load, (tmp_path / "out").glob("*.safetensors"))
    assert (first.all_latents == both.all_latents).all() and (second.all_latents == both.all_latents).all()

    for field, keywords in [
        ("lora_scale", {"adapter": ["a", "b"], "lora_scale": [1]}),
        ("lora_scale", {"adapter": ["a", "b"], "lora_scale": 1}),
        ("lora_scale", {"adapter": "a", "lora_scale": [1, 1]}),
        ("lora_scale", {"adapter": ["a", "b"], "lora_scale": [1, float("nan")]}),
        ("adapter", {"adapter": ["a", "a"]}),
    ]:
        with refused(field):
            client.check("rollout", **REQUEST, **keywords)
    with pytest.raises(flowtick.Error, match="no adapter is named 'c'"):
        client.rollout(**REQUEST, adapter=["a", "c"])


def test_every_spelling_of_a_lora_equals_pefts_result(client, stock_demo, base, tmp_path):
    model = trained(stock_demo, r=4, lora_alpha=12)
    saved = peft.get_peft_model_state_dict(model)
    bare = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
    kohya = {}
    for name, tensor in bare.items():
        layer, factor = name.removesuffix(".weight").split(".lora_")
        layer = "lora_unet_" + layer.replace(".", "_")
        kohya |= {
            f"{layer}.lora_{'down' if factor == 'A' else 'up'}.weight": tensor,
            f"{layer}.alpha": torch.tensor(12),
        }
    model.save_pretrained(tmp_path / "peft")
    metadata = model.peft_config["default"].to_dict()
    type(stock_demo).save_lora_weights(tmp_path / "diffusers", bare, transformer_lora_adapter_metadata=metadata)
    client.load_adapter("a", saved, alpha=12)
    expected = client.rollout(**REQUEST, adapter="a")
    assert_matches(expected, with_transformer(stock_demo, model.base_model.model))
    assert np.abs(expected.all_latents - base.all_latents).max() > 0.05
    for weights, alpha in [
        ({f"transformer.{name}": tensor.numpy() for name, tensor in bare.items()}, 12),
        ({name: tensor for name, tensor in model.named_parameters() if "lora_" in name}, 12.0),
        (kohya, None),
        (tmp_path / "peft", None),
        (str(tmp_path / "peft/adapter_model.safetensors"), None),
        (tmp_path / "diffusers", None),
    ]:
        client.load_adapter("a", weights, alpha)
        assert_same_bits(client.rollout(**REQUEST, adapter="a"), expected)


def test_patterns_rslora_and_scale_equal_pefts_result(client, stock_demo, base, tmp_path):
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {r"^transformer_blocks\.1\..*": 1, "to_out.0": 9}}
    model = trained(stock_demo, r=4, lora_alpha=3, use_rslora=True, **patterns)
    model.save_pretrained(tmp_path)
    client.load_adapter("a", tmp_path)
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        pipeline = with_transformer(stock_demo, model.base_model.model)
        assert_matches(client.rollout(**REQUEST, adapter="a", lora_scale=0.5), pipeline)
    assert_matches(client.rollout(**REQUEST, adapter="a"), pipeline)
    assert_same_bits(client.rollout(**REQUEST, adapter="a", lora_scale=0), base)


def test_a_bfloat16_file_loads(client, base, tmp_path):
    save_file(half := {name: tensor.bfloat16() for name, tensor in lora(0).items()}, tmp_path / "half.safetensors")
    client.load_adapter("file", tmp_path / "half.safetensors")
    client.load_adapter("dict", {name: tensor.float() for name, tensor in half.items()}, alpha=2)
    assert_same_bits(client.rollout(**REQUEST, adapter="file"), client.rollout(**REQUEST, adapter="dict"))


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (lora(1, [("transformer_blocks.9.attn.to_q", 96, 96)]), "transformer_blocks.9"),
        (lora(1, [("text_encoder.layers.0.q_proj", 96, 96)]), "text_encoder"),
        (lora(1, [("proj_out", 95, 64)]), "proj_out.lora_A"),
        (lora(1, [("proj_out", 96, 65)]), "proj_out.lora_B"),
        ({"proj_out.lora_A.weight": torch.ones(2, 96)}, "no lora_B"),
        ({f"{LAYER}.lora_B.weight": torch.full((96, 2), torch.nan)}, "NaN"),
        ({f"{LAYER}.lora_B.weight": torch.ones(96, 2, dtype=torch.int64)}, "floats"),
        ({f"{LAYER}.lora_magnitude_vector": torch.ones(96)}, "DoRA"),
        ({f"transformer.{LAYER}.lora_A.weight": torch.ones(2, 96)}, "same tensor"),
        ({f"{LAYER}.lora_B.weight": torch.ones(96, 2, device="meta")}, "cannot be read"),
    ],
)
def test_a_bad_adapter_is_refused_whole_and_changes_nothing(client, base, extra, named):
    version = client.load_adapter("a", lora(0), alpha=2)
    expected = client.rollout(**REQUEST, adapter="a")
    with refused("weights", named):
        client.load_adapter("a", lora(1) | extra, alpha=2)
    after = client.rollout(**REQUEST, adapter="a")
    assert after.weights_version == client.status().weights_version == version
    assert_same_bits(after, expected)


def test_bad_arguments_are_refused(client, base, tmp_path):
    torch.save(lora(0), tmp_path / "adapter.bin")
    for weights in ({}, tmp_path, tmp_path / "absent", tmp_path / "adapter.bin", [1]):
        for call in (client.update_weights, lambda weights: client.load_adapter("a", weights)):
            with refused("weights"):
                call(weights)
    for name in ("", "a\nb", 5):
        with refused("name"):
            client.load_adapter(name, lora(0), alpha=2)
    with refused("alpha"):
        client.load_adapter("a", lora(0), alpha=float("nan"))
    with refused("name", code=grpc.StatusCode.NOT_FOUND):
        client.unload_adapter("absent")
    client.load_adapter("../../红 色", lora(0), alpha=2)
    assert client.status().adapters == ["../../红 色"]


@pytest.mark.parametrize(
    "damage", [lambda parts: parts[:-1], lambda parts: [*parts, parts[-1]], lambda parts: parts[1:]]
)
def test_a_broken_upload_changes_nothing(stack, client, base, damage):
    before, parts = client.status().weights_version, list(uploads.adapter("a", lora(0), 2).parts())
    with grpc.insecure_channel(stack.address) as channel, pytest.raises(grpc.RpcError) as caught:
        GatewayStub(channel).LoadAdapter(iter(damage(parts)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (client.status().weights_version, client.status().adapters) == (before, [])


def test_reloading_takes_effect_at_once_and_a_hundred_cycles_leave_no_trace(client, base):
    expected = {}
    for cycle in range(100):
        version = client.load_adapter("a", lora(cycle % 3), alpha=2)
        if cycle < 6:
            result = client.rollout(**REQUEST, adapter="a")
            assert result.weights_version == version
            assert_same_bits(result, expected.setdefault(cycle % 3, result))
        else:
            assert client.unload_adapter("a") == version + 1
    assert len({result.all_latents.tobytes() for result in (base, *expected.values())}) == 4


def test_base_weights_are_replaced_in_part_or_whole(client, stock_demo, base):
    transformer = copy.deepcopy(stock_demo.transformer)
    names = ["transformer_blocks.1.attn.to_k.weight", "transformer_blocks.1.attn.add_v_proj.bias", "txt_norm.weight"]
    names += ["transformer_blocks.0.attn.norm_k.weight", "transformer_blocks.2.img_mod.1.weight"]
    changed = {name: transformer.state_dict()[name].mul_(0.5) for name in names}
    for key, tensor, says in [
        ("nothing.weight", torch.ones(1), "fits nothing"),
        ("img_in.bias", torch.ones(5), r"\[96\]"),
    ]:
        with refused("weights", says):
            client.update_weights(changed | {key: tensor})
    with refused("weights", "load_adapter"):
        client.update_weights(lora(0))
    assert_same_bits(client.rollout(**REQUEST), base)
    version = client.update_weights({f"transformer.{name}": tensor for name, tensor in changed.items()})
    assert_matches(result := client.rollout(**REQUEST), with_transformer(stock_demo, transformer))
    assert result.weights_version == version and not np.allclose(result.all_latents, base.all_latents, atol=1e-2)
    client.update_weights(DEMO)


def test_updates_under_load_never_mix_versions(client, base):
    original = {
        name: load_file(DEMO / "transformer/diffusion_pytorch_model.safetensors")[name]
        for name in ["norm_out.linear.bias"]
    }
    request = {**REQUEST, "adapter": "a", "num_inference_steps": 12, "num_outputs_per_prompt": 2}
    changes = [
        lambda: client.load_adapter("a", lora(0), alpha=2),
        lambda: client.update_weights({name: tensor + 0.1 for name, tensor in original.items()}),
        lambda: client.load_adapter("a", lora(1), alpha=2),
        lambda: client.update_weights(original),
    ]
    quiet = [(change(), client.rollout(**request)) for change in changes]
    assert len({result.all_latents.tobytes() for _, result in quiet}) == 4
    expected, results, done = dict(quiet[-1:]), [], threading.Event()
    prompts = ({} for _ in iter(done.is_set, True))
    load = threading.Thread(
        target=lambda: results.extend(result for _, result in client.rollout_many(prompts, 6, **request))
    )
    load.start()
    try:
        for change, (_, result) in list(zip(changes, quiet, strict=True)) * 2:
            expected[version := change()] = result
            results.append(client.rollout(**request))
            assert client.rollout(**REQUEST).weights_version == version
    finally:
        done.set()
        load.join()
    assert len(results) > 16
    for result in results:
        assert_same_bits(result, expected[result.weights_version])


def test_sleep_waits_for_requests_and_updates_work_while_asleep(client, base):
    with client.stream("a", num_inference_steps=100) as stream:
        next(stream)
        client.sleep()
        try:
            assert client.status().asleep and client.status().active_requests == 0 and stream.result().images
            with refused(None, "wake", grpc.StatusCode.FAILED_PRECONDITION):
                client.generate("a")
            version = client.load_adapter("a", lora(0), alpha=2)
        finally:
            client.wake()
    assert client.rollout(**REQUEST, adapter="a").weights_version == version


@pytest.mark.slow
def test_a_restarted_gateway_serves_what_it_stored_and_never_a_mix(running, bare_stages, base, tmp_path):
    def restart(*flags):
        gateway.stop()
        return (started := running.gateway(bare_stages, *flags)), running.client(started)

    gateway = running.gateway(bare_stages, kept := f"--state-dir={tmp_path}")
    client = running.client(gateway)
    client.update_weights({"proj_out.bias": torch.zeros(64), "img_in.bias": torch.zeros(96)})
    client.update_weights({"proj_out.bias": torch.ones(64)})
    client.load_adapter("a", lora(1), alpha=2)
    client.load_adapter("a", lora(0), alpha=2)
    expected = client.rollout(**REQUEST, adapter="a")
    # Only what is in force is stored, and one replaced version of the adapter.
    stored = [load_file(path).keys() for path in (tmp_path / "updates").iterdir()]
    assert sorted(map(len, stored)) == [1, 2, 4, 4] and lora(0).keys() in stored
    second = running.gateway(bare_stages, kept)
    assert second.process.wait() == 1 and "another gateway" in second.process.stdout.read()

    gateway, client = restart()  # with --reset-weights, so the denoiser forgets the updates too
    assert_same_bits(result := client.rollout(**REQUEST), base)
    assert result.weights_version == 0 and client.status().adapters == []

    gateway, client = restart(kept)
    assert_same_bits(result := client.rollout(**REQUEST, adapter="a"), expected)
    assert result.weights_version == 4


def test_a_state_folder_of_format_1_opens(running, bare_stages, client, base, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/state_format_1", folder := tmp_path / "state")
    restored = running.client(running.gateway(bare_stages, f"--state-dir={folder}"))
    client.load_adapter("policy", lora(0), alpha=6)
    assert_same_bits(restored.rollout(**REQUEST, adapter="policy"), client.rollout(**REQUEST, adapter="policy"))


def test_stored_updates_are_not_put_on_another_model(running, bare_stages, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/state_format_1", folder := tmp_path / "state")
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps({**state, "fingerprint": "another"}))
    gateway = running.gateway(bare_stages, f"--state-dir={folder}")
    eventually(lambda: "serves another model" in gateway.log)
    assert '"healthy"' not in gateway.log
