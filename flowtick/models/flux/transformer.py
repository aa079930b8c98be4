"""The forward pass of FLUX.1's transformer: blocks with two streams, and then blocks with one."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from flowtick.nn import blocks, embeddings
from flowtick.nn.architecture import Architecture, Sample, require
from flowtick.nn.blocks import Modulation, TwoStreams
from flowtick.nn.layers import Layers
from flowtick.nn.streams import Joint, Stream


class FluxTransformer(Architecture):
    model_class: ClassVar[str] = "FluxTransformer2DModel"
    config_keys: ClassVar[str] = """
        patch_size in_channels out_channels num_layers num_single_layers attention_head_dim num_attention_heads
        joint_attention_dim pooled_projection_dim guidance_embeds axes_dims_rope
    """
    modulation_layers: ClassVar[tuple[str, ...]] = ("norm1.linear", "norm1_context.linear", "norm.linear")

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        axes = len(config["axes_dims_rope"])
        arguments = {
            "hidden_states": torch.randn(1, 6, config["in_channels"]),
            "encoder_hidden_states": torch.randn(1, 5, 8),
            "timestep": torch.tensor([0.3]),
            "img_ids": torch.randint(9, (6, axes)),
            "txt_ids": torch.randint(9, (5, axes)),
        }
        if "pooled_projection_dim" in config:
            arguments["pooled_projections"] = torch.randn(1, config["pooled_projection_dim"])
        if config["guidance_embeds"]:
            arguments["guidance"] = torch.tensor([0.5])
        return {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 8}, arguments

    @classmethod
    def check(cls, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        require(arguments, "guidance", config["guidance_embeds"])
        require(arguments, "pooled_projections", True)

    @classmethod
    def samples_of(  # type: ignore[override]
        cls,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_ids: Tensor,
        txt_ids: Tensor,
        pooled_projections: Tensor | None = None,
        guidance: Tensor | None = None,
    ) -> list[Sample]:
        count = len(hidden_states)
        each = {"image_positions": img_ids.expand(count, -1, -1), "text_positions": txt_ids.expand(count, -1, -1)}
        if pooled_projections is not None:
            each["pooled"] = pooled_projections
        if guidance is not None:
            each["guidance"] = guidance.expand(count)
        samples = []
        for index, time in enumerate(timestep.expand(count)):
            others = {name: tensor[index] for name, tensor in each.items()}
            samples.append(Sample(hidden_states[index], time, encoder_hidden_states[index], others))
        return samples

    def forward(self) -> Sequence[Tensor]:
        ops, model = self.ops, self.model
        image, text = self.embed()
        embedder = model.time_text_embed
        time = self.embed_time(embedder)
        pooled = torch.stack(self.each("pooled")).to(ops.dtype)
        time = ops.activate("silu", time + blocks.two_layers(ops, embedder.text_embedder, pooled, self.loras))
        for block in self.blocks(model.transformer_blocks, self._double_block):
            image, text = block(image, text, time)
        x = self.merge(image, text)
        for block in self.blocks(model.single_transformer_blocks, self._single_block):
            x = block(x, time)
        return self.outputs(x, time)

    def embed(self) -> tuple[Tensor, Tensor]:
        model = self.model
        image, text = self._stream("image_positions"), self._stream("text_positions")
        self.streams = TwoStreams(self.ops, self.config.num_attention_heads, image, text)
        latents = image.pack([sample.latents for sample in self.samples]).to(self.ops.dtype)
        return model.x_embedder(latents, image.loras), text.pack(self.embedded_texts(model.context_embedder))

    def embed_time(self, embedder: Layers) -> Tensor:
        time = self._embed_number(embedder.timestep_embedder, self.timesteps(), embedder.time_proj.num_channels)
        if not self.config.guidance_embeds or "guidance" not in self.samples[0].others:
            return time
        guidance = torch.stack(self.each("guidance"))
        return time + self._embed_number(embedder.guidance_embedder, guidance, embedder.time_proj.num_channels)

    def merge(self, image: Tensor, text: Tensor) -> Tensor:
        x, self.merged = self.streams.merge(image, text)
        self.joint = Joint(self.ops, self.config.num_attention_heads, self.merged)
        return x

    def outputs(self, x: Tensor, time: Tensor) -> Sequence[Tensor]:
        stream = self.streams.image
        return stream.unpack(blocks.final_layer(self.model, self.streams.image_of(x), stream, time, self.loras))

    def _double_block(self, block: Layers, image: Tensor, text: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        ops, streams = self.ops, self.streams
        of_image = Modulation(ops, streams.image, block.norm1.linear(time, self.loras))
        of_text = Modulation(ops, streams.text, block.norm1_context.linear(time, self.loras))
        image_update, text_update = streams.attend(
            block.attn,
            of_image.before_attention(block.norm1.norm, image),
            of_text.before_attention(block.norm1_context.norm, text),
        )
        image = of_image.finish(image, image_update, block.norm2, block.ff)
        return image, ops.clip(of_text.finish(text, text_update, block.norm2_context, block.ff_context))

    def _single_block(self, block: Layers, x: Tensor, time: Tensor) -> Tensor:
        ops, stream = self.ops, self.merged
        shift, scale, gate = block.norm.linear(time, self.loras).chunk(3, 1)
        normed = block.norm.norm.modulate(x, stream.rows, scale, shift)
        wide = ops.activate("gelu_tanh", block.proj_mlp(normed, stream.loras))
        attended = blocks.self_attention(ops, block.attn, normed, self.joint)
        update = block.proj_out(torch.cat([attended, wide], 1), stream.loras)
        return ops.clip(ops.add_gated(x, update, stream.rows, gate))

    def _stream(self, name: str) -> Stream:
        positions = self.each(name)
        embedder = self.model.pos_embed
        rope = embeddings.rope(torch.cat(positions), embedder.axes_dim, embedder.theta)
        return self.stream([len(own) for own in positions], rope)

    def _embed_number(self, embedder: Layers, numbers: Tensor, width: int) -> Tensor:
        sinusoids = embeddings.sinusoids(numbers.to(self.ops.dtype) * 1000, width)
        return blocks.two_layers(self.ops, embedder, sinusoids.to(self.ops.dtype), self.loras)
