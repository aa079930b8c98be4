"""One run of a batch: check every row, make those that the folder lacks, and list what it then holds."""

import contextlib
import dataclasses
import time
from collections.abc import Generator
from typing import Any

import grpc

from flowtick import v1 as pb
from flowtick.batch import listing, served
from flowtick.batch.folder import Folder
from flowtick.batch.plan import Plan
from flowtick.client.backlog import Backlog
from flowtick.client.blocking import Client, run_backlog
from flowtick.client.calls import LOST
from flowtick.client.result import Result
from flowtick.errors import Error, invalid, quote
from flowtick.media import mp4
from flowtick.protocol import fingerprints
from flowtick.service.logs import log

# For each denoiser. Enough to fill its ticks; more would only hold memory, and be lost to an interruption.
_OUTPUTS_IN_FLIGHT = 64
_FEWEST_REQUESTS = 4
_MOST_REQUESTS = 32
_MOST_PASSES = 5
_POLL_INTERVAL = 0.25
Outcomes = Generator[tuple[int, Result | Error], None, None]


class BatchRun:
    def __init__(self, plan: Plan, folder: Folder, client: Client, patience: float = 120.0) -> None:
        """`patience` is the seconds that it waits for a server that has gone away."""
        capabilities = client.capabilities(sampled=fingerprints.is_sampled(folder.stored.get("fingerprint")))
        self._plan = plan = dataclasses.replace(plan, served=capabilities, migrates=folder.migrates)
        self._folder = folder
        self._client = client
        self._patience = patience
        self._status = client.status()
        self._denoisers = max(sum(stage.role == "denoiser" and stage.healthy for stage in self._status.stages), 1)
        self._adapters = plan.adapters()
        self._stack = self._identity(capabilities, self._status)
        if folder.migrates and capabilities.HasField("server_defaults"):
            problem = f"{folder.path} was begun with the model's own defaults, and this stack has --default"
            raise invalid("output", f"{problem}; start it without, or give another folder with -o")
        plan.check(client)
        if "fps" in capabilities.parameters and plan.flags.get("output_type") != "latent":
            mp4.library()
        folder.claim(capabilities.model, self._to_record())
        # The rows that have no result, and why.
        self.missing = {index: "not made yet" for index in range(len(plan.rows)) if not folder.has(index)}

    def run(self, concurrency: int | None = None) -> Outcomes:
        """Each missing row, once it is saved or has failed. However this ends, the listing is brought up to date."""
        waiting = list(self.missing)
        stopped = True
        try:
            for number in range(1, _MOST_PASSES + 1):
                again: list[int] | None = [] if number < _MOST_PASSES else None
                yield from self._pass(waiting, concurrency or self._concurrency(), again)
                if not again:
                    break
                waiting = sorted(again)
            stopped = False
        finally:
            listing.write(self._folder, self._plan.rows, self.missing, stopped)

    def _pass(self, waiting: list[int], concurrency: int, again: list[int] | None) -> Outcomes:
        """Rows that deserve another try go into `again`, unless this pass is the last."""
        seed = self._folder.settings["seed"]
        requests = (self._plan.inputs.read(self._plan.request(index, seed)) for index in waiting)
        # A server that comes back may run another model, so `_refresh` waits for it in place of the client.
        outcomes = run_backlog(self._client, self._plan.method.title(), Backlog(requests, {}, concurrency), patience=0)
        with contextlib.closing(outcomes):
            for position, outcome in outcomes:
                index = waiting[position]
                if isinstance(outcome, Result):
                    if self._on_own_weights(index, outcome):
                        self._folder.save(index, outcome)
                        del self.missing[index]
                        yield index, outcome
                        continue
                    outcome = Error("its weights were replaced while it ran", grpc.StatusCode.UNAVAILABLE)
                self.missing[index] = str(outcome)
                if outcome.code in LOST:
                    self._refresh()
                if outcome.code in LOST and again is not None:
                    again.append(index)
                else:
                    yield index, outcome

    def _on_own_weights(self, index: int, result: Result) -> bool:
        """Whether the weights that made a result are still in force, and so known to be this batch's."""
        if result.weights_version > self._status.weights_version or not self._made_by_current(index, result):
            self._refresh()
        return self._made_by_current(index, result)

    def _made_by_current(self, index: int, result: Result) -> bool:
        versions = {adapter.name: adapter.version for adapter in self._status.adapter_details}
        used = result.adapter_version if isinstance(result.adapter_version, list) else [result.adapter_version]
        if used != ([versions.get(name) for name in self._plan.adapters_of(index)] or [None]):
            return False
        return self._status.base_version <= result.weights_version <= self._status.weights_version

    def _refresh(self) -> None:
        """Wait for the server if it is gone, and stop the run if it no longer has the batch's weights and flags."""
        deadline = time.monotonic() + self._patience
        warned = False
        while True:
            try:
                self._status = self._client.status()
                now = self._identity(self._client.capabilities(), self._status)
                break
            except Error as error:
                if error.code not in LOST or time.monotonic() >= deadline:
                    raise
            if not warned:
                log("warning", f"the server does not answer; waiting up to {self._patience:g} s for it")
                warned = True
            time.sleep(_POLL_INTERVAL)
        for name, then in self._stack.items():
            if now[name] != then:
                change = f"the server's {name} went from {quote(then)} to {quote(now[name])} during the run"
                remedy = "a folder holds the results of one setting, so put that back, or give another with -o"
                raise Error(f"{change}; {remedy}", grpc.StatusCode.FAILED_PRECONDITION)

    def _identity(self, capabilities: pb.Capabilities, status: pb.Status) -> dict[str, Any]:
        """All that the results depend on in the stack."""
        weights = served.weights(status, self._adapters)
        return served.model(capabilities) | served.flags(capabilities, self._plan) | weights

    def _to_record(self) -> dict[str, Any]:
        """What the folder's batch.json must agree with, or is to hold."""
        stored = self._folder.stored
        capabilities = self._plan.served
        record = served.model_as_stored(capabilities, stored)
        if not self._folder.migrates:
            record |= served.flags(capabilities, self._plan)
        if stored and "exact" not in stored:  # its pipeline did not say then, as SenseNova's did not
            record.pop("exact", None)
        if "weights_id" in stored:  # a folder from before digests, which names the uploads themselves
            record["weights_id"] = self._status.weights_id or None
        else:
            record |= served.weights(self._status, self._adapters)
        if not stored:
            record["weights_version"] = self._status.weights_version  # a label: later runs may see another
        return record

    def _concurrency(self) -> int:
        first = self._plan.request(0, 0)
        outputs = len(first.get("seeds", ())) or first.get("num_outputs_per_prompt", 1)
        return self._denoisers * min(max(_OUTPUTS_IN_FLIGHT // outputs, _FEWEST_REQUESTS), _MOST_REQUESTS)
