"""The weights that the requests in flight were admitted with. A request runs on those, however often it is retried."""

from dataclasses import dataclass

from flowtick import v1 as pb


@dataclass(eq=False)
class Pin:
    # The stack's state when the request was admitted, and the updates of the request's adapters.
    state: pb.StageState
    adapters: list[str]
    # Whether the request needs a replica. One that has a job keeps the job's base weights by itself.
    waits: bool = True

    @property
    def key(self) -> pb.WeightsKey:
        return pb.WeightsKey(base_id=self.state.base_id, adapter_ids=self.adapters)


class Pins(list[Pin]):
    """In the order of their admission."""

    def oldest_waiting(self) -> pb.StageState | None:
        """The state whose base weights the replicas must hold next, since they hold one base at a time."""
        return next((pin.state for pin in self if pin.waits), None)

    def adapters(self) -> set[str]:
        return {update for pin in self for update in pin.adapters}

    def base_updates(self) -> set[str]:
        bases = {pin.state.base_id: pin.state.base for pin in self}
        return {update for base in bases.values() for update in base.values()}
