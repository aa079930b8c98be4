"""What an uploaded tensor's name says: its transformer, its layer, and its role in that layer's update."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from flowtick import v1 as pb
from flowtick.errors import invalid, quote

FIRST = "transformer"
SECOND = "transformer_2"

# FSDP, activation checkpointing, torch.compile and peft insert these anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|base_layer)\.")
_PREFIX = re.compile(
    r"(base_model\.model|module|transformer(_1|_2)?|(model\.)?diffusion_model|(pipe\.)?dit)\."
    r"|lora_unet__?|lora_transformer_|lycoris_"
)
# diffusers starts the keys of any one transformer with "transformer.", so that prefix names neither.
_OWNERS = {"transformer_1.": FIRST, "transformer_2.": SECOND}
# peft's own state_dict() holds the adapter's name.
_ADAPTER = r"(\.[^.]+)?"
_ENDINGS = {
    "down": rf"lora[_.](A|down){_ADAPTER}\.weight|lora_A|(lora_linear_layer\.)?down\.weight",
    "up": rf"lora[_.](B|up){_ADAPTER}\.weight|lora_B|(lora_linear_layer\.)?up\.weight",
    "up_bias": rf"lora_B{_ADAPTER}\.bias",
    "alpha": "alpha",
    "scaling": "scaling",
    "w1": rf"lokr_w1{_ADAPTER}",
    "w1_a": rf"lokr_w1_a{_ADAPTER}",
    "w1_b": rf"lokr_w1_b{_ADAPTER}",
    "w2": rf"lokr_w2{_ADAPTER}",
    "w2_a": rf"lokr_w2_a{_ADAPTER}",
    "w2_b": rf"lokr_w2_b{_ADAPTER}",
    "diff": r"diff|w_norm",
    "diff_b": r"diff_b|b_norm|bias\.diff",
    "diff_m": "diff_m",
    # After a parameter's whole name: its new value.
    "trained": "trained",
}
_ENDING = re.compile(r"\.(?:" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ENDINGS.items()) + r")\Z")


class Key(NamedTuple):
    # With the prefixes that it came with.
    layer: str
    # One of `_ENDINGS`.
    role: str


def parse(key: str) -> Key | None:
    """The layer and the role of an adapter's tensor, or None for any other tensor."""
    ending = _ENDING.search(key)
    if ending is None:
        return None
    assert ending.lastgroup
    return Key(key[: ending.start()], ending.lastgroup)


def readings(name: str) -> list[str]:
    """The name with none, one and so on of its prefixes removed, since a model's own layer may be named like one."""
    name = _WRAPPERS.sub("", name)
    found = [name]
    # No trainer nests deeper, and a name of nothing but prefixes must not take quadratic time.
    for _ in range(8):
        prefix = _PREFIX.match(name)
        if prefix is None:
            break
        name = name[prefix.end() :]
        found.append(name)
    return found


def own_name(name: str) -> str:
    """The name without what trainers wrap round a model."""
    return readings(name)[-1]


def flattened(name: str) -> str:
    """The name as kohya and LyCORIS write it."""
    return name.replace(".", "_")


def owner(name: str) -> str | None:
    """The transformer that the name's prefixes say it belongs to."""
    for reading in readings(name):
        for prefix, transformer in _OWNERS.items():
            if reading.startswith(prefix):
                return transformer
    return None


def has_two(capabilities: pb.Capabilities) -> bool:
    """Whether the served model has a second transformer."""
    return any(name.startswith(f"{SECOND}.") for name in capabilities.numerics.structure)


def check_transformer(transformer: object, keys: Iterable[str]) -> None:
    """Refuse a choice of transformer that is none, or that the keys contradict."""
    if transformer not in (FIRST, SECOND):
        remedy = f'give "{FIRST}" for the high-noise one, or "{SECOND}" for the low-noise one'
        raise invalid("transformer", f"no transformer is named {quote(transformer)}; {remedy}")
    for key in keys:
        if owner(key) not in (None, transformer):
            raise invalid("transformer", f"is {transformer}, but {quote(key)} belongs to {owner(key)}; leave it out")
