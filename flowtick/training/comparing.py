"""Comparing a trainer's model with a stack's. Every rank makes the same calls."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.errors import invalid
from flowtick.models import registry
from flowtick.nn import digests
from flowtick.protocol.adapter_keys import FIRST, SECOND, has_two
from flowtick.training import matching, ranks, wrappers

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Comparison:
    """A model and a stack of the same structure. Tensors go by their names in the stack, from "transformer." on."""

    def __init__(self, client: Any, model: Any, otherwise: str) -> None:
        """`otherwise` is the remedy for one who accepts a model of another structure."""
        self.client = client
        self.models = wrappers.transformers(model)
        self._notes = self.models[0].tracked.notes
        self.served, self.status = ranks.ask(client, lambda own: (own.capabilities(), own.status()))
        self.dtype = matching.DTYPES[self.served.dtype]
        self.device = self.models[0].device
        structure = self.served.numerics.structure
        if wrappers.holder(model) is None and has_two(self.served):
            remedy = f'give a dict that holds it as "{FIRST}" (high noise) or "{SECOND}" (low noise)'
            raise invalid("model", f"the stack has two transformers, and this does not say which it is; {remedy}")
        family = registry.for_result(self.served.pipeline)
        # A user's own pipeline says nothing of its model.
        self.is_known = family is not None and self.served.HasField("numerics")
        for wrapped in self.models:
            wrapped.reshard()
            matching.require_floats(wrapped, otherwise)
            if family and self.is_known:
                matching.require_same_structure(wrapped, family, structure, otherwise)
                matching.follow_quantization(wrapped, self.served.numerics.quantization or None, self.dtype)
                for name in wrapped.tracked.structure(family.architecture).holding_strays:
                    problem = f"the code on {name} has trainable tensors that are no part of the model"
                    raise invalid(
                        "model", f"{problem}; have the patch assign their module to an attribute of the model"
                    )

    def named(self) -> dict[str, Any]:
        """Diffusers' models, by their names in the checkpoint."""
        return {wrapped.name: wrapped.model for wrapped in self.models}

    def differing(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Those that are not the stack's base weights. An unchanged one is compared only once."""
        notes = self._notes
        base = self._base(self.status)
        checksums = _checksums(tensors)
        unsure = _on_any_rank([name for name in tensors if notes.agreed.get(name) != (checksums[name], base)])
        if not (unsure and self.is_known):
            return []
        changed = [name for name in unsure if notes.digests.get(name, ())[:2] != (checksums[name], self.dtype)]
        for name in _on_any_rank(changed):
            notes.digests[name] = checksums[name], self.dtype, self.digest(tensors[name])

        def compare(client: Any) -> list[str]:
            theirs = client.digests(names=unsure).tensors
            return [name for name in unsure if theirs.get(name) != notes.digests[name][2]]

        found = ranks.ask(self.client, compare)
        notes.agreed |= {name: (checksums[name], base) for name in set(unsure).difference(found)}
        return found

    def note_sent(self, tensors: Mapping[str, Tensor], version: int) -> None:
        """These are the stack's base weights now, unless someone else has already replaced them."""
        self.status = ranks.ask(self.client, lambda own: own.status())
        if self.status.base_version == version:
            base = self._base(self.status)
            self._notes.agreed |= {name: (checksum, base) for name, checksum in _checksums(tensors).items()}

    def digest(self, *tensors: Tensor) -> str:
        """On the first rank."""
        whole = [ranks.gathered(tensor, self.dtype, self.device) for tensor in tensors]
        return digests.of(self.dtype, *whole) if ranks.is_first() else ""

    def _base(self, status: pb.Status) -> Hashable:
        patched = tuple(sorted(self.served.numerics.structure.items()))
        return self.served.fingerprint, self.served.dtype, patched, status.base_digest


def _checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Of this rank's shares, where they lie. They notice any update or merge, even one through `.data`."""
    sums = []
    for tensor in tensors.values():
        own = getattr(tensor, "_local_tensor", tensor).detach()
        whole_numbers = _SAME_SIZE[own.element_size()]
        sums.append(own.view(whole_numbers).sum(dtype=whole_numbers))
    return dict(zip(tensors, map(int, sums), strict=True))


def _on_any_rank(names: list[str]) -> list[str]:
    return sorted(set().union(*ranks.of_each(names)))
