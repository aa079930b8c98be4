"""Tiny transformers in the layouts of their authors' code, which is what most trainers adapt.

diffusers' converters of whole checkpoints say where each weight goes, as they did for the published models. None of its
converters of LoRAs is used.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from unittest import mock

import diffusers
import torch
from diffusers.loaders import single_file_utils

from tools.random_model import transformer_config

D = 24
HEAD = 12


def _linears(shapes, bias=True):
    found = {f"{name}.weight": shape for name, shape in shapes.items()}
    if bias:
        found |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    return found


def _blocks(prefixes, shapes):
    return {f"{prefix}.{name}": shape for prefix in prefixes for name, shape in shapes.items()}


def _flux():
    ends = {"img_in": (D, 16), "txt_in": (D, 16), "final_layer.linear": (16, D)}
    ends["final_layer.adaLN_modulation.1"] = (2 * D, D)
    for name, inputs in (("time_in", 256), ("guidance_in", 256), ("vector_in", 12)):
        ends |= {f"{name}.in_layer": (D, inputs), f"{name}.out_layer": (D, D)}
    norms = {"norm.query_norm.scale": (HEAD,), "norm.key_norm.scale": (HEAD,)}
    stream = {"mod.lin": (6 * D, D), "attn.qkv": (3 * D, D), "attn.proj": (D, D)}
    stream = _linears(stream | {"mlp.0": (4 * D, D), "mlp.2": (D, 4 * D)}) | _blocks(["attn"], norms)
    double = {f"{side}_{name}": shape for side in ("img", "txt") for name, shape in stream.items()}
    single = _linears({"linear1": (7 * D, D), "linear2": (D, 5 * D), "modulation.lin": (3 * D, D)}) | norms
    doubles = _blocks(["double_blocks.0", "double_blocks.1"], double)
    return _linears(ends) | doubles | _blocks(["single_blocks.0"], single)


def _convert_flux(weights):
    """The converter has the published width written into its one call of `torch.split`."""
    split = torch.split
    with mock.patch("torch.split", lambda x, sizes, dim: split(x, [size * D // 3072 for size in sizes], dim)):
        return single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(weights)


def _klein():
    ends = {"img_in": (D, 16), "txt_in": (D, 20), "time_in.in_layer": (D, 256), "time_in.out_layer": (D, D)}
    ends |= {f"double_stream_modulation_{side}.lin": (6 * D, D) for side in ("img", "txt")}
    ends |= {"single_stream_modulation.lin": (3 * D, D), "final_layer.linear": (16, D)}
    ends["final_layer.adaLN_modulation.1"] = (2 * D, D)
    norms = {"norm.query_norm.scale": (HEAD,), "norm.key_norm.scale": (HEAD,)}
    stream = {"attn.qkv": (3 * D, D), "attn.proj": (D, D), "mlp.0": (6 * D, D), "mlp.2": (D, 3 * D)}
    stream = _linears(stream, bias=False) | _blocks(["attn"], norms)
    double = {f"{side}_{name}": shape for side in ("img", "txt") for name, shape in stream.items()}
    single = _linears({"linear1": (9 * D, D), "linear2": (D, 4 * D)}, bias=False) | norms
    return _linears(ends, bias=False) | _blocks(["double_blocks.0"], double) | _blocks(["single_blocks.0"], single)


def _sd3():
    """Two blocks: the first has SD3.5-Medium's second attention, and the last only reads its text."""
    ends = {"x_embedder.proj": (D, 4, 2, 2), "context_embedder": (D, 32), "final_layer.linear": (16, D)}
    ends |= {"t_embedder.mlp.0": (D, 256), "t_embedder.mlp.2": (D, D), "final_layer.adaLN_modulation.1": (2 * D, D)}
    ends |= {"y_embedder.mlp.0": (D, 20), "y_embedder.mlp.2": (D, D)}
    shapes = _linears(ends) | {"pos_embed": (1, 16, D)}
    reading = _linears({"qkv": (3 * D, D)}) | {"ln_q.weight": (HEAD,), "ln_k.weight": (HEAD,)}
    attention = reading | _linears({"proj": (D, D)})
    whole = _blocks(["attn"], attention) | _linears({"mlp.fc1": (4 * D, D), "mlp.fc2": (D, 4 * D)})
    for block, vectors, layers in (
        ("0.x_block", 9, whole | _blocks(["attn2"], attention)),
        ("0.context_block", 6, whole),
        ("1.x_block", 6, whole),
        ("1.context_block", 2, _blocks(["attn"], reading)),
    ):
        shapes |= _blocks([f"joint_blocks.{block}"], layers | _linears({"adaLN_modulation.1": (vectors * D, D)}))
    return shapes


