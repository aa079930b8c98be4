"""The components that a checkpoint's model_index.json lists, each loaded by its own library."""

import importlib
from typing import Any

from flowtick.checkpoint import Checkpoint
from flowtick.device import Placement
from flowtick.errors import invalid, quote


def present(checkpoint: Checkpoint, name: str) -> bool:
    entry = checkpoint.config("model_index.json").get(name)
    return isinstance(entry, list) and entry[0] is not None


def has_weights(checkpoint: Checkpoint, name: str) -> bool:
    return (checkpoint.path / name / "config.json").exists()


def class_of(checkpoint: Checkpoint, name: str) -> Any:
    if not present(checkpoint, name):
        raise invalid("model", f"its model_index.json lists no {name}; give the whole checkpoint")
    library, class_name = checkpoint.config("model_index.json")[name]
    if library not in ("diffusers", "transformers") or any((checkpoint.path / name).glob("*.py")):
        raise invalid("model", f"{name} needs the checkpoint's own code, which is never run; use --pipeline")
    module = importlib.import_module(library)
    module.logging.disable_progress_bar()  # it would break up the log's lines
    if not hasattr(module, class_name):
        raise invalid("model", f"{library} has no {quote(class_name)}, which {name} needs; upgrade it")
    return getattr(module, class_name)


def load(checkpoint: Checkpoint, name: str, placement: Placement) -> Any:
    kind, folder = class_of(checkpoint, name), checkpoint.path / name
    if not has_weights(checkpoint, name):
        return kind.from_pretrained(folder)
    module, found = kind.from_pretrained(folder, dtype=placement.dtype, use_safetensors=True, output_loading_info=True)
    if missing := sorted(found["missing_keys"]):
        raise invalid("model", f"its {name} lacks the tensor {missing[0]}; give a checkpoint in diffusers' layout")
    return module.requires_grad_(False).to(placement.device)
