"""The parts that show what the probe makes of this GPU's libraries, at Qwen-Image's shapes with a LoRA's."""

import os
import time

import torch

from benchmarks.gpu.results import Result
from benchmarks.gpu.setting import Setting
from flowtick.nn import kernels


@torch.no_grad()
def probe(setting: Setting) -> Result:
    """The fallbacks, the seconds that probing adds to a start, and the speed of the MLP's first matmul."""
    size = setting.size
    device, dtype = setting.placement.device, setting.placement.dtype
    width = size.qwen.width
    began = time.perf_counter()
    chosen = kernels.choose(device, dtype, size.qwen.config["attention_head_dim"])
    for side in (width, 4 * width, 6 * width):
        for outputs, inputs in ((side, width), (width, side), (side, size.rank), (size.rank, side)):
            chosen.prepare_matmul(outputs, inputs, dtype)
    seconds = time.perf_counter() - began
    x = torch.randn(2 * size.group * (size.side // 16) ** 2, width, device=device, dtype=dtype)
    weight = torch.randn(4 * width, width, device=device, dtype=dtype)
    with chosen.settings():
        timed = setting.milliseconds(lambda: chosen.matmul(x, weight), "matmul_")
    return {
        "kernels": chosen.name,
        "attention": chosen.attention_name,
        "batch_invariant": chosen.batch_invariant,
        "fallbacks": chosen.fallbacks,
        "probe_seconds": round(seconds, 2),
        **timed,
    }


def small_workspace(setting: Setting) -> Result:
    """The same with the workspace that vLLM gives cuBLAS on Hopper, which has no room for split-K."""
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":16:8", CUBLASLT_WORKSPACE_SIZE="1")
    return probe(setting)
