"""What every family promises, against its stock pipeline and peft."""

import dataclasses

import numpy as np
import pytest
import torch
from diffusers.utils import set_weights_and_activate_adapters
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

import flowtick
from denoise_svc import files
from flowtick import training
from flowtick.models.sensenova import SenseNovaModel
from flowtick.protocol.parameters import NEGATIVE, TABLE, Role, conditioning_names
from flowtick.sde import part_name
from tests.data.sensenova.token_head import write_u1
from tests.support.checks import assert_same_bits, grey_levels_apart, refused
from tests.support.families import FAMILIES, Served, random_image
from tests.support.local import Local
from tests.support.sensenova_cases import CASES, MODEL
from tools import reference, stock_rollout

LONGER = "a large yellow triangle near the top edge"
WINDOW = {"num_inference_steps": 4, "sde_steps": [1, 2]}
# Each is close to a row of the quick tests.
SLOW = {"flux2 dev editing", "flux2 dev", "krea2 turbo", "ltx 2.3", "ltx 2"}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FAMILIES]
)
def any_served(request, tmp_path_factory):
    return Served(FAMILIES[request.param], tmp_path_factory.mktemp("family") / "model")


@pytest.fixture
def served(any_served):
    if any_served.family.variant:
        pytest.skip("its family's other row covers this")
    return any_served


def states(result, name):
    """[B, steps, ...]. With sound, a state is a vector of both parts."""
    parts = [result.tensors[key] for key in (name, part_name(name, "audio")) if key in result.tensors]
    return parts[0] if len(parts) == 1 else np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], 2)


def final_latents(result):
    return {name: result.tensors[name] for name in ("latents", "audio_latents") if name in result.tensors}


def assert_matches(result, expected):
    gaps = result.all_next_latents is not None
    before = states(result, "all_latents")[:, : None if gaps else -1]
    after = states(result, "all_next_latents") if gaps else states(result, "all_latents")[:, 1:]
    assert result.sde_steps == expected["window"]
    np.testing.assert_allclose(result.sigmas, expected["sigmas"], atol=1e-7, rtol=0)
    np.testing.assert_allclose(before, expected["before"], atol=1e-4, rtol=0, strict=True)
    np.testing.assert_allclose(after, expected["after"], atol=1e-4, rtol=0, strict=True)
    np.testing.assert_allclose(result.all_log_probs, expected["log_probs"], atol=1e-5, rtol=0, strict=True)
    assert grey_levels_apart(result.pixels, expected["pixels"]) <= 1


def test_generate_is_within_one_grey_level_of_the_stock_pipeline(any_served):
    served = any_served
    for keywords in (served.guided | {"num_inference_steps": 3}, served.plain | {"sigmas": [0.9, 0.4]}):
        result = served.local.generate(**keywords, seed=3, num_outputs_per_prompt=2)
        steps = {"num_inference_steps": len(result.sigmas) - 1}
        generators = [torch.Generator().manual_seed(seed) for seed in reference.group_seeds(3, 2)]
        expected = [stock_rollout.generate(served.stock, **keywords | steps, generator=one) for one in generators]
        assert grey_levels_apart(result.pixels, np.stack(expected)) <= 1 < result.pixels.std()
        if served.local.capabilities.HasField("audio"):
            np.testing.assert_allclose(
                result.audio, served.stock.sounds[-2:], atol=1e-3 * result.audio.std(), strict=True
            )


def test_a_rollout_is_the_stock_pipeline_with_its_euler_step_replaced(any_served):
    served = any_served
    for keywords in (
        served.guided | {"num_inference_steps": 5, "sde_window_size": 2, "num_outputs_per_prompt": 2, "seed": 1},
        served.plain | {"num_inference_steps": 4, "sde_steps": [0, 2], "sde_type": "cps", "seed": 2},
    ):
        assert_matches(served.local.rollout(**keywords), stock_rollout.rollout(served.stock, **keywords))


def test_a_tree_with_a_short_tail_equals_its_leaves_computed_whole_in_one_call_for_each_node(served):
    keywords = served.guided | {"num_inference_steps": 7, "sde_steps": [1, 2], "sde_branches": [2, 2], "tail_steps": 2}
    named = ["pixels", "all_latents", "all_log_probs", "all_means", "all_stds", "all_velocities"]
    before = served.local.calls
    result = served.local.rollout(**keywords, seed=0, outputs=named)
    assert served.local.calls - before == 1 + 1 + 2 + 4 + 4
    assert result.nodes.tolist() == [[0, 0], [0, 1], [2, 2], [2, 3]]
    expected = stock_rollout.rollout(served.stock, **keywords, seed=0, num_outputs_per_prompt=4)
    assert_matches(result, expected)
    for name in ("means", "stds", "velocities"):
        np.testing.assert_allclose(states(result, f"all_{name}"), expected[name], atol=1e-4, rtol=0, strict=True)


