"""What is to be drawn: seeds, size, schedule, window and latents. A request must be sound for every seed."""

import secrets

import numpy as np

from flowtick import tensors
from flowtick import v1 as pb
from flowtick.errors import invalid, quote
from flowtick.options import Limits
from flowtick.parameters import given, has_negative, stop_step, wanted, window
from gateway.admission.prompts import finite_floats

# Below this, a step's noise is lost in the rounding of fp32 latents.
_LEAST_NOISE = 1e-6


def infer_counts(request: pb.Request) -> None:
    """Lists give their own lengths, which must not contradict a count that was set."""
    for name, count in (("sigmas", "num_inference_steps"), ("seeds", "num_outputs_per_prompt")):
        if not (length := len(getattr(request, name))):
            continue
        if count in given(request) and getattr(request, count) != length:
            raise invalid(name, f"holds {length} values, but {count} is {getattr(request, count)}; make them agree")
        setattr(request, count, length)
    shape = request.latents.shape
    if len(shape) == 3 and 0 < shape[0] < 2**31 and not request.HasField("num_outputs_per_prompt"):
        request.num_outputs_per_prompt = shape[0]


def draw_seeds(request: pb.Request) -> None:
    request.num_outputs_per_prompt = request.num_outputs_per_prompt or 1
    if request.seeds:
        if request.HasField("seed"):
            raise invalid("seeds", "was given with seed; give one of them")
        if min(request.seeds) < 0:
            raise invalid("seeds", f"must each be at least 0, not {min(request.seeds)}")
        return
    seed = request.seed if request.HasField("seed") else secrets.randbits(32)
    # Mixed, so that groups with neighbouring seeds share no noise.
    others = (np.random.SeedSequence([seed, i]).generate_state(1)[0] for i in range(1, request.num_outputs_per_prompt))
    request.seeds[:] = [seed, *map(int, others)]
    request.ClearField("seed")


