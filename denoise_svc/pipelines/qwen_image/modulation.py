"""The shifts, scales and gates of every block. They depend only on the timestep and the weights: so a cache."""

import math
import weakref
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from cachetools import LRUCache

from denoise_svc.layers.lora import Lora
from denoise_svc.pipelines.qwen_image.layers import MODULATION, Layers

# A miss reads a third of the model's weights, so it serves this many steps. The row count never varies, since a GPU
# would pick another kernel for another count, and a result would then depend on what was cached.
_AHEAD = 16
_CACHE_BYTES = 512 * 2**20
_CACHE_ENTRIES = 1024
# A timestep, and the adapter's key.
_Key = tuple[float, object]


class Modulation:
    """A vector is [12·blocks + 2, width]: in each block, (shift, scale, gate) for attention and for the MLP, of the
    image and then of the text; and last the output's (scale, shift).
    """

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        blocks = range(layers.config["num_layers"])
        self._names = [f"transformer_blocks.{block}.{stream}_mod.1" for block in blocks for stream in ("img", "txt")]
        self._names.append("norm_out.linear")
        self._width = layers.shapes["img_in.bias"][0]
        self._vector_bytes = (12 * len(blocks) + 2) * self._width * layers.placement.dtype.itemsize
        entries = min(max(_CACHE_BYTES // self._vector_bytes, _AHEAD), _CACHE_ENTRIES)
        self._recent: LRUCache[_Key, torch.Tensor] = LRUCache(entries)
        # The recent vectors, and those that live requests hold.
        self._alive: weakref.WeakValueDictionary[_Key, torch.Tensor] = weakref.WeakValueDictionary()
        self._frequencies = torch.exp(-math.log(10000) * torch.arange(128, dtype=torch.float32) / 128)

    def clear(self) -> None:
        """The base weights have changed, or must leave the device."""
        self._recent.clear()
        self._alive.clear()

    def held_bytes(self, steps: int) -> int:
        """The most that the `Vectors` of a request of so many steps hold, with one for its input images."""
        return (min(steps, _AHEAD + 1) + bool(self._layers.config.get("zero_cond_t"))) * self._vector_bytes

    def relevant(self, lora: Lora | None) -> Lora | None:
        """The LoRA, if it changes these vectors."""
        return lora if lora and any(map(MODULATION.search, lora.layers)) else None

    def get(self, times: Sequence[float], step: int, lora: Lora | None) -> torch.Tensor:
        """The vector for `times[step]`, a timestep / 1000 in the model's dtype."""
        return self.ahead(times, step, lora)[0]

    def ahead(self, times: Sequence[float], step: int, lora: Lora | None) -> list[torch.Tensor]:
        """The vector for `times[step]`, and as many of the next ones as are at hand."""
        coming = times[step : step + _AHEAD]
        keys = [(time, lora and lora.key) for time in coming]
        vectors = []
        if keys[0] not in self._alive:
            for key, vector in zip(keys, self._compute(coming, lora), strict=False):
                vectors.append(self._alive.setdefault(key, vector.clone()))
        else:
            for key in keys:
                if (known := self._alive.get(key)) is None:
                    break
                vectors.append(known)
        self._recent.update(zip(keys, vectors, strict=False))
        return vectors

    def _compute(self, times: Sequence[float], lora: Lora | None) -> torch.Tensor:
        def silu(x: torch.Tensor) -> torch.Tensor:
            # Row by row: a CPU rounds the last few numbers of a tensor another way.
            return torch.stack([F.silu(row) for row in x])

        layers = self._layers
        placement = self._layers.placement
        angles = [1000 * (time * self._frequencies) for time in (*times, *[0.0] * (_AHEAD - len(times)))]
        x = placement.upload(torch.stack([torch.cat((row.cos(), row.sin())) for row in angles])).to(placement.dtype)
        x = silu(layers("time_text_embed.timestep_embedder.linear_1", x, lora))
        x = silu(layers("time_text_embed.timestep_embedder.linear_2", x, lora))
        return torch.cat([layers(name, x, lora) for name in self._names], 1).view(_AHEAD, -1, self._width)


class Vectors:
    """One request's modulation. It holds its next steps' vectors, so no number of other schedules can evict them."""

    def __init__(self, modulation: Modulation, times: Sequence[float], lora: Lora | None) -> None:
        self._modulation = modulation
        self._times = times
        self._lora = modulation.relevant(lora)
        self._held: dict[int, torch.Tensor] = {}

    def at(self, step: int) -> torch.Tensor:
        if step not in self._held:
            # Some of a group's samples may be a step behind.
            self._held = {held: vector for held, vector in self._held.items() if held == step - 1}
            self._held.update(enumerate(self._modulation.ahead(self._times, step, self._lora), step))
        return self._held[step]
