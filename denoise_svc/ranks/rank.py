"""One device's part in running a family's transformers. Every rank of a denoiser is given the same calls."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from flowtick.device.mesh import Mesh
from flowtick.device.placement import Placement, is_out_of_memory
from flowtick.models import FlowModel, Inputs, building
from flowtick.models.transformer import by_transformer
from flowtick.nn import numerics
from flowtick.options import DenoiserOptions
from flowtick.protocol.adapter_keys import FIRST

# A pass holds up to about this many activations of the model's width for each token.
_ACTIVATIONS = 24
# No family has fewer latent numbers to a token.
_TOKEN_NUMBERS = 64


class NoRoom(torch.OutOfMemoryError):
    """Every rank raises this together, outside any collective, so the denoiser can go on with a smaller tick."""


class Rank:
    def __init__(
        self, family: FlowModel, placement: Placement, options: DenoiserOptions, mesh: Mesh | None = None
    ) -> None:
        self._mesh = mesh
        self._options = options
        self._placement = placement
        self.store = building.load(family, placement, options, mesh)
        self.transformers = {
            name: building.bind(family, name, placement, options, mesh) for name in family.transformers
        }
        self.models = {name: family.parts[name] for name in family.transformers}
        bound = {name: transformer.bound for name, transformer in self.transformers.items() if transformer.bound}
        self.numerics = numerics.describe(type(family), bound, options.exact)
        self.bound = bound[FIRST]
        config = self.bound.model.config
        widths = sorted(inputs for _, inputs in numerics.linear_shapes(self.bound.model))
        width = widths[len(widths) // 2]
        cached = 0
        if architecture := self.bound.architecture:
            width = math.prod(architecture.heads(config))
            cached = len(bound) * architecture.cached_per_token(config)
        # What a pass needs for each of its tokens, and what a request keeps for each token of its prompts.
        self.token_bytes = _ACTIVATIONS * width * placement.dtype.itemsize
        self.cached_bytes = cached * placement.dtype.itemsize

    def warm_up(self, most_tokens: int) -> None:
        ops = self.bound.ops
        if self.bound.architecture:
            heads, head_dim = self.bound.architecture.heads(self.bound.model.config)
            ops.kernels.prepare_attention(heads // ops.ranks.size, head_dim, most_tokens, ops.dtype)

    def velocities(self, rows: Sequence[Inputs]) -> list[Tensor]:
        """Each row's, on rank 0."""
        mesh = self._mesh
        if mesh is None:
            return self._run(rows)
        if mesh.halves == 1:
            return self._own_velocities(mesh, rows, len(rows))
        halves: tuple[list[int], list[int]] = [], []
        fillers = []
        for name in self.transformers:
            own = [index for index, row in enumerate(rows) if row.transformer == name]
            halves[0].extend(own[0::2])
            halves[1].extend(own[1::2])
            if len(own) % 2 and mesh.half == 1 and self._options.shard_weights:
                fillers.append(own[0])  # every rank must take part in gathering the weights for each call
        mine = halves[mesh.half]
        found = self._own_velocities(mesh, [rows[index] for index in mine + fillers], len(rows))
        by_row = dict(zip(mine, found, strict=False))
        sender = mesh.sequence.size()
        for index in halves[1]:
            if mesh.rank == sender:
                dist.send(by_row[index].contiguous(), 0)
            elif mesh.rank == 0:
                by_row[index] = rows[index].latents.new_empty(rows[index].state.shape, dtype=torch.float32)
                dist.recv(by_row[index], sender)
        return [by_row[index] for index in sorted(by_row)]

    def _own_velocities(self, mesh: Mesh, rows: Sequence[Inputs], rows_in_all: int) -> list[Tensor]:
        if mesh.sequence.size() > 1 or self._options.shard_weights:
            # A rank that ran out in mid-pass would leave the others waiting in a collective, so each looks first.
            # A lone row is always tried, since the estimate is generous.
            if rows_in_all > 1 and mesh.any(self._pass_bytes(rows) > self._placement.free_bytes()):
                raise NoRoom
            return self._run(rows)
        found = None
        try:
            found = self._run(rows)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if mesh.any(found is None) or found is None:
            raise NoRoom
        return found

    def _pass_bytes(self, rows: Sequence[Inputs]) -> int:
        tokens = 0
        for row in rows:
            tokens += row.latents.numel() // _TOKEN_NUMBERS
            tokens += sum(tensor.shape[1] for tensor in row.prompt.values() if tensor.ndim == 3)
        return tokens * self.token_bytes // self._options.sequence_parallel

    def _run(self, rows: Sequence[Inputs]) -> list[Tensor]:
        return by_transformer(list(self.transformers), rows, lambda name, own: self.transformers[name].velocities(own))

    def update(self, weights: Mapping[str, Tensor | None]) -> None:
        self.store.update(weights)

    def move(self, device: torch.device) -> None:
        self.store.move(device)