def check(method: str, request: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> None:
    side = capabilities.size_multiple or 1
    _check_size(request, side, limits)
    _check_schedule(request)
    if method == "rollout":
        _check_window(request)
    shape = (request.height * request.width // side**2, capabilities.latent_channels)
    if request.HasField("latents"):
        _check_latents(request, shape)
    elif request.start_step:
        raise invalid("start_step", "resumes a run; give the `latents` that it stopped with")
    _check_result_size(method, request, 4 * shape[0] * shape[1], limits)


def idle_settings(method: str, asked: pb.Request, request: pb.Request) -> list[str]:
    """Warnings of what was asked for and will not happen."""
    warnings = []
    if asked.sde_window_range and not asked.HasField("sde_window_size"):
        warnings.append("sde_window_range has no effect without sde_window_size")
    sent, guided = wanted(request, method), has_negative(asked) and request.true_cfg_scale > 1
    if absent := [name for name in asked.outputs if name not in sent or (name.startswith("negative") and not guided)]:
        warnings.append(f"outputs names {', '.join(absent)}, which this request does not make")
    if len({seed % 2**32 for seed in request.seeds}) < len(set(request.seeds)):
        warnings.append(
            "some seeds agree in their low 32 bits, which are all that torch reads: they draw the same noise"
        )
    return warnings


def _check_size(request: pb.Request, side: int, limits: Limits) -> None:
    for name in ("height", "width"):
        if rest := (value := getattr(request, name)) % side:
            near = " or ".join(str(size) for size in (value - rest, value - rest + side) if size)
            raise invalid(name, f"{value} is not a multiple of {side}; use {near}")
    if request.height * request.width > limits.max_pixels:
        raise invalid(
            "height" if request.height >= request.width else "width",
            f"{request.width}×{request.height} is over {limits.max_pixels} pixels; ask for less, or raise --max-pixels",
        )


def _check_schedule(request: pb.Request) -> None:
    if request.sigmas:
        if not all(0 < sigma <= 1 for sigma in request.sigmas):
            raise invalid("sigmas", "must each be above 0 and at most 1; the final 0 is added for you")
        if not (np.diff(np.array([*request.sigmas, 0], np.float32)) < 0).all():
            raise invalid("sigmas", "must fall at every step, in fp32; sort them and remove repeats")
    steps, stop = request.num_inference_steps, stop_step(request)
    if stop > steps:
        raise invalid("stop_step", f"{stop} is past the schedule; give at most num_inference_steps, {steps}")
    if request.start_step and request.start_step >= stop:
        raise invalid("start_step", f"{request.start_step} leaves no step to run; give less than {stop}")


def _check_window(request: pb.Request) -> None:
    """Steps [low, high) are all that the window can reach."""
    if request.sde_steps:
        name, steps = "sde_steps", list(request.sde_steps)
        if request.HasField("sde_window_size") or request.sde_window_range:
            raise invalid(name, "replaces sde_window_size and sde_window_range; leave those out")
        if steps != sorted(set(steps)):
            raise invalid(name, f"must rise, without repeats; sort {quote(steps)}")
        low, high = steps[0], steps[-1] + 1
    elif request.HasField("sde_window_size"):
        name = "sde_window_range"
        if len(request.sde_window_range) != 2 or request.sde_window_range[0] >= request.sde_window_range[1]:
            raise invalid(name, f"must be two numbers, low then high, not {quote(request.sde_window_range)}")
        low, high = request.sde_window_range
        if request.sde_window_size > high - low:
            remedy = f"give at most {high - low}, or widen sde_window_range"
            raise invalid(
                "sde_window_size", f"{request.sde_window_size} does not fit in steps [{low}, {high}); {remedy}"
            )
    else:
        name, low, high = "sde_window_size", 0, request.num_inference_steps - 1
        if not high:
            raise invalid(
                "num_inference_steps", "one step leaves the default window empty; give more, or sde_steps=[0]"
            )
    start, stop = request.start_step, stop_step(request)
    if low < start or high > stop:
        raise invalid(
            name,
            f"the window can cover steps [{low}, {high}), but the request runs [{start}, {stop}); "
            "give an sde_window_size and sde_window_range, or sde_steps, within those",
        )
    if request.sde_type == "cps" and request.noise_level >= 2:
        raise invalid("noise_level", "the noise of cps, sin(noise_level·π/2), peaks at 1 and is gone at 2; give less")
    if request.logprobs and request.noise_level < _LEAST_NOISE:
        raise invalid(
            "noise_level", f"steps without noise have no log-prob; give {_LEAST_NOISE} or more, or logprobs=False"
        )
    if request.logprobs and request.sde_type == "cps" and high == request.num_inference_steps:
        raise invalid(name, f"cps adds no noise at the last step, so has no log-prob; end the window before {high - 1}")


def _check_latents(request: pb.Request, shape: tuple[int, int]) -> None:
    latents, outputs = finite_floats("latents", request.latents), request.num_outputs_per_prompt
    if latents.shape not in ((1, *shape), (outputs, *shape)):
        raise invalid(
            "latents",
            f"has shape {list(latents.shape)}; {outputs} output(s) of {request.width}×{request.height} "
            f"take packed latents of [{outputs} or 1, {shape[0]}, {shape[1]}]",
        )
    if request.share_initial_noise and not (latents == latents[:1]).all():
        raise invalid("share_initial_noise", "the outputs' latents differ; give one set of latents, or leave this out")
    request.latents.CopyFrom(tensors.encode(latents.astype(np.float32, copy=False)))


def _check_result_size(method: str, request: pb.Request, latent_bytes: int, limits: Limits) -> None:
    picture, states = 3 * request.height * request.width, stop_step(request) - request.start_step + 1
    steps = len(window(request))
    each = {
        "pixels": picture,
        "latents": latent_bytes,
        "all_latents": latent_bytes * (steps + 1),
        "all_next_latents": latent_bytes * steps,
        "trajectory_latents": latent_bytes * states,
        "trajectory_decoded": picture * states,
    }
    sizes = {name: each.get(name, 0) * request.num_outputs_per_prompt for name in wanted(request, method)}
    if (total := sum(sizes.values())) > limits.max_result_bytes:
        largest = max(sizes, key=lambda name: sizes[name])
        raise invalid(
            f"return_{largest}" if largest.startswith("trajectory") else "num_outputs_per_prompt",
            f"the result would be {total} bytes, most of it {largest}, over the limit of {limits.max_result_bytes}; "
            "ask for fewer outputs or steps, or raise --max-result-bytes",
        )
