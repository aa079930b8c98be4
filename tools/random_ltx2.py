"""LTX-2 with random weights, for `random_families.write`."""

from typing import Any

import diffusers
import transformers
from diffusers.pipelines.ltx2 import vocoder as vocoders
from diffusers.pipelines.ltx2.connectors import LTX2TextConnectors

from tools.random_families import tokenizer

_TEXT_WIDTH = 12
_TEXT_LAYERS = 2


def ltx2(later: bool = True, published_latents: bool = False, **sizes: Any) -> Any:
    """With `later`, 2.3: gated attention, a modulated prompt, and a vocoder that extends the bandwidth. Other trainers
    have the published latents' strides and channels written into their code.
    """
    levels, patch, channels, audio_channels = (3, 4, 128, 8) if published_latents else (2, 2, 16, 4)
    config: dict[str, Any] = {
        "num_layers": 2,
        "num_attention_heads": 2,
        "attention_head_dim": 12,
        "audio_attention_head_dim": 8,
    }
    config |= (
        dict.fromkeys(("in_channels", "out_channels", "audio_in_channels", "audio_out_channels"), channels) | sizes
    )
    mel_bins = 4 * config["audio_in_channels"] // audio_channels
    heads = config["num_attention_heads"]
    widths = heads * config["attention_head_dim"], heads * config["audio_attention_head_dim"]
    switches = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
    transformer = diffusers.LTX2VideoTransformer3DModel(
        **config,
        **dict.fromkeys(switches, later),
        audio_num_attention_heads=heads,
        cross_attention_dim=widths[0],
        audio_cross_attention_dim=widths[1],
        caption_channels=_TEXT_WIDTH,
        use_prompt_embeddings=not later,
        vae_scale_factors=(2**levels, patch * 2**levels, patch * 2**levels),
        rope_type="split" if later else "interleaved",
    )
    shifts = {"base_image_seq_len": 1024, "max_image_seq_len": 4096, "base_shift": 0.95, "max_shift": 2.05}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.1, **shifts),
        transformer=transformer,
        tokenizer=tokenizer(bos_token="<|im_start|>", add_bos_token=True),  # as Gemma's does
        text_encoder=_gemma(),
        connectors=_connectors(later, widths if later else (_TEXT_WIDTH, _TEXT_WIDTH)),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=config["in_channels"],
            block_out_channels=(32, 64, 128)[:levels],
            down_block_types=("LTX2VideoDownBlock3D",) * levels,
            decoder_block_out_channels=(16, 32, 64)[:levels],
            layers_per_block=(1,) * (levels + 1),
            decoder_layers_per_block=(1,) * (levels + 1),
            spatio_temporal_scaling=(True,) * levels,
            decoder_spatio_temporal_scaling=(True,) * levels,
            decoder_inject_noise=(False,) * (levels + 1),
            downsample_type=("spatiotemporal",) * levels,
            upsample_type=("spatiotemporal",) * levels,
            upsample_residual=(True,) * levels,
            upsample_factor=(2,) * levels,
            patch_size=patch,
            decoder_causal=False,
            decoder_spatial_padding_mode="zeros",
        ),
        audio_vae=_audio_vae(config["audio_in_channels"], audio_channels, mel_bins),
        vocoder=_vocoder(later, 2 * mel_bins),
    )


def _audio_vae(width: int, channels: int, mel_bins: int) -> Any:
    """Its statistics have as many numbers as its first layer has channels."""
    vae = diffusers.AutoencoderKLLTX2Audio(
        base_channels=width, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=channels, mel_bins=mel_bins
    )
    vae.latents_mean.uniform_(-0.2, 0.2)
    vae.latents_std.uniform_(0.8, 1.2)
    return vae


def _gemma() -> Any:
    sizes = {"hidden_size": _TEXT_WIDTH, "intermediate_size": 16, "num_attention_heads": 2}
    text = {"vocab_size": len(tokenizer()), "num_hidden_layers": _TEXT_LAYERS, "num_key_value_heads": 1, "head_dim": 8}
    vision = {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=sizes | text, vision_config=sizes | vision, initializer_range=0.3, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def _connectors(later: bool, widths: tuple[int, int]) -> Any:
    config: dict[str, Any] = {"per_modality_projections": later, "proj_bias": later}
    for side, width in zip(("video", "audio"), widths, strict=True):
        own = {
            "num_attention_heads": 2,
            "attention_head_dim": width // 2,
            "num_layers": 1,
            "num_learnable_registers": 2,
        }
        config |= {f"{side}_connector_{name}": size for name, size in own.items()}
        config |= {f"{side}_hidden_dim": width, f"{side}_gated_attn": later}
    return LTX2TextConnectors(caption_channels=_TEXT_WIDTH, text_proj_in_factor=_TEXT_LAYERS + 1, **config)


def _vocoder(later: bool, channels: int) -> Any:
    """A frame of the spectrogram is 10 ms."""

    def stages(prefix: str, factors: list[int]) -> dict[str, Any]:
        sizes = {"in_channels": channels, "hidden_channels": 16, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
        sizes |= {"upsample_factors": factors, "upsample_kernel_sizes": [2 * factor for factor in factors]}
        return {prefix + name: size for name, size in sizes.items()}

    if not later:
        return vocoders.LTX2Vocoder(**stages("", [10, 8]), output_sampling_rate=8000)
    rates = {"input_sampling_rate": 8000, "output_sampling_rate": 16000, "hop_length": 40}
    windows = {"filter_length": 64, "window_length": 64, "num_mel_channels": channels // 2}
    return vocoders.LTX2VocoderWithBWE(**stages("", [10, 8]), **stages("bwe_", [10, 8]), **rates, **windows)
