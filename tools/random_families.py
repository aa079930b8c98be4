"""Checkpoints of each family with random weights, in the published layouts, written by stock diffusers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from flowtick.checkpoint import DEMO
from tools.random_model import transformer_config

_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think></think>{% endif %}"
)
_VL_CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[0].text }}<|im_end|>\n{% endfor %}"
# The side that takes the place of 1024, in the families that scale their input images to it.
SIDE = 64


def write(folder: Path, make: Callable[..., Any], **options: Any) -> Path:
    """`make` is one of this module's functions."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        pipeline = make(**options)
        # What starts as ones or zeros would hide a term that is skipped or swapped.
        for name, tensor in (*pipeline.transformer.named_parameters(), *pipeline.vae.named_buffers()):
            if tensor.is_floating_point() and tensor.min() == tensor.max() and "num_batches" not in name:
                tensor += torch.rand_like(tensor) * 0.4 - 0.2
    pipeline.save_pretrained(folder)
    if getattr(pipeline, "processor", None):
        index = json.loads((folder / "model_index.json").read_text())
        index["processor"] = ["transformers", type(pipeline.processor).__name__]
        (folder / "model_index.json").write_text(json.dumps(index))
        (folder / "flowtick.json").write_text(json.dumps({"default_size": SIDE}))
    return folder


def tokenizer(**options: Any) -> Any:
    """The demo model's words."""
    return transformers.Qwen2Tokenizer.from_pretrained(DEMO / "tokenizer", **options)


def vae(channels: int = 4, levels: int = 2, kind: Any = None, **options: Any) -> Any:
    return (kind or diffusers.AutoencoderKL)(
        block_out_channels=(4,) * levels,
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        layers_per_block=1,
        norm_num_groups=1,
        latent_channels=channels,
        **options,
    )


def _clip(kind: Any) -> Any:
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    return kind(transformers.CLIPTextConfig(projection_dim=10, **sizes, **tokens))


def _t5(width: int) -> Any:
    config = transformers.T5Config(
        vocab_size=len(tokenizer()), d_model=width, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    return transformers.T5EncoderModel(config)


def _umt5() -> Any:
    config = transformers.UMT5Config(
        vocab_size=len(tokenizer()), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    return transformers.UMT5EncoderModel(config)


def _qwen3(layers: int) -> Any:
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 4,
    }
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer()), num_hidden_layers=layers, initializer_range=0.2, **sizes
    )
    return transformers.Qwen3ForCausalLM(config)


def sd3(
    t5: bool = True, layers: int = 2, heads: int = 2, head_dim: int = 10, vae_levels: int = 2, **changes: Any
) -> Any:
    """SD3.5-Medium's architecture, unless `changes` say otherwise."""
    config = {
        "sample_size": 16,
        "in_channels": 4,
        "out_channels": 4,
        "pos_embed_max_size": 24,
        "joint_attention_dim": 32,
    }
    config |= {"qk_norm": "rms_norm", "dual_attention_layers": tuple(range(layers // 2)), **changes}  # type: ignore[dict-item]
    transformer = diffusers.SD3Transformer2DModel(
        num_layers=layers,
        num_attention_heads=heads,
        attention_head_dim=head_dim,
        caption_projection_dim=heads * head_dim,
        pooled_projection_dim=20,
        **config,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae(config["in_channels"], vae_levels, scaling_factor=1.5, shift_factor=0.06),
        text_encoder=_clip(transformers.CLIPTextModelWithProjection),
        tokenizer=tokenizer(model_max_length=77),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        tokenizer_2=tokenizer(model_max_length=77, pad_token="!"),
        text_encoder_3=_t5(config["joint_attention_dim"]) if t5 else None,
        tokenizer_3=tokenizer(model_max_length=512) if t5 else None,
    )


def flux(dev: bool = True, kontext: bool = False) -> Any:
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=12,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=12,
        axes_dims_rope=(4, 4, 4),
        guidance_embeds=dev,
    )
    return (diffusers.FluxKontextPipeline if kontext else diffusers.FluxPipeline)(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if dev else 1.0, use_dynamic_shifting=dev),
        vae=vae(scaling_factor=0.36, shift_factor=0.11),
        text_encoder=_clip(transformers.CLIPTextModel),
        tokenizer=tokenizer(model_max_length=77),
        text_encoder_2=_t5(16),
        tokenizer_2=tokenizer(model_max_length=512),
        transformer=transformer,
    )


def _flux2_transformer(guidance_embeds: bool) -> Any:
    return diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=24,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=guidance_embeds,
    )


