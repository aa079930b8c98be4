"""The parts that time one step of the whole Qwen-Image: by the calls that the runner makes, and in stock diffusers."""

import gc
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import diffusers
import torch
from torch.autograd import DeviceType

import flowtick
from benchmarks.gpu.results import Result
from benchmarks.gpu.setting import Setting
from denoise_svc import pipelines
from flowtick import v1 as pb
from flowtick.nn.kernels import attention
from flowtick.options import DenoiserOptions, Limits
from flowtick.pipeline import Job
from gateway.admission import admit
from tools import reference

_TOP_KERNELS = 12


class Steps:
    @torch.no_grad()
    def __init__(self, setting: Setting, **flags: Any) -> None:
        self.setting = setting
        self.size = setting.size
        checkpoint = setting.checkpoint(self.size.qwen)
        began = time.perf_counter()
        options = DenoiserOptions(**flags)
        self.pipeline: Any = pipelines.load(checkpoint, self.size.qwen.pipeline, setting.placement, options)
        self.pipeline.warm_up()
        self._start_seconds = time.perf_counter() - began

    def step(self) -> Result:
        """A guided step of one large image, with its sampler."""
        plain = self.setting.milliseconds(self._stepper(self.size.step_side, 1, adapted=False))
        adapted = self.setting.milliseconds(self._stepper(self.size.step_side, 1, adapted=True), "lora_")
        peak = round(self.setting.placement.peak_megabytes())
        return {**plain, **adapted, "start_seconds": round(self._start_seconds, 1), "peak_mib": peak}

    def large_and_group(self) -> Result:
        large = self.setting.milliseconds(self._stepper(self.size.step_side, 1, adapted=False))
        group = self.setting.milliseconds(self._stepper(self.size.side, self.size.group, adapted=True), "group_")
        return {**large, **group, "fallbacks": list(self.pipeline.capabilities.numerics.fallbacks)}

    def profile(self) -> Result:
        """The kernels that take most of a group's step with a LoRA."""
        step = self._stepper(self.size.side, self.size.group, adapted=True)
        self.setting.seconds(step)
        with torch.profiler.profile() as profile:
            self.setting.seconds(step)
        events = profile.key_averages()
        if self.setting.placement.cuda:
            spent = [(one.self_device_time_total, one) for one in events if one.device_type == DeviceType.CUDA]
        else:
            spent = [(one.self_cpu_time_total, one) for one in events]
        spent.sort(key=lambda pair: -pair[0])
        top = [{"name": one.key[:100], "calls": one.count, "ms": round(micros / 1e3, 2)} for micros, one in spent]
        return {"launches": sum(one["calls"] for one in top), "top": top[:_TOP_KERNELS]}

    def sleep(self) -> Result:
        """Twice, since the first sleep makes the host's copy."""
        placement = self.setting.placement
        expected = self._latents()
        found: Result = {"sleep_seconds": [], "wake_seconds": []}
        for _ in range(2):
            found["sleep_seconds"].append(self.setting.seconds(lambda: placement.move(self.pipeline.move, True)))
            found["asleep_mib"] = torch.cuda.memory_reserved() // 2**20
            found["wake_seconds"].append(self.setting.seconds(lambda: placement.move(self.pipeline.move, False)))
        torch.testing.assert_close(self._latents(), expected, rtol=0, atol=0)
        return found

    @cached_property
    def _adapter(self) -> Any:
        return self.pipeline.read_adapter(self.setting.lora(), pb.LoraConfig())

    def _start(self, side: int, steps: int, outputs: int, adapted: bool) -> Any:
        size = {"height": side, "width": side, "num_inference_steps": steps, "num_outputs_per_prompt": outputs}
        request = pb.Request(prompt="", negative_prompt="", seed=0, **size)  # type: ignore[arg-type]
        request = admit("rollout", request, self.pipeline.capabilities, None, Limits()).job.request
        conditioning = dict(zip(("prompt_embeds", "negative_prompt_embeds"), self.setting.embeds(), strict=True))
        if adapted:
            request.adapter = "policy"
        return self.pipeline.start(Job(request, "rollout", conditioning, [self._adapter] if adapted else []))

    def _stepper(self, side: int, outputs: int, adapted: bool) -> Callable[[], object]:
        state = self._start(side, 50, outputs, adapted)
        return torch.no_grad()(lambda: self.pipeline.denoise_step([(state, outputs)]))

    @torch.no_grad()
    def _latents(self) -> torch.Tensor:
        state = self._start(self.size.side, 3, 1, adapted=True)
        while state.samples:
            self.pipeline.denoise_step([(state, state.samples)])
        return self.pipeline.decode(state)["all_latents"].cpu()


def kernels(setting: Setting) -> Result:
    """A step of the large image and of a group, with each --attention, and with --no-exact."""
    placement = setting.placement
    choices: dict[str, dict[str, Any]] = {"no-exact": {"exact": False}}
    if placement.cuda:
        head_dim = setting.size.qwen.config["attention_head_dim"]
        for name in attention.offered(placement.device, placement.dtype, head_dim):
            choices[name] = {"attention": name}
    found = {}
    for name, flags in choices.items():
        gc.collect()  # the GPU has no room for two models
        try:
            found[name] = Steps(setting, **flags).large_and_group()
        except flowtick.Error as error:
            if error.field != "attention":
                raise
            found[name] = {"refused": str(error)}
    return found


@torch.no_grad()
def stock_step(setting: Setting, compiled: bool) -> Result:
    model = setting.policy(setting.size.qwen)
    if compiled:
        model.compile_repeated_blocks(backend=setting.compiler, fullgraph=True, dynamic=True)
    pipeline = diffusers.QwenImagePipeline.from_pretrained(
        setting.checkpoint(setting.size.qwen).path, transformer=model
    )
    side = setting.size.step_side
    x = torch.randn(1, (side // 16) ** 2, 64, device=model.device)
    branches = [embeds.to(model.device) for embeds in setting.embeds()]
    timestep = torch.tensor(750.0, device=model.device)

    def step() -> None:
        for embeds in branches:
            reference.velocity(pipeline, x, timestep, embeds, side, side)

    adapted = setting.milliseconds(step, "lora_")
    model.disable_adapters()
    return setting.milliseconds(step) | adapted
