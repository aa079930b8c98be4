"""Rollouts with their rewards. A week's run must outlive a reward server's bad minute."""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import grpc
import numpy as np
import torch
from torch import Tensor

from flowtick.batch.reader import Row
from flowtick.client.blocking import Client
from flowtick.client.result import Result
from flowtick.errors import Error, invalid, quote

# Of a prompt, its outputs' pixels and its row's columns: a number for each output, or a dict of such scores.
# Beside the columns are "audio" and "audio_sample_rate", if the outputs have sound.
Reward = Callable[[Any, np.ndarray, dict[str, Any]], Any]
_FIRST_WAIT_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Group(NamedTuple):
    index: int  # type: ignore[assignment]
    result: Result
    # [outputs] each. "reward" is the one to train on: the function's own of that name, or else the sum of its scores.
    scores: dict[str, Tensor]

    @property
    def rewards(self) -> Tensor:
        return self.scores["reward"]


def score(
    client: Client,
    rows: Sequence[Row | str | Mapping[str, Any]],
    reward: Reward,
    attempts: int = 3,
    threads: int = 1,
    **parameters: Any,
) -> tuple[list[Group], dict[int, str]]:
    """Each row's rollout and rewards, in order; and by its index, why each other row was left out.

    A row is a prompt, a dict of parameters, or a row of a prompt file.
    The reward runs on `threads` threads, beside the rollouts. A rollout that fails, or a reward that raises or is not
    finite, is tried `attempts` times, with a wait that doubles from a second.
    """
    for name, value in (("attempts", attempts), ("threads", threads)):
        if value < 1:
            raise invalid(name, f"must be at least 1, not {quote(value)}")
    # A new thread would start on the first GPU, whatever this rank's is.
    on_own_gpu = None
    if torch.cuda.is_available():
        on_own_gpu = functools.partial(torch.cuda.set_device, torch.cuda.current_device())
    pool = ThreadPoolExecutor(threads, "flowtick-reward", on_own_gpu)
    scoring = _Scoring(client, list(map(_as_row, rows)), reward, parameters, pool)
    try:
        for attempt in range(attempts):
            if not scoring.pending:
                break
            if attempt:
                time.sleep(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1))
            scoring.attempt()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [group for _, group in sorted(scoring.groups.items())], scoring.failures


def _as_row(row: Row | str | Mapping[str, Any]) -> Row:
    if isinstance(row, Row):
        return row
    return Row("", {"prompt": row} if isinstance(row, str) else dict(row))


class _Scoring:
    def __init__(
        self, client: Client, rows: Sequence[Row], reward: Reward, parameters: dict[str, Any], pool: ThreadPoolExecutor
    ) -> None:
        self._client = client
        self._rows = rows
        self._reward = reward
        self._parameters = parameters
        self._pool = pool
        self._results: dict[int, Result] = {}
        self.pending = set(range(len(rows)))
        self.groups: dict[int, Group] = {}
        self.failures: dict[int, str] = {}

    def attempt(self) -> None:
        scored = {index: self._start_reward(index) for index in sorted(self.pending & self._results.keys())}
        unmade = sorted(self.pending - self._results.keys())
        requests = [self._rows[index].parameters for index in unmade]
        with closing(self._client.rollout_many(requests, **self._parameters)) as finishing:
            for position, result in finishing:
                index = unmade[position]
                if isinstance(result, Error):
                    self._fail(index, f"the rollout failed: {result}")
                    if result.code == grpc.StatusCode.INVALID_ARGUMENT:
                        self.pending.remove(index)
                    continue
                self._results[index] = result
                scored[index] = self._start_reward(index)
        for index, future in scored.items():
            self._finish(index, future)

    def _start_reward(self, index: int) -> Future[Any]:
        row = self._rows[index]
        result = self._results[index]
        pixels = result.pixels
        sound = {} if result.audio is None else {"audio": result.audio, "audio_sample_rate": result.audio_sample_rate}
        if pixels is None and not sound:
            raise invalid("outputs", "left out the pixels, which a reward needs; add them")
        return self._pool.submit(
            self._reward, row.parameters.get("prompt"), pixels, row.parameters | row.metadata | sound
        )

    def _finish(self, index: int, future: Future[Any]) -> None:
        if error := future.exception():
            return self._fail(index, f"the reward raised {error!r}", error)
        scores = _named_scores(future.result(), len(self._results[index].seeds))
        for name, values in scores.items():
            if not values.isfinite().all():
                return self._fail(index, f"the reward must return a finite {name}, not {values.tolist()}")
        self.groups[index] = Group(index, self._results[index], scores)
        self.pending.remove(index)
        self.failures.pop(index, None)

    def _fail(self, index: int, cause: str, error: BaseException | None = None) -> None:
        row = self._rows[index]
        self.failures[index] = f"for {row.place or quote(row.parameters.get('prompt'))}, {cause}"
        _log.warning("%s", self.failures[index], exc_info=error)


def _named_scores(returned: Any, outputs: int) -> dict[str, Tensor]:
    """A wrong shape is a fault in the function, which no retry would mend."""
    wanted = f"must return a number for each of the {outputs} outputs, or a dict of such scores"
    named = returned if isinstance(returned, Mapping) and returned else {"reward": returned}
    scores = {}
    for name, values in named.items():
        try:
            scores[name] = torch.as_tensor(values).detach().to("cpu", torch.float32)
        except (TypeError, ValueError, RuntimeError):
            raise invalid("reward", f"{wanted}, and its {name} is {quote(values)}") from None
        if scores[name].shape != (outputs,):
            raise invalid("reward", f"{wanted}, and its {name} has shape {list(scores[name].shape)}")
    return {"reward": torch.stack(list(scores.values())).sum(0)} | scores
