"""One output on its way from noise to an image: its random numbers, and what it keeps."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flowtick import v1 as pb


class Noise:
    """An output's generator, read in the order that docs/sampling.md fixes. Draws that are not needed are dropped."""

    # One thread, so that each generator is read in the order of asking.
    _thread = ThreadPoolExecutor(1, "noise")

    def __init__(self, seed: int, request: pb.Request, grid: tuple[int, int], channels: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._request, self._grid, self._channels = request, grid, channels
        self._steps_drawn = 0
        self.window_start = 0
        self.first: Future[Tensor] = Future()
        # For the next window step.
        self.next: Future[Tensor] = Future()

    def draw_first(self, now: bool) -> None:
        if now:
            self.first.set_result(self._first())
        else:
            self.first = self._thread.submit(self._first)

    def draw_for(self, step: int) -> None:
        self.next = self._thread.submit(self._at, step)

    def cancel(self) -> None:
        self.first.cancel()
        self.next.cancel()

    def _first(self) -> Tensor:
        """The initial latents, packed: [tokens, channels]."""
        (rows, columns), request = self._grid, self._request
        drawn = torch.randn(self._channels // 4, rows, 2, columns, 2, generator=self._generator).numpy()
        if request.HasField("sde_window_size"):
            low, high = request.sde_window_range
            self.window_start = int(
                torch.randint(low, high - request.sde_window_size + 1, (1,), generator=self._generator)
            )
        # NumPy copies on this thread alone; torch would start a second team of OpenMP threads.
        return torch.from_numpy(drawn.transpose(1, 3, 0, 2, 4).reshape(rows * columns, self._channels).copy())

    def _at(self, step: int) -> Tensor:
        while True:
            noise = torch.randn(self._grid[0] * self._grid[1], self._channels, generator=self._generator)
            self._steps_drawn += 1
            if self._steps_drawn > step:
                return noise


@dataclass(eq=False)
class Sample:
    noise: Noise
    step: int
    # [tokens, channels] in fp32; None until its first step, unless the request gave them.
    latents: Tensor | None
    # With share_initial_noise: the outputs that ride on this one until the window's first step.
    riders: list["Sample"] = field(default_factory=list)
    # The states that the result needs, by the step that they come before.
    kept: dict[int, Tensor] = field(default_factory=dict)
    log_probs: list[Tensor] = field(default_factory=list)
    # The finished latents, as the last step foresaw them.
    estimate: Tensor | None = None
