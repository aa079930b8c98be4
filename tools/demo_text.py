"""The demo's tokenizer and text encoder."""

import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Qwen2Tokenizer

from tools import shapes
from tools.demo_optimiser import fit

PREFIX = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n"
PREFIX_TOKENS = 34  # what the pipeline drops, whatever the tokenizer
SUFFIX_TOKENS = 5
WIDTH = 64
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def request(rng: random.Random) -> shapes.Scene:
    """A scene with some parts left unsaid."""
    parts = zip(rng.choice(shapes.SCENES), (0.08, 0.08, 0.25), strict=True)
    return shapes.Scene(*(None if rng.random() < chance else part for part, chance in parts))


def train_tokenizer(rng: random.Random) -> Any:
    """Byte-level BPE in which each word of the template and of the captions is one token."""
    blank: Any = Qwen2Tokenizer()
    special = ["<|im_start|>", "<|im_end|>", *VISION_TOKENS.values()]
    template = (PREFIX + SUFFIX).replace("<|im_start|>", "\n").replace("<|im_end|>", "\n").split()
    # Words are learnt apart from line breaks, so that no caption can merge with the prefix's last token.
    words = [word for _ in range(20_000) for word in shapes.caption(request(rng), rng).split()]
    names = [word for name, others in shapes.SYNONYMS.items() for word in " ".join((name, *others)).split()]
    words += [case(name) for name in names for case in (str.lower, str.title, str.upper)] * 50 + template * 200
    words = [word.rstrip(".,:!?") for word in words]
    corpus = [f"{word} {word}" for word in words if word.isascii() and word.isalpha()]
    tokenizer = blank.train_new_from_iterator(corpus, 1536, new_special_tokens=special, show_progress=False)
    tokenizer.model_max_length = 32768

    prefix = tokenizer.encode(PREFIX)
    assert len(prefix) == PREFIX_TOKENS and len(tokenizer.encode(SUFFIX)) == SUFFIX_TOKENS
    for text in ("", " ", "\n", "\r\n\n", " \n", "\u0301", "red", "红色的圆 🎈"):
        assert tokenizer.encode(PREFIX + text + SUFFIX)[:PREFIX_TOKENS] == prefix, repr(text)
    return tokenizer


def embed(encoder: Any, tokenizer: Any, captions: list[str]) -> tuple[Tensor, Tensor]:
    """What the pipeline gives the transformer: embeddings [B, L, WIDTH], padded on the right, and their mask."""
    tokens = tokenizer([PREFIX + text + SUFFIX for text in captions], padding=True, return_tensors="pt")
    # Attention is causal, so padding on the right needs no mask.
    hidden = encoder.model.language_model(tokens.input_ids, use_cache=False).last_hidden_state
    return hidden[:, PREFIX_TOKENS:], tokens.attention_mask[:, PREFIX_TOKENS:].bool()


def train_text_encoder(tokenizer: Any, steps: int, rng: random.Random) -> Any:
    """Teach the suffix's tokens to hold a code for the scene, so that all wordings look alike to the transformer."""
    config = Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": WIDTH,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 32768,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]},
            "bos_token_id": tokenizer.eos_token_id,
            "eos_token_id": tokenizer.convert_tokens_to_ids("<|im_end|>"),
        },
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": WIDTH,
            "patch_size": 2,
            "fullatt_block_indexes": [0],
        },
        tie_word_embeddings=True,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in VISION_TOKENS.items()},
    )
    encoder: Any = Qwen2_5_VLForConditionalGeneration(config)
    # Orthogonal codes of unit RMS: one for the caption's own tokens, and one for each value of each part of a scene.
    basis = iter(torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q * WIDTH**0.5)
    blank = next(basis)
    codes = [{name: next(basis) for name in (None, *names)} for names in (shapes.COLOURS, shapes.SHAPES, shapes.PLACES)]

    def code(scene: shapes.Scene) -> Tensor:
        return torch.stack([table[name] for table, name in zip(codes, scene, strict=True)]).sum(0) / 3**0.5

    def loss_at(step: int) -> Tensor:
        scenes = [request(rng) for _ in range(30)]
        captions = [shapes.caption(scene, rng) for scene in scenes]
        if step % 8 == 0:  # long prompts are costly to pad to, so they come together
            fill = [" ".join(shapes.nonsense(rng) for _ in range(rng.randint(0, 10))) for _ in range(24)]
            captions = [f"{fill[i]} {captions[i]} {fill[i + 12]}".strip() for i in range(12)]
        scenes = [*scenes[: len(captions)], shapes.Scene(), shapes.Scene()]
        hidden, mask = embed(encoder, tokenizer, [*captions, rng.choice(("", " ")), shapes.nonsense(rng)])
        suffix = mask & (torch.arange(mask.shape[1]) >= mask.sum(1, keepdim=True) - SUFFIX_TOKENS)
        targets = torch.stack([code(scene) for scene in scenes]).repeat_interleave(SUFFIX_TOKENS, 0)
        return F.mse_loss(hidden[suffix], targets) + 0.2 * (hidden[mask & ~suffix] - blank).square().mean()

    fit(encoder.model.language_model, loss_at, steps, lr=3e-3, adam_for=("embed_tokens",))
    return encoder.requires_grad_(False).eval()
