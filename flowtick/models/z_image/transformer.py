"""The forward pass of Z-Image's transformer: a few blocks for the image, a few for the text, and the rest for both."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick.nn import blocks, embeddings
from flowtick.nn.adapters import LoraSpans
from flowtick.nn.architecture import Architecture, Sample
from flowtick.nn.blocks import TwoStreams
from flowtick.nn.layers import Layers, Norm, Weight
from flowtick.nn.streams import Joint

# The model fills each image and each prompt up to a multiple of this, with learnt tokens that it attends to.
_TOKEN_MULTIPLE = 32
_PATCH = 2
# The key of the layers for that size of patch.
_PATCH_LAYERS = "2-1"


class ZImageTransformer(Architecture):
    model_class = "ZImageTransformer2DModel"
    config_keys = """
        all_patch_size all_f_patch_size in_channels dim n_layers n_refiner_layers n_heads n_kv_heads norm_eps qk_norm
        cap_feat_dim rope_theta t_scale axes_dims axes_lens
    """
    takes_fp32_timesteps = True

    @classmethod
    def supports(cls, config: Mapping[str, Any]) -> bool:
        return config["n_heads"] == config["n_kv_heads"]

    @classmethod
    def heads(cls, config: Mapping[str, Any]) -> tuple[int, int]:
        return config["n_heads"], config["dim"] // config["n_heads"]

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        small = {"n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8}
        small["dim"] = 2 * cls.heads(config)[1]
        latents = torch.randn(config["in_channels"], 1, 2 * _PATCH, 3 * _PATCH)
        return small, {"x": [latents], "t": torch.tensor([0.3]), "cap_feats": [torch.randn(5, 8)]}

    @classmethod
    def samples_of(cls, x: Sequence[Tensor], t: Tensor, cap_feats: Sequence[Tensor]) -> list[Sample]:  # type: ignore[override]
        return [Sample(*own) for own in zip(x, t.expand(len(x)), cap_feats, strict=True)]

    @classmethod
    def batched(cls, outputs: Sequence[Tensor]) -> list[Tensor]:
        return list(outputs)

    def forward(self) -> Sequence[Tensor]:
        ops, model, heads = self.ops, self.model, self.config.n_heads
        streams = self._streams()
        mlp = model.t_embedder.mlp
        sinusoids = embeddings.sinusoids(self.timesteps() * model.t_scale).to(ops.dtype)
        time = mlp[2](ops.activate("silu", mlp[0](sinusoids, self.loras)), self.loras)

        patches = [_patches(sample.latents) for sample in self.samples]
        images = self.embedded(model.all_x_embedder[_PATCH_LAYERS], patches, self.adapters)
        image = streams.image.pack(self._filled(images, model.x_pad_token))
        for block in self.blocks(model.noise_refiner, partial(self._block, streams.image_alone)):
            image = block(image, time)

        text = streams.text.pack(self._filled(self.embedded_texts(self._embed_text), model.cap_pad_token))
        for block in self.blocks(model.context_refiner, partial(self._text_block, Joint(ops, heads, streams.text))):
            text = block(text)

        x, merged = streams.merge(image, text)
        for block in self.blocks(model.layers, partial(self._block, Joint(ops, heads, merged))):
            x = block(x, time)

        final = model.all_final_layer[_PATCH_LAYERS]
        scale = final.adaLN_modulation[1](ops.activate("silu", time), self.loras)
        normed = final.norm_final.modulate(streams.image_of(x), streams.image.rows, scale, None)
        outputs = streams.image.unpack(final.linear(normed, streams.image.loras))
        return [_unpatched(own, sample.latents) for own, sample in zip(outputs, self.samples, strict=True)]

    def _block(self, joint: Joint, block: Layers, x: Tensor, time: Tensor) -> Tensor:
        ops, (stream,) = self.ops, joint.streams
        scale, gate, mlp_scale, mlp_gate = block.adaLN_modulation[0](time, self.loras).chunk(4, 1)
        update = self._attention(joint, block, self._modulate(block.attention_norm1, x, stream.rows, scale))
        x = ops.add_gated(x, update, stream.rows, ops.activate("tanh", gate))
        update = self._mlp(block, self._modulate(block.ffn_norm1, x, stream.rows, mlp_scale), stream.loras)
        return ops.add_gated(x, update, stream.rows, ops.activate("tanh", mlp_gate))

    def _text_block(self, joint: Joint, block: Layers, x: Tensor) -> Tensor:
        loras = joint.streams[0].loras
        x = x + self._attention(joint, block, block.attention_norm1(x, loras))
        return x + self._mlp(block, block.ffn_norm1(x, loras), loras)

    def _attention(self, joint: Joint, block: Layers, x: Tensor) -> Tensor:
        loras = joint.streams[0].loras
        attended = blocks.self_attention(self.ops, block.attention, x, joint)
        return block.attention_norm2(block.attention.to_out[0](attended, loras), loras)

    def _mlp(self, block: Layers, x: Tensor, loras: LoraSpans) -> Tensor:
        mlp = block.feed_forward
        wide = self.ops.activate("silu", mlp.w1(x, loras), mlp.w3(x, loras))
        return block.ffn_norm2(mlp.w2(wide, loras), loras)

    def _modulate(self, norm: Norm, x: Tensor, rows: Tensor, scale: Tensor) -> Tensor:
        """The norm's own weight goes into the table, which is small."""
        return norm.modulate(x, rows, (1 + scale.float()) * norm.weight.for_rows(self.loras) - 1, None)

    def _embed_text(self, text: Tensor, loras: LoraSpans) -> Tensor:
        norm, linear = self.model.cap_embedder
        return linear(norm(text, loras), loras)

    def _filled(self, samples: Sequence[Tensor], token: Weight) -> list[Tensor]:
        filled = []
        for rows, lora in zip(samples, self.adapters, strict=True):
            filled.append(torch.cat([rows, token(lora).expand(-len(rows) % _TOKEN_MULTIPLE, -1)]))
        return filled

    def _streams(self) -> TwoStreams:
        image_positions = []
        text_positions = []
        for sample in self.samples:
            text_length = len(sample.text) + -len(sample.text) % _TOKEN_MULTIPLE
            text_positions.append(embeddings.grid(range(1, text_length + 1), [0], [0]))
            _, frames, height, width = sample.latents.shape
            after_text = range(text_length + 1, text_length + 1 + frames)
            grid = embeddings.grid(after_text, range(height // _PATCH), range(width // _PATCH))
            image_positions.append(np.pad(grid, ((0, -len(grid) % _TOKEN_MULTIPLE), (0, 0))))
        rope = self.config.axes_dims, self.config.rope_theta
        image, text = self.stream_at(image_positions, *rope), self.stream_at(text_positions, *rope)
        return TwoStreams(self.ops, self.config.n_heads, image, text)


def _patches(latents: Tensor) -> Tensor:
    """[C, F, H, W] as [tokens, patch · patch · C]."""
    cells = latents.unflatten(3, (-1, _PATCH)).unflatten(2, (-1, _PATCH))
    return cells.permute(1, 2, 4, 3, 5, 0).flatten(3).flatten(0, 2)


def _unpatched(output: Tensor, like: Tensor) -> Tensor:
    _, frames, height, width = like.shape
    rows, columns = height // _PATCH, width // _PATCH
    cells = output[: frames * rows * columns].view(frames, rows, columns, _PATCH, _PATCH, -1)
    return cells.permute(5, 0, 1, 3, 2, 4).reshape(-1, frames, height, width)
