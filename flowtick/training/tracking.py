"""What the kit knows of a trainer's model. It looks at the model once, and again only when that has changed."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule

from flowtick import wrapping
from flowtick.errors import invalid
from flowtick.nn import binding
from flowtick.nn.architecture import Architecture
from flowtick.nn.binding import BoundModel
from flowtick.nn.ops import Ops
from flowtick.nn.quantized import Int8Linear
from flowtick.nn.structure import Structure
from flowtick.nn.watching import NOTES, Watch


@dataclass(eq=False)
class Notes:
    """Kept on the model, so that they last as long as it does. A copy of the model has none."""

    model: nn.Module
    tracked: "Tracked | None" = None
    # The ranks that share its weights.
    groups: list[ProcessGroup] | None = None
    # That of the stack which it was last pushed to, or whose rollouts it last ran.
    quantization: str | None = None
    # For `comparing.py`, by a tensor's name: this rank's checksum of it when it was last found equal to a stack's,
    # with the identity of that stack's base weights; and its digest, with the checksum that it then had.
    agreed: dict[str, tuple[int, Hashable]] = field(default_factory=dict)
    digests: dict[str, tuple[int, Hashable, str]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Tracked:
    """A model, for as long as its modules stay as they are."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.watch = Watch(notes.model)
        named = dict(notes.model.named_modules())
        self.sharded: list[Any] = [module for module in named.values() if isinstance(module, FSDPModule)]
        # The dtypes of the floats that `quantize` has dropped.
        self.rounded_from = {module.rounded_from for module in named.values() if isinstance(module, Int8Linear)}
        self._with_copies: list[Any] = list(filter(wrapping.holds_copies, named.values()))
        self.adapted: list[Any] = [*filter(wrapping.is_peft_layer, named.values()), *self._with_copies]
        self._dropouts = {name: module for name, module in named.items() if isinstance(module, nn.Dropout) and module.p}
        weights = [(module, name) for module in named.values() for name, _ in module.named_parameters(recurse=False)]
        self._largest = max(weights, key=lambda place: getattr(*place).numel(), default=None)
        self._structures: dict[Hashable, Structure] = {}
        self._bound: dict[Hashable, BoundModel] = {}
        # The numerics of the rollouts that each bound model has been found to match.
        self.matched: set[Hashable] = set()

    def largest_weight(self) -> Tensor:
        if self._largest is None:
            raise invalid("model", "has no weights; give the family's diffusers transformer")
        return getattr(*self._largest)

    def structure(self, architecture: type[Architecture] | None, within_call: bool = False) -> Structure:
        key = architecture, within_call
        if key not in self._structures:
            self._structures[key] = Structure.of(self.notes.model, *key)
        return self._structures[key]

    def bound(self, architecture: type[Architecture] | None, ops: Ops, within_call: bool = False) -> BoundModel:
        structure = self.structure(architecture, within_call)
        for name, dropout in self._dropouts.items():
            if dropout.training:
                remedy = "set lora_dropout=0 or call eval(); or pass exact=False, to a model that is not prepared"
                raise invalid("model", f"has dropout of {dropout.p:g} in {name}, which a rollout has not; {remedy}")
        # Which of peft's copies of a module runs depends on the active adapter.
        key = architecture, ops, within_call, *map(wrapping.called, self._with_copies)
        if key not in self._bound:
            self._bound[key] = BoundModel(self.notes.model, structure, ops)
        return self._bound[key]


def of(model: nn.Module) -> Tracked:
    notes = vars(model).get(NOTES)
    if notes is None or notes.model is not model:
        notes = vars(model)[NOTES] = Notes(model)
    # While the model is taken over, it holds our changes.
    if notes.tracked is None or not (binding.RUNNING in vars(model) or notes.tracked.watch.unchanged()):
        notes.tracked = Tracked(notes)
    return notes.tracked
