"""A Qwen3 decoder with two sets of weights: one reads and generates text, the other denoises. They share a KV cache."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flowtick.models.sensenova import pixels, source
from flowtick.models.sensenova.prefix import Part, Prefix
from flowtick.nn import blocks, embeddings, gradients
from flowtick.nn.adapters import Applied, LoraSpan, LoraSpans, lora_spans
from flowtick.nn.architecture import Architecture, Sample
from flowtick.nn.kernels import Spans
from flowtick.nn.kv_cache import KVCache
from flowtick.nn.layers import Layers
from flowtick.nn.ops import Ops

# How the names of the two sets of weights end.
SUFFIXES = TEXT, IMAGE = "", "_mot_gen"
# The keys and values that a block has made so far, for each sequence.
Made = dict[KVCache, list[tuple[Tensor, Tensor]]]


class Packed:
    """Parts that go through the layers as one matrix, under one set of weights."""

    def __init__(self, ops: Ops, language: Mapping[str, Any], parts: Sequence[tuple[Part, Applied]]) -> None:
        self.parts = [part for part, _ in parts]
        self.adapters = [lora for _, lora in parts]
        self.suffix = TEXT if self.parts[0].span.kept else IMAGE
        self.lengths = [part.span.length for part in self.parts]
        self.loras = lora_spans(self.adapters, self.lengths)
        # Each part's queries and keys, for a call of attention of its own.
        self.spans = {}
        for part in self.parts:
            if not part.generated:
                counts = part.span.length, part.span.start + part.span.length
                self.spans[part] = [Spans.of([count], ops.device) for count in counts]
        # Half of a head turns with time, a quarter with the row and a quarter with the column.
        head_dim = source.heads(language)[2]
        positions = ops.upload(np.concatenate([part.positions for part in self.parts]))
        time = embeddings.rope(positions[:, :1], [head_dim // 2], source.time_theta(language))
        space = embeddings.rope(positions[:, 1:], [head_dim // 4] * 2, language.get("rope_theta_hw", 10000.0))
        # Each [tokens, 1, axes, pairs, (cos, sin)].
        self.ropes = time.to(ops.dtype)[:, None, None], space.to(ops.dtype).unflatten(1, (2, -1))[:, None]

    def layer(self, holder: Layers, name: str) -> Any:
        return getattr(holder, name + self.suffix)


class SenseNovaTransformer(Architecture):
    model_class = "SenseNovaModel"
    config_keys = "settings shapes"
    has_own_forward = False

    @classmethod
    def stock_class(cls) -> Any:
        from flowtick.models.sensenova.model import SenseNovaModel

        return SenseNovaModel

    @classmethod
    def heads(cls, config: Mapping[str, Any]) -> tuple[int, int]:
        heads, _, head_dim = source.heads(config["settings"]["llm_config"])
        return heads, head_dim

    @classmethod
    def cached_per_token(cls, config: Mapping[str, Any]) -> int:
        language = config["settings"]["llm_config"]
        _, key_heads, head_dim = source.heads(language)
        return 2 * language["num_hidden_layers"] * key_heads * head_dim

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> None:
        """No library has code for this model that could change."""

    @classmethod
    def samples_of(  # type: ignore[override]
        cls,
        hidden_states: Tensor,
        time: Tensor,
        size: tuple[int, int],
        prompt_embeds: Tensor | None = None,
        prompt_positions: Tensor | None = None,
        thought_token_ids: Tensor | None = None,
    ) -> list[Sample]:
        """A denoiser gives no prompt, since each sample's cache holds its `Prefix`."""
        samples = []
        for index, latents in enumerate(hidden_states):
            sample = Sample(latents, time[index], latents[:0], {"size": size, "thought": ()})
            if prompt_embeds is not None and prompt_positions is not None:
                sample.text = prompt_embeds[index]
                sample.others["positions"] = prompt_positions[index].cpu()
            if thought_token_ids is not None:
                sample.others["thought"] = tuple(thought_token_ids[index].tolist())
            samples.append(sample)
        return samples

    def forward(self) -> Sequence[Tensor]:
        """Each sample's clean latents."""
        settings, language = self.config.settings, self.model.language_model
        side = source.token_side(settings)
        prefixes, prompts = self._prefixes()
        embedded: dict[int, Tensor] = {}  # a sample's branches share its image
        images = []
        for sample, prefix in zip(self.samples, prefixes, strict=True):
            if sample.latents.data_ptr() not in embedded:
                embedded[sample.latents.data_ptr()] = self._embed_image(sample)
            height, width = sample.others["size"]
            images.append(
                (prefix.image(embedded[sample.latents.data_ptr()], height // side, width // side), sample.lora)
            )
        hidden = self.decode([*prompts, *images])
        outputs = []
        for sample, x in zip(self.samples, hidden[len(prompts) :], strict=True):
            rows = sample.others["size"][0] // side
            outputs.append(pixels.predicted(self.ops, self.model.fm_modules.fm_head, x, rows, side, sample.lora))
        outputs[0] = gradients.tie(outputs[0], hidden[: len(prompts)])
        outputs[0] = blocks.skipping(outputs[0], language.lm_head, language.model.embed_tokens)
        return outputs

    def decode(self, parts: Sequence[tuple[Part, Applied]]) -> list[Tensor]:
        """Each part's last hidden states. A part sees the earlier ones of its sequence, here or in its cache."""
        decoder = self.model.language_model.model
        together = [[part] for part in parts]
        if self.ops.kernels.batch_invariant:
            together = [list(alike) for _, alike in itertools.groupby(parts, lambda part: part[0].span.kept)]
        packs = [Packed(self.ops, self.config.settings["llm_config"], own) for own in together]
        hidden = [torch.cat([self._embeds(part) for part in pack.parts]) for pack in packs]
        for block in self.blocks(decoder.layers, partial(self._block, packs)):
            hidden = block(*hidden)
        outputs: list[Tensor] = []
        for pack, x in zip(packs, hidden, strict=True):
            outputs += pack.layer(decoder, "norm")(x, pack.loras).split(pack.lengths)
        return outputs

    def logits(self, hidden: Sequence[Tensor], adapters: Sequence[Applied]) -> list[Tensor]:
        """From one token's hidden state for each."""
        head = self.model.language_model.lm_head
        if hidden and self.ops.kernels.batch_invariant:
            return list(head(torch.stack(list(hidden)), lora_spans(adapters, [1] * len(hidden))))
        return [head.apply(x[None].clone(), lora)[0] for x, lora in zip(hidden, adapters, strict=True)]

    def _block(self, packs: Sequence[Packed], block: Layers, *hidden: Tensor) -> tuple[Tensor, ...]:
        index = self.model.language_model.model.layers.index(block)
        made: Made = {}
        results = []
        for pack, x in zip(packs, hidden, strict=True):
            loras, attention, mlp = pack.loras, block.self_attn, pack.layer(block, "mlp")
            normed = pack.layer(block, "input_layernorm")(x, loras)
            heads = [self._heads(pack, attention, name, normed).split(pack.lengths) for name in "qkv"]
            attended = [self._attend(index, pack, made, *own) for own in zip(pack.parts, *heads, strict=True)]
            x = x + pack.layer(attention, "o_proj")(torch.cat(attended).flatten(1), loras)
            normed = pack.layer(block, "post_attention_layernorm")(x, loras)
            wide = self.ops.activate("silu", mlp.gate_proj(normed, loras), mlp.up_proj(normed, loras))
            results.append(x + mlp.down_proj(wide, loras))
        return tuple(results)

    def _heads(self, pack: Packed, attention: Layers, name: str, x: Tensor) -> Tensor:
        """[tokens, heads, head_dim]. Each half of a query or a key has its own norm and its own RoPE."""
        x = pack.layer(attention, f"{name}_proj")(x, pack.loras).unflatten(1, (-1, self.heads(self.config)[1]))
        if name == "v":
            return x
        loras = _for_each_head(pack.loras, x.shape[1])
        halves = []
        for half, norm, rope in zip(x.chunk(2, -1), ("norm", "norm_hw"), pack.ropes, strict=True):
            normed = pack.layer(attention, f"{name}_{norm}")(half.flatten(0, 1).contiguous(), loras)
            first, second = normed.view(*x.shape[:2], rope.shape[2], 2, -1).unbind(-2)
            cos, sin = rope.unbind(-1)
            halves.append(torch.stack([first * cos - second * sin, second * cos + first * sin], -2).flatten(2))
        return torch.cat(halves, -1)

    def _attend(self, layer: int, pack: Packed, made: Made, part: Part, *heads: Tensor) -> Tensor:
        span = part.span
        query, key, value = heads
        if part.generated:  # which reads the cache in place
            return span.attend(layer, _as_cached(query), _as_cached(key), _as_cached(value), None, None)[0].transpose(
                0, 1
            )
        seen = [*made.get(span.cache, ()), (key, value)]
        if span.cache.capacity and span.start:
            keys, values = (cached[0, :, : span.start].transpose(0, 1) for cached in span.cache.layers[layer])
            seen = [(keys, values), (key, value)]
        if span.kept and span.cache.capacity:
            span.cache.write(layer, span.start, _as_cached(key), _as_cached(value))
        elif span.kept:
            made[span.cache] = seen
        sharing = query.shape[1] // key.shape[1]
        keys, values = (torch.cat(own).repeat_interleave(sharing, 1) for own in zip(*seen, strict=True))
        of_queries, of_keys = pack.spans[part]
        return self.ops.attention(query.contiguous(), keys, values, of_queries, of_keys, span.causal)

    def _prefixes(self) -> tuple[list[Prefix], list[tuple[Part, Applied]]]:
        """Each sample's, and the parts of those that have no cache. A trainer's rows share a prompt's."""
        prefixes = []
        made: dict[object, Prefix] = {}
        for sample in self.samples:
            key = sample.text.data_ptr(), len(sample.text), sample.others["thought"]
            if sample.cache is None and key not in made:
                made[key] = Prefix.of_prompt(sample.text, sample.others["positions"], capacity=0)
                if sample.others["thought"]:
                    made[key].queue_thought(list(sample.others["thought"]))
            prefixes.append(made[key] if sample.cache is None else sample.cache["prefix"])
        return prefixes, [(part, ()) for prefix in made.values() for part in prefix.waiting]

    def _embeds(self, part: Part) -> Tensor:
        if part.inputs.is_floating_point():
            return part.inputs.to(self.ops.dtype)
        return F.embedding(self.ops.upload(part.inputs.numpy()), self.model.language_model.model.embed_tokens.weight())

    def _embed_image(self, sample: Sample) -> Tensor:
        settings, layers = self.config.settings, self.model.fm_modules
        side = source.token_side(settings)
        height, width = sample.others["size"]
        condition = self._embed_number(layers.timestep_embedder, sample.timestep, sample.lora)
        if settings.get("add_noise_scale_embedding"):
            share = source.noise_scale(settings, height, width) / source.largest_noise_scale(settings)
            number = self.ops.upload(np.array(share, np.float32))
            condition = condition + self._embed_number(layers.noise_scale_embedder, number, sample.lora)
        image = source.unpack(sample.latents, height // side, side).permute(2, 0, 1)
        theta = source.vision_theta(settings)
        return pixels.tokens(self.ops, layers.vision_model_mot_gen, image, theta, sample.lora) + condition

    def _embed_number(self, embedder: Layers, number: Tensor, lora: Applied) -> Tensor:
        sinusoids = embeddings.sinusoids(number[None]).to(self.ops.dtype)
        return pixels.perceptron(self.ops, embedder.mlp, sinusoids, "silu", lora)


def _for_each_head(loras: LoraSpans, heads: int) -> LoraSpans:
    return [LoraSpan(lora, slice(rows.start * heads, rows.stop * heads)) for lora, rows in loras]


def _as_cached(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]
