"""Runs a backlog's requests from the moment of the call: on threads for one client, and as tasks for the other."""

import asyncio
import contextlib
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Protocol

import grpc

from flowtick.client.backlog import Backlog, Outcome
from flowtick.client.result import Result
from flowtick.client.session import Session
from flowtick.errors import Error


class Request(Protocol):
    def result(self) -> Result: ...
    def close(self) -> None: ...


def on_threads(
    backlog: Backlog, make: Callable[[dict[str, Any]], Request], session: Session
) -> Generator[Outcome, None, None]:
    outcomes: Generator[Any, None, None] = _Threads(backlog, make, session).outcomes()
    next(outcomes)  # which starts the requests; from here on, closing or dropping it cancels them
    return outcomes


def as_tasks(
    backlog: Backlog, run: Callable[[dict[str, Any]], Coroutine[Any, Any, Result]]
) -> AsyncGenerator[Outcome, None]:
    return _AsyncOutcomes(_Tasks(backlog, run))


class _Threads:
    def __init__(self, backlog: Backlog, make: Callable[[dict[str, Any]], Request], session: Session) -> None:
        self._session = session
        self._backlog = backlog
        self._make = make
        self._changed = threading.Condition()
        self._running: dict[Request, threading.Thread] = {}
        _lists.add(self)

    def outcomes(self) -> Generator[Outcome | None, None, None]:
        backlog = self._backlog
        try:
            with self._changed:
                self._start_more()
            yield None
            while True:
                self._session.check_process()
                with self._changed:
                    self._start_more()
                    self._changed.wait_for(lambda: backlog.unread or not backlog.running)
                    if not backlog.unread:
                        return
                    outcome = backlog.read()
                yield outcome
        finally:
            self.cancel()

    def cancel(self) -> list[threading.Thread]:
        """Returns the threads that are about to end."""
        # In a fork, or while Python is torn down, the lock may be held by a thread that is gone.
        if self._session.is_inherited or sys.is_finalizing():
            return []
        with self._changed:
            self._backlog.close()
            for request in self._running:
                request.close()
            return list(self._running.values())

    def _start_more(self) -> None:
        while taken := self._backlog.take():
            for index, parameters in taken:
                try:
                    request = self._make(parameters)
                except Exception as error:
                    self._backlog.finish(index, error)
                    continue
                thread = threading.Thread(target=self._run, args=(index, request), name="flowtick", daemon=True)
                self._running[request] = thread
                thread.start()

    def _run(self, index: int, request: Request) -> None:
        outcome: Result | Exception
        try:
            outcome = request.result()
        except Exception as error:
            outcome = error
        with self._changed:
            del self._running[request]
            self._backlog.finish(index, outcome)
            self._changed.notify()
            if self._backlog.runs_ahead:
                self._start_more()


_lists = weakref.WeakSet[_Threads]()


def end_all() -> None:
    """Cancel every list of this process, and wait for its threads."""
    for running in list(_lists):
        for thread in running.cancel():
            thread.join()


class _Tasks:
    def __init__(self, backlog: Backlog, run: Callable[[dict[str, Any]], Coroutine[Any, Any, Result]]) -> None:
        self._backlog = backlog
        self._run = run
        self._changed = asyncio.Event()
        self._running: dict[asyncio.Task[Result], int] = {}

    def start_more(self) -> None:
        loop = asyncio.get_running_loop()
        for index, parameters in self._backlog.take():
            task = loop.create_task(self._run(parameters))
            self._running[task] = index
            task.add_done_callback(self._finish)

    async def next(self) -> Outcome:
        self.start_more()
        while not self._backlog.unread:
            if not self._running:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._backlog.read()

    def cancel(self) -> list[asyncio.Task[Result]]:
        self._backlog.close()
        self._backlog.unread.clear()
        cancelled = list(self._running)
        self._running.clear()
        for task in cancelled:
            with contextlib.suppress(RuntimeError):  # its loop is closed
                task.get_loop().call_soon_threadsafe(task.cancel)
        return cancelled

    def _finish(self, task: asyncio.Task[Result]) -> None:
        failure = Error("it was cancelled", grpc.StatusCode.CANCELLED) if task.cancelled() else task.exception()
        if task not in self._running:
            return
        self._backlog.finish(self._running.pop(task), failure or task.result())
        self._changed.set()
        if self._backlog.runs_ahead and not task.cancelled():
            self.start_more()


class _AsyncOutcomes(AsyncGenerator[Outcome, None]):
    """A real generator could neither start before it is read, nor clean up if it never is."""

    def __init__(self, tasks: _Tasks) -> None:
        self._tasks = tasks
        weakref.finalize(self, tasks.cancel)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return  # there is no loop to start on until it is read
        tasks.start_more()

    async def asend(self, value: None) -> Outcome:
        try:
            return await self._tasks.next()
        except BaseException:
            await self.aclose()
            raise

    async def athrow(self, error: Any, value: Any = None, traceback: Any = None) -> Outcome:
        await self.aclose()
        raise error

    async def aclose(self) -> None:
        await asyncio.gather(*self._tasks.cancel(), return_exceptions=True)
