"""Qwen-Image's rollouts in int8, against vllm-omni's own pipeline: `.venv-omni/bin/python -m benchmarks.omni`.

`make .venv-omni/installed` makes that environment. vllm-omni has no CPU platform, so its pipeline runs as in our tests,
without its engine. It is spared the LoRA, the SDE step and the log-probs, which ours has.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

import flowtick
from benchmarks import measure
from tests.compat.omni import on_cpu

_MAIN = Path(__file__).parents[1] / ".venv/bin"
_WRITE = """
import pathlib, sys
from safetensors.torch import save_file
from benchmarks import iteration
from tools import random_model
folder = random_model.write(pathlib.Path(sys.argv[1]), layers=2, heads=24, head_dim=128)
lora = random_model.lora(random_model.transformer_config(2, 24, 128, 0), rank=64, seed=0)
save_file(lora, folder / "lora.safetensors")
print(str(iteration.fastest_dtype()).removeprefix("torch."))
"""
_PROMPT = {"prompt": "a red circle on the left", "negative_prompt": ""}
_SIZE = {"height": 256, "width": 256, "num_inference_steps": 3, "true_cfg_scale": 4.0}
_ROUNDS = 5


def race(client: flowtick.Client, pipeline: Any) -> measure.Race:
    def ours(number: int) -> list[Any]:
        requests = [_PROMPT | _SIZE | {"seed": 2 * number + index, "sde_steps": [0]} for index in (0, 1)]
        return [result.pixels for _, result in client.rollout_many(requests, 2, adapter="policy")]

    def theirs(number: int, **changes: Any) -> list[Any]:
        generators = [torch.Generator().manual_seed(2 * number + index) for index in (0, 1)]
        return pipeline(
            _PROMPT, OmniDiffusionSamplingParams(generator=generators, num_outputs_per_prompt=2, **_SIZE, **changes)
        )

    def same_work(ours: list[Any], theirs: list[Any]) -> None:
        np.testing.assert_equal(np.size(ours), torch.as_tensor(theirs).numel())

    start = torch.randn(2, 256, 64).bfloat16().float()
    expected = theirs(0, latents=start.to(pipeline.dtype), output_type="latent").float().numpy()
    found = client.generate(**_PROMPT, **_SIZE, latents=start, num_outputs_per_prompt=2, output_type="latent").latents
    np.testing.assert_array_less(np.linalg.norm(found - expected), 0.1 * np.linalg.norm(expected - start.numpy()))
    return measure.Race.run(ours, theirs, same_work, _ROUNDS)


def main(scratch: Path) -> None:
    model = scratch / "model"
    dtype = subprocess.check_output([_MAIN / "python", "-c", _WRITE, model], text=True).strip()
    flags = f"--model={model}", f"--dtype={dtype}", f"--threads={torch.get_num_threads()}", "--quantization=int8"
    command = [_MAIN / "flowtick", "serve", *flags, "--port=0", "--device=cpu", "--log-level=warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as stack:
        try:
            assert stack.stdout
            with (
                on_cpu.qwen_image(model, scratch, getattr(torch, dtype)) as pipeline,
                flowtick.Client(stack.stdout.readline().split()[-1]) as client,
            ):
                pipeline.dtype = getattr(torch, dtype)
                client.load_adapter("policy", model / "lora.safetensors", alpha=64)
                print(f"{measure.machine()}, {dtype}, {_ROUNDS} rounds: {race(client, pipeline)}")
        finally:
            stack.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
