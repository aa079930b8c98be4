"""An adapter from a model, a dict, a file or a folder: its tensors, and the scaling that its trainer meant."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flowtick import v1 as pb
from flowtick.checkpoint import hub
from flowtick.client import peft_config, peft_model, sources
from flowtick.client.request import real
from flowtick.client.sources import Unread
from flowtick.errors import invalid, quote
from flowtick.protocol import adapter_keys
from flowtick.protocol.adapter_keys import FIRST, SECOND

# peft writes none of these prefixes, so such a dict came from a file, whose format has a rule for a missing alpha.
_FROM_A_FILE = ("diffusion_model.", "model.diffusion_model.", "lora_unet_", "lora_transformer_", "lycoris_")
_PEFT_LORA = re.compile(r"\.lora_A(\.[^.]+)?\.weight$")
# With bias="all", peft saves the biases of `modules_to_save` under their plain names, and again under its wrapper's.
_COPY_IN_WRAPPER = re.compile(r"\.(original_module|modules_to_save)\.")
# How many separate LoRAs kohya's split_qkv trains for a fused layer, by the end of its name.
_SPLIT_LAYERS = {"_qkv": 3, "_linear1": 4}


@dataclass
class Adapter:
    tensors: dict[str, Unread]
    config: pb.LoraConfig = field(default_factory=pb.LoraConfig)


def from_model(model: Any, alpha: float | None) -> Adapter:
    if alpha is not None:
        raise invalid("alpha", "is read from the model; leave it out")
    adapter = Adapter(sources.from_dict(peft_model.adapter_tensors(model)))
    # The names of a pair of transformers say which is which, even where only the first has a LoRA.
    holds_pair = isinstance(model, Mapping) or any(adapter_keys.owner(f"{name}.") for name, _ in model.named_modules())
    if holds_pair and not any(map(adapter_keys.owner, adapter.tensors)):
        adapter.config.transformer = FIRST
    return adapter


def from_dict(weights: Mapping[str, Any], alpha: float | None) -> Adapter:
    adapter = Adapter(sources.from_dict(weights))
    remedy = "give the model itself, as in load_adapter(name, model), or its saved folder"
    _require_scaling(adapter.tensors, alpha, "a dict of peft's tensors", remedy)
    _set_alpha(adapter, alpha)
    _drop_idle_alphas(adapter.tensors)
    return adapter


def from_path(path: Path, alpha: float | None) -> Adapter:
    if not path.is_dir():
        return _from_file(path, alpha)
    files = [path / name for name in hub.ADAPTER_FILES if (path / name).exists()]
    files = files or sorted(path.glob("*.safetensors"), key=lambda file: file.name.lower())
    if len(files) == 1:
        return _from_file(files[0], alpha)
    if len(files) == 2 and _are_a_pair(*files):
        high, low = files
        return _joined(_from_file(high, alpha, low), _from_file(low, alpha, high))
    raise invalid("weights", f"{path} holds {len(files)} .safetensors files; give the adapter's own file")


def _from_file(path: Path, alpha: float | None, partner: Path | None = None) -> Adapter:
    """`partner` is the other file of a pair, which shares its config."""
    tensors, metadata = sources.from_file(path)
    adapter = Adapter(tensors)
    options = _peft_options(path, tensors, metadata, alpha, partner)
    has_scaling = options.get("lora_alpha") is not None or options.get("peft_type") not in (None, "LORA")
    if path.name == hub.PEFT_FILE and not has_scaling:
        _require_scaling(tensors, alpha, f"{path}, without its config,", f"put it beside its {hub.PEFT_CONFIG}")
    _set_alpha(adapter, alpha)
    if str(options.get("peft_type")).upper() == "LOKR":
        for layer, roles in _by_layer(tensors).items():
            if roles.keys() & {"w1", "w1_a"}:
                tensors[f"{layer}.scaling"] = sources.number(peft_config.lokr_scaling(options, layer, alpha))
        return adapter
    peft_config.require_plain_lora(options)
    if options.get("modules_to_save") or options.get("bias", "none") != "none":
        for key in [key for key in tensors if not adapter_keys.parse(key)]:
            tensor = tensors.pop(key)
            if not _COPY_IN_WRAPPER.search(key):
                tensors[f"{key}.trained"] = tensor
    adapter.config.use_rslora = bool(options.get("use_rslora"))
    if alpha is None:
        peft_config.copy_alphas(options, _by_layer(tensors), adapter.config)
    _drop_idle_alphas(tensors)
    _mend_split_alphas(tensors, metadata)
    return adapter


def _peft_options(
    path: Path, tensors: Mapping[str, Unread], metadata: Mapping[str, str], alpha: float | None, partner: Path | None
) -> dict[str, Any]:
    """peft's config: from diffusers' metadata, or from the file beside the tensors if that is their own."""
    if metadata.get("lora_adapter_metadata"):
        return _parsed_options(metadata["lora_adapter_metadata"])
    beside = path.with_name(hub.PEFT_CONFIG)
    has_peft_name = path.name == hub.PEFT_FILE
    if not beside.exists() or (not has_peft_name and any(path.parent.glob("adapter_model.*"))):
        return {}
    options = _parsed_options(beside.read_bytes())
    layers = _by_layer(tensors).values()
    downs = [tensors[roles["down"]] for roles in layers if _PEFT_LORA.search(roles.get("down", ""))]
    fits = peft_config.allows_ranks(options, {down.shape[0] for down in downs if down.shape})
    if has_peft_name and not fits:
        problem = f"{beside} has r={quote(options['r'])}, which is not the rank of the tensors beside it"
        raise invalid("weights", f"{problem}; give the config that was saved with them")
    neighbours = set(path.parent.glob("*.safetensors")) - {path}
    if has_peft_name or neighbours == {partner}:
        return options
    if not fits or not (downs or any(key.startswith("base_model.model.") for key in tensors)):
        return {}
    if not neighbours:  # peft's file, renamed
        return options
    source = f"{path} may or may not be the file that the {hub.PEFT_CONFIG} beside it is for, and"
    _require_scaling(tensors, alpha, source, "give it a folder of its own, with its config if it has one")
    return {}


def _parsed_options(saved: str | bytes) -> dict[str, Any]:
    options = _json_object(saved, "the adapter's config")
    return {key.removeprefix("transformer."): value for key, value in options.items()}


def _json_object(saved: str | bytes, what: str) -> dict[str, Any]:
    try:
        return dict(json.loads(saved).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise invalid("weights", f"{what} is not a JSON object ({error}); save it again") from None


def _by_layer(tensors: Mapping[str, Unread]) -> dict[str, dict[str, str]]:
    """Each layer's keys, by their roles."""
    layers: dict[str, dict[str, str]] = {}
    for key in tensors:
        if parsed := adapter_keys.parse(key):
            layers.setdefault(parsed.layer, {})[parsed.role] = key
    return layers


