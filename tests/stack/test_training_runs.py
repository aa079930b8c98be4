"""The parts of the trainer kit that a long run or a distillation needs, on one rank."""

import copy
import json
import signal
import threading
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from flowtick import training
from flowtick.batch import reader
from flowtick.models.transformer import Transformer
from flowtick.training import scoring
from flowtick.training.rewards import ImageTextScore
from tests.support.checks import refused

QUICK = {"seed": 0, "num_inference_steps": 3, "num_outputs_per_prompt": 2}
NOISELESS = QUICK | {"noise_level": 0, "logprobs": False}
PROMPTS = ["a red circle", "a blue square on the left"]


@pytest.fixture(scope="module")
def model(stock_demo):
    return copy.deepcopy(stock_demo.transformer)


def brightness(prompt, pixels, metadata):
    return pixels.mean((1, 2, 3))


def test_moves_from_one_state_share_a_pass_and_keep_their_log_probs_and_gradients(client, model):
    batch = training.collate(client.rollout(PROMPTS[0], num_inference_steps=4, sde_steps=[0, 1], sde_branches=[2, 2]))
    with mock.patch.object(Transformer, "call", autospec=True, side_effect=Transformer.call) as call:
        together = training.log_prob(model, batch)
    assert len(batch) == 6 and sum(len(one.args[1]) for one in call.call_args_list) == 3
    assert torch.equal(together, batch.log_probs)
    apart = torch.cat([training.log_prob(model, row) for row in batch.split(1)])
    gradients = [torch.autograd.grad(one @ torch.arange(6.0), model.img_in.weight)[0] for one in (together, apart)]
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()


def test_a_trajectory_without_noise_has_states_and_a_drift_but_no_log_prob(client, model):
    rollout = client.rollout(PROMPTS[0], **NOISELESS)
    batch = training.collate(rollout)
    assert np.array_equal(batch.latents, rollout.all_latents[:, :-1].reshape(4, 16, 64))
    training.check(client, model, batch)
    assert training.drift(model, batch) == 0
    other = copy.deepcopy(model)
    other.proj_out.bias.data += 0.01
    assert training.drift(other, batch) > 1e-3
    with refused("batch", "without noise"):
        training.log_prob(model, batch)
    multistep = training.collate(client.rollout(PROMPTS[0], **NOISELESS, solver="dpm2"))
    assert training.drift(model, multistep[:1]) == 0
    with refused("batch", "dpm2"):
        training.drift(model, multistep)


def test_a_teacher_gives_the_velocity_that_the_stack_does_under_its_guidance_at_a_students_states(client, model):
    batch = training.collate(client.rollout(prompt, **NOISELESS, sde_steps=[1]) for prompt in PROMPTS)
    prompts = [client.encode(prompt, negative_prompt="green") for prompt in PROMPTS]
    guidance = {"true_cfg_scale": 2.5, "cfg_normalize": False}
    served = []
    for prompt, latents in zip(PROMPTS, batch.latents.split(2), strict=True):
        from_there = {"latents": latents, "start_step": 1, "sde_steps": [1], "outputs": ["all_velocities"]}
        result = client.rollout(prompt, negative_prompt="green", **NOISELESS, **guidance, **from_there)
        served.append(result.torch()["all_velocities"][:, 0])
    order = [3, 0, 2]
    found = training.velocity(model, batch[order], guidance=guidance, prompts=prompts)
    assert torch.equal(found, torch.cat(served)[order])
    assert not torch.equal(found, training.velocity(model, batch[order]))
    with refused("guidance", "no negative prompt"):
        training.velocity(model, batch, guidance=guidance)
    with refused("guidance", "takes cfg_normalize, true_cfg_scale"):
        training.velocity(model, batch, guidance={"guidance_scale": 3}, prompts=prompts)
    with refused("prompts", "one for each rollout"):
        training.velocity(model, batch, guidance=guidance, prompts=prompts[:1])


