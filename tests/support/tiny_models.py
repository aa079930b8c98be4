"""Tiny random checkpoints of other people's architectures."""

from pathlib import Path

import diffusers
import torch
import transformers

from tests.support.sensenova_cases import MODEL

CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"


def tokenizer(**options):
    return transformers.Qwen2Tokenizer.from_pretrained(MODEL, **options)


def write_language_model(folder: Path, kind: str, chat=True, generation=None, **config) -> Path:
    torch.manual_seed(0)
    # Odd widths, at which a CPU's activations depend on an element's place.
    sizes = {"vocab_size": 400, "hidden_size": 40, "intermediate_size": 57, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    tokens = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    settings = transformers.AutoConfig.for_model(kind, **sizes | tokens | {"initializer_range": 0.3} | config)
    model = transformers.AutoModelForCausalLM.from_config(settings)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    tokenizer(**{"chat_template": CHAT_TEMPLATE} if chat else {}).save_pretrained(folder)
    return folder


def write_diffusers_model(folder: Path, kind: str) -> Path:
    torch.manual_seed(0)
    clip = transformers.CLIPTextConfig(
        vocab_size=400,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        projection_dim=16,
        bos_token_id=0,
        eos_token_id=2,
        pad_token_id=0,
    )
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=400, d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4, 4),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=1,
        latent_channels=4,
        shift_factor=0.1,
    )
    scheduler, words = diffusers.FlowMatchEulerDiscreteScheduler(), tokenizer(model_max_length=77)
    sizes = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32}
    if kind == "flux":
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=16, num_single_layers=1, pooled_projection_dim=16, axes_dims_rope=(4, 4, 8), **sizes
        )
        pipe = diffusers.FluxPipeline(scheduler, vae, transformers.CLIPTextModel(clip), words, t5, words, transformer)
    else:
        transformer = diffusers.SD3Transformer2DModel(
            sample_size=16, in_channels=4, out_channels=4, caption_projection_dim=32, pooled_projection_dim=32, **sizes
        )
        first, second = (transformers.CLIPTextModelWithProjection(clip) for _ in range(2))
        pipe = diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, first, words, second, words, t5, words)
    pipe.save_pretrained(folder)
    return folder