def flux2() -> Any:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 4}
    text = {"model_type": "mistral", "num_hidden_layers": 32, "num_key_value_heads": 1, "vocab_size": len(tokenizer())}
    config = transformers.Mistral3Config(
        text_config={**sizes, **text, "initializer_range": 0.2},
        vision_config={**sizes, "model_type": "pixtral", "num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
    )
    return diffusers.Flux2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae(kind=diffusers.AutoencoderKLFlux2),
        text_encoder=transformers.Mistral3ForConditionalGeneration(config),
        tokenizer=tokenizer(chat_template=_VL_CHAT_TEMPLATE),
        transformer=_flux2_transformer(guidance_embeds=True),
    )


def krea2(distilled: bool = False) -> Any:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_head_dim": 12, "axes_dims_rope": (4, 4, 4)}
    text = {"text_hidden_dim": 16, "text_num_attention_heads": 2, "text_num_key_value_heads": 2}
    sizes = {"intermediate_size": 24, "text_intermediate_size": 20, "num_layers": 2}
    fusion = {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
    return diffusers.Krea2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1),
        text_encoder=transformers.Qwen3VLModel(_qwen3_vl(13)),
        tokenizer=tokenizer(),
        transformer=diffusers.Krea2Transformer2DModel(**heads, **text, **sizes, **fusion),
        text_encoder_select_layers=range(1, 13),
        is_distilled=distilled,
    )


def flux2_klein(distilled: bool = False) -> Any:
    return diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae(kind=diffusers.AutoencoderKLFlux2),
        text_encoder=_qwen3(28),
        tokenizer=tokenizer(chat_template=_CHAT_TEMPLATE),
        transformer=_flux2_transformer(guidance_embeds=False),
        is_distilled=distilled,
    )


def z_image(turbo: bool = False) -> Any:
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=8,
        axes_dims=[8, 4, 4],
        axes_lens=[600, 32, 32],
    )
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0 if turbo else 6.0),
        vae=vae(scaling_factor=0.36, shift_factor=0.11),
        text_encoder=_qwen3(3),
        tokenizer=tokenizer(chat_template=_CHAT_TEMPLATE),
        transformer=transformer,
    )


def processor(kind: Any, folder: Path | None = None, **options: Any) -> Any:
    """One of Qwen's multimodal processors, new or from a folder, without the video half that needs torchvision."""
    halves = {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"]), "__module__": "transformers"}
    if folder:
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        words = transformers.AutoTokenizer.from_pretrained(folder)
    else:
        images = transformers.Qwen2VLImageProcessorPil(min_pixels=16, max_pixels=128**2, **options)
        words = tokenizer()
    return type(kind.__name__, (kind,), halves)(images, words, chat_template=_VL_CHAT_TEMPLATE)


def qwen_image_edit(plus: bool = True, zero_cond_t: bool = True) -> Any:
    """2511; without `zero_cond_t`, 2509; and without `plus` too, the first."""
    config = transformers.AutoConfig.from_pretrained(DEMO / "text_encoder")
    config.vision_config.patch_size = 7
    config.vision_config.initializer_range = 0.3
    transformer = diffusers.QwenImageTransformer2DModel(
        **transformer_config(2, 2, 10, config.text_config.hidden_size), zero_cond_t=zero_cond_t
    )
    return (diffusers.QwenImageEditPlusPipeline if plus else diffusers.QwenImageEditPipeline)(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(DEMO / "scheduler"),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=tokenizer(),
        processor=processor(transformers.Qwen2VLProcessor, patch_size=7),
        transformer=transformer,
    )


def qwen_image_layered() -> Any:
    edit = qwen_image_edit()
    text_encoder = edit.text_encoder
    for weight in text_encoder.model.language_model.layers.parameters():  # or it would caption every image alike
        weight.data *= 10 if weight.ndim > 1 else 1
    text_encoder.generation_config.update(repetition_penalty=1.05, do_sample=True, top_k=1)  # as published
    layered = {"zero_cond_t": False, "use_additional_t_cond": True, "use_layer3d_rope": True}
    return diffusers.QwenImageLayeredPipeline(
        scheduler=edit.scheduler,
        vae=diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1, input_channels=4),
        text_encoder=text_encoder,
        tokenizer=edit.tokenizer,
        processor=edit.processor,
        transformer=diffusers.QwenImageTransformer2DModel.from_config(edit.transformer.config, **layered),
    )