def test_a_reward_gets_its_rows_columns_and_may_name_its_scores(client, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": PROMPTS[0], "height": 32, "include": [{"count": 2}]}))
    seen = []

    def reward(prompt, pixels, metadata):
        seen.append((prompt, metadata, threading.current_thread() is threading.main_thread()))
        return {"ocr": [1, 2], "looks": torch.tensor([0.5, 0.25])}

    (group,), failures = training.score(client, reader.read(str(tmp_path / "rows.jsonl"))[0], reward, **QUICK)
    assert seen == [(PROMPTS[0], {"prompt": PROMPTS[0], "height": 32, "include": [{"count": 2}]}, False)]
    assert group.rewards.tolist() == [1.5, 2.25] and group.scores["ocr"].tolist() == [1, 2] and not failures
    (group,), _ = training.score(client, PROMPTS[:1], lambda *_: {"reward": [3, 4], "ocr": [1, 2]}, **QUICK)
    assert group.rewards.tolist() == [3, 4]
    with refused("reward", r"each of the 2 outputs.* shape \[\]"):
        training.score(client, PROMPTS, lambda *_: 1.0, **QUICK)


def test_what_fails_is_tried_again_and_then_left_out_with_its_cause(client, monkeypatch):
    monkeypatch.setattr(scoring, "_FIRST_WAIT_SECONDS", 0)
    calls = Counter()

    def reward(prompt, pixels, metadata):
        calls[prompt] += 1
        if prompt == "down" or (prompt == "flaky" and calls[prompt] < 3):
            raise ConnectionError("no answer")
        return [float("nan"), 0] if prompt == "nan" else [0, 1]

    rows = ["flaky", "down", "nan", {"prompt": "odd", "height": 17}, {"prompt": "lost", "adapter": "absent"}, "good"]
    groups, failures = training.score(client, rows, reward, **QUICK)
    assert [group.index for group in groups] == [0, 5] and calls == {"flaky": 3, "down": 3, "nan": 3, "good": 1}
    assert failures.keys() == {1, 2, 3, 4}
    assert all(word in failures[index] for index, word in enumerate(("no answer", "finite", "height", "absent"), 1))


def test_a_rollout_that_fails_once_is_made_again(client, monkeypatch):
    lora = {"proj_out.lora_down.weight": np.ones((1, 96)), "proj_out.lora_up.weight": np.zeros((64, 1))}
    monkeypatch.setattr(scoring, "time", mock.Mock(sleep=lambda _: client.load_adapter("late", lora)))
    groups, failures = training.score(client, PROMPTS[:1], brightness, adapter="late", **QUICK)
    client.unload_adapter("late")
    assert len(groups) == 1 and not failures


def test_sigterm_cuts_a_wait_short_and_is_otherwise_held_until_a_check():
    reached = []
    with training.StopSignal() as stop, pytest.raises(training.Stopped), stop.interruptible():
        signal.raise_signal(signal.SIGTERM)
        reached.append("the rest of the wait")
    with training.StopSignal() as stop, pytest.raises(training.Stopped):
        signal.raise_signal(signal.SIGTERM)
        reached.append("the check")
        stop.check()
    assert reached == ["the check"]


def test_an_average_follows_torchs_and_lends_the_model_its_weights():
    layer = torch.nn.Linear(3, 2)
    ours = training.Average(layer)
    theirs = torch.optim.swa_utils.AveragedModel(layer, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
    theirs.update_parameters(layer)
    for _ in range(3):
        layer.weight.data += 1
        ours.update(0.9)
        theirs.update_parameters(layer)
    trained = layer.weight.clone()
    with ours.applied():
        torch.testing.assert_close(layer.weight, theirs.module.weight)
    assert torch.equal(layer.weight, trained)


def advance(run, iterations, keep=2):
    for _ in range(iterations):
        run.add_iteration({"reward": run.iteration})
        with run.saving(keep) as draft:
            draft.mkdir()


def checkpoints(folder):
    return sorted(entry.name for entry in folder.glob("*checkpoint*"))


def test_a_run_keeps_its_newest_checkpoints_and_touches_no_others(tmp_path):
    for name in ("checkpoint-500", "checkpoint-best"):
        (tmp_path / name).mkdir()
    advance(training.RunFolder(tmp_path, {}, 10), 4)
    assert checkpoints(tmp_path) == ["checkpoint-3", "checkpoint-4", "checkpoint-500", "checkpoint-best"]
    with refused("out", "would replace .*checkpoint-500"):
        training.RunFolder(tmp_path, {}, 500)


def test_a_run_that_was_killed_anywhere_resumes_from_its_newest_whole_checkpoint(tmp_path):
    run = training.RunFolder(tmp_path, {}, 10)
    advance(run, 2)
    run.add_iteration({})
    run.add_evaluation({"reward": 1})
    with pytest.raises(KeyboardInterrupt), run.saving(2) as draft:
        draft.mkdir()
        raise KeyboardInterrupt
    resumed = training.RunFolder(tmp_path, {}, 10)
    assert (resumed.iteration, resumed.log["eval"], resumed.name) == (2, [], run.name)
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-2"]
    (tmp_path / "checkpoint-2").rename(tmp_path / ".checkpoint-2.draft")  # as if killed after the log was written
    assert training.RunFolder(tmp_path, {}, 10).iteration == 2 and (tmp_path / "checkpoint-2").exists()
    (tmp_path / "checkpoint-2").rmdir()  # a user goes back
    assert training.RunFolder(tmp_path, {}, 10).iteration == 1


def test_a_log_without_a_list_of_checkpoints_resumes_under_its_settings_and_the_defaults_of_newer_ones(tmp_path):
    log = {"settings": {"seed": 0, "ranks": 2}, "train": [{"reward": 0, "drift": 0}] * 2, "eval": [[0, 0.1], [2, 0.2]]}
    (tmp_path / "log.json").write_text(json.dumps(log))
    (tmp_path / "checkpoint-2").mkdir()
    with refused("out", "whose kl was 0, and now it is 1"):
        training.RunFolder(tmp_path, {"seed": 0, "kl": 1}, 10, {"kl": 0})
    run = training.RunFolder(tmp_path, {"seed": 0, "kl": 0}, 10, {"kl": 0})
    assert (run.saved, run.log["eval"]) == (2, log["eval"])


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_the_image_text_score_is_transformers_logit_and_a_clip_gets_its_frames_mean(kind, tmp_path):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"vocab_size": 4, "max_position_embeddings": 6, "pad_token_id": 0, "bos_token_id": 0}
    vision = small | {"image_size": 8, "patch_size": 4}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(text_config=text | {"eos_token_id": 3}, vision_config=vision)
    model = transformers.AutoModel.from_config(config).eval()
    model.logit_scale.data.fill_(2)
    words = Tokenizer(models.WordLevel({"_": 0, "red": 1, "circle": 2, "end": 3}, "_"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    images = transformers.SiglipImageProcessor(size={"height": 8, "width": 8})
    processor = transformers.SiglipProcessor(images, tokenizer)
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 3, 12, 3), dtype=np.uint8)  # as high as it has channels
    padded = {"padding": "max_length", "max_length": 6, "return_tensors": "pt"}
    inputs = processor(text=["red circle end"], images=list(map(Image.fromarray, pixels)), **padded)
    expected = model(**inputs).logits_per_image[:, 0].detach() / 2
    reward = ImageTextScore(str(tmp_path), scale=0.5, batch_size=4)
    torch.testing.assert_close(reward("red circle end", pixels), expected)
    torch.testing.assert_close(reward("red circle end", pixels.reshape(2, 3, 3, 12, 3)), expected.view(2, 3).mean(1))
