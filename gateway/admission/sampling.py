"""What is to be generated: seeds, size, schedule and latents."""

import math
import secrets

import numpy as np

from flowtick import v1 as pb
from flowtick.errors import invalid
from flowtick.media import lossy, mp4
from flowtick.options import Limits
from flowtick.protocol import parameters, tensors
from flowtick.protocol.parameters import (
    FILE_TYPES,
    NEGATIVE,
    OUTPUTS,
    given,
    latent_shape,
    start_step,
    stop_step,
    wanted,
)
from gateway.admission import window
from gateway.admission.prompts import finite_floats


def infer_counts(request: pb.Request, limits: Limits) -> None:
    """Lists give their own lengths, which must not contradict a count that was set."""
    for name, count in (("sigmas", "num_inference_steps"), ("seeds", "num_outputs_per_prompt")):
        if not (length := len(getattr(request, name))):
            continue
        if count in given(request) and getattr(request, count) != length:
            raise invalid(name, f"holds {length} values, but {count} is {getattr(request, count)}; make them agree")
        setattr(request, count, length)
    leaves = window.leaves(request, limits)
    if request.HasField("num_outputs_per_prompt"):
        return
    shape = request.latents.shape
    if len(shape) >= 3 and 1 < shape[0] < 2**31:
        request.num_outputs_per_prompt = shape[0]
    elif request.sde_branches or len(shape) >= 3:
        request.num_outputs_per_prompt = leaves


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
    check_size(request, capabilities, limits)
    check_schedule(request)
    if method == "rollout":
        if request.solver == "unipc":
            raise invalid("solver", 'unipc corrects the states that a log-prob is of; use "euler" or "dpm2"')
        window.check(request)
    shape = latent_shape(capabilities, request)
    if request.HasField("latents"):
        _check_latents(request, shape)
    elif request.start_step:
        raise invalid("start_step", "resumes a run; give the `latents` that it stopped with")
    if (
        request.HasField("latents")
        and "audio_latents" in capabilities.parameters
        and not request.HasField("audio_latents")
    ):
        raise invalid("audio_latents", "is missing; a state has the sound's latents too, so give both or neither")
    check_audio_latents(request, capabilities)
    check_result_size(method, request, capabilities, limits)


def check_audio_latents(request: pb.Request, capabilities: pb.Capabilities) -> None:
    if not request.HasField("audio_latents"):
        return
    if not request.HasField("latents"):
        raise invalid("latents", "is missing beside audio_latents; a state has both, so give both or neither")
    latents = finite_floats("audio_latents", request.audio_latents)
    shape = request.latents.shape[0], *parameters.audio_shape(capabilities, request)
    if latents.shape != shape:
        clip = f"{request.num_frames} frames at {request.fps} a second"
        raise invalid(
            "audio_latents", f"has shape {list(latents.shape)}; beside these latents, {clip} take {list(shape)}"
        )
    _check_shared(request, latents)
    request.audio_latents.CopyFrom(tensors.encode(latents.astype(np.float32, copy=False)))


def check_seeds(asked: pb.Request) -> None:
    if len({seed % 2**32 for seed in asked.seeds}) < len(set(asked.seeds)):
        problem = "two differ only above their low 32 bits, which are all that torch reads, and would give one image"
        raise invalid("seeds", f"{problem}; give seeds below {2**32}")


def idle_settings(method: str, asked: pb.Request, request: pb.Request, guided: bool) -> list[str]:
    """Warnings of what was asked for and makes no difference."""
    warnings = []
    if asked.HasField("tail_steps") and window.idle_tail(request):
        warnings.append("tail_steps has no effect: no more steps than that follow the window")
    if asked.metadata and request.output_type not in FILE_TYPES:
        warnings.append(f"metadata has no effect on output_type={request.output_type}; ask for a file, such as png")
    unmade = set(OUTPUTS) - wanted(request, method)
    if absent := [name for name in asked.outputs if name in unmade or (name.startswith(NEGATIVE) and not guided)]:
        warnings.append(f"outputs names {', '.join(absent)}, which this request does not make")
    return warnings