def _z_image():
    """As ComfyUI has it. The authors' own layout is diffusers'."""
    ends = {"x_embedder": (D, 16), "final_layer.linear": (16, D), "final_layer.adaLN_modulation.1": (D, D)}
    ends |= {"t_embedder.mlp.0": (1024, 256), "t_embedder.mlp.2": (D, 1024), "cap_embedder.1": (D, 8)}
    shapes = _linears(ends) | {"cap_embedder.0.weight": (8,), "x_pad_token": (1, D), "cap_pad_token": (1, D)}
    block = {"attention.qkv": (3 * D, D), "attention.out": (D, D), "attention.q_norm": (HEAD,)}
    block |= {"attention.k_norm": (HEAD,), "feed_forward.w1": (64, D), "feed_forward.w2": (D, 64)}
    block |= {"feed_forward.w3": (64, D)} | {f"{kind}_norm{n}": (D,) for kind in ("attention", "ffn") for n in (1, 2)}
    shapes |= _blocks(["layers.0", "noise_refiner.0", "context_refiner.0"], _linears(block, bias=False))
    return shapes | _blocks(["layers.0", "noise_refiner.0"], _linears({"adaLN_modulation.0": (4 * D, D)}))


def _wan(image=False):
    ends = {"patch_embedding": (D, 4, 1, 2, 2), "head.head": (16, D), "time_projection.1": (6 * D, D)}
    for name in ("text_embedding", "time_embedding"):
        ends |= {f"{name}.0": (D, 16), f"{name}.2": (D, D)}
    attention = _linears(dict.fromkeys("qkvo", (D, D))) | {"norm_q.weight": (D,), "norm_k.weight": (D,)}
    block = _blocks(["self_attn", "cross_attn"], attention) | {"modulation": (1, 6, D)}
    block |= _linears({"ffn.0": (32, D), "ffn.2": (D, 32), "norm3": (D,)})
    if image:
        ends |= _blocks(["img_emb.proj"], {"0": (8,), "1": (8, 8), "3": (D, 8), "4": (D,)})
        block |= _linears({"cross_attn.k_img": (D, D), "cross_attn.v_img": (D, D)})
        block["cross_attn.norm_k_img.weight"] = (D,)
    return _linears(ends) | {"head.modulation": (1, 2, D)} | _blocks(["blocks.0"], block)


def _shapes(model):
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _qwen_image_21():
    """As ComfyUI has it, with the gate fused."""
    shapes = _shapes(_MODELS["qwen_image_21"]())
    for name in [name for name in shapes if "gate_layer" in name]:
        outputs, inputs = shapes.pop(name)
        del shapes[name.replace("gate_layer", "proj")]
        shapes[name.replace("gate_layer", "gate_up")] = (2 * outputs, inputs)
    return shapes


_HEADS = {"num_attention_heads": 2, "attention_head_dim": HEAD}
_WAN = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "ffn_dim": 32, "num_layers": 1, "freq_dim": 16, **_HEADS}
_MODELS = {
    "flux": lambda: diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=1,
        joint_attention_dim=16,
        pooled_projection_dim=12,
        axes_dims_rope=(4, 4, 4),
        guidance_embeds=True,
        **_HEADS,
    ),
    "klein": lambda: diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=20,
        axes_dims_rope=(2, 2, 4, 4),
        guidance_embeds=False,
        **_HEADS,
    ),
    "sd3": lambda: diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        pos_embed_max_size=4,
        joint_attention_dim=32,
        caption_projection_dim=D,
        pooled_projection_dim=20,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
        **_HEADS,
    ),
    "z_image": lambda: diffusers.ZImageTransformer2DModel(
        in_channels=4, dim=D, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=8, axes_dims=[4] * 3
    ),
    "wan": lambda: diffusers.WanTransformer3DModel(**_WAN),
    "wan_i2v": lambda: diffusers.WanTransformer3DModel(**_WAN, image_dim=8, added_kv_proj_dim=D),
    "qwen_image": lambda: diffusers.QwenImageTransformer2DModel(**transformer_config(2, 2, HEAD, 16)),
    "qwen_image_21": lambda: diffusers.QwenImage21Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=2, context_in_dim=16, axes_dims_rope=(4, 4, 4), **_HEADS
    ),
    "ltx2": lambda: diffusers.LTX2VideoTransformer3DModel(
        **dict.fromkeys(("in_channels", "out_channels", "audio_in_channels", "audio_out_channels"), 8),
        **dict.fromkeys(("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod"), True),
        **{"audio_num_attention_heads": 2, "audio_attention_head_dim": 4, "audio_cross_attention_dim": 8},
        **{"num_layers": 1, "cross_attention_dim": D, "use_prompt_embeddings": False, **_HEADS},
    ),
    "krea2": lambda: diffusers.Krea2Transformer2DModel(
        **{"num_layers": 1, "num_key_value_heads": 1, "intermediate_size": 20, "axes_dims_rope": (4, 4, 4), **_HEADS},
        **{"text_hidden_dim": 8, "text_num_attention_heads": 2, "text_num_key_value_heads": 2},
        **{"text_intermediate_size": 12, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1},
    ),
}


