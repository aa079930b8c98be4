"""Micro-batches for ranks that hold different numbers of rows, as they do once a group has been left out."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flowtick.training import ranks
from flowtick.training.batch import Batch


def in_step(parts: Sequence[tuple[Batch, Tensor]]) -> Iterator[tuple[Batch, Tensor, float]]:
    """Each micro-batch and its rows' advantages, with a weight for the sum of their losses. Call it on every rank.

    Under DDP and FSDP, the gradient is then that of the mean over all ranks' rows. Every rank gets equally many
    micro-batches: one with too few repeats a row, or borrows another rank's, with a weight of 0.
    """
    sizes = ranks.of_each([len(batch) for batch, _ in parts])
    rows = sum(map(sum, sizes))
    if not rows:
        return
    filler = parts[0][0][:1] if parts else None
    if not all(sizes):
        lender = next(rank for rank, own in enumerate(sizes) if own)
        filler = ranks.of_each(filler if ranks.rank() == lender else None)[lender]
    assert filler is not None
    for batch, advantage in parts:
        yield batch, advantage, ranks.count() / rows
    for _ in range(max(map(len, sizes)) - len(parts)):
        yield filler, torch.zeros(1), 0.0