def check_size(request: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> None:
    side = capabilities.size_multiple or 1
    for name in ("height", "width"):
        if rest := (value := getattr(request, name)) % side:
            near = " or ".join(str(size) for size in (value - rest, value - rest + side) if size)
            raise invalid(name, f"{value} is not a multiple of {side}; use {near}")
        if capabilities.max_side and value > capabilities.max_side:
            raise invalid(name, f"{value} is beyond this model's positions; give at most {capabilities.max_side}")
    if request.height * request.width > limits.max_pixels:
        raise invalid(
            "height" if request.height >= request.width else "width",
            f"{request.width}×{request.height} is over {limits.max_pixels} pixels; ask for less, or raise --max-pixels",
        )
    if capabilities.HasField("frames"):
        _check_frames(request, capabilities.frames, limits)
    if capabilities.HasField("audio") and not parameters.audio_shape(capabilities, request)[1]:
        problem = f"{request.num_frames} frame(s) at {request.fps} a second are too short to have a sound"
        raise invalid("num_frames", f"{problem}; give more frames, or a lower fps")
    lossy.check_size(request.output_type, request.height, request.width)
    if request.output_type == "mp4":
        mp4.check_size(request.height, request.width)


def _check_frames(request: pb.Request, rule: pb.Frames, limits: Limits) -> None:
    count = getattr(request, rule.count)
    if rest := (count - 1) % rule.stride:
        near = f"use {count - rest} or {count - rest + rule.stride}"
        raise invalid(rule.count, f"{count} is not one more than a multiple of {rule.stride}; {near}")
    if count * request.height * request.width > limits.max_clip_pixels:
        problem = f"{count} images of {request.width}×{request.height} are over {limits.max_clip_pixels} pixels"
        raise invalid(rule.count, f"{problem}; ask for less, or raise --max-clip-pixels")


def check_schedule(request: pb.Request) -> None:
    if request.sigmas:
        if not all(0 < sigma <= 1 for sigma in request.sigmas):
            raise invalid("sigmas", "must each be above 0 and at most 1; the final 0 is added for you")
        if not (np.diff(np.array([*request.sigmas, 0], np.float32)) < 0).all():
            raise invalid("sigmas", "must fall at every step, in fp32; sort them and remove repeats")
    steps = request.num_inference_steps
    stop = stop_step(request)
    if stop > steps:
        raise invalid("stop_step", f"{stop} is past the schedule; give at most num_inference_steps, {steps}")
    if request.start_step and request.start_step >= stop:
        raise invalid("start_step", f"{request.start_step} leaves no step to run; give less than {stop}")
    skipped = parameters.skipped_steps(request)
    if request.HasField("start_step") and request.start_step < skipped:
        raise invalid("start_step", f"strength leaves out the steps before {skipped}; give at least that")
    if skipped and skipped >= stop:
        raise invalid("stop_step", f"strength leaves out the steps before {skipped}; give more than that")
    if stop < steps and parameters.AUDIO in request.outputs:
        raise invalid("outputs", "names audio, which stop_step leaves as noise; leave it out")
    if stop < steps and "pixels" in request.outputs:
        remedy = "leave it out, or give return_trajectory_decoded=True to see the noisy states"
        raise invalid("outputs", f"names pixels, which stop_step leaves as noise; {remedy}")
    if stop < steps and request.solver == "unipc":
        problem = "unipc, this model's default solver, makes latents that no request can resume from"
        raise invalid("stop_step", f'{problem}; give both requests solver="euler"')
    if request.start_step and request.solver in ("dpm2", "unipc"):
        problem = f"{request.solver} needs the step before, so two requests would not equal one whole run"
        raise invalid("start_step", f'{problem}; give both solver="euler"')


def _check_latents(request: pb.Request, shape: tuple[int, ...]) -> None:
    latents = finite_floats("latents", request.latents)
    outputs = request.num_outputs_per_prompt
    if latents.shape not in ((1, *shape), (outputs, *shape)):
        raise invalid(
            "latents",
            f"has shape {list(latents.shape)}; {outputs} output(s) of {request.width}×{request.height} "
            f"take latents of [{outputs} or 1, {', '.join(map(str, shape))}]",
        )
    _check_shared(request, latents)
    request.latents.CopyFrom(tensors.encode(latents.astype(np.float32, copy=False)))


def _check_shared(request: pb.Request, latents: np.ndarray) -> None:
    if request.share_initial_noise and not (latents == latents[:1]).all():
        raise invalid("share_initial_noise", "the outputs' latents differ; give one set of latents, or leave this out")
    if request.sde_branches and len(latents) > 1:
        roots = latents.reshape(-1, math.prod(request.sde_branches), *latents.shape[1:])
        if not (roots == roots[:, :1]).all():
            raise invalid("sde_branches", "the latents of one root's leaves differ; repeat each root's for its leaves")


def check_result_size(method: str, request: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> None:
    latent_bytes = 4 * (
        math.prod(latent_shape(capabilities, request)) + math.prod(parameters.audio_shape(capabilities, request))
    )
    image_bytes = math.prod(parameters.pixel_shape(capabilities, request))
    states = stop_step(request) - start_step(request) + 1
    steps = len(parameters.window(request))
    each = {
        "pixels": image_bytes,
        "latents": latent_bytes,
        "all_latents": latent_bytes * (steps + 1),
        "all_next_latents": latent_bytes * steps,
        "all_means": latent_bytes * steps,
        "all_velocities": latent_bytes * steps,
        "trajectory_latents": latent_bytes * states,
        "trajectory_decoded": image_bytes * states,
    }
    sizes = {name: each.get(name, 0) * request.num_outputs_per_prompt for name in wanted(request, method)}
    if parameters.wants_audio(capabilities, request, method):
        sizes[parameters.AUDIO] = parameters.audio_bytes(capabilities, request) * request.num_outputs_per_prompt
    if (total := sum(sizes.values())) > limits.max_result_bytes:
        largest = max(sizes, key=lambda name: sizes[name])
        raise invalid(
            f"return_{largest}" if largest.startswith("trajectory") else "num_outputs_per_prompt",
            f"the result would be {total} bytes, most of it {largest}, over the limit of {limits.max_result_bytes}; "
            "ask for fewer outputs or steps, or raise --max-result-bytes",
        )