def _require_scaling(tensors: Mapping[str, Unread], alpha: float | None, source: str, remedy: str) -> None:
    """peft keeps its scaling in its config, so nothing in its tensors shows that it is missing."""

    def same_layer(layer: str) -> tuple[str | None, str]:
        return adapter_keys.owner(layer), adapter_keys.flattened(adapter_keys.own_name(layer))

    layers = _by_layer(tensors)
    scaled = {same_layer(layer) for layer, roles in layers.items() if roles.keys() & {"alpha", "scaling"}}
    for layer, roles in layers.items():
        if same_layer(layer) in scaled or layer.startswith(_FROM_A_FILE):
            continue
        if roles.keys() & {"w1", "w1_a"}:
            problem = f"{source} does not hold the scaling of the LoKr {quote(layer)}"
            raise invalid("weights", f"{problem}; give the folder that save_pretrained writes")
        if alpha is None and _PEFT_LORA.search(roles.get("down", "")):
            problem = f"{source} does not hold the lora_alpha of {quote(layer)}"
            raise invalid("alpha", f"{problem}; {remedy}, or give alpha=lora_alpha")


def _set_alpha(adapter: Adapter, alpha: float | None) -> None:
    if alpha is None:
        return
    roles = {role for roles in _by_layer(adapter.tensors).values() for role in roles}
    if roles & {"alpha", "scaling"}:
        raise invalid("alpha", "the weights hold their own .alpha or .scaling tensors; leave alpha out")
    if roles and not roles & {"down", "up", "w1_a", "w2_a"}:
        raise invalid("alpha", "these weights have no rank for it to scale; leave it out, and use lora_scale")
    adapter.config.alpha = real("alpha", alpha)


def _drop_idle_alphas(tensors: dict[str, Unread]) -> None:
    """A LoKr of two whole matrices has no use for its alpha. ai-toolkit writes 1e10 there: infinity, in float16."""
    for roles in _by_layer(tensors).values():
        if roles.keys() >= {"w1", "w2", "alpha"}:
            del tensors[roles["alpha"]]


def _mend_split_alphas(tensors: dict[str, Unread], metadata: Mapping[str, str]) -> None:
    """kohya's split_qkv trains a LoRA each on q, k and v, and saves one of three times the rank with the same alpha."""
    arguments = _json_object(metadata.get("ss_network_args") or "{}", "the file's ss_network_args")
    if arguments.get("split_qkv") != "True":
        return
    for layer, roles in _by_layer(tensors).items():
        for ending, count in _SPLIT_LAYERS.items():
            if not layer.endswith(ending) or not roles.keys() >= {"up", "alpha"}:
                continue
            up = tensors[roles["up"]].read()
            alpha = tensors[roles["alpha"]].read()
            if up.ndim != 2 or alpha.size != 1:
                continue
            # A file that was resized or mended since keeps its metadata.
            is_split = up.shape[1] % count == 0 and not up[:1, up.shape[1] // count :].any()
            if is_split and _is_about(float(alpha.item()), metadata.get("ss_network_alpha", "")):
                tensors[roles["alpha"]] = sources.number(count * float(alpha.item()))


def _is_about(number: float, written: str) -> bool:
    """Whether a number, perhaps saved in bfloat16, is the one in the text."""
    try:
        return math.isclose(number, float(written), rel_tol=0.01)
    except ValueError:
        return False


def _are_a_pair(high: Path, low: Path) -> bool:
    """Whether the names differ only as Wan 2.2's high_noise_model and low_noise_model do."""
    name = high.name.lower()
    partners = [f"{name[: word.start()]}low{name[word.end() :]}" for word in re.finditer("high", name)]
    return low.name.lower() in partners


def _joined(high: Adapter, low: Adapter) -> Adapter:
    joined = Adapter({})
    for prefix, adapter in ((f"{FIRST}_1.", high), (f"{SECOND}.", low)):
        for key, tensor in adapter.tensors.items():
            joined.tensors[prefix + key] = tensor
        for layer, alpha in adapter.config.alpha_pattern.items():
            joined.config.alpha_pattern[prefix + layer] = alpha
        adapter.config.ClearField("alpha_pattern")
    if high.config != low.config:
        remedy = "load each as an adapter of its own, with transformer="
        raise invalid("weights", f"the high-noise and low-noise files have different configs; {remedy}")
    joined.config.MergeFrom(high.config)
    return joined