def test_alone_and_in_a_crowd_are_the_same_bits(served):
    local, side = served.local, served.local.capabilities.size_multiple
    local.load_adapter("a", get_peft_model_state_dict(served.policy()), alpha=5)
    wider = {"width": 5 * side} if "width" in served.plain else {"image": random_image(70, 26)}
    requests = [
        served.guided | WINDOW | {"num_outputs_per_prompt": 2},
        served.guided | WINDOW | {"prompt": LONGER, "adapter": "a", "sde_branches": [1, 2]},
        served.plain | wider | {"num_inference_steps": 3, "adapter": "a", "lora_scale": 0.5},
    ]
    requests = [request | {"seed": seed} for seed, request in enumerate(requests)]
    alone = [local.rollout(**request) for request in requests]
    crowd = [local.start("rollout", **requests[0])]
    local.tick(crowd, most_samples=1)
    crowd += [local.start("rollout", **request) for request in requests[1:]]
    for result, expected in zip(local.finish(crowd), alone, strict=True):
        assert_same_bits(result, expected)


def test_two_halves_from_embeddings_are_the_same_bits_as_the_whole_from_text(served):
    local, same = served.local, {"seed": 0, "num_inference_steps": 5, "num_outputs_per_prompt": 2}
    whole = local.rollout(**served.guided, **same, sde_steps=[3])
    embeds = {name: array for name, array in whole.tensors.items() if name in TABLE}
    prompts = {name: value for name, value in served.guided.items() if "encode" in TABLE[name].methods}
    encoded = local.encode(**prompts | ({"image": None} if local.capabilities.input_images.animates else {}))
    assert all(np.array_equal(array, whole.tensors[name]) for name, array in encoded.tensors.items())
    keywords = {name: value for name, value in served.guided.items() if TABLE[name].role is not Role.TEXT} | embeds
    first = local.generate(**keywords, **same, stop_step=2, solver="euler")
    assert_same_bits(local.rollout(**keywords, **same, sde_steps=[3], **final_latents(first), start_step=2), whole)


def test_a_lora_equals_pefts_and_the_kits_drift_is_under_1e_5(served):
    policy, local = served.policy(), served.local
    local.load_adapter("a", get_peft_model_state_dict(policy), alpha=5)
    keywords = served.guided | WINDOW | {"seed": 0}
    result, adapted = local.rollout(**keywords, adapter="a"), served.stock_on(policy.base_model.model)
    assert_matches(result, stock_rollout.rollout(adapted, **keywords))
    others = local.rollout(**served.plain | WINDOW | {"prompt": LONGER}, adapter="a", sde_branches=[2, 1])
    batch = training.collate([result, others])
    assert training.drift(policy, batch, exact=False) < 1e-5 < training.drift(served.base(), batch)


def with_two_adapters(served, local, dtype):
    """The stock transformer under diffusers' `set_adapters`, with the same two loaded into `local`."""
    policy = served.policy(dtype)
    policy.add_adapter(
        "style", LoraConfig(r=2, lora_alpha=4, target_modules=["to_q", "to_v", "net.0.proj", "linear_1"])
    )
    for name, weight in policy.named_parameters():
        if "lora_B.style" in name:
            weight.data.normal_(0, 0.3)
    local.load_adapter("a", get_peft_model_state_dict(policy), alpha=5)
    local.load_adapter("b", get_peft_model_state_dict(policy, adapter_name="style"), alpha=4)
    set_weights_and_activate_adapters(policy, ["default", "style"], [0.5, -1.5])
    return policy


def test_two_adapters_at_their_own_scales_equal_set_adapters(served):
    keywords = served.guided | WINDOW | {"seed": 0, "adapter": ["a", "b"]}
    policy = with_two_adapters(served, served.local, torch.float32)
    assert training.drift(policy, served.local.rollout(**keywords, lora_scale=[0.5, -1.5]), exact=False) < 1e-5
    assert training.drift(policy, served.local.rollout(**keywords, lora_scale=[0.5, 0])) > 1e-5
    policy = with_two_adapters(served, exact := served.serve(torch.bfloat16), torch.bfloat16)
    assert training.drift(policy, exact.rollout(**keywords, lora_scale=[0.5, -1.5])) == 0.0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_drift_is_zero_with_gradients_on_in_any_batch(served, dtype):
    policy, local = served.policy(dtype), served.serve(dtype)
    local.load_adapter("a", get_peft_model_state_dict(policy), alpha=5)
    requests = [served.guided | WINDOW | {"num_outputs_per_prompt": 2}, served.plain | WINDOW | {"prompt": LONGER}]
    batch = training.collate(local.finish([local.start("rollout", **one, adapter="a", seed=0) for one in requests]))
    batch = batch[torch.randperm(len(batch), generator=torch.Generator().manual_seed(0))]
    step = training.step(policy, batch)
    assert step.log_prob.requires_grad and torch.equal(step.log_prob, batch.log_probs)
    assert training.drift(policy, batch[:3], size=2) == 0.0


