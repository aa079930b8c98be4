"""LTX-2's latents to frames and to sound. Its decoders read a whole clip at once, so a piece is one of their layers."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


def frames(vae: Any, latents: Tensor) -> Iterator[Sequence[Tensor]]:
    """From [C, F, h, w], the numbers of `vae.decode`."""
    mean, std = (buffer.to(latents.dtype)[:, None, None, None] for buffer in (vae.latents_mean, vae.latents_std))
    x = (latents * std / vae.config.scaling_factor + mean)[None].to(vae.dtype)
    if vae.use_tiling:
        yield vae.decode(x).sample[0].unbind(1)
        return
    decoder = vae.decoder
    for layer in _layers(decoder):
        x = layer(x, causal=decoder.is_causal)
        yield ()
    x = decoder.conv_out(decoder.conv_act(decoder.norm_out(x)), causal=decoder.is_causal)[0]
    cells = x.unflatten(0, (-1, decoder.patch_size_t, decoder.patch_size, decoder.patch_size))
    yield cells.permute(4, 1, 0, 5, 3, 6, 2).flatten(5, 6).flatten(3, 4).flatten(0, 1).unbind()


def sound(vae: Any, vocoder: Any, latents: Tensor) -> Iterator[Sequence[Tensor]]:
    """From [C, L, bins], a spectrogram, and then the waveform: [channels, samples]."""
    mean, std = (buffer.view(len(latents), 1, -1) for buffer in (vae.latents_mean, vae.latents_std))
    spectrogram = vae.decode((latents * std + mean)[None]).sample
    yield ()
    yield [vocoder(spectrogram)[0]]


def _layers(decoder: Any) -> Iterator[Any]:
    yield decoder.conv_in
    yield from decoder.mid_block.resnets
    for block in decoder.up_blocks:
        if block.conv_in is not None:
            yield block.conv_in
        yield from block.upsamplers or ()
        yield from block.resnets
