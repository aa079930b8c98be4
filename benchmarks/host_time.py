"""The host's time for one pass of full-size Qwen-Image with a LoRA, against an earlier commit's.

A GPU waits for the host in a small tick. Here the GPU's own code runs on a CPU, with every launch stubbed out. Each
side is a process that runs this file on its own tree, so the file uses only names that both trees have.
"""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import measure, published
from denoise_svc.sampler import Sampler
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement
from flowtick.nn import kernels
from flowtick.nn.kernels import attention
from flowtick.nn.kernels.triton_launch import TritonKernels
from flowtick.options import DenoiserOptions
from flowtick.pipeline import Job

_ROOT = Path(__file__).parent.parent
_PASSES = 5
_RANK = 64


def race(commit: str, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as sides:
        archive = subprocess.run(["git", "archive", commit], cwd=_ROOT, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(Path(folder, "earlier"))
        model = published.QWEN_IMAGE.write(Path(folder, "model"))
        ours, earlier = (sides.enter_context(_side(tree, model)) for tree in (_ROOT, Path(folder, "earlier")))
        found = measure.Race.run(ours, earlier, _require_same_launches, rounds)
    milliseconds = [1e3 * sorted(seconds)[len(seconds) // 2] / _PASSES for seconds in (found.ours, found.baseline)]
    return f"{found.ratio}: {milliseconds[0]:.1f} ms against {milliseconds[1]:.1f} ms"


@contextlib.contextmanager
def _side(tree: Path, model: Path) -> Iterator[Callable[[int], int]]:
    command = [sys.executable, "-P", __file__, str(model)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def run(_: int) -> int:
            assert worker.stdin and worker.stdout
            print(file=worker.stdin, flush=True)
            return int(worker.stdout.readline())

        yield run


def _require_same_launches(ours: int, earlier: int) -> None:
    if not 0.95 * earlier <= ours <= 1.05 * earlier:
        raise SystemExit(f"the two sides made {ours} and {earlier} launches, so they did different work")


class _Stubbed(TritonKernels):
    """All of a GPU's Python, up to the calls that would reach the device."""

    batch_invariant = True
    launches = 0

    def settings(self) -> Any:
        return contextlib.nullcontext()

    def launch(self, *arguments: Any, **constants: Any) -> None:
        self.launches += 1

    def library_matmul(self, x: Tensor, weight: Tensor, bias: Any, scale: float, into: Tensor | None) -> Tensor:
        self.launches += 1
        return x.new_empty(x.shape[0], weight.shape[0]) if into is None else into


class _NoAttention(attention.Attention):
    def __call__(self, query: Tensor, *_: Any) -> Tensor:
        return torch.empty_like(query)


class _Unread(published.RandomQwenImage):
    """Its weights have their real shapes, and are all views of one buffer that nothing reads."""

    def load(self, names: Iterable[str], placement: Placement) -> None:
        model = published.random_transformer(self.config, torch.device("meta"), placement.dtype)
        model.load_state_dict({name: _unread(weight.shape) for name, weight in model.state_dict().items()}, assign=True)
        self.parts["transformer"] = model
        super().load(["vae"], placement)


_BUFFER = torch.empty(2**26, dtype=torch.bfloat16)


def _unread(shape: Any) -> Tensor:
    return _BUFFER[: torch.Size(shape).numel()].view(shape)


def _work(folder: Path) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    placement = Placement(torch.device("cpu"), torch.bfloat16)
    stubbed = _Stubbed(placement.device, _NoAttention(), True)
    # The probes and checks of the start would judge the stubs. Each tree has one of these two probes of a matmul.
    passing: dict[str, Any] = {
        "require_close": mock.Mock(),
        "matmul_is_invariant": mock.Mock(),
        "invariant_rows": lambda *given: given[3][-1],
    }
    with (
        mock.patch.object(kernels, "choose", lambda *_: stubbed),
        mock.patch.multiple(kernels.probe, create=True, **passing),
    ):
        sampler = Sampler(Checkpoint("model", folder), placement, DenoiserOptions(), _Unread)
        lora = {}
        for name, layer in sampler.model.parts["transformer"].named_modules():
            if name.endswith(published.QWEN_IMAGE.lora_targets):
                lora[f"{name}.lora_A.weight"] = _unread((_RANK, layer.in_features))
                lora[f"{name}.lora_B.weight"] = _unread((layer.out_features, _RANK))
        request = pb.Request(height=32, width=32, num_inference_steps=1000, seeds=[0], true_cfg_scale=4, adapter="a")
        request.lora_scale = 1
        prompt = torch.zeros(1, 4, sampler.capabilities.embedding_width)
        prompts = {"prompt_embeds": prompt, "negative_prompt_embeds": prompt}
        group = sampler.start(Job(request, "generate", prompts, [sampler.read_adapter(lora, pb.LoraConfig())]))
        for _ in sys.stdin:
            for _ in range(_PASSES):
                stubbed.launches = 0
                sampler.denoise_step([(group, 1)])
            print(stubbed.launches, flush=True)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
