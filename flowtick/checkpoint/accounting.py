"""A checkpoint's tensors against a model's: none is missing, and none is left unused in silence."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from flowtick.errors import Error, invalid, quote
from flowtick.service.logs import log

# What fp8 converters, GPTQ, AWQ, bitsandbytes, quanto and nunchaku store beside a weight, or in its place.
_QUANTISED = re.compile(
    r"(^|\.)(weight_scale\w*|scale_weight|input_scale|scale_input|scaled_fp8|comfy_quant|qweight|wscales|SCB"
    r"|weight\.(absmax|_scale|_data))$"
)
_BLOCK = re.compile(r"(.*?\.)\d+\.")
PLAIN_WEIGHTS = "give the weights in bfloat16, float16 or float32, without scales"


def quantised(names: Iterable[str]) -> str | None:
    """The first tensor which shows that its neighbours are not the weights themselves."""
    return min(filter(_QUANTISED.search, names), default=None)


def quantised_error(where: object, evidence: str) -> Error:
    return invalid("model", f"{where} is quantised ({evidence}), which is not supported; {PLAIN_WEIGHTS}")


def compare(
    where: object,
    expected: Mapping[str, Sequence[int] | None],
    found: Mapping[str, Sequence[int]],
    allow_spare: bool = False,
) -> None:
    """Refuse tensors that are not the model's. An expected shape of None fits any."""
    misshapen = [
        (name, found[name], shape)
        for name, shape in expected.items()
        if name in found and shape is not None and tuple(shape) != tuple(found[name])
    ]
    judge(where, expected, expected.keys() - found.keys(), found.keys() - expected.keys(), misshapen, allow_spare)


def judge(
    where: object,
    used: Collection[str],
    missing: Collection[str],
    unused: Collection[str],
    misshapen: Collection[tuple[str, Sequence[int], Sequence[int]]],
    allow_spare: bool,
) -> None:
    """`misshapen` holds names, with the shapes found and expected.

    With `allow_spare`, a whole head or tower that the model never runs earns a warning in place of a refusal.
    """
    if scale := quantised(unused):
        raise quantised_error(where, f"it holds {quote(scale)}")
    if missing and unused:
        problem = f"lacks {min(missing)}, and holds {quote(min(unused))}, which fits nothing"
        raise invalid("model", f"{where} {problem}; give this part under the names that save_pretrained writes")
    if missing:
        raise invalid("model", f"{where} lacks {min(missing)}; give the whole of this part")
    if misshapen:
        name, found, expected = min(misshapen)
        problem = f"holds {name} as {list(found)}, where its config calls for {list(expected)}"
        raise invalid("model", f"{where} {problem}; give the config.json that was saved with these weights")
    if not unused:
        return
    if stray := _within_layers(unused, used) if allow_spare else unused:
        remedy = "merge any adapter into the weights, and give the config.json that was saved with them"
        raise invalid("model", f"{where} holds {quote(min(stray))}, which its config leaves unused; {remedy}")
    log("warning", "tensors of a checkpoint are not used", part=str(where), count=len(unused), first=min(unused))


def _within_layers(unused: Collection[str], used: Collection[str]) -> list[str]:
    """Those of a layer in use, of a list of blocks in use, or of a layer beside such a list, such as a final norm."""
    layers = {name.removesuffix("weight") for name in used if name.endswith(".weight")}
    block_lists = {block[1] for block in map(_BLOCK.match, used) if block}
    trunks = {_parent(blocks.removesuffix(".")) for blocks in block_lists} - {""}
    inside = (*layers, *block_lists)
    return [name for name in unused if name.startswith(inside) or _parent(_parent(name)) in trunks]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
