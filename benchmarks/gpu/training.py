"""The parts that are a trainer's whole work: an iteration on each side, and rollouts in each layout."""

import contextlib
import gc
import time
from collections.abc import Iterator
from typing import Any

import torch

import flowtick
from benchmarks import layouts, published, trainers
from benchmarks.gpu.results import Result
from benchmarks.gpu.setting import Setting
from benchmarks.rollouts import in_order
from flowtick import training

# Of their own length. In bf16, two right velocities or gradients are a few hundredths apart.
_MOST_ERROR = 0.25
_SMALL_GPU_BYTES = 23 * 2**30


def iteration(setting: Setting, model: published.Model, quantization: str | None = None) -> Result:
    """It fails unless the drift is 0, and the velocity and the gradient are near stock's."""
    policy = setting.policy(model)
    if quantization:
        training.quantize(policy)
    with _serving(setting, model, quantization=quantization) as client:
        found = _iterate(setting, model, trainers.Ours(policy, client))
        (request,) = setting.groups(model, 0)
        request["num_outputs_per_prompt"] = 1
        rollout = client.rollout(**request, adapter="policy")
    if quantization:  # stock's forward needs the floats again
        trained = {name: weight for name, weight in policy.named_parameters() if weight.requires_grad}
        del policy
        gc.collect()
        policy = setting.policy(model)
        policy.load_state_dict(trained, strict=False)
    found |= _against_stock(policy, training.collate(rollout))
    near = found["velocity_error"] < _MOST_ERROR and found["gradient_error"] < _MOST_ERROR
    if found["drift"] != 0 or not near:
        found["error"] = "the drift is not 0, or the result is far from stock's"
    return {**found, "numerics": rollout.numerics}


def stock_iteration(setting: Setting, model: published.Model, compiled: bool) -> Result:
    stock = trainers.Stock(setting.policy(model), setting.checkpoint(model).path)
    if compiled:
        stock.compile(setting.compiler)
    return _iterate(setting, model, stock)


def rollouts(setting: Setting, **flags: Any) -> Result:
    """verl-omni's workload, on the whole Qwen-Image: a request for each output."""
    model = setting.size.qwen
    seconds_each = []
    with _serving(setting, model, **flags) as client:
        client.load_adapter("policy", setting.lora(), alpha=setting.size.rank)
        for groups in (setting.groups(model, 0), setting.groups(model, 1, 2)):
            seeds = range(setting.size.group)
            requests = [group | {"seed": seed, "num_outputs_per_prompt": 1} for group in groups for seed in seeds]
            began = time.perf_counter()
            results = in_order(client.rollout_many(requests, len(requests), adapter="policy"))
            seconds_each.append((time.perf_counter() - began) / len(requests))
    first, later = (round(1 / seconds, 2) for seconds in seconds_each)
    return {"first_per_second": first, "per_second": later, "peak_mib": round(results[-1].peak_memory_mb)}


def offloaded(setting: Setting) -> Result:
    """Those rollouts with --offload, while this process takes all of the GPU but a small one's worth."""
    placement = setting.placement
    spare = max(placement.free_bytes() - _SMALL_GPU_BYTES, 0) if placement.cuda else 0
    ballast = torch.empty(spare, dtype=torch.uint8, device=placement.device)
    return rollouts(setting, offload=True) | {"ballast_mib": ballast.nbytes // 2**20}


def two_gpus(setting: Setting) -> Result:
    """How many times as fast each layout takes one large image."""
    if torch.cuda.device_count() == 1:
        return {"skipped": "it needs two GPUs"}
    model = setting.size.qwen
    flags = {"pipeline": model.pipeline, "dtype": "bfloat16"}
    races = layouts.races(setting.checkpoint(model).path, setting.size.step_side, setting.size.steps, 2, **flags)
    return {layout: round(min(race.baseline) / min(race.ours), 2) for layout, race in races.items()}


@contextlib.contextmanager
def _serving(setting: Setting, model: published.Model, **flags: Any) -> Iterator[flowtick.Client]:
    serving = flowtick.serve(setting.checkpoint(model).path, pipeline=model.pipeline, dtype="bfloat16", **flags)
    with serving as stack, flowtick.Client(stack.address) as client:
        yield client


def _iterate(setting: Setting, model: published.Model, trainer: trainers.Trainer) -> Result:
    """One iteration of two groups, after a first that pays for what is built on demand."""
    first, later = (trainer.iterate(setting.groups(model, number, number + 1)) for number in (0, 2))
    parts = {f"{name}_seconds": round(seconds, 3) for name, seconds in later.seconds.items()}
    whole = {"seconds": round(later.total, 3), "first_seconds": round(first.total, 3)}
    return {"drift": max(first.drift, later.drift), **whole, **parts}


def _against_stock(policy: Any, batch: training.Batch) -> Result:
    """Relative distances from diffusers' own forward pass."""
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    velocities = []
    gradients = []
    for exact in (True, False):
        step = training.step(policy, batch, exact=exact)
        velocities.append(step.velocity.detach())
        found = torch.autograd.grad(step.log_prob.sum(), weights, materialize_grads=True)
        gradients.append(torch.cat([gradient.flatten() for gradient in found]).float())
    return {"velocity_error": _distance(*velocities), "gradient_error": _distance(*gradients)}


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float((ours - theirs).norm() / theirs.norm())
