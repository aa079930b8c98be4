"""The forward pass of LTX-2's transformer: a clip and its sound, each with weights of its own.

In a block, each attends to itself, to the prompt and to the other, and then has its MLP.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick.errors import invalid
from flowtick.models.ltx2 import positions
from flowtick.nn import blocks, embeddings
from flowtick.nn.adapters import LoraSpans, lora_spans
from flowtick.nn.architecture import Architecture, Sample, require
from flowtick.nn.blocks import Modulation
from flowtick.nn.layers import Layers, Linear, Norm
from flowtick.nn.streams import Heads, Joint, Stream


@dataclass
class Side:
    """The video's or the audio's part in a pass. A table has a row for each of its timesteps."""

    # What the names of its layers start with.
    prefix: str
    tokens: Joint
    text: Joint
    # [tokens, width / 2, (cos, sin)], for attention to the other side.
    cross_rope: Tensor
    loras: LoraSpans
    # [rows of a table, 1]: 0 where modality guidance cuts the two sides apart.
    coupled: Tensor

    @property
    def stream(self) -> Stream:
        return self.tokens.streams[0]

    def layer(self, holder: Layers, name: str) -> Any:
        return getattr(holder, self.prefix + name)


class Ltx2Transformer(Architecture):
    model_class = "LTX2VideoTransformer3DModel"
    config_keys = """
        in_channels out_channels num_attention_heads attention_head_dim cross_attention_dim vae_scale_factors
        pos_embed_max_pos base_height base_width gated_attn cross_attn_mod audio_in_channels audio_out_channels
        audio_num_attention_heads audio_attention_head_dim audio_cross_attention_dim audio_scale_factor
        audio_pos_embed_max_pos audio_sampling_rate audio_hop_length audio_gated_attn audio_cross_attn_mod num_layers
        norm_eps caption_channels attention_bias attention_out_bias rope_theta causal_offset timestep_scale_multiplier
        cross_attn_timestep_scale_multiplier rope_type use_prompt_embeddings perturbed_attn ff_bias audio_ff_bias
    """
    takes_fp32_timesteps = True

    @classmethod
    def supports(cls, config: Mapping[str, Any]) -> bool:
        alike = config.get("cross_attn_mod") == config.get("audio_cross_attn_mod")
        usual = config["rope_double_precision"] and config.get("use_prompt_adaln_single", True)
        return alike and usual and config["num_attention_heads"] == config["audio_num_attention_heads"]

    @classmethod
    def cached_per_token(cls, config: Mapping[str, Any]) -> int:
        return config["cross_attention_dim"] if config.get("use_prompt_embeddings", True) else 0

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        widths = 2 * config["attention_head_dim"], 2 * config["audio_attention_head_dim"]
        small = {"num_layers": 2, "num_attention_heads": 2, "audio_num_attention_heads": 2, "caption_channels": 8}
        small |= {"cross_attention_dim": widths[0], "audio_cross_attention_dim": widths[1]}
        text_widths = (8, 8) if config.get("use_prompt_embeddings", True) else widths
        sigma = torch.tensor([300.0])
        return small, {
            "hidden_states": torch.randn(1, 12, config["in_channels"]),
            "audio_hidden_states": torch.randn(1, 4, config["audio_in_channels"]),
            "encoder_hidden_states": torch.randn(1, 5, text_widths[0]),
            "audio_encoder_hidden_states": torch.randn(1, 5, text_widths[1]),
            "timestep": sigma * (torch.arange(12) >= 6)[None],
            **{"audio_timestep": sigma, "sigma": sigma, "use_cross_timestep": True},
            **{"num_frames": 2, "height": 2, "width": 3, "audio_num_frames": 4},
            "spatio_temporal_guidance_blocks": [1] if config.get("perturbed_attn") else None,
        }

    @classmethod
    def check(cls, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        for name in ("num_frames", "height", "width"):
            require(arguments, name, True)
        if config.get("cross_attn_mod") or arguments.get("use_cross_timestep"):
            require(arguments, "sigma", True)
        for name in ("encoder_attention_mask", "audio_encoder_attention_mask"):
            mask = arguments.get(name)
            if mask is not None and not (mask.ndim == 2 and mask.all()):
                raise invalid(name, "hides some of the prompt's rows, and the connectors' mask never does; give theirs")
        timestep = arguments["timestep"]
        if timestep.numel() > len(timestep) and timestep.unflatten(1, (arguments["num_frames"], -1)).diff().any():
            raise invalid("timestep", "differs within a frame, and flowtick's pass takes one for each frame")
        audio_timestep = arguments.get("audio_timestep")
        if (timestep if audio_timestep is None else audio_timestep).reshape(len(timestep), -1).diff().any():
            raise invalid("audio_timestep", "differs within a sample, and flowtick's pass takes one for each")

    @classmethod
    def samples_of(  # type: ignore[override]
        cls,
        hidden_states: Tensor,
        audio_hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        audio_encoder_hidden_states: Tensor,
        timestep: Tensor,
        num_frames: int,
        height: int,
        width: int,
        fps: float = 24.0,
        audio_timestep: Tensor | None = None,
        sigma: Tensor | None = None,
        audio_sigma: Tensor | None = None,
        video_coords: Tensor | None = None,
        audio_coords: Tensor | None = None,
        isolate_modalities: bool = False,
        spatio_temporal_guidance_blocks: Sequence[int] | None = None,
        use_cross_timestep: bool = False,
        audio_num_frames: int | None = None,
        encoder_attention_mask: Tensor | None = None,
        audio_encoder_attention_mask: Tensor | None = None,
    ) -> list[Sample]:
        """A sample has one timestep for its video, or one for each frame."""
        count = len(hidden_states)
        by_token = timestep.reshape(len(timestep), -1).expand(count, -1)
        by_frame = by_token[:, :: max(by_token.shape[1] // num_frames, 1)]

        def first(times: Tensor) -> Tensor:
            return times.reshape(len(times), -1)[:, :1].expand(count, 1)

        audio_times = first(timestep if audio_timestep is None else audio_timestep)
        sigmas = audio_times if sigma is None else first(sigma)
        audio_sigmas = sigmas if audio_sigma is None else first(audio_sigma)
        samples = []
        for index in range(count):
            others = {
                "audio": audio_hidden_states[index],
                "audio_text": audio_encoder_hidden_states[index],
                "audio_timestep": audio_times[index],
                "sigma": sigmas[index],
                "audio_sigma": audio_sigmas[index],
                # What conditions each side's attention to the other.
                "cross": audio_sigmas[index].expand(by_frame.shape[1]) if use_cross_timestep else by_frame[index],
                "audio_cross": (sigmas if use_cross_timestep else audio_times)[index],
                "places": positions.Clip(num_frames, height, width, fps)
                if video_coords is None
                else video_coords[index],
                "audio_places": audio_hidden_states.shape[1] if audio_coords is None else audio_coords[index],
                "isolated": isolate_modalities,
                "skipped": spatio_temporal_guidance_blocks or (),
            }
            samples.append(Sample(hidden_states[index], by_frame[index], encoder_hidden_states[index], others))
        return samples

    @classmethod
    def batched(cls, outputs: Sequence[Any]) -> tuple[Tensor, ...]:
        return tuple(map(torch.stack, zip(*outputs, strict=True)))

    @classmethod
    def returned(cls, output: Any, return_dict: bool) -> Any:
        from diffusers.models.transformers.transformer_ltx2 import AudioVisualModelOutput

        return AudioVisualModelOutput(*output) if return_dict else output

    def forward(self) -> Sequence[Any]:
        """Each sample's video and audio."""
        model = self.model
        latents = [sample.latents for sample in self.samples], self.each("audio")
        times = [sample.timestep for sample in self.samples], self.each("audio_timestep")
        self.sides = self._side("", latents[0], times[0]), self._side("audio_", latents[1], times[1])
        states = []
        conditions = []
        last_times = []
        for side, own_latents, own_times in zip(self.sides, latents, times, strict=True):
            states.append(
                side.layer(model, "proj_in")(side.stream.pack(own_latents).to(self.ops.dtype), side.stream.loras)
            )
            table, time = self._table(side.layer(model, "time_embed"), torch.cat(own_times), side.loras)
            conditions += [table, self._cross_table(side), self._text(side), self._text_table(side)]
            last_times.append(time)
        for block in self.blocks(model.transformer_blocks, self._block):
            states = block(*states, *conditions)
        outputs = map(self._output, self.sides, states, last_times)
        return list(zip(*outputs, strict=True))

    def _block(self, block: Layers, video: Tensor, audio: Tensor, *conditions: Tensor) -> tuple[Tensor, ...]:
        ops = self.ops
        of_sides = conditions[:4], conditions[4:]
        states = []
        modulations = []
        for side, x, (table, _, text, text_table) in zip(self.sides, (video, audio), of_sides, strict=True):
            table = side.layer(block, "scale_shift_table").for_rows(side.loras).float() + table
            modulation = Modulation(ops, side.stream, table[:, : 6 * x.shape[1]])
            normed = modulation.before_attention(side.layer(block, "norm1"), x)
            x = modulation.add_attention(x, self._self_attention(block, side, normed))
            states.append(self._add_text_attention(block, side, x, table, text, text_table))
            modulations.append(modulation)
        states = self._exchange(block, states, [own[1] for own in of_sides])
        return tuple(
            modulation.add_mlp(x, side.layer(block, "norm3"), side.layer(block, "ff"))
            for side, x, modulation in zip(self.sides, states, modulations, strict=True)
        )

    def _self_attention(self, block: Layers, side: Side, x: Tensor) -> Tensor:
        """Where spatio-temporal guidance skips it, a token gets its own value."""
        attention = side.layer(block, "attn1")
        stream = side.stream
        query = self._heads(attention.to_q, attention.norm_q, x, stream, stream.rope)
        key = self._heads(attention.to_k, attention.norm_k, x, stream, stream.rope)
        value = attention.to_v(x, stream.loras)
        attended = blocks.attend(self.ops, side.tokens, query, key, Heads(value))
        index = self.model.transformer_blocks.index(block)
        skips = [index in skipped for skipped in self.each("skipped")]
        if any(skips):
            attended = value.where(stream.own(self.ops.upload(np.repeat(skips, stream.lengths)))[:, None], attended)
        return self._after_attention(attention, x, attended, stream)

    def _add_text_attention(
        self, block: Layers, side: Side, x: Tensor, table: Tensor, text: Tensor, text_table: Tensor
    ) -> Tensor:
        """From 2.3 on, the timestep modulates its queries, the prompt and its result."""
        attention, norm = side.layer(block, "attn2"), side.layer(block, "norm2")
        stream, (of_text,) = side.stream, side.text.streams
        if not self.config.get("cross_attn_mod"):
            return x + self._attend(attention, norm(x, stream.loras), side.tokens, text, side.text)
        shift, scale, gate = table.chunk(9, 1)[6:]
        text_table = side.layer(block, "prompt_scale_shift_table").for_rows(self.loras).float() + text_table
        text_shift, text_scale = text_table.chunk(2, 1)
        shifts = torch.nn.functional.embedding(of_text.rows, text_shift).to(text.dtype)
        text = self.ops.add_gated(shifts, text, of_text.rows, 1 + text_scale)
        update = self._attend(attention, norm.modulate(x, stream.rows, scale, shift), side.tokens, text, side.text)
        return self.ops.add_gated(x, update, stream.rows, gate)

    def _exchange(self, block: Layers, states: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Tensor]:
        """Each side attends to the other as that was before."""
        own_tables = block.video_a2v_cross_attn_scale_shift_table, block.audio_a2v_cross_attn_scale_shift_table
        norms = block.audio_to_video_norm, block.video_to_audio_norm
        # For each side: itself as the video's attention reads it, and as the audio's does.
        modulated = []
        gates = []
        for side, x, table, own_table, norm in zip(self.sides, states, tables, own_tables, norms, strict=True):
            *pairs, gate = (own_table.for_rows(side.loras).float() + table).chunk(5, 1)
            modulated.append([norm.modulate(x, side.stream.rows, *pairs[at : at + 2]) for at in (0, 2)])
            gates.append(gate * side.coupled)
        updated = []
        for own, attention in enumerate((block.audio_to_video_attn, block.video_to_audio_attn)):
            side, other = self.sides[own], self.sides[1 - own]
            keys = modulated[1 - own][own], other.tokens
            update = self._attend(attention, modulated[own][own], side.tokens, *keys, side.cross_rope, other.cross_rope)
            updated.append(self.ops.add_gated(states[own], update, side.stream.rows, gates[own]))
        return updated

    def _attend(
        self,
        attention: Layers,
        x: Tensor,
        queries: Joint,
        other: Tensor,
        keys: Joint,
        rope: Tensor | None = None,
        other_rope: Tensor | None = None,
    ) -> Tensor:
        (stream,), (of_other,) = queries.streams, keys.streams
        query = self._heads(attention.to_q, attention.norm_q, x, stream, rope)
        key = self._heads(attention.to_k, attention.norm_k, other, of_other, other_rope)
        attended = blocks.attend(self.ops, queries, query, key, Heads(attention.to_v(other, of_other.loras)), keys)
        return self._after_attention(attention, x, attended, stream)

    def _heads(self, linear: Linear, norm: Norm, x: Tensor, stream: Stream, rope: Tensor | None) -> Heads:
        """The norm is over all the heads together, and each head has frequencies of its own."""
        y = norm(linear(x, stream.loras), stream.loras)
        if rope is None:
            return Heads(y)
        if self.config.rope_type == "split":  # queries and keys are reordered alike, which changes no score
            y = y.unflatten(1, (self.config.num_attention_heads, 2, -1)).mT.flatten(1)
        return Heads(self.ops.rotate(y[:, None], None, 0.0, rope).flatten(1))

    def _after_attention(self, attention: Layers, x: Tensor, attended: Tensor, stream: Stream) -> Tensor:
        if attention.to_gate_logits is not None:
            gates = 2 * self.ops.activate("sigmoid", attention.to_gate_logits(x, stream.loras))
            attended = (attended.unflatten(1, (gates.shape[1], -1)) * gates[..., None]).flatten(1)
        return attention.to_out[0](attended, stream.loras)

    def _output(self, side: Side, x: Tensor, time: Tensor) -> Sequence[Tensor]:
        model, stream = self.model, side.stream
        table = side.layer(model, "scale_shift_table").for_rows(side.loras).float() + time.float().repeat(1, 2)
        shift, scale = table.chunk(2, 1)
        normed = side.layer(model, "norm_out").modulate(x, stream.rows, scale, shift)
        return stream.unpack(side.layer(model, "proj_out")(normed, stream.loras))

    def _side(self, prefix: str, latents: Sequence[Tensor], times: Sequence[Tensor]) -> Side:
        ops, heads = self.ops, self.config.num_attention_heads
        counts = [len(own) for own in times]
        lengths = [len(own) for own in latents]
        rows = np.repeat(np.arange(sum(counts)), np.repeat(np.array(lengths) // counts, counts))
        rope, cross_rope = positions.ropes(ops, self.config, bool(prefix), self.each(f"{prefix}places"))
        stream = self.stream(lengths, rope, rows)
        texts = self.each("audio_text") if prefix else [sample.text for sample in self.samples]
        text = Joint(ops, heads, self.stream([len(own) for own in texts]))
        coupled = ops.upload(np.repeat(np.logical_not(self.each("isolated")), counts).astype(np.float32)[:, None])
        return Side(
            prefix, Joint(ops, heads, stream), text, stream.own(cross_rope), lora_spans(self.adapters, counts), coupled
        )

    def _table(self, embedder: Layers, times: Tensor, loras: LoraSpans) -> tuple[Tensor, Tensor]:
        """In fp32, and the embedding that it was made from."""
        ops = self.ops
        time = blocks.two_layers(ops, embedder.emb.timestep_embedder, embeddings.sinusoids(times).to(ops.dtype), loras)
        return embedder.linear(ops.activate("silu", time), loras).float(), time

    def _cross_table(self, side: Side) -> Tensor:
        """Two scales and shifts, and a gate."""
        model, config = self.model, self.config
        times = torch.cat(self.each(f"{side.prefix}cross"))
        of_gate = times * (config.cross_attn_timestep_scale_multiplier / config.timestep_scale_multiplier)
        embedders = model.av_cross_attn_video_scale_shift, model.av_cross_attn_video_a2v_gate
        if side.prefix:
            embedders = model.av_cross_attn_audio_scale_shift, model.av_cross_attn_audio_v2a_gate
        return torch.cat(
            [self._table(embedders[0], times, side.loras)[0], self._table(embedders[1], of_gate, side.loras)[0]], 1
        )

    def _text_table(self, side: Side) -> Tensor:
        sigmas = torch.cat(self.each(f"{side.prefix}sigma"))
        if not self.config.get("cross_attn_mod"):
            return sigmas[:0]
        return self._table(side.layer(self.model, "prompt_adaln"), sigmas, self.loras)[0]

    def _text(self, side: Side) -> Tensor:
        """From 2.3 on, the connectors have already projected it."""
        texts: Sequence[Tensor] = self.each("audio_text") if side.prefix else [sample.text for sample in self.samples]
        if self.config.get("use_prompt_embeddings", True):
            projection = side.layer(self.model, "caption_projection")

            def embed(text: Tensor, loras: LoraSpans) -> Tensor:
                return blocks.two_layers(self.ops, projection, text, loras, "gelu_tanh")

            texts = self.embedded_texts(embed, texts, f"{side.prefix}text")
        return side.text.streams[0].pack(texts).to(self.ops.dtype)