def _qwen3_vl(layers: int) -> Any:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = {"num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 16}
    return transformers.Qwen3VLConfig(
        text_config={**sizes, **text, "vocab_size": len(tokenizer()), "rope_parameters": rope},
        vision_config={**sizes, **vision, "deepstack_visual_indexes": [0]},
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )


def qwen_image_21() -> Any:
    return diffusers.QwenImage21Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(DEMO / "scheduler"),
        vae=diffusers.AutoencoderKLQwenImage21(
            base_dim=4,
            decoder_base_dim=4,
            z_dim=4,
            num_res_blocks=1,
            latents_mean=[0.5, -0.1, 0.2, 0.0],
            latents_std=[1.5, 0.7, 2.0, 1.1],
        ),
        text_encoder=transformers.Qwen3VLForConditionalGeneration(_qwen3_vl(2)),
        processor=processor(transformers.Qwen3VLProcessor, patch_size=16),
        transformer=diffusers.QwenImage21Transformer2DModel(
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=12,
            num_attention_heads=2,
            context_in_dim=16,
            axes_dims_rope=(4, 4, 4),
        ),
    )


def aura_flow() -> Any:
    """No family of flowtick's: `examples/custom_model.py` describes it."""
    transformer = diffusers.AuraFlowTransformer2DModel(
        sample_size=16,
        num_mmdit_layers=1,
        num_single_dit_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=16,
        pos_embed_max_size=64,
    )
    return diffusers.AuraFlowPipeline(
        tokenizer=tokenizer(),
        text_encoder=_umt5(),
        vae=vae(scaling_factor=0.13),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=1.73),
    )


def wan(two: bool = False, five_b: bool = False, unipc: bool = True, from_image: bool = False) -> Any:
    """2.1; with `two`, 2.2's A14B; with `five_b`, its 5B, whose VAE works on 2×2 patches."""
    inputs = {"in_channels": 4 + 4 + 4 if from_image else 4}
    clip = {}
    if from_image and not two:
        inputs |= {"image_dim": 12, "added_kv_proj_dim": 24}
        sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.CLIPVisionConfig(image_size=16, patch_size=8, projection_dim=10, **sizes)
        clip = {
            "image_encoder": transformers.CLIPVisionModelWithProjection(config),
            "image_processor": transformers.CLIPImageProcessorPil(),
        }

    def transformer() -> Any:
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 1, "freq_dim": 16}
        return diffusers.WanTransformer3DModel(out_channels=4, text_dim=16, rope_max_seq_len=64, **inputs, **sizes)

    patched = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5.0 if five_b else 3.0}
    return (diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline)(
        tokenizer=tokenizer(),
        text_encoder=_umt5(),
        vae=diffusers.AutoencoderKLWan(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 1, 2, 2],
            num_res_blocks=1,
            latents_mean=[0.5, -0.1, 0.2, 0.0],
            latents_std=[1.5, 0.7, 2.0, 1.1],
            **(patched if five_b else {}),
        ),
        scheduler=diffusers.UniPCMultistepScheduler(**flow)
        if unipc
        else diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=transformer(),
        transformer_2=transformer() if two else None,
        boundary_ratio=(0.9 if from_image else 0.875) if two else None,
        expand_timesteps=five_b,
        **clip,
    )
