"""How the service behaves under load: idle time, a newcomer's wait, and growth."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

import flowtick
from benchmarks.rollouts import PROMPTS, SETTINGS, groups, singles

_TINY = {**SETTINGS, "height": 16, "width": 16, "num_inference_steps": 5, "negative_prompt": None}


def _counters(client: flowtick.Client) -> Any:
    return next(stage.counters for stage in client.status().stages if stage.role == "denoiser")


@contextlib.contextmanager
def _loaded(client: flowtick.Client, requests: list[dict[str, Any]], callers: int) -> Iterator[None]:
    """Callers that stream these requests, progress and all, until the block ends."""
    with ThreadPoolExecutor(callers) as threads:
        for request in requests:
            threads.submit(lambda request: client.stream(**request).result(), request)
        while client.status().active_requests < callers:
            time.sleep(0.05)
        yield
        threads.shutdown(wait=False, cancel_futures=True)
        while client.abort_all():
            time.sleep(0.2)


def idle(client: flowtick.Client) -> str:
    """The share of the wall clock that the model's thread spends outside the pipeline's step and decode calls."""

    def at_end_of_tick() -> tuple[float, float]:
        before = _counters(client)["tick_seconds_total"]
        while (counters := _counters(client))["tick_seconds_total"] == before:
            time.sleep(0.005)
        return time.perf_counter(), counters["model_seconds_total"]

    with _loaded(client, [request for number in range(12) for request in singles(number)], callers=32):
        began, busy = at_end_of_tick()
        time.sleep(20)
        ended, busier = at_end_of_tick()
    return f"**{1 - (busier - busy) / (ended - began):.1%}** of {ended - began:.0f} s"


def newcomer(client: flowtick.Client) -> str:
    with _loaded(client, [request for number in range(64) for request in groups(number)], callers=64):
        waits = []
        for prompt in PROMPTS[:8]:
            with client.stream(prompt, **SETTINGS, height=64, width=64) as events:
                waits.append(-next(events).tick + next(events).tick)
    return f"**at most {max(waits)}** ticks, in {len(waits)} tries behind 64 groups"


def growth(client: flowtick.Client) -> str:
    def requests(count: int) -> Iterator[dict[str, Any]]:
        return ({"prompt": f"a sign that says {number % 50}", "seed": number, **_TINY} for number in range(count))

    async def seconds(count: int, concurrency: int) -> float:
        # The blocking client has a thread for each request, and a thousand of those take a core from the stack.
        async with flowtick.AsyncClient(client.address) as connected:
            began = time.perf_counter()
            async for _, result in connected.rollout_many(requests(count), concurrency):
                if isinstance(result, flowtick.Error):
                    raise result
            return time.perf_counter() - began

    def megabytes() -> float:
        return sum(child.memory_info().rss for child in psutil.Process().children()) / 2**20

    _, *few, many, after = (asyncio.run(seconds(count, count)) for count in (100, 100, 100, 1000, 100))
    before, ratio = megabytes(), many / statistics.median([*few, after])
    asyncio.run(seconds(1000, 1))
    return f"1,000 at once take **{ratio:.1f}×** as long as 100; memory {before:.0f} → **{megabytes():.0f} MiB**"
