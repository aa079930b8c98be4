"""The forward pass of FLUX.2's transformer. Unlike FLUX.1's, its blocks share their modulation, and use SwiGLU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flowtick.models.flux.transformer import FluxTransformer
from flowtick.nn import blocks
from flowtick.nn.adapters import LoraSpans
from flowtick.nn.blocks import Modulation
from flowtick.nn.layers import Layers
from flowtick.nn.ops import Ops
from flowtick.nn.streams import Heads


class Flux2Transformer(FluxTransformer):
    model_class = "Flux2Transformer2DModel"
    config_keys = """
        patch_size in_channels out_channels num_layers num_single_layers attention_head_dim num_attention_heads
        joint_attention_dim guidance_embeds axes_dims_rope timestep_guidance_channels mlp_ratio rope_theta eps
    """
    modulation_layers = ()

    @classmethod
    def check(cls, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        """Unlike FLUX.1's, diffusers' forward takes `guidance` or none, whatever the config."""

    def forward(self) -> Sequence[Tensor]:
        model = self.model
        image, text = self.embed()
        time = self.ops.activate("silu", self.embed_time(model.time_guidance_embed))
        image_table = model.double_stream_modulation_img.linear(time, self.loras)
        text_table = model.double_stream_modulation_txt.linear(time, self.loras)
        for block in self.blocks(model.transformer_blocks, self._two_streams):
            image, text = block(image, text, image_table, text_table)
        x = self.merge(image, text)
        table = model.single_stream_modulation.linear(time, self.loras)
        for block in self.blocks(model.single_transformer_blocks, self._one_stream):
            x = block(x, table)
        return self.outputs(x, time)

    def _two_streams(
        self, block: Layers, image: Tensor, text: Tensor, image_table: Tensor, text_table: Tensor
    ) -> tuple[Tensor, Tensor]:
        ops, streams = self.ops, self.streams
        of_image = Modulation(ops, streams.image, image_table)
        of_text = Modulation(ops, streams.text, text_table)
        image_update, text_update = streams.attend(
            block.attn,
            of_image.before_attention(block.norm1, image),
            of_text.before_attention(block.norm1_context, text),
        )
        image = of_image.finish(image, image_update, block.norm2, block.ff, _swiglu_mlp)
        return image, ops.clip(of_text.finish(text, text_update, block.norm2_context, block.ff_context, _swiglu_mlp))

    def _one_stream(self, block: Layers, x: Tensor, table: Tensor) -> Tensor:
        ops, stream, attention = self.ops, self.merged, block.attn
        shift, scale, gate = table.chunk(3, 1)
        projected = attention.to_qkv_mlp_proj(block.norm.modulate(x, stream.rows, scale, shift), stream.loras)
        width = x.shape[1]
        query, key, value, wide = projected.split([width, width, width, projected.shape[1] - 3 * width], 1)
        attended = blocks.attend(
            ops,
            self.joint,
            Heads(query, attention.norm_q, stream.rope),
            Heads(key, attention.norm_k, stream.rope),
            Heads(value),
        )
        both = torch.cat([attended, ops.activate("silu", *wide.chunk(2, 1))], 1)
        return ops.clip(ops.add_gated(x, attention.to_out(both, stream.loras), stream.rows, gate))


def _swiglu_mlp(ops: Ops, mlp: Layers, x: Tensor, loras: LoraSpans) -> Tensor:
    return mlp.linear_out(ops.activate("silu", *mlp.linear_in(x, loras).chunk(2, 1)), loras)
