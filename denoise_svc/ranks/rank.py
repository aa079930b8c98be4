"""One device's part in running a family's transformers. Every rank of a denoiser is given the same calls."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from flowtick.device.mesh import Mesh
from flowtick.device.placement import Placement, is_out_of_memory
from flowtick.models import FlowModel, building, calls
from flowtick.nn.store import WeightStore
from flowtick.options import DenoiserOptions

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
        self.backend, self.transformers = building.build(family, placement, options, mesh)
        self.models = {name: transformer.model for name, transformer in self.transformers.items()}
        others = [family.parts["vae"]] if "vae" in family.parts else []
        self.store = WeightStore(self.models, others, family.checkpoint, placement)

    def warm_up(self, most_tokens: int) -> None:
        backend = self.backend
        if backend.architecture:
            heads, head_dim = backend.architecture.heads(self.models["transformer"].config)
            backend.kernels.prepare_attention(heads // backend.ranks.size, head_dim, most_tokens, backend.dtype)

    def velocities(self, rows: Sequence[calls.Row]) -> list[Tensor]:
        """Each row's, on rank 0."""
        mesh = self._mesh
        if mesh is None:
            return calls.velocities(self.transformers, rows)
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
                by_row[index] = rows[index].latents.new_empty(rows[index].latents.shape, dtype=torch.float32)
                dist.recv(by_row[index], sender)
        return [by_row[index] for index in sorted(by_row)]

    def _own_velocities(self, mesh: Mesh, rows: Sequence[calls.Row], rows_in_all: int) -> list[Tensor]:
        if mesh.sequence.size() > 1 or self._options.shard_weights:
            # A rank that ran out in mid-pass would leave the others waiting in a collective, so each looks first.
            # A lone row is always tried, since the estimate is generous.
            if rows_in_all > 1 and mesh.any(self._pass_bytes(rows) > self._placement.free_bytes()):
                raise NoRoom
            return calls.velocities(self.transformers, rows)
        found = None
        try:
            found = calls.velocities(self.transformers, rows)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if mesh.any(found is None) or found is None:
            raise NoRoom
        return found

    def _pass_bytes(self, rows: Sequence[calls.Row]) -> int:
        tokens = 0
        for row in rows:
            tokens += row.latents.numel() // _TOKEN_NUMBERS
            tokens += sum(tensor.shape[1] for tensor in row.prompt.values() if tensor.ndim == 3)
        widths = sorted(inputs for _, inputs in self.backend.shapes)
        token_bytes = _ACTIVATIONS * widths[len(widths) // 2] * self.backend.dtype.itemsize
        return tokens * token_bytes // self._options.sequence_parallel

    def update(self, weights: Mapping[str, Tensor | None]) -> None:
        self.store.update(weights)

    def move(self, device: torch.device) -> None:
        self.store.move(device)
