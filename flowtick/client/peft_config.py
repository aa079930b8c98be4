"""What peft's config says of an adapter: whether it can be applied, and each layer's scaling."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from flowtick import v1 as pb
from flowtick.client.request import real
from flowtick.errors import invalid, quote
from flowtick.protocol import adapter_keys

# Ways to begin training that leave the base weights as they are.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Options that change what an adapted layer computes, or which layers there are.
_OTHER_ARITHMETIC = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "target_parameters"),
)
_MERGE = "merge it with peft's merge_and_unload(), and send the result with update_weights"


def require_plain_lora(config: Mapping[str, Any]) -> None:
    """A PiSSA adapter's tensors look like any LoRA's: only its config tells."""
    kind = config.get("peft_type") or "LORA"
    if str(kind).upper() != "LORA":
        raise invalid("weights", f"are of the kind {quote(kind)}, which cannot be applied; {_MERGE}")
    start = config.get("init_lora_weights")
    if start is not None and str(start).lower() not in _PLAIN_STARTS:
        problem = f"were trained with init_lora_weights={quote(start)}, on base weights that it changed"
        convert = "convert them to a plain LoRA with peft's save_pretrained(path_initial_model_for_weight_conversion=…)"
        raise invalid("weights", f"{problem}; {_MERGE if start == 'loftq' else convert}")
    for option in _OTHER_ARITHMETIC:
        if config.get(option):
            raise invalid("weights", f"were trained with {option}, which cannot be applied; {_MERGE}")


def allows_ranks(config: Mapping[str, Any], ranks: Iterable[int]) -> bool:
    """Whether a LoRA of these ranks can have been saved with this config."""
    if "r" not in config or str(config.get("peft_type", "LORA")).upper() != "LORA":
        return True
    patterns = config.get("rank_pattern")
    allowed = [config["r"], *(patterns.values() if isinstance(patterns, Mapping) else ())]
    return all(rank in allowed for rank in ranks)


def copy_alphas(config: Mapping[str, Any], layers: Iterable[str], lora: pb.LoraConfig) -> None:
    """Give each layer in `lora` the alpha that peft gave it."""
    if config.get("lora_alpha") is not None:
        lora.alpha = real("alpha", config["lora_alpha"])
    plain = []
    for layer in layers:
        name = re.sub(r"^(base_model\.model\.|transformer\.)+", "", layer)
        alpha = _by_pattern(config, "alpha_pattern", layer)
        if alpha is None:
            plain.append(name)
        else:
            lora.alpha_pattern[name] = alpha
    # A LoraConfig's patterns match the end of a name, so "proj_out" would reach "blocks.0.proj_out" too.
    endings = tuple(f".{name}" for name in lora.alpha_pattern)
    for name in plain:
        if name.endswith(endings) and lora.HasField("alpha"):
            lora.alpha_pattern[name] = lora.alpha


def lokr_scaling(config: Mapping[str, Any], layer: str, alpha: float | None) -> float:
    """Unlike LyCORIS, peft scales a LoKr by alpha / r even where no tensor has that rank."""
    if alpha is None:
        alpha = _by_pattern(config, "alpha_pattern", layer)
    if alpha is None:
        alpha = real("alpha", config.get("alpha"))
    rank = _by_pattern(config, "rank_pattern", layer) or real("weights", config.get("r"))
    if rank <= 0:
        raise invalid("weights", f"the adapter's config has r={rank:g}; give the config that was saved with it")
    return alpha / rank


def _by_pattern(config: Mapping[str, Any], option: str, layer: str) -> float | None:
    """peft reads each key as a regular expression for the end of a layer's name, and takes the first that fits."""
    patterns = config.get(option) or {}
    if not isinstance(patterns, Mapping):
        raise invalid("weights", f"the adapter's {option} is not a JSON object; save it again")
    names = adapter_keys.readings(layer) if patterns else []
    for pattern, value in patterns.items():
        try:
            expression = re.compile(rf"(.*\.)?({pattern})$")
        except re.error as error:
            raise invalid(
                "weights", f"{quote(pattern)} in its {option} is malformed ({error}); save it again"
            ) from None
        if any(map(expression.match, names)):
            return real("alpha", value)
    return None
