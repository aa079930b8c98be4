"""The forward pass of Qwen-Image-2.1's transformer: one stream of a prefix (text and input images) and then latents.

Text sees what comes before it; an image sees that, and all of itself. The prefix is at time 0, so it is the same at
every step: a request computes it once, and keeps its keys and values.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flowtick.nn import blocks, embeddings
from flowtick.nn.adapters import LoraSpans, lora_spans
from flowtick.nn.architecture import Architecture, Sample, unpadded
from flowtick.nn.kernels import Spans
from flowtick.nn.layers import Layers
from flowtick.nn.streams import Joint, ranges, starts_of

# The transformer puts this many latents in the place of each of the text encoder's image tokens.
LATENTS_PER_SLOT = 4


class Segment(NamedTuple):
    """A run of text, or one image."""

    is_text: bool
    # Its rows of the prompt's embeddings, or of the latents.
    source: slice
    positions: np.ndarray


class Queries(NamedTuple):
    """Segments that share a call of attention, with the rows of their queries and of the keys that they see."""

    rows: Tensor
    spans: Spans
    key_rows: Tensor
    key_spans: Spans
    causal: bool


class QwenImage21Transformer(Architecture):
    model_class = "QwenImage21Transformer2DModel"
    config_keys = """
        patch_size in_channels out_channels num_layers attention_head_dim num_attention_heads context_in_dim mlp_ratio
        axes_dims_rope eps causal_condition
    """

    @classmethod
    def supports(cls, config: Mapping[str, Any]) -> bool:
        return config.get("causal_condition", True)

    @classmethod
    def cached_per_token(cls, config: Mapping[str, Any]) -> int:
        return 2 * config["num_layers"] * super().cached_per_token(config)

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"num_layers": 2, "num_attention_heads": 2, "context_in_dim": 8}, {
            "hidden_states": torch.randn(1, 12, config["in_channels"]),
            "encoder_hidden_states": torch.randn(1, 5, 8),
            "timestep": torch.tensor([0.3]),
            "img_shapes": [[(1, 2, 2), (1, 2, 4)]],
            "img_mask": torch.tensor([[0, 0, 1, 0, 0, 1, 1]]).bool(),
        }

    @classmethod
    def samples_of(  # type: ignore[override]
        cls,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_shapes: Any,
        img_mask: Tensor,
        encoder_hidden_states_mask: Tensor | None = None,
    ) -> list[Sample]:
        samples = []
        timesteps = timestep.expand(len(hidden_states))
        slots = img_mask.bool().cpu().expand(len(hidden_states), -1)
        for index, text in enumerate(unpadded(encoder_hidden_states, encoder_hidden_states_mask)):
            segments = _segments(slots[index, : len(text)].tolist(), img_shapes[min(index, len(img_shapes) - 1)])
            samples.append(Sample(hidden_states[index], timesteps[index], text, {"segments": segments}))
        return samples

    @classmethod
    def batched(cls, outputs: Sequence[Tensor]) -> Tensor:
        """Callers read the latents' rows, which are the last."""
        return pad_sequence(list(outputs), batch_first=True, padding_side="left")

    def forward(self) -> Sequence[Tensor]:
        ops, model = self.ops, self.model
        # Each sample's keys and values in every block, if an earlier step has left them.
        self.kept = [(sample.cache or {}).get("prefix") for sample in self.samples]
        self.made: list[list[Tensor]] = [[] for _ in self.samples]
        running = [own[-1:] if kept else own for own, kept in zip(self.each("segments"), self.kept, strict=True)]
        self._lay_out(running)
        stream = self.tokens
        x = stream.pack(self._embedded(running))

        # Each sample has two rows in the tables: at its own time, and at time 0 for its prefix.
        loras = lora_spans(self.adapters, [2] * len(self.samples))
        timesteps = self.timesteps().to(ops.dtype).float()
        sinusoids = embeddings.sinusoids(1000 * torch.stack([timesteps, torch.zeros_like(timesteps)], 1).flatten())
        time = blocks.two_layers(ops, model.time_text_embed.timestep_embedder, sinusoids.to(ops.dtype), loras)
        time = ops.activate("silu", time)
        scale, gate, mlp_scale, mlp_gate = model.modulation[1](time, loras).chunk(4, 1)
        table = torch.cat([scale, ops.activate("tanh", gate), mlp_scale, ops.activate("tanh", mlp_gate)], 1)

        for block in self.blocks(model.transformer_blocks, self._block):
            x = block(x, table)
        normed = model.norm_out.norm.modulate(x, stream.rows, model.norm_out.linear(time, loras), None)
        outputs = stream.unpack(model.proj_out(normed, stream.loras))
        for sample, made in zip(self.samples, self.made, strict=True):
            if made and sample.cache is not None:
                sample.cache["prefix"] = made
        return outputs

    def _block(self, block: Layers, x: Tensor, table: Tensor) -> Tensor:
        ops, stream, attention, mlp = self.ops, self.tokens, block.attn, block.img_mlp
        scale, gate, mlp_scale, mlp_gate = table.chunk(4, 1)
        normed = block.img_norm1.modulate(x, stream.rows, scale, None)
        query, key, value = map(self.joint.join, blocks.image_heads(attention, normed, stream))
        key, value = self._with_prefixes(self.model.transformer_blocks.index(block), key, value)
        (attended,) = self.joint.split(self._attend(query, key, value))
        x = ops.add_gated(x, attention.to_out[0](attended, stream.loras), stream.rows, gate)
        normed = block.img_norm2.modulate(x, stream.rows, mlp_scale, None)
        wide = ops.activate("silu", mlp.gate_layer(normed, stream.loras), mlp.proj(normed, stream.loras))
        return ops.clip(ops.add_gated(x, mlp.out(wide, stream.loras), stream.rows, mlp_gate))

    def _with_prefixes(self, block: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of each whole sequence. New prefixes' are noted for their samples' caches."""
        keys: list[Tensor] = []
        values: list[Tensor] = []
        lengths = self.tokens.lengths
        for index, (own_key, own_value) in enumerate(zip(key.split(lengths), value.split(lengths), strict=True)):
            sample, kept = self.samples[index], self.kept[index]
            if kept:
                keys.append(kept[block][0])
                values.append(kept[block][1])
            elif sample.cache is not None and self._fills_cache(index):
                prefix = len(own_key) - len(sample.others["segments"][-1].positions)
                self.made[index].append(torch.stack([own_key[:prefix], own_value[:prefix]]))
            keys.append(own_key)
            values.append(own_value)
        return (torch.cat(keys), torch.cat(values)) if any(self.kept) else (key, value)

    def _fills_cache(self, index: int) -> bool:
        """A group's samples share one cache, which the first of them fills."""
        return not any(earlier.cache is self.samples[index].cache for earlier in self.samples[:index])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ops = self.ops
        if all(self.kept):
            return ops.attention(query, key, value, self.calls[0].spans, self.calls[0].key_spans)
        attended = []
        for call in self.calls:
            seen = key.index_select(0, call.key_rows), value.index_select(0, call.key_rows)
            attended.append(
                ops.attention(query.index_select(0, call.rows), *seen, call.spans, call.key_spans, call.causal)
            )
        return torch.cat(attended).index_select(0, self.order)

    def _embedded(self, running: Sequence[Sequence[Segment]]) -> list[Tensor]:
        """Each sample's running segments, one after another."""
        sources = [(one, segment) for one, own in zip(self.samples, running, strict=True) for segment in own]
        pieces = {}
        for is_text, embed in ((False, self.model.img_in), (True, self._embed_text)):
            alike = [(sample, segment) for sample, segment in sources if segment.is_text == is_text]
            inputs = [(sample.text if is_text else sample.latents)[segment.source] for sample, segment in alike]
            if inputs:
                pieces[is_text] = iter(self.embedded(embed, inputs, [sample.lora for sample, _ in alike]))
        return [next(pieces[segment.is_text]) for _, segment in sources]

    def _embed_text(self, text: Tensor, loras: LoraSpans) -> Tensor:
        embedder = self.model.txt_in
        wide = embedder.in_layer(embedder.text_norm(text, loras, offset=1.0), loras)
        return embedder.out_layer(self.ops.activate("gelu_tanh", wide), loras)

    def _lay_out(self, running: Sequence[Sequence[Segment]]) -> None:
        ops = self.ops
        positions = [np.concatenate([segment.positions for segment in own]) for own in running]
        rows = []
        for index, own in enumerate(running):
            rows.append(np.full(len(positions[index]), 2 * index + 1))
            rows[-1][-len(own[-1].positions) :] = 2 * index
        self.tokens = self.stream_at(positions, self.config.axes_dims_rope, 10000, np.concatenate(rows))
        self.joint = Joint(ops, self.config.num_attention_heads, self.tokens)

        # For images and for text: each segment's first query, its queries, its sequence's first key, and its keys.
        spans: dict[bool, list[tuple[int, int, int, int]]] = {False: [], True: []}
        whole = [sum(len(segment.positions) for segment in own) for own in self.each("segments")]
        query = 0
        for own, first_key, keys, length in zip(running, starts_of(whole), whole, self.tokens.lengths, strict=True):
            seen = keys - length
            for segment in own:
                count = len(segment.positions)
                seen += count
                spans[segment.is_text].append((query, count, first_key, seen))
                query += count
        self.calls = []
        order = []
        for causal, listed in spans.items():
            if not listed:
                continue
            starts, counts, key_starts, key_counts = zip(*listed, strict=True)
            order.append(ranges(starts, counts))
            of_keys = ops.upload(ranges(key_starts, key_counts)), Spans.of(key_counts, ops.device)
            self.calls.append(Queries(ops.upload(order[-1]), Spans.of(counts, ops.device), *of_keys, causal))
        self.order = ops.upload(np.concatenate(order).argsort())


def _segments(slots: list[bool], shapes: Sequence[Sequence[int]]) -> list[Segment]:
    """`slots` is true for the prompt's rows that stand for input images. The last shape is the sample's own."""
    segments = []
    row = latent = position = 0
    slots = [*slots, True]
    for _, height, width in shapes:
        words = slots.index(True, row) - row
        if words:
            diagonal = np.arange(position, position + words)[:, None].repeat(3, 1)
            segments.append(Segment(True, slice(row, row + words), diagonal))
        position += words
        grid = embeddings.grid([position], embeddings.centred(height), embeddings.centred(width))
        segments.append(Segment(False, slice(latent, latent + len(grid)), grid))
        position += max(height, width)
        latent += len(grid)
        row += words + len(grid) // LATENTS_PER_SLOT
    return segments
