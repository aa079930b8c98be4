"""SenseNova's modules, under the checkpoint's names, for peft and FSDP2 to wrap. `transformer.py` runs them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.loaders import PeftAdapterMixin
from torch import Tensor, nn

from flowtick.checkpoint import Checkpoint, accounting
from flowtick.errors import invalid, quote
from flowtick.models.sensenova import source
from flowtick.models.sensenova.transformer import SUFFIXES, SenseNovaTransformer
from flowtick.nn import numerics, quantized
from flowtick.nn.binding import BoundModel
from flowtick.nn.ops import Ops
from flowtick.nn.structure import Structure
from flowtick.options import ModelOptions

Shapes = Mapping[str, Sequence[int]]
_TOP_MODULES = ("language_model.", "vision_model.", "fm_modules.")


class Holder(nn.Module):
    """Holds modules under their names. It is never called, except as a block whose weights FSDP gathers."""

    def __init__(self, **modules: nn.Module) -> None:
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)


class Block(Holder):
    """A decoder's layer, under a name by which a trainer can find it to shard it."""


class SenseNovaModel(ModelMixin, ConfigMixin, PeftAdapterMixin):
    """All of the checkpoint but the encoder's vision tower. Its blocks are `language_model.model.layers`."""

    _supports_gradient_checkpointing = True

    @register_to_config
    def __init__(self, settings: Mapping[str, Any], shapes: Shapes) -> None:
        """`settings` is the checkpoint's config. Outside the decoder, a weight has the shape that `shapes` gives it."""
        super().__init__()
        self.gradient_checkpointing = False
        language = settings["llm_config"]
        width = language["hidden_size"]
        norms = {f"norm{suffix}": _norm(language, width) for suffix in SUFFIXES}
        layers = nn.ModuleList(_block(language) for _ in range(language["num_hidden_layers"]))
        words = nn.Embedding(language["vocab_size"], width).requires_grad_(False)
        head = nn.Linear(width, language["vocab_size"], bias=False)
        if language.get("tie_word_embeddings"):
            head.weight = words.weight
        self.language_model = Holder(model=Holder(embed_tokens=words, layers=layers, **norms), lm_head=head)
        self.fm_modules = Holder(
            vision_model_mot_gen=vision_tower(shapes, "fm_modules.vision_model_mot_gen"),
            timestep_embedder=Holder(mlp=_perceptron(shapes, "fm_modules.timestep_embedder.mlp", nn.SiLU())),
            fm_head=_pixel_head(settings, shapes),
        )
        if settings.get("add_noise_scale_embedding"):
            mlp = _perceptron(shapes, "fm_modules.noise_scale_embedder.mlp", nn.SiLU())
            self.fm_modules.noise_scale_embedder = Holder(mlp=mlp)

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> "SenseNovaModel":
        """From a folder or a Hugging Face name, in the published layout."""
        checkpoint = Checkpoint.of(ModelOptions(model=os.fspath(model)))
        return fill(cls.empty(checkpoint), checkpoint, "", torch.device(device), dtype)

    @classmethod
    def empty(cls, checkpoint: Checkpoint) -> "SenseNovaModel":
        """On the meta device. Refuses a checkpoint whose tensors are not those of both stages."""
        settings = checkpoint.config("config.json")
        stored = checkpoint.plain_shapes()
        _check_settings(checkpoint, settings)
        outer = {name: list(shape) for name, shape in stored.items() if name.startswith("fm_modules.")}
        try:
            with torch.device("meta"):
                model = cls(settings=settings, shapes=outer)
                tower = vision_tower(stored, "vision_model")
        except KeyError as error:
            foreign = [name for name in stored if not name.startswith(_TOP_MODULES)]
            if foreign:
                accounting.judge(checkpoint.path, (), error.args, foreign, (), allow_spare=True)
            raise invalid("model", f"{checkpoint.path} lacks {error}; download the model again") from None
        weights = [*model.named_parameters(), *tower.named_parameters("vision_model")]
        accounting.compare(checkpoint.path, {name: weight.shape for name, weight in weights}, stored, allow_spare=True)
        return model

    def forward(
        self,
        hidden_states: Tensor,
        time: Tensor,
        size: tuple[int, int],
        prompt_embeds: Tensor | None = None,
        prompt_positions: Tensor | None = None,
        thought_token_ids: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        """The clean latents that one guidance branch predicts. `size` is the height and width, and `time` 1 − σ."""
        structure = Structure.of(self, SenseNovaTransformer, within_call=True)
        device, dtype = hidden_states.device, hidden_states.dtype
        quantization = quantized.INT8 if quantized.held_in_int8(self) else None
        ops = Ops(
            numerics.kernels_for(self, SenseNovaTransformer, device, dtype, quantization=quantization), device, dtype
        )
        bound = BoundModel(self, structure, ops)
        arguments = hidden_states, time, size, prompt_embeds, prompt_positions, thought_token_ids, return_dict
        return bound.calling(lambda: bound.forward(self.forward, *arguments))


def vision_tower(shapes: Shapes, name: str) -> Holder:
    layers = {}
    for layer in ("patch_embedding", "dense_embedding"):
        outputs, inputs, side, _ = shapes[f"{name}.embeddings.{layer}.weight"]
        layers[layer] = nn.Conv2d(inputs, outputs, side, stride=side)
    return Holder(embeddings=Holder(**layers))


def fill(module: Any, checkpoint: Checkpoint, prefix: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Give a module on the meta device the checkpoint's tensors, which go to the device one at a time."""
    with checkpoint.reading("") as read:
        for name, weight in module.named_parameters(prefix):
            loaded = nn.Parameter(read(name).to(device, dtype, copy=True), weight.requires_grad)
            torch.utils.swap_tensors(weight, loaded)  # which keeps tied weights tied
    return module.eval()


def _check_settings(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    path = checkpoint.path
    language = settings.get("llm_config", {})
    rope = language.get("rope_scaling") or language.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", rope.get("type"))) not in (None, "default"):
        raise invalid("model", f"{path} scales its RoPE by {quote(kind)}; give a checkpoint that does not")
    if language.get("num_experts") or language.get("hidden_act", "silu") != "silu":
        raise invalid("model", f"{path} has experts, or no SiLU; give a dense SenseNova-U1 or U1.5")
    if settings.get("fm_head_layers", 2) > 2 and not settings.get("use_pixel_head"):
        raise invalid("model", f"{path} has a deep head (fm_head_layers); give a SenseNova-U1 or U1.5 without")


def _block(language: Mapping[str, Any]) -> Block:
    width = language["hidden_size"]
    inner = language["intermediate_size"]
    heads, key_heads, head_dim = source.heads(language)
    bias = bool(language.get("attention_bias"))
    attention: dict[str, nn.Module] = {}
    others: dict[str, nn.Module] = {}
    for suffix in SUFFIXES:
        for name, count in (("q", heads), ("k", key_heads), ("v", key_heads)):
            attention[f"{name}_proj{suffix}"] = nn.Linear(width, count * head_dim, bias)
        attention[f"o_proj{suffix}"] = nn.Linear(heads * head_dim, width, bias)
        for name in ("q_norm", "k_norm", "q_norm_hw", "k_norm_hw"):
            attention[name + suffix] = _norm(language, head_dim // 2)
        for name in ("input_layernorm", "post_attention_layernorm"):
            others[name + suffix] = _norm(language, width)
        others[f"mlp{suffix}"] = Holder(
            gate_proj=nn.Linear(width, inner, bias=False),
            up_proj=nn.Linear(width, inner, bias=False),
            down_proj=nn.Linear(inner, width, bias=False),
        )
    return Block(self_attn=Holder(**attention), **others)


def _norm(language: Mapping[str, Any], width: int) -> nn.RMSNorm:
    return nn.RMSNorm(width, language.get("rms_norm_eps", 1e-6))


def _perceptron(shapes: Shapes, name: str, activation: nn.Module, outputs: int | None = None) -> nn.Sequential:
    inner, inputs = shapes[f"{name}.0.weight"]
    return nn.Sequential(
        nn.Linear(inputs, inner), activation, nn.Linear(inner, outputs or shapes[f"{name}.2.weight"][0])
    )


def _pixel_head(settings: Mapping[str, Any], shapes: Shapes) -> nn.Module:
    """In U1, each token predicts its own pixels. U1.5's convolutions reach across the tokens' borders."""
    side = source.token_side(settings)
    if not settings.get("use_pixel_head"):
        return _perceptron(shapes, "fm_modules.fm_head", nn.GELU(), 3 * side**2)
    inner, inputs, first, _ = shapes["fm_modules.fm_head.conv1.weight"]
    second = shapes["fm_modules.fm_head.conv2.weight"][2]
    return Holder(
        conv1=nn.Conv2d(inputs, inner, first, padding=first // 2),
        conv2=nn.Conv2d(inner // 4, 3 * (side // 4) ** 2, second, padding=second // 2),
    )
