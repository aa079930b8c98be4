"""The replicas of one stage: finding them, choosing one, and running a job again when its replica is lost."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, is_transport_failure, unavailable
from flowtick.service import channels
from flowtick.service.logs import log
from gateway.discovery import Discovery
from gateway.replica import Replica
from gateway.store import Store

T = TypeVar("T")
_POLL_INTERVAL = 0.25
_RETRY_PAUSE = 0.05
# A stage that is shutting down cancels the calls that it has not begun.
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@dataclass
class Lease:
    """One try of a job on one replica."""

    replica: Replica
    work: int
    suspect: bool
    changed: Callable[[], None]
    accepted: bool = False
    released: bool = False

    async def start(self, call: Any) -> None:
        self.accepted = channels.ACCEPTED[0] in list(await call.initial_metadata())

    def release(self) -> None:
        """The model is done with the job, though a slow caller may still be reading its result."""
        if self.released:
            return
        self.released = True
        self.replica.load -= self.work
        if self.suspect:
            self.replica.has_suspect = False
            self.changed()


class Pool:
    def __init__(self, role: str, discovery: Discovery, stub: Any, store: Store, wait: float) -> None:
        self.role, self.discovery = role, discovery
        self._stub, self._store, self._wait = stub, store, wait
        self.replicas: dict[str, Replica] = {}
        # Of the first sound replica. The others must match it.
        self.model: pb.Description | None = None
        # The checkpoint that the rest of the stack calls for: "" for any, None while that is not known.
        self.required_fingerprint: Callable[[], str | None] = lambda: ""
        self.retries = 0
        self._change = asyncio.Event()
        self._logged: dict[str, str] = {}

    def state(self) -> pb.StageState:
        """What the replicas should hold. Only denoisers have weights that change."""
        return self._store.state if self.role == "denoiser" else pb.StageState(asleep=self._store.state.asleep)

    def problem(self, replica: Replica) -> str:
        """Why a replica gets no work, whatever its weights; empty if it is sound."""
        if (description := replica.description) is None:
            return replica.silence
        if not description.status.healthy:
            return "is not ticking"
        if (required := self.required_fingerprint()) is None:
            return "waits for a denoiser"
        if required and description.capabilities.fingerprint != required:
            return f"serves another model ({description.capabilities.fingerprint}) than the stack ({required})"
        if self.model and _identity(description) != _identity(self.model):
            return f"serves another model ({_identity(description)}) than its pool ({_identity(self.model)})"
        return ""

    def ready(self) -> bool:
        return bool(self._usable())

    def statuses(self) -> list[pb.StageStatus]:
        statuses = []
        for replica in list(self.replicas.values()):
            status = pb.StageStatus()
            if description := replica.description:
                status.CopyFrom(description.status)
                status.weights_version = description.state.weights_version
            status.role, status.address = self.role, replica.address
            status.problem = self.problem(replica) or str(replica.sync_error or "")
            status.healthy = not status.problem
            statuses.append(status)
        return statuses

    async def capabilities(self) -> pb.Capabilities:
        return (await self._until(lambda: self.model)).capabilities

    async def run(
        self,
        attempt: Callable[[Lease], Awaitable[T]],
        fits: Callable[[pb.StageState], bool],
        work: int,
        request_id: str,
    ) -> T:
        """Run a job on the least loaded replica whose state `fits`, and again elsewhere if that one is lost."""
        deaths, give_up = 0.0, None
        while True:
            # Jobs that may have killed a replica run one to a replica, so that a second death points to one of them.
            replica = await self._choose(fits, suspect=deaths > 0)
            lease = Lease(replica, work, deaths > 0, self._changed)
            replica.load += work
            replica.calls += 1
            replica.has_suspect |= lease.suspect
            try:
                return await attempt(lease)
            except grpc.aio.AioRpcError as failure:
                lost = is_transport_failure(failure)
                if failure.code() not in _RETRIED and not (lost and lease.accepted):
                    raise Error.from_wire(failure) from None
                if lost:
                    replica.lose(failure)
                if lost and lease.accepted:
                    # A job whose result was on its way out is less likely to be the cause.
                    deaths, give_up = deaths + (0.5 if lease.released else 1), None
            finally:
                replica.calls -= 1
                lease.release()
            if deaths >= 2:
                remedy = "see the stage's log before you send it again"
                raise Error(f"two {self.role}s died while running this request; {remedy}", grpc.StatusCode.INTERNAL)
            now = asyncio.get_running_loop().time()
            if now > (give_up := give_up or now + self._wait + 1):
                raise self._missing()
            self.retries += 1
            log(
                "warning" if lost else "debug",
                "retrying",
                request_id=request_id,
                role=self.role,
                address=replica.address,
            )
            await asyncio.sleep(_RETRY_PAUSE)

    async def sync(self) -> Error | None:
        """Bring every replica that answers to the state. Returns the error of one that could not follow."""
        replicas = self._sound()
        await asyncio.gather(*(replica.sync(self.state, self._store) for replica in replicas))
        return next((replica.sync_error for replica in replicas if replica.sync_error), None)

    async def refresh(self) -> None:
        await asyncio.gather(*(replica.describe() for replica in self.replicas.values() if replica.description))

    async def watch(self) -> None:
        """Follow the replicas, as they come and go."""
        async with asyncio.TaskGroup() as tasks:
            async for found in self.discovery.rounds():
                known = self.replicas
                self.replicas = {
                    address: known.get(address) or Replica(peer, self._stub, self._changed)
                    for address, peer in found.items()
                }
                for address in found.keys() - known.keys():
                    tasks.create_task(self._follow(self.replicas[address]))

    async def _follow(self, replica: Replica) -> None:
        async with asyncio.TaskGroup() as tasks:
            while self.replicas.get(replica.address) is replica:
                await replica.describe()
                if replica.holds(self.state()):
                    replica.sync_error = None
                elif self.model and not (self.problem(replica) or replica.syncing.locked()):
                    tasks.create_task(replica.sync(self.state, self._store))
                await asyncio.sleep(_POLL_INTERVAL * (8 if replica.sync_error else 1))
        while replica.calls:
            await asyncio.sleep(_POLL_INTERVAL)
        self._logged.pop(replica.address, None)
        await replica.channel.close()

    def _changed(self) -> None:
        replicas = self.replicas.values()
        if self.model is None and all(replica.asked for replica in replicas):
            self.model = next((replica.description for replica in self._sound()), None)
        for replica in replicas:
            problem, before = self.problem(replica), self._logged.get(replica.address)
            if problem != before:
                level = "warning" if before == "" or "another model" in problem else "info"
                log(level, "replica " + (problem or "is ready"), role=self.role, address=replica.address)
                self._logged[replica.address] = problem
        self._change.set()
        self._change = asyncio.Event()

    def _sound(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if not self.problem(replica)]

    def _usable(self) -> list[Replica]:
        """Those that hold the stack's state, or can take it on."""
        return [replica for replica in self._sound() if not replica.sync_error] if self.model else []

    async def _choose(self, fits: Callable[[pb.StageState], bool], suspect: bool) -> Replica:
        while True:
            # One that is draining for an update is on its way to fitting: waiting for it has no time limit.
            replicas = await self._until(lambda: self._usable() or None)
            free = [replica for replica in replicas if not (suspect and replica.has_suspect)]
            if free := [replica for replica in free if replica.description and fits(replica.description.state)]:
                return min(free, key=lambda replica: replica.load)
            await self._change.wait()

    async def _until(self, look: Callable[[], T | None]) -> T:
        try:
            async with asyncio.timeout(self._wait):
                while (found := look()) is None:
                    await self._change.wait()
        except TimeoutError:
            raise self._missing() from None
        return found

    def _missing(self) -> Error:
        reasons = "; ".join(f"{status.address} {status.problem}" for status in self.statuses()) or "none was found"
        return unavailable(f"no {self.role} was available for {self._wait:g} s ({reasons}); start one, then try again")


def _identity(description: pb.Description) -> str:
    served = description.capabilities
    return " ".join(filter(None, (served.pipeline, served.fingerprint, served.dtype, description.numerics)))
