"""The replicas of one stage: finding them, choosing one, and running a job again when its replica is lost."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, is_transport_failure, unavailable
from flowtick.options import GatewayOptions
from flowtick.protocol.version import VERSION
from flowtick.service import channels
from flowtick.service.logs import log
from gateway.routing.discovery import Discovery
from gateway.routing.replica import Replica
from gateway.routing.retry import Attempts, Death, Half
from gateway.waits import Waits
from gateway.weights.store import Store

T = TypeVar("T")
_POLL_INTERVAL = 0.25
_RETRY_PAUSE = 0.05
# Seconds between tries to sync a replica that could not follow.
_SYNC_PAUSE = 2.0
_BULKY_BYTES = 2**20
# A stage that is shutting down cancels the calls that it has not begun.
_RETRIED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Lease:
    """One try of a job on one replica."""

    def __init__(self, replica: Replica, work: int, half: Half | None, changed: Callable[[], None]) -> None:
        self.replica = replica
        self.death = replica.death
        self._work = work
        self._half = half
        self._changed = changed
        # Whether the replica has taken the job, and whether its model is at work on it.
        self.accepted = False
        self.running = False
        self._released = False
        self._call: Any = None
        replica.load += work
        replica.calls += 1
        if half is not None:
            replica.half = half
            replica.suspects += 1

    async def start(self, method: str, job: Any, size: int) -> Any:
        """Send a job of about `size` bytes. The call that this returns ends with the lease."""
        async with self.turn(size):
            self._call = self.replica.call(method, job)
            self.accepted = channels.ACCEPTED[0] in list(await self._call.initial_metadata())
        return self._call

    async def open(self, method: str, first: Any, size: int) -> Any:
        """As `start`, for a call that streams both ways."""
        async with self.turn(size):
            self._call = self.replica.call(method, None)
            await self.write(first)
            self.accepted = channels.ACCEPTED[0] in list(await self._call.initial_metadata())
        return self._call

    async def write(self, message: Any) -> None:
        """A failure is left for the reading of the reply, so that no other replica is blamed for it."""
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            await self._call.write(message)

    def turn(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold this while so many bytes travel to or from the replica."""
        return self.replica.sending if size > _BULKY_BYTES else contextlib.nullcontext()

    def room_for_files(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        return self.replica.room_for_files(size) if size > _BULKY_BYTES else contextlib.nullcontext()

    def release(self) -> None:
        """The model is done with the job, though a slow caller may still be reading its result."""
        self.running = False
        if self._released:
            return
        self._released = True
        self.replica.load -= self._work
        if self._half is not None:
            self.replica.suspects -= 1
            if not self.replica.suspects:
                self.replica.half = None
                self._changed()

    def close(self) -> None:
        if self._call is not None:
            self._call.cancel()
        self.replica.calls -= 1
        self.release()


class Pool:
    def __init__(self, role: str, discovery: Discovery, stub: Any, store: Store, options: GatewayOptions) -> None:
        self.role = role
        self.takes_updates = role in ("denoiser", "preparer")
        self.discovery = discovery
        self._stub = stub
        self._store = store
        self._wait = options.replica_wait
        self._stall_timeout = options.stall_timeout
        self.waits = Waits()
        # Requests that have no replica to go to.
        self._stranded = 0
        self.replicas: dict[str, Replica] = {}
        # Of the first sound replica. The others must match it.
        self.model: pb.Description | None = None
        # Why the rest of the stack cannot work with a replica as that first one; empty if it can.
        self.objection: Callable[[pb.Description], str] = lambda _: ""
        # Whether a replica has ever held the stack's state.
        self._warm = False
        self.retries = 0
        self._change = asyncio.Event()
        self._logged: dict[str, str] = {}

    def state(self) -> pb.StageState:
        """What the replicas should hold."""
        if self.takes_updates:
            return self._store.servable()
        return pb.StageState(asleep=self._store.state.asleep, suspended=self._store.state.suspended)

    def problem(self, replica: Replica) -> str:
        """Why a replica gets no work, whatever its weights; empty if it is sound."""
        if (description := replica.description) is None:
            return replica.silence
        if description.version != VERSION:
            theirs = f"flowtick {description.version}" if description.version else "an older flowtick"
            return f"runs {theirs}, and the gateway runs {VERSION}; give every stage the same version"
        if not description.status.healthy:
            return "is not ticking"
        if self.model is None:
            return self.objection(description)
        if _identity(description) != _identity(self.model):
            return f"serves another model ({_identity(description)}) than its pool ({_identity(self.model)})"
        return ""

    def ready(self) -> bool:
        return self._warm and bool(self.usable())

    def all_answer(self) -> bool:
        """Whether there are replicas, and each has been heard and judged."""
        if self.model is None and self.sound():
            return False
        return bool(self.replicas) and all(replica.description for replica in self.replicas.values())

    def reasons(self) -> str:
        """Why the replicas that get no work get none."""
        unwell = [f"{status.address} {status.problem}" for status in self.statuses() if status.problem]
        return "; ".join(unwell) or "none was found"

    def statuses(self) -> list[pb.StageStatus]:
        statuses = []
        for replica in list(self.replicas.values()):
            status = pb.StageStatus()
            if description := replica.description:
                status.CopyFrom(description.status)
                status.weights_version = description.state.weights_version
            status.role = self.role
            status.address = replica.address
            status.problem = self.problem(replica) or str(replica.sync_error or "")
            status.healthy = not status.problem
            statuses.append(status)
        return statuses

    async def description(self) -> pb.Description:
        return await self._until(lambda: self.model)

    async def capabilities(self) -> pb.Capabilities:
        return (await self.description()).capabilities

    async def run(
        self,
        attempt: Callable[[Lease], Awaitable[T]],
        fits: Callable[[pb.StageState], bool],
        work: int,
        request_id: str,
    ) -> T:
        """Run a job on the least loaded replica whose state `fits`, and again elsewhere if that one is lost."""
        attempts = Attempts(patience=self._wait + 1)
        while True:
            replica = await self._choose(fits, attempts.half)
            lease = Lease(replica, work, attempts.half, self._changed)
            try:
                return await attempt(lease)
            except grpc.aio.AioRpcError as failure:
                lost = is_transport_failure(failure)
                if failure.code() not in _RETRIED and not (lost and lease.accepted):
                    raise Error.from_wire(failure) from None
                if lost and replica.death is lease.death:
                    replica.lose(failure)
                    replica.death = Death()
                if lost and lease.accepted:
                    attempts.record_death(lease.death, was_running=lease.running)
            finally:
                lease.close()
            if attempts.guilty:
                problem = f"at least two {self.role}s died while running this request, the last with no other suspect"
                raise Error(f"{problem}; see the stage's log before you send it again", grpc.StatusCode.INTERNAL)
            if attempts.waited_too_long(asyncio.get_running_loop().time()):
                raise self._missing()
            self.retries += 1
            level = "warning" if lost else "debug"
            log(level, "retrying", request_id=request_id, role=self.role, address=replica.address)
            await asyncio.sleep(_RETRY_PAUSE)

    async def sync(self, wait_for_drain: bool) -> Error | None:
        """Bring every replica that answers to the state. Returns the error of one that could not follow.

        Without `wait_for_drain`, one that must first finish its jobs is left to follow in its own time.
        """
        revision = self._store.revision
        replicas = self.sound()
        for replica in replicas:
            replica.begin_sync(self.state)

        def behind(replica: Replica) -> bool:
            if not replica.syncing or replica.description is None:
                return False
            has_jobs = not replica.description.state.asleep and replica.calls > 0
            if has_jobs and not wait_for_drain and replica.must_drain(self.state()):
                return False
            return replica.revision < revision or replica.sync_error is not None

        while any(map(behind, replicas)):
            await self._change.wait()
        return next((replica.sync_error for replica in replicas if replica.sync_error), None)

    async def confirm_switch(self, asleep: bool) -> None:
        """Wait until every replica says that it sleeps, or one that it is awake.

        A replica that does not answer may be frozen or loading, and then it holds its GPU.
        """
        deadline = asyncio.get_running_loop().time() + self._wait
        enough = all if asleep else any
        while True:
            replicas = list(self.replicas.values())
            if replicas and enough(replica.is_asleep == asleep for replica in replicas):
                return
            behind = [replica for replica in replicas if replica.is_asleep != asleep]
            for replica in behind:
                if replica.sync_error and not replica.syncing:
                    raise replica.sync_error
            absent = not replicas or any(map(self.problem, behind))
            if absent and asyncio.get_running_loop().time() > deadline:
                problem = f"a {self.role} did not {'sleep' if asleep else 'wake'} within {self._wait:g} s"
                raise unavailable(f"{problem} ({self.reasons()}); restart it or take it off the list, then try again")
            await self._change.wait()

    async def refresh(self) -> None:
        await asyncio.gather(*(replica.describe() for replica in self.replicas.values() if replica.description))

    async def watch(self) -> None:
        """Follow the replicas, as they come and go."""
        async with asyncio.TaskGroup() as tasks:
            async for found in self.discovery.rounds():
                known = self.replicas
                self.replicas = {
                    address: known.get(address)
                    or Replica(peer, self._stub, self._store, self._changed, self._stall_timeout)
                    for address, peer in found.items()
                }
                for address in found.keys() - known.keys():
                    tasks.create_task(self._follow(self.replicas[address]))
                self._changed()

    async def _follow(self, replica: Replica) -> None:
        while self.replicas.get(replica.address) is replica:
            await replica.describe()
            if replica.holds(self.state()):
                replica.sync_error = None
            elif self.model and not self.problem(replica) and self._worth_syncing(replica):
                replica.begin_sync(self.state)
            await asyncio.sleep(_SYNC_PAUSE if replica.sync_error else _POLL_INTERVAL)
        while replica.calls or replica.syncing:
            await asyncio.sleep(_POLL_INTERVAL)
        self._logged.pop(replica.address, None)
        await replica.channel.close()

    def _worth_syncing(self, replica: Replica) -> bool:
        """Each try to wake fills a GPU that a trainer is using, so one that failed waits until it is needed."""
        asleep = replica.description is not None and replica.description.state.asleep
        failed_to_wake = replica.sync_error is not None and asleep and not self._store.state.asleep
        return not failed_to_wake or self._stranded > 0

    def _changed(self) -> None:
        replicas = self.replicas.values()
        if self.model is None and all(replica.asked for replica in replicas):
            self.model = next((replica.description for replica in self.sound()), None)
        if self.model and self.takes_updates:
            held = [replica.description.state for replica in self.sound() if replica.description]
            self._store.meet(self.model.capabilities, held)
        self._warm = self._warm or any(replica.holds(self.state()) for replica in self.usable())
        for replica in replicas:
            problem = self.problem(replica)
            before = self._logged.get(replica.address)
            if problem != before:
                level = "warning" if before == "" or "another model" in problem or "same version" in problem else "info"
                log(level, "replica " + (problem or "is ready"), role=self.role, address=replica.address)
                self._logged[replica.address] = problem
        self._change.set()
        self._change = asyncio.Event()

    def sound(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if not self.problem(replica)]

    def usable(self) -> list[Replica]:
        """Those that hold the stack's state, or can take it on."""
        return [replica for replica in self.sound() if not replica.sync_error] if self.model else []

    async def _choose(self, fits: Callable[[pb.StageState], bool], half: Half | None) -> Replica:
        while True:
            # One that is draining for an update is on its way to fitting: waiting for it has no time limit.
            replicas = await self._until(lambda: self.usable() or None)
            fitting = [replica for replica in replicas if replica.takes_jobs(fits)]
            free = [replica for replica in fitting if half is None or replica.half in (None, half)]
            if free:
                # A half stays together, and so leaves another replica to the other half.
                together = [replica for replica in free if half is not None and replica.half is half]
                return min(together or free, key=lambda replica: replica.load)
            cause = "to finish the other suspects of a crash" if fitting else "to take on the new weights, or to wake"
            with self.waits.because(f"a request waits for a {self.role} {cause}"):
                await self._change.wait()

    async def _until(self, look: Callable[[], T | None]) -> T:
        found = look()
        if found is not None:
            return found
        self._stranded += 1
        try:
            with self.waits.because(f"a request waits up to {self._wait:g} s for a healthy {self.role}"):
                async with asyncio.timeout(self._wait):
                    while (found := look()) is None:
                        await self._change.wait()
        except TimeoutError:
            raise self._missing() from None
        finally:
            self._stranded -= 1
        return found

    def _missing(self) -> Error:
        problem = f"no {self.role} was available for {self._wait:g} s ({self.reasons()})"
        return unavailable(f"{problem}; start one, then try again")


def _identity(description: pb.Description) -> str:
    served = description.capabilities
    return " ".join(filter(None, (served.pipeline, served.fingerprint, served.dtype, description.numerics)))
