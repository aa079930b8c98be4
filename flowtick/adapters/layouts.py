"""Each family's layers as its authors' code and the trainers name them, and what diffusers calls them.

`{}` stands for a block's number. Several of diffusers' names are one fused layer, with its outputs in that order.
"""

from typing import NamedTuple

Names = dict[str, str | tuple[str, ...]]


class Layout(NamedTuple):
    family: str
    names: Names


def _under(theirs: str, ours: str, names: Names) -> Names:
    """`names`, with a parent's name before each side."""
    nested: Names = {}
    for name, targets in names.items():
        if isinstance(targets, str):
            targets = (targets,)
        nested[f"{theirs}.{name}"] = tuple(f"{ours}.{target}" for target in targets)
    return nested


_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_DOUBLE = "transformer_blocks.{}"
_SINGLE = "single_transformer_blocks.{}"
# After diffusers' own fuse_qkv_projections().
_FUSED = _under(_DOUBLE, _DOUBLE, {"attn.to_qkv": _QKV, "attn.to_added_qkv": _TEXT_QKV})
_FINAL_LAYER: Names = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}

_BFL_EMBEDDER: Names = {"in_layer": "linear_1", "out_layer": "linear_2"}
_BFL_ENDS = _FINAL_LAYER | {"img_in": "x_embedder", "txt_in": "context_embedder"}
_BFL_DOUBLE: Names = {
    "img_attn.qkv": _QKV,
    "txt_attn.qkv": _TEXT_QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
}
_BFL_SINGLE: Names = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}

