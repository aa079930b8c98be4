"""The forward pass of Wan's transformer: a clip's tokens attend to one another, and then to the prompt's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick.errors import invalid
from flowtick.nn import blocks, embeddings
from flowtick.nn.adapters import LoraSpans, lora_spans
from flowtick.nn.architecture import Architecture, Sample, require
from flowtick.nn.blocks import Modulation
from flowtick.nn.layers import Layers, Linear, Norm
from flowtick.nn.streams import Heads, Joint, Stream

# Beside CLIP's rows, diffusers' forward takes this many of text and no other number. Its authors always give so many.
TEXT_ROWS = 512


class WanTransformer(Architecture):
    model_class = "WanTransformer3DModel"
    config_keys = """
        patch_size num_attention_heads attention_head_dim in_channels out_channels text_dim freq_dim ffn_dim num_layers
        cross_attn_norm qk_norm eps image_dim added_kv_proj_dim rope_max_seq_len
    """
    takes_fp32_timesteps = True

    @classmethod
    def supports(cls, config: Mapping[str, Any]) -> bool:
        return config["patch_size"][0] == 1

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        _, rows, columns = config["patch_size"]
        small = {"num_layers": 1, "num_attention_heads": 2, "text_dim": 8, "ffn_dim": 16}
        arguments = {
            "hidden_states": torch.randn(1, config["in_channels"], 2, 2 * rows, 3 * columns),
            "timestep": torch.tensor([300.0]),
            "encoder_hidden_states": torch.randn(1, TEXT_ROWS, 8),
        }
        if config["image_dim"]:
            small |= {"image_dim": 8, "added_kv_proj_dim": 2 * config["attention_head_dim"]}
            arguments["encoder_hidden_states_image"] = torch.randn(1, 3, 8)
        return small, arguments

    @classmethod
    def check(cls, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        require(arguments, "encoder_hidden_states_image", config["image_dim"])
        if config["image_dim"] and arguments["encoder_hidden_states"].shape[1] != TEXT_ROWS:
            raise invalid("encoder_hidden_states", f"must have {TEXT_ROWS} rows beside an image's; pad it with zeros")
        timestep = arguments["timestep"]
        if timestep.ndim == 2 and timestep.unflatten(1, (arguments["hidden_states"].shape[2], -1)).diff().any():
            raise invalid("timestep", "differs within a frame, and flowtick's pass takes one for each frame")

    @classmethod
    def samples_of(  # type: ignore[override]
        cls,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_image: Tensor | None = None,
    ) -> list[Sample]:
        """A sample has one timestep, or one for each frame."""
        count, _, frames = hidden_states.shape[:3]
        timesteps = timestep.unflatten(1, (frames, -1))[..., 0] if timestep.ndim == 2 else timestep.reshape(-1, 1)
        samples = [
            Sample(*own) for own in zip(hidden_states, timesteps.expand(count, -1), encoder_hidden_states, strict=True)
        ]
        if encoder_hidden_states_image is not None:
            for sample, image in zip(samples, encoder_hidden_states_image, strict=True):
                sample.others["image"] = image
        return samples

    def forward(self) -> Sequence[Tensor]:
        ops, model, heads = self.ops, self.model, self.config.num_attention_heads
        embedder = model.condition_embedder
        self.loras = lora_spans(self.adapters, [len(sample.timestep) for sample in self.samples])
        self.clip = clip = self._clip_stream()
        self.joint = Joint(ops, heads, clip)
        patches = clip.pack([self._patches(sample.latents) for sample in self.samples])
        x = model.patch_embedding(patches.to(ops.dtype), clip.loras)

        # In fp32, as its authors have it.
        sinusoids = embeddings.sinusoids(torch.cat([sample.timestep for sample in self.samples]), self.config.freq_dim)
        time = blocks.two_layers(ops, embedder.time_embedder, sinusoids, self.loras)
        table = embedder.time_proj(ops.activate("silu", time.to(ops.dtype)), self.loras)

        contexts: list[Sequence[Tensor]] = [self.embedded_texts(self._embed_text)]
        if "image" in self.samples[0].others:
            contexts.append(self.embedded(self._embed_image, self.each("image"), self.adapters))
        self.contexts = [Joint(ops, heads, self.stream([len(rows) for rows in own])) for own in contexts]
        packed = [joint.streams[0].pack(own) for joint, own in zip(self.contexts, contexts, strict=True)]

        for block in self.blocks(model.blocks, self._block):
            x = block(x, table, *packed)

        own_table = model.scale_shift_table.for_rows(self.loras).float().unflatten(1, (2, -1))
        shift, scale = (own_table + time[:, None]).unbind(1)
        x = model.proj_out(model.norm_out.modulate(x, clip.rows, scale, shift), clip.loras)
        return [self._unpatched(own, one.latents) for own, one in zip(clip.unpack(x), self.samples, strict=True)]

    def _block(self, block: Layers, x: Tensor, table: Tensor, text: Tensor, image: Tensor | None = None) -> Tensor:
        clip = self.clip
        modulation = Modulation(self.ops, clip, block.scale_shift_table.for_rows(self.loras).float() + table.float())
        attention = block.attn1
        normed = modulation.before_attention(block.norm1, x)
        query = _heads(attention.to_q, attention.norm_q, normed, clip)
        key = _heads(attention.to_k, attention.norm_k, normed, clip)
        attended = blocks.attend(self.ops, self.joint, query, key, Heads(attention.to_v(normed, clip.loras)))
        x = modulation.add_attention(x, attention.to_out[0](attended, clip.loras))
        normed = block.norm2(x, clip.loras) if self.config.cross_attn_norm else x
        x = x + self._cross_attention(block.attn2, normed, text, image)
        return modulation.add_mlp(x, block.norm3, block.ffn)

    def _cross_attention(self, attention: Layers, x: Tensor, text: Tensor, image: Tensor | None) -> Tensor:
        query = _heads(attention.to_q, attention.norm_q, x, self.clip)._replace(rope=None)
        attended = self._attend_to(self.contexts[0], query, text, attention.to_k, attention.norm_k, attention.to_v)
        if image is not None:
            layers = attention.add_k_proj, attention.norm_added_k, attention.add_v_proj
            attended = attended + self._attend_to(self.contexts[1], query, image, *layers)
        return attention.to_out[0](attended, self.clip.loras)

    def _attend_to(
        self, context: Joint, query: Heads, x: Tensor, to_key: Linear, norm: Norm, to_value: Linear
    ) -> Tensor:
        (stream,) = context.streams
        key = _heads(to_key, norm, x, stream)
        return blocks.attend(self.ops, self.joint, query, key, Heads(to_value(x, stream.loras)), context)

    def _embed_text(self, text: Tensor, loras: LoraSpans) -> Tensor:
        return blocks.two_layers(self.ops, self.model.condition_embedder.text_embedder, text, loras, "gelu_tanh")

    def _embed_image(self, image: Tensor, loras: LoraSpans) -> Tensor:
        """From CLIP's view of the first frame."""
        embedder = self.model.condition_embedder.image_embedder
        x = blocks.gelu_mlp(self.ops, embedder.ff, embedder.norm1(image, loras), loras, "gelu")
        return embedder.norm2(x, loras)

    def _clip_stream(self) -> Stream:
        positions = []
        tokens_per_timestep = []
        for sample in self.samples:
            grid = self._grid(sample.latents)
            positions.append(embeddings.grid(*map(range, grid)))
            tokens_per_timestep += [math.prod(grid) // len(sample.timestep)] * len(sample.timestep)
        rows = np.repeat(np.arange(len(tokens_per_timestep)), tokens_per_timestep)
        head_dim = self.config.attention_head_dim
        side = 2 * (head_dim // 6)
        return self.stream_at(positions, (head_dim - 2 * side, side, side), 10000, rows)

    def _grid(self, latents: Tensor) -> list[int]:
        return [size // patch for size, patch in zip(latents.shape[1:], self.config.patch_size, strict=True)]

    def _patches(self, latents: Tensor) -> Tensor:
        """[C, F, H, W] as [tokens, C · patch · patch]."""
        _, rows, columns = self._grid(latents)
        cells = latents.unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
        return cells.permute(1, 2, 4, 0, 3, 5).flatten(3).flatten(0, 2)

    def _unpatched(self, output: Tensor, like: Tensor) -> Tensor:
        cells = output.view(*self._grid(like), *self.config.patch_size[1:], -1)
        return cells.permute(5, 0, 1, 3, 2, 4).reshape(-1, *like.shape[1:])


def _heads(linear: Linear, norm: Norm, x: Tensor, stream: Stream) -> Heads:
    """Wan's norm is over all the heads together."""
    return Heads(norm(linear(x, stream.loras), stream.loras), None, stream.rope)