@pytest.mark.slow
def test_in_int8_the_drift_is_zero_after_updates_with_or_without_the_floats_and_the_result_is_near_theirs(served):
    policy, local = served.policy(torch.bfloat16), served.serve(torch.bfloat16, quantization="int8")
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-2)
    requests = [served.guided | WINDOW | {"num_outputs_per_prompt": 2}, served.plain | WINDOW | {"prompt": LONGER}]
    for update in range(2):
        local.load_adapter("a", policy)
        started = [local.start("rollout", **one, adapter="a", seed=update) for one in requests]
        batch = training.collate(local.finish(started))
        batch = batch[torch.randperm(len(batch), generator=torch.Generator().manual_seed(0))]
        step = training.step(policy, batch)
        assert torch.equal(step.log_prob, batch.log_probs)
        if update == 0:
            stock = training.step(policy, batch, exact=False)
            assert 0 < (step.velocity - stock.velocity).norm() < 0.1 * stock.velocity.norm()
            gradients = [
                torch.autograd.grad(
                    one.log_prob.sum() + one.velocity.square().mean(),
                    trained,
                    retain_graph=True,
                    materialize_grads=True,
                )
                for one in (step, stock)
            ]
            ours, theirs = (torch.cat([part.flatten() for part in gradient]) for gradient in gradients)
            assert torch.cosine_similarity(ours, theirs, 0) > 0.95
        step.log_prob.sum().backward()
        optimiser.step()
        training.quantize(policy.base_model.model)
        assert training.drift(policy, batch) > 0