@dataclasses.dataclass
class Original:
    # diffusers' model, on the meta device.
    model: torch.nn.Module
    shapes: dict
    converter: Callable

    @property
    def linears(self):
        matrices = {name: shape for name, shape in self.shapes.items() if len(shape) == 2}
        return {name.removesuffix(".weight"): shape for name, shape in matrices.items() if name.endswith(".weight")}

    def convert(self, changed):
        """A checkpoint that is zero but for these tensors, in diffusers' layout. Converting only moves rows."""
        assert changed.keys() <= self.shapes.keys()
        return self.converter({name: torch.zeros(shape) for name, shape in self.shapes.items()} | changed)


def _renamed(family, pairs):
    """The authors' names, which differ from diffusers' in words alone. Their converter must turn them back."""
    shapes = {}
    for name, shape in _shapes(_MODELS[family]()).items():
        for ours, theirs in pairs:
            name = re.sub(ours, theirs, name)
        shapes[name] = (math.prod(shape),) if name.endswith(".mod.lin") else shape
    return shapes


_LTX2_WORDS = [
    ("proj_in", "patchify_proj"),
    ("time_embed\\.", "adaln_single."),
    ("prompt_adaln", "prompt_adaln_single"),
    (r"av_cross_attn_(video|audio)_scale_shift", r"av_ca_\1_scale_shift_adaln_single"),
    (r"av_cross_attn_\w+_(a2v|v2a)_gate", r"av_ca_\1_gate_adaln_single"),
    (r"(video|audio)_a2v_cross_attn_scale_shift_table", r"scale_shift_table_a2v_ca_\1"),
    (r"norm_([qk])", r"\1_norm"),
]
_KREA2_WORDS = [
    *[("img_in", "first"), ("time_embed.linear_1", "tmlp.0"), ("time_embed.linear_2", "tmlp.2")],
    *[("time_mod_proj", "tproj.1"), ("txt_in.norm.weight", "txtmlp.0.scale"), ("txt_in.linear_1", "txtmlp.1")],
    *[("txt_in.linear_2", "txtmlp.3"), ("text_fusion", "txtfusion"), ("transformer_blocks", "blocks")],
    *[("final_layer.scale_shift_table", "last.modulation.lin"), ("final_layer.norm.weight", "last.norm.scale")],
    *[("final_layer", "last"), ("scale_shift_table", "mod.lin"), ("to_out.0", "wo"), ("to_gate", "gate")],
    *[(r"to_([qkv])", r"w\1"), (r"norm_([qk]).weight", r"qknorm.\1norm.scale"), (r"\.ff\.", ".mlp.")],
    *[("norm1.weight", "prenorm.scale"), ("norm2.weight", "postnorm.scale")],
]


def _convert_ltx2(tensors):
    """Diffusers' converter of single files lacks the two layers that 2.3 added."""
    converted = single_file_utils.convert_ltx2_transformer_to_diffusers(tensors)
    return {name.replace("prompt_adaln_single", "prompt_adaln"): tensor for name, tensor in converted.items()}


_FAMILIES = {
    "ltx2": (lambda: _renamed("ltx2", _LTX2_WORDS), _convert_ltx2),
    "krea2": (
        lambda: _renamed("krea2", _KREA2_WORDS),
        single_file_utils.convert_krea2_transformer_checkpoint_to_diffusers,
    ),
    "flux": (_flux, _convert_flux),
    "klein": (_klein, single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers),
    "sd3": (_sd3, single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers),
    "z_image": (_z_image, single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers),
    "wan": (_wan, single_file_utils.convert_wan_transformer_to_diffusers),
    "wan_i2v": (lambda: _wan(image=True), single_file_utils.convert_wan_transformer_to_diffusers),
    "qwen_image": (lambda: _shapes(_MODELS["qwen_image"]()), dict),
    "qwen_image_21": (_qwen_image_21, single_file_utils.convert_qwen_image21_transformer_checkpoint_to_diffusers),
}
FAMILIES = tuple(_FAMILIES)


@functools.cache
def original(family):
    shapes, converter = _FAMILIES[family]
    with torch.device("meta"):
        found = Original(_MODELS[family](), shapes(), converter)
    assert {name: tuple(tensor.shape) for name, tensor in found.convert({}).items()} == _shapes(found.model)
    return found
