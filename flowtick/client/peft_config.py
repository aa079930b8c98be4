"""What an adapter's config may ask for. A PiSSA adapter's tensors look like any LoRA's: only its config tells."""

from collections.abc import Mapping
from typing import Any

from flowtick.errors import invalid, quote

# Ways to begin training that leave the base weights as they are.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Options that change what an adapted layer computes, or which layers there are.
_OTHER_ARITHMETIC = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("layer_replication", "target_parameters"),
)
_MERGE = "merge it with peft's merge_and_unload(), and send the result with update_weights"


def require_plain_lora(config: Mapping[str, Any]) -> None:
    kind = config.get("peft_type") or "LORA"
    if str(kind).upper() != "LORA":
        raise invalid("weights", f"are of the kind {quote(kind)}, and only plain LoRAs are served; {_MERGE}")
    start = config.get("init_lora_weights")
    if start is not None and str(start).lower() not in _PLAIN_STARTS:
        problem = f"were trained with init_lora_weights={quote(start)}, on base weights that it changed"
        convert = "convert them to a plain LoRA with peft's save_pretrained(path_initial_model_for_weight_conversion=…)"
        raise invalid("weights", f"{problem}; {_MERGE if start == 'loftq' else convert}")
    for option in _OTHER_ARITHMETIC:
        if config.get(option):
            raise invalid("weights", f"were trained with {option}, and only plain LoRAs are served; {_MERGE}")
