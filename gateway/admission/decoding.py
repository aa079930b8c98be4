"""A request for the VAE alone."""

import math

import numpy as np

from flowtick import v1 as pb
from flowtick.errors import invalid
from flowtick.options import Limits
from flowtick.protocol import parameters, tensors
from gateway.admission import defaults, fields, sampling
from gateway.admission.prompts import finite_floats


def check(request: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> None:
    """The latents give the number of outputs, and of their frames."""
    for name in ("latents", "height", "width"):
        if name not in parameters.given(request):
            raise invalid(name, "is missing; give a result's latents, with the height and width in its parameters")
    if request.output_type == "latent":
        raise invalid("output_type", "decode makes pixels of latents; ask for pil, np or a kind of file")
    latents = finite_floats("latents", request.latents)
    if capabilities.HasField("frames") and capabilities.frames.count not in parameters.given(request):
        setattr(request, capabilities.frames.count, _frames(request, capabilities, latents))
    defaults.fill("decode", request, capabilities)
    fields.check_ranges(request, capabilities, limits)
    sampling.check_size(request, capabilities, limits)
    shape = parameters.latent_shape(capabilities, request)
    if latents.shape[1:] != shape or not latents.size:
        fitting = f"{request.width}×{request.height} takes [outputs, {', '.join(map(str, shape))}]"
        raise invalid("latents", f"has shape {list(latents.shape)}; {fitting}")
    if len(latents) > limits.max_outputs:
        remedy = f"send at most {limits.max_outputs} at a time, or raise --max-outputs"
        raise invalid("latents", f"holds {len(latents)} samples; {remedy}")
    request.num_outputs_per_prompt = len(latents)
    request.latents.CopyFrom(tensors.encode(latents.astype(np.float32, copy=False)))
    sampling.check_audio_latents(request, capabilities)
    sampling.check_result_size("decode", request, capabilities, limits)


def _frames(request: pb.Request, capabilities: pb.Capabilities, latents: np.ndarray) -> int:
    rule = capabilities.frames
    stride = capabilities.latent_stride or capabilities.size_multiple
    each = capabilities.latent_channels * (request.height // stride) * (request.width // stride)
    held = math.prod(latents.shape[1:]) // max(each, 1)
    return max(held - rule.hidden - 1, 0) * rule.stride + 1
