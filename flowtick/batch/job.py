"""One run of a batch: check every row, make those that the folder lacks, and list what it then holds."""

import contextlib
from collections.abc import Generator

import grpc

from flowtick.batch import listing
from flowtick.batch.folder import Folder
from flowtick.batch.plan import Plan
from flowtick.client.blocking import Client
from flowtick.client.result import Result
from flowtick.errors import Error

# For each denoiser. Enough to fill its ticks; more would only hold memory, and be lost to an interruption.
_OUTPUTS_IN_FLIGHT = 64
_FEWEST_REQUESTS, _MOST_REQUESTS = 4, 32


class Job:
    def __init__(self, plan: Plan, folder: Folder, client: Client) -> None:
        self._plan, self._folder, self._client = plan, folder, client
        plan.check(client)
        model, status = client.capabilities(), client.status()
        self._denoisers = max(sum(stage.role == "denoiser" and stage.healthy for stage in status.stages), 1)
        served = {name: getattr(model, name) for name in ("pipeline", "fingerprint", "dtype")}
        served |= {"weights_id": status.weights_id or None, "thinker": model.thinker_fingerprint or None}
        folder.claim(model.model, served | {"weights_version": status.weights_version})
        # The rows that have no result, and why.
        self.missing = {index: "not made yet" for index in range(len(plan.rows)) if not folder.has(index)}

    def run(self, concurrency: int | None = None) -> Generator[tuple[int, Result | Error], None, None]:
        """Each missing row, once it is saved or has failed. However this ends, the listing is brought up to date."""
        waiting, seed = list(self.missing), self._folder.settings["seed"]
        requests = (self._plan.request(index, seed) for index in waiting)
        many = self._client.rollout_many if self._plan.method == "rollout" else self._client.generate_many
        try:
            with contextlib.closing(many(requests, concurrency or self._concurrency())) as outcomes:
                for position, outcome in outcomes:
                    self._take(waiting[position], outcome)
                    yield waiting[position], outcome
        finally:
            listing.write(self._folder, self._plan.rows, self.missing)

    def _take(self, index: int, outcome: Result | Error) -> None:
        if isinstance(outcome, Error):
            self.missing[index] = str(outcome)
            if outcome.code == grpc.StatusCode.UNAVAILABLE:
                self._client.status()  # raises if the server itself is gone, when every other row would fail too
        elif outcome.weights_version != (version := self._folder.settings["weights_version"]):
            change = f"the server's weights went from version {version} to {outcome.weights_version} during the run"
            remedy = "a folder holds one version, so give another with -o"
            raise Error(f"{change}; {remedy}", grpc.StatusCode.FAILED_PRECONDITION)
        else:
            self._folder.save(index, outcome)
            del self.missing[index]

    def _concurrency(self) -> int:
        first = self._plan.request(0, 0)
        outputs = len(first.get("seeds", ())) or first.get("num_outputs_per_prompt", 1)
        return self._denoisers * min(max(_OUTPUTS_IN_FLIGHT // outputs, _FEWEST_REQUESTS), _MOST_REQUESTS)
