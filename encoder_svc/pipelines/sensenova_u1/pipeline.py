"""A prompt's embeddings and positions, input images included."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from encoder_svc.pipelines.sensenova_u1.images import read_images
from encoder_svc.pipelines.sensenova_u1.template import PLACEHOLDER, conversations
from flowtick import sensenova
from flowtick.checkpoint import Checkpoint
from flowtick.device import Placement
from flowtick.errors import invalid
from flowtick.pipeline import EncoderHalf, Job

_IMAGENET_MEAN, _IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Prompt:
    """Runs of token IDs, with an image between each run and the next."""

    texts: list[list[int]]
    images: tuple[np.ndarray, ...]


class Pipeline(EncoderHalf[Prompt]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(checkpoint, placement)
        source = sensenova.Source(checkpoint, placement)
        own = (sensenova.TOKEN_EMBEDDING, "vision_model.")
        placement.require_room(sum(math.prod(shape) for name, shape in source.shapes.items() if name.startswith(own)))
        self.tokenizer, self.side = source.tokenizer(), source.token_side
        self.context = source.context
        self.words = torch.nn.Embedding.from_pretrained(source.weight(sensenova.TOKEN_EMBEDDING))
        self.patches = sensenova.PatchEmbedding(source, "vision_model")

    def prompts(self, job: Job, warnings: list[str]) -> dict[str, Prompt]:
        texts = conversations(job.request)
        images = read_images(job.request.image, self.side, warnings)
        return {name: self._tokenise(text, () if name == sensenova.EMPTY else images) for name, text in texts.items()}

    def _tokenise(self, text: str, images: tuple[np.ndarray, ...]) -> Prompt:
        marked = text.replace(PLACEHOLDER, sensenova.IMAGE_START + PLACEHOLDER + sensenova.IMAGE_END, len(images))
        texts = [self.tokenizer.encode(run, add_special_tokens=False) for run in marked.split(PLACEHOLDER, len(images))]
        if (length := sum(map(len, texts)) + len(images)) >= self.context:
            raise invalid("prompt", f"takes {length} tokens with its template; shorten it to under {self.context}")
        return Prompt(texts, images)

    def encode(self, prompt: Prompt) -> dict[str, torch.Tensor]:
        """`embeds` [L, D], and `positions` [L, 3]: time, row and column. The tokens of an image share one time."""
        embeds, positions, time = [], [], 0
        for ids, image in zip(prompt.texts, (*prompt.images, None), strict=True):
            embeds.append(self.words(self.placement.upload(torch.tensor(ids))))
            positions.append(F.pad(torch.arange(time, time + len(ids))[:, None], (0, 2)))
            time += len(ids)
            if image is not None:
                # vllm-omni rounds input images to bf16 whatever the model's dtype, and we match it.
                pixels = ((torch.tensor(image) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD).bfloat16()
                embeds.append(self.patches(self.placement.upload(pixels).permute(2, 0, 1)))
                places = sensenova.grid(image.shape[0] // self.side, image.shape[1] // self.side)
                positions.append(F.pad(places, (1, 0), value=time))
                time += 1
        return {"embeds": torch.cat(embeds), "positions": torch.cat(positions)}
