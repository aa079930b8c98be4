"""The forward pass of Stable Diffusion 3's transformer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flowtick.nn import blocks, embeddings, layers
from flowtick.nn.architecture import Architecture, Sample
from flowtick.nn.blocks import Modulation, TwoStreams
from flowtick.nn.layers import Layers


class Sd3Transformer(Architecture):
    model_class = "SD3Transformer2DModel"
    config_keys = """
        sample_size patch_size in_channels out_channels num_layers attention_head_dim num_attention_heads qk_norm
        joint_attention_dim caption_projection_dim pooled_projection_dim pos_embed_max_size dual_attention_layers
    """
    modulation_layers = ("norm1.linear", "norm1_context.linear")
    takes_fp32_timesteps = True

    @classmethod
    def supports(cls, config: Mapping[str, Any]) -> bool:
        return config.get("qk_norm") in (None, "rms_norm") and bool(config.get("pos_embed_max_size"))

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        side = config["patch_size"]
        small = {"num_layers": 2, "num_attention_heads": 2, "caption_projection_dim": 2 * config["attention_head_dim"]}
        small |= {"joint_attention_dim": 8, "pooled_projection_dim": 8, "pos_embed_max_size": 5}
        small["dual_attention_layers"] = (0,) if config["dual_attention_layers"] else ()
        return small, {
            "hidden_states": torch.randn(1, config["in_channels"], 2 * side, 3 * side),
            "encoder_hidden_states": torch.randn(1, 5, 8),
            "pooled_projections": torch.randn(1, 8),
            "timestep": torch.tensor([300.0]),
        }

    @classmethod
    def samples_of(  # type: ignore[override]
        cls, hidden_states: Tensor, encoder_hidden_states: Tensor, pooled_projections: Tensor, timestep: Tensor
    ) -> list[Sample]:
        timesteps = timestep.expand(len(hidden_states))
        rows = zip(hidden_states, timesteps, encoder_hidden_states, pooled_projections, strict=True)
        return [Sample(latents, time, text, {"pooled": pooled}) for latents, time, text, pooled in rows]

    def forward(self) -> Sequence[Tensor]:
        ops, model = self.ops, self.model
        patches = [self._patches(sample.latents) for sample in self.samples]
        texts = self.embedded_texts(model.context_embedder)
        image_stream = self.stream([len(own) for own in patches])
        text_stream = self.stream([len(own) for own in texts])
        self.streams = TwoStreams(ops, self.config.num_attention_heads, image_stream, text_stream)
        places = [model.pos_embed.cropped_pos_embed(*sample.latents.shape[1:])[0] for sample in self.samples]
        image = model.pos_embed.proj(image_stream.pack(patches).to(ops.dtype), image_stream.loras)
        image = image + layers.served(ops, image_stream.pack(places))
        text = text_stream.pack(texts)
        time = self._time()
        for block in self.blocks(model.transformer_blocks[:-1], self._block):
            image, text = block(image, text, time)
        for block in self.blocks(model.transformer_blocks[-1:], self._last_block):
            image = block(image, text, time)
        outputs = image_stream.unpack(blocks.final_layer(model, image, image_stream, time, self.loras))
        return [self._unpatched(own, sample.latents) for own, sample in zip(outputs, self.samples, strict=True)]

    def _block(self, block: Layers, image: Tensor, text: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        ops, streams = self.ops, self.streams
        table = block.norm1.linear(time, self.loras)
        of_image = Modulation(ops, streams.image, table[:, : 6 * image.shape[1]])
        of_text = Modulation(ops, streams.text, block.norm1_context.linear(time, self.loras))
        image_update, text_update = streams.attend(
            block.attn,
            of_image.before_attention(block.norm1.norm, image),
            of_text.before_attention(block.norm1_context.norm, text),
        )
        image = of_image.finish(self._second_attention(block, image, table), image_update, block.norm2, block.ff)
        return image, of_text.finish(text, text_update, block.norm2_context, block.ff_context)

    def _last_block(self, block: Layers, image: Tensor, text: Tensor, time: Tensor) -> Tensor:
        streams = self.streams
        table = block.norm1.linear(time, self.loras)
        of_image = Modulation(self.ops, streams.image, table[:, : 6 * image.shape[1]])
        scale, shift = block.norm1_context.linear(time, self.loras).chunk(2, 1)
        update = streams.attend_from_image(
            block.attn,
            of_image.before_attention(block.norm1.norm, image),
            block.norm1_context.norm.modulate(text, streams.text.rows, scale, shift),
        )
        image = of_image.finish(self._second_attention(block, image, table), update, block.norm2, block.ff)
        return blocks.skipping(image, block.attn.add_q_proj, block.attn.norm_added_q)

    def _second_attention(self, block: Layers, image: Tensor, table: Tensor) -> Tensor:
        """SD3.5-Medium's first blocks also attend within the image alone."""
        if not block.use_dual_attention:
            return image
        ops, stream = self.ops, self.streams.image
        shift, scale, gate = table.chunk(9, 1)[6:]
        normed = block.norm1.norm.modulate(image, stream.rows, scale, shift)
        attended = blocks.self_attention(ops, block.attn2, normed, self.streams.image_alone)
        return ops.add_gated(image, block.attn2.to_out[0](attended, stream.loras), stream.rows, gate)

    def _time(self) -> Tensor:
        ops, embedder = self.ops, self.model.time_text_embed
        sinusoids = embeddings.sinusoids(self.timesteps()).to(ops.dtype)
        pooled = torch.stack(self.each("pooled")).to(ops.dtype)
        time = blocks.two_layers(ops, embedder.timestep_embedder, sinusoids, self.loras)
        return ops.activate("silu", time + blocks.two_layers(ops, embedder.text_embedder, pooled, self.loras))

    def _patches(self, latents: Tensor) -> Tensor:
        """[C, H, W] as [tokens, C · patch · patch]."""
        side = self.config.patch_size
        return F.pixel_unshuffle(latents, side).flatten(1).T

    def _unpatched(self, output: Tensor, like: Tensor) -> Tensor:
        side = self.config.patch_size
        _, height, width = like.shape
        cells = output.view(height // side, width // side, side, side, -1)
        return cells.permute(4, 0, 2, 1, 3).reshape(-1, height, width)
