"""The one place that chooses the code for a checkpoint, for a result, or for a trainer's model."""

import importlib
import importlib.metadata
import os
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from flowtick.checkpoint import ENTRY_POINTS, Checkpoint, parts
from flowtick.errors import invalid, quote
from flowtick.models.base import FlowModel
from flowtick.nn.architecture import Architecture
from flowtick.pipeline import DenoiserHalf

# By the `_class_name` of a checkpoint's model_index.json, or else the `model_type` of its config.json.
FAMILIES = {
    "QwenImagePipeline": "qwen_image:QwenImage",
    "QwenImageEditPipeline": "qwen_image.edit:QwenImageEdit",
    "QwenImageEditPlusPipeline": "qwen_image.edit:QwenImageEditPlus",
    "QwenImageLayeredPipeline": "qwen_image.layered:QwenImageLayered",
    "QwenImage21Pipeline": "qwen_image_21:QwenImage21",
    "StableDiffusion3Pipeline": "sd3:StableDiffusion3",
    "FluxPipeline": "flux:Flux",
    "FluxKontextPipeline": "flux.kontext:FluxKontext",
    "Flux2KleinPipeline": "flux2_klein:Flux2Klein",
    "Flux2Pipeline": "flux2:Flux2",
    "Krea2Pipeline": "krea2:Krea2",
    "WanPipeline": "wan:Wan",
    "WanImageToVideoPipeline": "wan:WanImageToVideo",
    "ZImagePipeline": "z_image:ZImage",
    "LTX2Pipeline": "ltx2:Ltx2",
    "LTX2ImageToVideoPipeline": "ltx2:Ltx2ImageToVideo",
    "sensenova_u1": "sensenova.family:SenseNova",
    "neo_chat": "sensenova.family:SenseNova",
}


def for_checkpoint(
    checkpoint: Checkpoint, pipeline: str | None = None
) -> type[FlowModel] | type[DenoiserHalf[Any]] | None:
    """What `--pipeline` names; or else an installed package's class for the checkpoint; or else our own family.

    None if the checkpoint is left to its own library: a language model, or a diffusers pipeline that runs whole.
    """
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS)
    if pipeline is not None:
        return _users_own(pipeline, installed)
    if _kind(checkpoint) in installed.names:
        return _users_own(_kind(checkpoint), installed)
    return built_in(checkpoint)


def family_of(checkpoint: Checkpoint) -> type[FlowModel] | None:
    """Our family for the checkpoint's class, whether or not the sampler can serve this checkpoint."""
    kind = _kind(checkpoint)
    return _imported(FAMILIES[kind]) if kind in FAMILIES else None


def built_in(checkpoint: Checkpoint) -> type[FlowModel] | None:
    family = family_of(checkpoint)
    if family is None:
        return None
    # With quantised layers, or a scheduler of another kind, the stock pipeline can still run whole.
    if any(checkpoint.part_config(name).get("quantization_config") for name in parts.listed(checkpoint)):
        return None
    return None if family(checkpoint).euler_config() is None else family


def for_result(pipeline: str) -> type[FlowModel] | None:
    """The family that a result names. A user's own is found once it is imported: a result's word imports nothing."""
    named = [family for family in _families() if family.pipeline == pipeline]
    return named[-1] if named else None


def architecture_of(model: Any) -> type[Architecture] | None:
    """Our forward pass for a model's class, where no result names its family. Binding checks that it fits the model."""
    names = {kind.__name__ for kind in type(model).__mro__}
    architectures = [_imported(name).architecture for name in FAMILIES.values()]
    return next((one for one in architectures if one and one.model_class in names), None)


def _families() -> list[type[FlowModel]]:
    for name in FAMILIES.values():
        _imported(name)
    return list(_descendants(FlowModel))


def _descendants(family: Any) -> Iterator[type[FlowModel]]:
    for child in family.__subclasses__():
        yield child
        yield from _descendants(child)


def _imported(name: str) -> type[FlowModel]:
    module, _, family = name.partition(":")
    return getattr(importlib.import_module(f"flowtick.models.{module}"), family)


def _kind(checkpoint: Checkpoint) -> str:
    kind = checkpoint.config("model_index.json").get("_class_name")
    kind = kind or checkpoint.config("config.json").get("model_type")
    if kind is None:
        raise invalid("model", f"{checkpoint.path} holds no model_index.json or config.json; give a model's own folder")
    return str(kind)


def users_code(flag: str, name: str, remedy: str) -> Any:
    """What `module:attribute` names, in an installed package or in the current folder."""
    sys.path.append(os.getcwd())  # last, so that a user's folders hide none of our packages
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise invalid(flag, f"{quote(name)} cannot be loaded ({error}); {remedy}") from None


def _users_own(name: str, installed: importlib.metadata.EntryPoints) -> type[FlowModel] | type[DenoiserHalf[Any]]:
    remedy = f"give module:Class, or the name of an entry point in {ENTRY_POINTS}"
    own = users_code("pipeline", installed[name].value if name in installed.names else name, remedy)
    if not (isinstance(own, type) and issubclass(own, DenoiserHalf | FlowModel)):
        bases = "flowtick.models.FlowModel or of flowtick.pipeline.DenoiserHalf"
        raise invalid("pipeline", f"{quote(name)} must be a subclass of {bases}")
    return own
