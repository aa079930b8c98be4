"""An output's generator, read in the order that docs/sampling.md fixes, whether or not a draw is used."""

import torch
from torch import Tensor

from flowtick import sde
from flowtick import v1 as pb
from flowtick.models import FlowModel


class Noise:
    """Draws are made as they are asked for, on the host. Asking twice gives the same one, so a step can run again."""

    def __init__(self, seed: int, request: pb.Request, model: FlowModel, parts: sde.Parts) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._request = request
        self._model = model
        self._parts = parts
        self._window_start = 0
        self._latest: Tensor | None = None
        self._for_img2img: tuple[Tensor, Tensor] | None = None
        # The initial latents, and then one for each step.
        self.draws = 0

    def initial(self) -> Tensor:
        if not self.draws:
            request = self._request
            self._latest = self._draw_initial()
            if request.HasField("strength"):  # the VAE's draw comes first
                self._for_img2img = self._latest, self._draw_initial()
                self._latest = self._for_img2img[1]
            self.draws = 1
            if request.HasField("sde_window_size"):
                low, high = request.sde_window_range
                starts = high - request.sde_window_size + 1
                self._window_start = int(torch.randint(low, starts, (1,), generator=self._generator))
        assert self.draws == 1 and self._latest is not None
        return self._latest

    def for_img2img(self) -> tuple[Tensor, Tensor]:
        """The noise of the VAE's Gaussian, and the initial noise. Inpainting needs them at every step."""
        self.skip(1 - self.draws)
        assert self._for_img2img is not None
        return self._for_img2img

    def window_start(self) -> int:
        self.initial()
        return self._window_start

    def at(self, step: int) -> Tensor:
        """That step's noise. Earlier draws are dropped."""
        self.skip(step + 2 - self.draws)
        assert self.draws == step + 2 and self._latest is not None
        return self._latest

    def skip(self, draws: int) -> None:
        for _ in range(draws):
            if self.draws:
                self._latest = torch.randn(self._parts.shape, generator=self._generator)
                self.draws += 1
            else:
                self.initial()

    def _draw_initial(self) -> Tensor:
        (_, first), *others = self._parts.shapes.items()
        drawn = {"": self._model.noise(self._generator, first, self._request.height, self._request.width)}
        for name, shape in others:
            drawn[name] = torch.randn(shape, generator=self._generator)
        return self._parts.join(drawn)
