"""The encoder stage of any described family."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch

from encoder_svc.source import Source
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement
from flowtick.media import sizing
from flowtick.models import FlowModel, building, registry
from flowtick.models.base import Caption
from flowtick.pipeline import DenoiserHalf, EncoderHalf, Job
from flowtick.protocol.parameters import IMAGE, SOURCE, wants_caption

# For each pixel of an image at the size that the model reads: the image, its arrays, and its copies in floats.
_SCALED_BYTES = 40
# A VAE's encoder holds so many times the output of its first layer. A causal one pads each input with earlier frames.
_VAE_COPIES = 6
_CAUSAL_VAE_COPIES = 14


class _Images(NamedTuple):
    """Cached apart from the prompts, so that a new prompt for the same images runs no VAE."""

    images: Sequence[Any]


def load(checkpoint: Checkpoint, pipeline: str | None, placement: Placement) -> EncoderHalf[Any] | None:
    """None for a pipeline that has no encoder stage."""
    chosen = registry.for_checkpoint(checkpoint, pipeline)
    if chosen is not None and issubclass(chosen, DenoiserHalf):
        if chosen.encoder:
            return chosen.encoder(checkpoint, placement)
        chosen = registry.built_in(checkpoint) if chosen.uses_family_encoder else None
    return None if chosen is None else FamilyEncoder(checkpoint, placement, chosen)


class FamilyEncoder(EncoderHalf[Any]):
    constant_weights = True

    def __init__(self, checkpoint: Checkpoint, placement: Placement, family: type[FlowModel]) -> None:
        super().__init__(checkpoint, placement)
        self.model = family(checkpoint)
        self._described = self.model.describe()
        self._rule = self._described.input_images
        self._encodes_images = family.encode_images is not FlowModel.encode_images
        names = dict.fromkeys([*self.model.encoder_parts, *(["vae"] if self._rule.redraws else [])])
        if placement.offload and not family.served_by:  # whose denoiser refuses the flag
            building.load_offloaded(self.model, names, placement)
        else:
            self.model.load(names, placement)
        # Here, so that `sleep` finds them.
        self.modules = torch.nn.ModuleList(
            part for part in self.model.parts.values() if isinstance(part, torch.nn.Module)
        )
        request = pb.Request(prompt="an image", max_sequence_length=self._described.defaults.max_sequence_length)
        self.encode(self.prompts(Job(request), [])[""])  # which warms it up

    def for_another_thread(self) -> Self:
        twin = copy.copy(self)
        twin.model = copy.copy(self.model)
        twin.model.parts = dict(self.model.parts)
        for name, part in self.model.parts.items():
            if not isinstance(part, torch.nn.Module):
                twin.model.parts[name] = copy.deepcopy(part)
        return twin

    def image_memory(self, job: Job) -> tuple[int, int]:
        request = job.request
        pixels = request.height * request.width if self._rule.redraws else sizing.area(self._rule, request)
        decoded = super().image_memory(job)[0] + _SCALED_BYTES * pixels * len(request.image)
        if self.placement.cuda or "vae" not in self.model.parts:
            return decoded, 0
        return decoded, pixels * _vae_bytes_per_pixel(self.model.parts["vae"])

    def caption(self, job: Job) -> Iterator[Caption] | None:
        if not (self._rule.captions and wants_caption(job.request)):
            return None
        return self.model.caption(self.model.read_images(job.request, []), job.request, self.placement.device)

    def prompts(self, job: Job, warnings: list[str]) -> dict[str, Any]:
        images = self.model.read_images(job.request, warnings)
        sides = self.model.prompts(job.request, images, warnings)
        prompts = {prefix: self.model.tokenize(prompt) for prefix, prompt in sides.items()}
        if images and self._encodes_images:
            prompts[IMAGE] = _Images(images)
        if self._rule.redraws and job.request.image:
            prompts[SOURCE] = Source.of(job.request, self._described.size_multiple, warnings)
        return prompts

    def encode(self, prompt: Any) -> dict[str, torch.Tensor]:
        if isinstance(prompt, Source):
            return prompt.encode(self.model, self.placement.device)
        if isinstance(prompt, _Images):
            return self.model.encode_images(prompt.images, self.placement.device)
        return self.model.encode(prompt, self.placement.device)


def _vae_bytes_per_pixel(vae: torch.nn.Module) -> int:
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
            copies = _CAUSAL_VAE_COPIES if isinstance(layer, torch.nn.Conv3d) else _VAE_COPIES
            return copies * layer.out_channels * layer.weight.element_size()
    return 0
