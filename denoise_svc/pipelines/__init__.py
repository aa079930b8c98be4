"""The denoiser's pipelines that are more than a family under the sampler. Each module offers one as `Pipeline`."""

import importlib
from typing import Any

from denoise_svc.sampler import Sampler
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.models import registry
from flowtick.options import DenoiserOptions
from flowtick.pipeline import DenoiserHalf


def load(
    checkpoint: Checkpoint, pipeline: str | None, placement: Placement, options: DenoiserOptions
) -> DenoiserHalf[Any]:
    chosen = registry.for_checkpoint(checkpoint, pipeline)
    if not _runs_transformers(chosen):
        _refuse_layouts(placement, options)
    if options.quantization and (
        chosen is None or (issubclass(chosen, DenoiserHalf) and not issubclass(chosen, Sampler))
    ):
        raise invalid("quantization", "is for the families that make rollouts, and this model is none; leave it out")
    if chosen is None:
        whole = "diffusers_adapter" if checkpoint.config("model_index.json") else "causal_lm"
        return _own(whole)(checkpoint, placement, options)
    if issubclass(chosen, DenoiserHalf):
        return chosen(checkpoint, placement, options)
    sampler = _own(chosen.served_by) if chosen.served_by else Sampler
    return sampler(checkpoint, placement, options, chosen)


def _runs_transformers(chosen: Any) -> bool:
    """Whether it is a family on diffusers' modules, under our sampler."""
    if chosen is None:
        return False
    return issubclass(chosen, Sampler) if issubclass(chosen, DenoiserHalf) else not chosen.served_by


def _refuse_layouts(placement: Placement, options: DenoiserOptions) -> None:
    flags = {"sequence_parallel": options.sequence_parallel > 1, "cfg_parallel": options.cfg_parallel}
    for name, given in (flags | {"offload": placement.offload, "patch": bool(options.patch)}).items():
        if given:
            raise invalid(name, "is for the families on diffusers' transformers, and this model is none; leave it out")


def _own(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}").Pipeline
