"""The stack's pools together: whether they serve one model, and that model's fingerprint."""

import asyncio
from collections.abc import Iterator

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, invalid
from flowtick.protocol import fingerprints
from gateway.routing.pool import Lease, Pool
from gateway.weights.store import Store

_START_INTERVAL = 0.05


class Stages:
    def __init__(self, store: Store, encoders: Pool, denoisers: Pool, thinkers: Pool, preparers: Pool) -> None:
        self._store = store
        self.encoders = encoders
        self.denoisers = denoisers
        self.thinkers = thinkers
        self.preparers = preparers
        denoisers.objection = lambda description: store.objection(description.capabilities)
        encoders.objection = self._other_checkpoint
        preparers.objection = self._other_checkpoint
        self._capabilities: pb.Capabilities | None = None

    def __iter__(self) -> Iterator[Pool]:
        return iter((self.denoisers, self.encoders, self.thinkers, self.preparers))

    def needed(self) -> list[Pool]:
        """The pools that requests go to."""
        pools = [pool for pool in self if pool.discovery.targets and pool is not self.encoders]
        if self.denoisers.model is None or self.denoisers.model.capabilities.uses_encoder:
            pools.append(self.encoders)
        return pools

    def ready(self) -> bool:
        return all(pool.ready() for pool in self.needed())

    async def capabilities(self) -> pb.Capabilities:
        """The denoisers', with a fingerprint that covers the encoders' weights too."""
        if self._capabilities is None:
            denoiser = await self.denoisers.description()
            digests = dict(denoiser.digests)
            if denoiser.capabilities.uses_encoder and self.encoders.discovery.targets:
                digests |= _apart(await self.encoders.description(), denoiser)
            served = pb.Capabilities()
            served.CopyFrom(denoiser.capabilities)
            served.fingerprint = fingerprints.of(digests)
            self._capabilities = served
        return self._capabilities

    async def read_sampled_fingerprints(self) -> None:
        """Add them to the capabilities, for a caller that holds something which flowtick 0.1 made."""
        await _add_sampled_fingerprints(self.denoisers, await self.capabilities())
        if self.thinkers.discovery.targets:
            await _add_sampled_fingerprints(self.thinkers, await self.thinkers.capabilities())

    async def require_start(self, patience: float) -> None:
        """Return once the stack is ready. Raise if a pool cannot be, or does not answer for `patience` seconds."""
        deadline = asyncio.get_running_loop().time() + patience
        while not self.ready():
            pool = next(pool for pool in self.needed() if not pool.ready())
            overdue = asyncio.get_running_loop().time() > deadline
            if not pool.usable() and (pool.all_answer() or overdue):
                raise self._failure(pool)
            await asyncio.sleep(_START_INTERVAL)

    def _failure(self, pool: Pool) -> Error:
        for replica in self.denoisers.replicas.values():
            if replica.description and self._store.objection(replica.description.capabilities):
                problem = f"holds weights for another model than {replica.description.capabilities.model}"
                remedy = "serve the model that they were made for, or give an empty folder"
                return invalid("state_dir", f"{self._store.folder} {problem}; {remedy}")
        return Error(f"no {pool.role} can serve ({pool.reasons()})", grpc.StatusCode.FAILED_PRECONDITION)

    def _other_checkpoint(self, description: pb.Description) -> str:
        denoiser = self.denoisers.model
        if denoiser is None:
            return "waits for a denoiser"
        if description.outline != denoiser.outline or _contradicts(description, denoiser):
            return "serves another model than the denoisers; start every stage from the same files"
        return ""


async def _add_sampled_fingerprints(pool: Pool, served: pb.Capabilities) -> None:
    async def attempt(lease: Lease) -> pb.Description:
        return await lease.replica.call("Describe", pb.DescribeRequest(sampled=True))

    if not served.sampled_fingerprint:
        theirs = (await pool.run(attempt, lambda _: True, 0, "sampled fingerprints")).capabilities
        served.sampled_fingerprint = theirs.sampled_fingerprint
        served.earlier_sampled_fingerprints[:] = theirs.earlier_sampled_fingerprints


def _contradicts(description: pb.Description, denoiser: pb.Description) -> bool:
    """Whether a part that both have loaded whole differs."""
    shared = description.digests.keys() & denoiser.digests.keys()
    return any(description.digests[name] != denoiser.digests[name] for name in shared if name.endswith("/"))


def _apart(encoder: pb.Description, denoiser: pb.Description) -> dict[str, str]:
    """The encoder's digests that the denoiser does not have too."""
    return {f"encoder {name}": own for name, own in encoder.digests.items() if denoiser.digests.get(name) != own}