@pytest.mark.parametrize(
    ("release", "dtype", "options"),
    [
        ("U1.5", torch.bfloat16, {}),
        ("U1.5", torch.float16, {}),
        ("U1.5", torch.float32, {}),
        ("U1.5", torch.float32, {"eager": True}),
        ("U1.5", torch.bfloat16, {"quantization": "int8"}),
        ("U1", torch.bfloat16, {}),
    ],
    ids=str,
)
def test_sensenovas_drift_is_zero_with_thoughts_edits_and_any_guidance(release, dtype, options, tmp_path):
    folder = MODEL if release == "U1.5" else write_u1(tmp_path / "model")
    local = Local(folder, dtype, **options)
    torch.manual_seed(0)
    lora = LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False)
    policy = get_peft_model(SenseNovaModel.from_pretrained(folder, dtype), lora)
    local.load_adapter("a", policy)
    requests = [
        CASES["plain"].keywords | {"prompt": "a red sign, " * 150, "extra_args": {"cfg_norm": "cfg_zero_star"}},
        CASES["plain"].keywords | {"extra_args": {"cfg_norm": "global", "cfg_interval": [0.1, 1]}},
        CASES["think_closed"].keywords | {"temperature": 0.8, "max_tokens": 6, "num_outputs_per_prompt": 2},
        CASES["edit_three_branches"].keywords | {"resolution": 64},
    ]
    shared = {"height": 64, "width": 96, "sde_steps": [0, 2], "num_inference_steps": 4}
    started = [local.start("rollout", **one | shared | {"adapter": "a"}) for one in requests]
    *adapted, plain = local.finish([*started, local.start("rollout", **requests[2] | shared)])
    batch = training.collate(adapted)
    batch = batch[torch.randperm(len(batch))]
    log_probs = training.log_prob(policy, batch)
    assert torch.equal(log_probs, batch.log_probs) and training.drift(policy, batch[:3], size=2) == 0.0
    log_probs.sum().backward()
    moved = [name for name, weight in policy.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert any(".mlp." in name for name in moved) and any(".mlp_mot_gen." in name for name in moved)
    with policy.disable_adapter():
        assert training.drift(policy, plain) == 0.0 < training.drift(policy, batch[:2])


def test_an_update_of_the_base_weights_equals_stock_on_them_and_can_be_undone(served):
    keywords, model = served.plain | WINDOW | {"seed": 0}, served.base()
    before = served.local.rollout(**keywords)
    changed = served.stock_on(model)
    weights = {name.removeprefix("transformer."): weight for name, weight in model.named_parameters()}
    for weight in weights.values():
        weight.data *= 1.05
    served.local.update_weights({name: weight.data for name, weight in weights.items()})
    try:
        assert_matches(served.local.rollout(**keywords), stock_rollout.rollout(changed, **keywords))
    finally:
        served.local.update_weights(dict.fromkeys(weights))
    assert_same_bits(served.local.rollout(**keywords), before)


def test_a_request_can_be_released_before_it_decodes_and_holds_up_no_other(served):
    keywords = served.plain | {"num_inference_steps": 2, "seed": 0}
    local = served.local
    expected = local.generate(**keywords)
    cancelled, neighbour = local.start("generate", **keywords | {"seed": 1}), local.start("generate", **keywords)
    local.tick([cancelled, neighbour])
    assert (cancelled.state.step, neighbour.state.step) == (1, 1)
    local.ticker.forget(cancelled.state)
    assert cancelled.state not in local.ticker.states.values()
    assert_same_bits(local.finish([neighbour])[0], expected)
    assert_same_bits(local.generate(**keywords), expected)


def test_the_last_preview_is_the_image(served):
    started = served.local.start("generate", **served.plain, num_inference_steps=4, preview_every=2, seeds=[0, 1])
    (result,) = served.local.finish([started], most_samples=1)
    first, last = started.previews
    frame = 4 if served.local.capabilities.input_images.animates else 0
    shown = result.pixels[:, frame] if result.frames else result.pixels
    assert grey_levels_apart(last, shown) <= 1 < grey_levels_apart(first, shown)


def test_decoding_a_results_latents_gives_its_pixels(any_served):
    result = any_served.local.rollout(**any_served.plain, **WINDOW, seeds=[0, 1], outputs=["latents", "pixels"])
    size = {name: result.parameters[name] for name in ("height", "width")}
    assert np.array_equal(any_served.local.decode(result.latents, **size).pixels, result.pixels)


def test_a_stock_model_has_no_modification_and_so_runs_our_forward_pass(any_served):
    bound = any_served.local.denoiser.rank.bound
    assert bound.structure.changes == {} and bound.architecture is any_served.local.denoiser.model.architecture


def test_what_a_family_does_not_advertise_is_refused_by_name(any_served):
    values = {"guidance_scale": 9.0, "true_cfg_scale": 2.0, "cfg_normalize": True, "img_cfg_scale": 2.0, "think": True}
    values |= {"t5_prompt_ids": [1], "pooled_prompt_embeds": np.ones(3), "negative_prompt": "a"}
    values |= {
        "image": random_image(8, 8),
        "mask_image": random_image(8, 8),
        "strength": 0.5,
        "num_frames": 5,
        "fps": 8,
    }
    values |= {"guidance_scale_2": 2.0, "boundary_ratio": 0.5, "layers": 2, "resolution": 64, "use_en_prompt": True}
    served = any_served.local.capabilities
    for name in values.keys() - {*served.parameters, *served.idle_up_to}:
        with refused(name):
            any_served.local.start("generate", **any_served.plain | {name: values[name]})
    for name in served.idle_up_to:
        assert name in any_served.local.start("generate", **any_served.plain | {name: 0.0}).warnings[0]
    if served.max_side:
        with refused("width", "positions"):
            any_served.local.start("generate", **any_served.plain | {"width": served.max_side + served.size_multiple})
        widest = any_served.plain | {"width": served.max_side}
        any_served.local.generate(**widest, num_inference_steps=1, output_type="latent")


def test_every_advertised_field_changes_the_result(any_served):
    """For each field, two requests that differ in it alone. A field without such a pair fails this."""
    local, served = any_served.local, any_served.local.capabilities
    local.load_adapter("a", get_peft_model_state_dict(any_served.policy()), alpha=5)
    base = any_served.guided | {"seed": 0, "num_inference_steps": 3, "sde_steps": [1]}
    made = local.rollout(**base, return_trajectory_latents=True)
    latents, side = made.trajectory_latents[:, 0] * 0.5, served.size_multiple
    start = {"latents": 2 * latents}
    if served.HasField("audio"):
        start["audio_latents"] = made.tensors["trajectory_audio_latents"][:, 0]
    drawn = {"sde_steps": None, "sde_window_size": 1, "sde_window_range": (0, 2)}
    # The field's new value, and what it needs beside it.
    changes = {
        "max_sequence_length": (2, {}),
        "height": (made.parameters["height"] + side, {}),
        "width": (made.parameters["width"] + side, {}),
        "num_inference_steps": (4, {}),
        "sigmas": ([0.9, 0.5, 0.3], {}),
        "flow_shift": (7.0, {}),
        "solver": ("dpm2", {"num_inference_steps": 4}),
        "true_cfg_scale": (1.5, {}),
        "cfg_normalize": (False, {}),
        "guidance_scale": (1.5, {}),
        "num_outputs_per_prompt": (2, {}),
        "noise_level": (0.2, {}),
        "sde_type": ("cps", {}),
        "sde_window_size": (2, drawn),
        "sde_window_range": ((2, 3), drawn),
        "sde_steps": ([0], {}),
        "sde_branches": ([2], {"num_outputs_per_prompt": 2}),
        "share_initial_noise": (True, {"num_outputs_per_prompt": 2}),
        "tail_steps": (1, {"sde_steps": [0], "num_inference_steps": 4}),
        "logprobs": (False, {}),
        "include_logprob_normalizer": (False, {}),
        "outputs": (["pixels"], {}),
        "latents": (latents, start),
        "audio_latents": (start.get("audio_latents", 0) * 0.5, start),
        "start_step": (1, start),
        "stop_step": (2, {}),
        "return_trajectory_latents": (True, {}),
        "return_trajectory_decoded": (True, {}),
        "adapter": ("a", {}),
        "lora_scale": (0.5, {"adapter": "a"}),
        "adapters": (["a"], {}),
        "lora_scales": ([0.5], {"adapters": ["a"]}),
        "preview_every": (1, {}),
        "num_frames": (9, {}),
        "fps": (8, {"output_type": "mp4"}),
    }
    images = base.get("image", [])
    images = images if isinstance(images, list) else [images]
    if "image" in served.parameters:
        changes["image"] = ([random_image(50, 26, seed=1), *images[1:]], {})
        changes["resolution"] = (2 * served.input_images.size_multiple + 32, {"image": images or random_image(50, 26)})
    if served.input_images.redraws:
        img2img = {"image": random_image(50, 26), "strength": 1.0}
        changes |= {"strength": (0.5, img2img), "mask_image": (random_image(8, 8), img2img)}
    if images:
        changes["max_sequence_length"] = (made.prompt_embeds.shape[1] - 2, {})
    changes |= any_served.family.changes
    for prefix in ("", NEGATIVE):
        # 5 is the place of an image.
        ids, text = [*range(10, 79), *[5, 9] * len(images), *range(79, 90)], f"{prefix}prompt"
        others = [token if token == 5 else 100 - token for token in ids]
        as_ids = {text: None, f"{text}_ids": ids} | (
            {f"{prefix}t5_prompt_ids": ids} if "t5_prompt_ids" in served.parameters else {}
        )
        as_ids |= {"max_sequence_length": 200}
        as_embeds = {text: None} | {
            name: array
            for name, array in made.tensors.items()
            if name in TABLE and name.startswith(NEGATIVE) == bool(prefix)
        }
        changes |= {name: (array * 0.5, as_embeds) for name, array in as_embeds.items() if array is not None}
        if (mask := as_embeds.get(f"{text}_embeds_mask")) is not None:
            changes[f"{text}_embeds_mask"] = (np.arange(mask.size) < 1, as_embeds)
        changes |= {
            text: ("a green square", {}),
            f"{text}_ids": (others, as_ids),
            f"{prefix}t5_prompt_ids": (others, as_ids),
            f"{text}_mask": ([1] * (len(ids) - 10) + [0] * 10, as_ids),
            f"{text}_token_ids": (others, as_ids | {f"{text}_ids": None, f"{text}_token_ids": ids}),
        }

    def outcome(keywords):
        started = local.start("rollout", **keywords)
        (result,) = local.finish([started])
        # What merely echoes the prompt is no effect.
        generated = result.tensors.keys() - set(conditioning_names(served))
        request = started.message.request
        clip = list(files.of_output(result.pixels[0], request, {}, [])) if request.output_type == "mp4" else None
        return {name: result.tensors[name].tobytes() for name in generated}, len(started.previews), clip

    plain = outcome(base)
    for name in served.parameters:
        value, needs = changes[name]
        assert outcome(base | needs | {name: value}) != (outcome(base | needs) if needs else plain), name


def test_a_saved_result_trains_as_the_live_one_does(served, tmp_path):
    result = served.local.rollout(**served.guided, **WINDOW, seed=0)
    result.save(tmp_path / "one.safetensors")
    assert training.drift(served.base(), flowtick.load(tmp_path / "one.safetensors")) < 1e-5
    with refused("rollouts", "unknown pipeline"):
        training.collate(dataclasses.replace(result, pipeline="os:system"))
