"""A reward from any CLIP-like model in transformers: how well an image matches its prompt."""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick.errors import invalid


class ImageTextScore:
    """`scale` times the model's logit without its bias, which is its temperature times the embeddings' cosine.

    A clip gets the mean over its frames. A prompt is cut to the model's limit. The model loads at the first call.
    """

    def __init__(self, model: str, processor: str | None = None, scale: float = 1.0, batch_size: int = 32) -> None:
        self._names = model, processor or model
        self._scale = scale
        self._batch_size = batch_size
        # Neither loading nor a fast tokenizer may run on two threads.
        self._lock = threading.Lock()
        self._model: Any = None
        self._processor: Any = None

    @torch.no_grad()
    def __call__(self, prompt: str, pixels: np.ndarray, metadata: object = None) -> Tensor:
        frames = pixels.reshape(-1, *pixels.shape[-3:])[..., :3]
        with self._lock:
            if self._model is None:
                self._load()
            starts = range(0, len(frames), self._batch_size)
            logits = torch.cat([self._logits(prompt, frames[start : start + self._batch_size]) for start in starts])
        return logits.view(len(pixels), -1).mean(1).cpu() * self._scale

    def _load(self) -> None:
        from transformers import AutoModel, AutoProcessor

        model = AutoModel.from_pretrained(self._names[0], dtype=torch.float32)
        if not hasattr(model, "logit_scale"):
            raise invalid("model", f"{self._names[0]} is a {type(model).__name__}; give one like CLIP or SigLIP")
        self._processor = AutoProcessor.from_pretrained(self._names[1])
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu")

    def _logits(self, prompt: str, frames: np.ndarray) -> Tensor:
        # SigLIP reads the last position, and was trained with every prompt padded to the limit.
        limit = self._model.config.text_config.max_position_embeddings
        text = self._processor.tokenizer(
            [prompt], padding="max_length", truncation=True, max_length=limit, return_tensors="pt"
        )
        images = self._processor.image_processor(list(frames), input_data_format="channels_last", return_tensors="pt")
        found = self._model(**text.to(self._model.device), **images.to(self._model.device))
        return found.image_embeds @ found.text_embeds[0] * self._model.logit_scale.exp()


# flow_grpo divides PickScore by 26, to bring it near the range from 0 to 1.
pickscore = ImageTextScore("yuvalkirstain/PickScore_v1", "laion/CLIP-ViT-H-14-laion2B-s32B-b79K", scale=1 / 26)
siglip = ImageTextScore("google/siglip-base-patch16-224")
