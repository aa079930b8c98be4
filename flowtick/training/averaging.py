"""A moving average of what a model trains: an EMA to evaluate, or DiffusionNFT's old policy."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class Average:
    """It starts as a copy of the trainable weights. Make it after `fully_shard`, and each rank holds only its share.

    torch's `AveragedModel` would copy the frozen weights too, and FSDP2 forbids a copy of its modules.
    """

    def __init__(self, model: nn.Module) -> None:
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        # To save and load with torch.distributed.checkpoint.
        self.tensors = {name: weight.detach().clone() for name, weight in self._weights.items()}

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """average = decay·average + (1 − decay)·weights"""
        get_ema_multi_avg_fn(decay)(_shares(self.tensors.values()), _shares(self._weights.values()), None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Meanwhile the model has the averaged weights. Do not enter it between a forward pass and its backward."""
        with torch.no_grad():
            kept = [share.clone() for share in _shares(self._weights.values())]
        self._assign(self.tensors.values())
        try:
            yield
        finally:
            self._assign(kept)

    @torch.no_grad()
    def _assign(self, tensors: Iterable[Tensor]) -> None:
        torch._foreach_copy_(_shares(self._weights.values()), _shares(tensors))


def _shares(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