_FLUX_DOUBLE = _BFL_DOUBLE | {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_FLUX_SINGLE: Names = {
    **_BFL_SINGLE,
    "linear1": (*_QKV, "proj_mlp"),
    "linear1_qkv": _QKV,
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
}
_XLABS_DOUBLE: Names = {
    "qkv_lora1": _QKV,
    "qkv_lora2": _TEXT_QKV,
    "proj_lora1": "attn.to_out.0",
    "proj_lora2": "attn.to_add_out",
}
_DIFFSYNTH_EMBEDDER: Names = {"0": "linear_1", "2": "linear_2"}
_DIFFSYNTH_DOUBLE: Names = {
    "attn.a_to_qkv": _QKV,
    "attn.b_to_qkv": _TEXT_QKV,
    "attn.a_to_out": "attn.to_out.0",
    "attn.b_to_out": "attn.to_add_out",
    "norm1_a.linear": "norm1.linear",
    "norm1_b.linear": "norm1_context.linear",
    "ff_a.0": "ff.net.0.proj",
    "ff_a.2": "ff.net.2",
    "ff_b.0": "ff_context.net.0.proj",
    "ff_b.2": "ff_context.net.2",
}
_DIFFSYNTH_SINGLE: Names = {"to_qkv_mlp": (*_QKV, "proj_mlp"), "proj_out": "proj_out", "norm.linear": "norm.linear"}
_FLUX: Names = {
    **_BFL_ENDS,
    **_under("time_in", "time_text_embed.timestep_embedder", _BFL_EMBEDDER),
    **_under("guidance_in", "time_text_embed.guidance_embedder", _BFL_EMBEDDER),
    **_under("vector_in", "time_text_embed.text_embedder", _BFL_EMBEDDER),
    **_under("double_blocks.{}", _DOUBLE, _FLUX_DOUBLE),
    **_under("single_blocks.{}", _SINGLE, _FLUX_SINGLE),
    **_FUSED,
    **_under(_SINGLE, _SINGLE, {"attn.to_qkv": _QKV}),
    **_under("double_blocks.{}.processor", _DOUBLE, _XLABS_DOUBLE),
    **_under("single_blocks.{}.processor", _SINGLE, {"qkv_lora": _QKV, "proj_lora": "proj_out"}),
    **_under("time_embedder.timestep_embedder", "time_text_embed.timestep_embedder", _DIFFSYNTH_EMBEDDER),
    **_under("guidance_embedder.timestep_embedder", "time_text_embed.guidance_embedder", _DIFFSYNTH_EMBEDDER),
    **_under("pooled_text_embedder", "time_text_embed.text_embedder", _DIFFSYNTH_EMBEDDER),
    **_under("blocks.{}", _DOUBLE, _DIFFSYNTH_DOUBLE),
    **_under("single_blocks.{}", _SINGLE, _DIFFSYNTH_SINGLE),
    "final_norm_out.linear": "norm_out.linear",
    "final_proj_out": "proj_out",
}

_FLUX2_DOUBLE = _BFL_DOUBLE | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_FLUX2_SINGLE = _BFL_SINGLE | {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
_FLUX2: Names = {
    **_BFL_ENDS,
    **_under("time_in", "time_guidance_embed.timestep_embedder", _BFL_EMBEDDER),
    **_under("guidance_in", "time_guidance_embed.guidance_embedder", _BFL_EMBEDDER),
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    **_under("double_blocks.{}", _DOUBLE, _FLUX2_DOUBLE),
    **_under("single_blocks.{}", _SINGLE, _FLUX2_SINGLE),
    **_FUSED,
}

_SD3_EMBEDDER: Names = {"mlp.0": "linear_1", "mlp.2": "linear_2"}
_SD3_IMAGE: Names = {
    "adaLN_modulation.1": "norm1.linear",
    "attn.qkv": _QKV,
    "attn.proj": "attn.to_out.0",
    "attn.ln_q": "attn.norm_q",
    "attn.ln_k": "attn.norm_k",
    "attn2.qkv": ("attn2.to_q", "attn2.to_k", "attn2.to_v"),
    "attn2.proj": "attn2.to_out.0",
    "attn2.ln_q": "attn2.norm_q",
    "attn2.ln_k": "attn2.norm_k",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}
_SD3_TEXT: Names = {
    "adaLN_modulation.1": "norm1_context.linear",
    "attn.qkv": _TEXT_QKV,
    "attn.proj": "attn.to_add_out",
    "attn.ln_q": "attn.norm_added_q",
    "attn.ln_k": "attn.norm_added_k",
    "mlp.fc1": "ff_context.net.0.proj",
    "mlp.fc2": "ff_context.net.2",
}
_SD3: Names = {
    **_FINAL_LAYER,
    "x_embedder.proj": "pos_embed.proj",
    **_under("t_embedder", "time_text_embed.timestep_embedder", _SD3_EMBEDDER),
    **_under("y_embedder", "time_text_embed.text_embedder", _SD3_EMBEDDER),
    **_under("joint_blocks.{}.x_block", _DOUBLE, _SD3_IMAGE),
    **_under("joint_blocks.{}.context_block", _DOUBLE, _SD3_TEXT),
    **_FUSED,
    **_under(_DOUBLE, _DOUBLE, {"attn2.to_qkv": _SD3_IMAGE["attn2.qkv"]}),
}

_Z_IMAGE_ATTENTION: Names = {
    "qkv": ("to_q", "to_k", "to_v"),
    "to_qkv": ("to_q", "to_k", "to_v"),
    "out": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}
_Z_IMAGE: Names = {
    "x_embedder": "all_x_embedder.2-1",
    "final_layer.linear": "all_final_layer.2-1.linear",
    "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    **_under("layers.{}.attention", "layers.{}.attention", _Z_IMAGE_ATTENTION),
    **_under("noise_refiner.{}.attention", "noise_refiner.{}.attention", _Z_IMAGE_ATTENTION),
    **_under("context_refiner.{}.attention", "context_refiner.{}.attention", _Z_IMAGE_ATTENTION),
}

_WAN_ATTENTION: Names = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "norm_q": "norm_q",
    "norm_k": "norm_k",
}
_WAN_IMAGE_ATTENTION: Names = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_WAN_BLOCK: Names = {
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
    "attn1.to_qkv": ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attn2.to_kv": ("attn2.to_k", "attn2.to_v"),
    "attn2.to_added_kv": ("attn2.add_k_proj", "attn2.add_v_proj"),
}
_WAN_IMAGE_EMBEDDER: Names = {
    "proj.0": "norm1",
    "proj.1": "ff.net.0.proj",
    "proj.3": "ff.net.2",
    "proj.4": "norm2",
    "emb_pos": "pos_embed",
}
_WAN: Names = {
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
    **_under("img_emb", "condition_embedder.image_embedder", _WAN_IMAGE_EMBEDDER),
    **_under("blocks.{}", "blocks.{}", _WAN_BLOCK),
    **_under("blocks.{}.self_attn", "blocks.{}.attn1", _WAN_ATTENTION),
    **_under("blocks.{}.cross_attn", "blocks.{}.attn2", _WAN_ATTENTION | _WAN_IMAGE_ATTENTION),
}

_QWEN_IMAGE_21 = _under(
    _DOUBLE, _DOUBLE, {"attn.to_qkv": _QKV, "img_mlp.gate_up": ("img_mlp.gate_layer", "img_mlp.proj")}
)

_LTX2_ADALN = ("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
_LTX2_ATTENTIONS = ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")
_LTX2: Names = {
    "patchify_proj": "proj_in",
    "audio_patchify_proj": "audio_proj_in",
    f"{_DOUBLE}.scale_shift_table_a2v_ca_video": f"{_DOUBLE}.video_a2v_cross_attn_scale_shift_table",
    f"{_DOUBLE}.scale_shift_table_a2v_ca_audio": f"{_DOUBLE}.audio_a2v_cross_attn_scale_shift_table",
}
for _theirs, _ours in {
    "adaln_single": "time_embed",
    "audio_adaln_single": "audio_time_embed",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}.items():
    _LTX2 |= _under(_theirs, _ours, {name: name for name in _LTX2_ADALN})
for _ours in _LTX2_ATTENTIONS:
    _LTX2 |= _under(f"{_DOUBLE}.{_ours}", f"{_DOUBLE}.{_ours}", {"q_norm": "norm_q", "k_norm": "norm_k"})

_KREA2_BLOCK: Names = {
    **{f"attn.w{theirs}": f"attn.to_{ours}" for theirs, ours in (("q", "q"), ("k", "k"), ("v", "v"), ("o", "out.0"))},
    **{f"attn.qknorm.{name}norm.scale": f"attn.norm_{name}.weight" for name in "qk"},
    **{f"mlp.{name}": f"ff.{name}" for name in ("gate", "up", "down")},
    "attn.gate": "attn.to_gate",
    "prenorm.scale": "norm1.weight",
    "postnorm.scale": "norm2.weight",
}
_KREA2: Names = {
    "first": "img_in",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.0.scale": "txt_in.norm.weight",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
    "last.linear": "final_layer.linear",
    "last.norm": "final_layer.norm",
    "last.modulation.lin": "final_layer.scale_shift_table",
    **_under("blocks.{}", _DOUBLE, _KREA2_BLOCK | {"mod.lin": "scale_shift_table"}),
    **_under("txtfusion.layerwise_blocks.{}", "text_fusion.layerwise_blocks.{}", _KREA2_BLOCK),
    **_under("txtfusion.refiner_blocks.{}", "text_fusion.refiner_blocks.{}", _KREA2_BLOCK),
}

# By the name of diffusers' class.
LAYOUTS = {
    "FluxTransformer2DModel": Layout("FLUX.1", _FLUX),
    "Flux2Transformer2DModel": Layout("FLUX.2", _FLUX2),
    "SD3Transformer2DModel": Layout("SD3", _SD3),
    "ZImageTransformer2DModel": Layout("Z-Image", _Z_IMAGE),
    "WanTransformer3DModel": Layout("Wan", _WAN),
    "LTX2VideoTransformer3DModel": Layout("LTX-2", _LTX2),
    "Krea2Transformer2DModel": Layout("Krea-2", _KREA2),
    "QwenImageTransformer2DModel": Layout("Qwen-Image", _FUSED),
    "QwenImage21Transformer2DModel": Layout("Qwen-Image-2.1", _QWEN_IMAGE_21),
}
# Where one of these yields only a shift and a scale, the authors put the shift first, and diffusers the scale.
SCALE_FIRST = ("norm_out.linear", "norm1_context.linear")
