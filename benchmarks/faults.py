"""A seeded run of mixed requests on two denoisers, amid kills, freezes, cancels, stalled readers, updates, full disks,
damaged files, abandoned sleeps and uploads, changes to the checkpoint's folder, forks, suspends with pushes, and a
paused caller. Last, the whole stack is killed in its sleep and started again, as a requeued job is. One run has images,
large photos, masks and unread HTTP replies, and another has clips.

Every request that was not cancelled must report the version that it was admitted at and return the bits of a quiet run
at that version, or be refused with the cause by name. No service may ever grow by more than twice its budget. At the
end the stack must be healthy, and hold no more files or threads than at first.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import resource
import shutil
import signal
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import psutil
from google.protobuf.empty_pb2 import Empty
from safetensors.numpy import load, save

import flowtick
from benchmarks import fault_callers
from benchmarks.fault_requests import MODELS, Model, digest, pixels_of, post_and_read_late
from benchmarks.footprint import Footprint
from flowtick.client import uploads
from flowtick.options import MIB
from flowtick.service.channels import split
from flowtick.v1.gateway_pb2_grpc import GatewayStub

FAULTS = (
    ("kill", "denoiser"),
    ("freeze", "denoiser"),
    ("change", "denoiser"),
    ("damage", "denoiser"),
    ("kill", "encoder"),
    ("freeze", "encoder"),
    ("hang", "denoiser"),
)
_CALLERS = 8
_PATIENCE = 240
# A stage that is frozen for a while comes back by itself. One that hangs is killed after the longer time.
_FREEZE_SECONDS = 12
_FREEZE_TIMEOUT = 25
# The HTTP server's budget is the gateway's.
_BUDGETS = {"gateway": 32 * MIB, "http": 32 * MIB, "encoder": 512 * MIB, "denoiser": 128 * MIB}
_MODULES = {"gateway": "gateway", "http": "flowtick.http"}
# The refusals that the run provokes, and the words that name each one's cause.
_REFUSALS = {"a damaged adapter": "'policy' is damaged", "a sleep": "is asleep", "a full queue": "the queue is full"}
# How much more a service may have at the end: thread pools keep what they once needed.
_SLACK = {"open files": 8, "threads": 16}


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)
    # For each kind of fault to a denoiser: the seconds until a request that it held was running on the other one.
    rerouted: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    usage: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def usage(process: psutil.Process) -> dict[str, float]:
    return {"open files": process.num_fds(), "threads": process.num_threads()}


def _identity(outcome: flowtick.Result | flowtick.Error) -> object:
    if isinstance(outcome, flowtick.Error):
        return outcome
    return outcome.weights_version, outcome.adapter_version, digest(outcome.tensors)


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the stack did not recover")
        time.sleep(0.1)


class Run:
    def __init__(
        self,
        stack: flowtick.Stack,
        client: flowtick.Client,
        model: Model,
        folder: Path,
        seed: int,
        requests: int,
        faults: int,
    ) -> None:
        self.client = client
        self.stack = stack
        self.http = str(stack.http_address)
        self.model = model
        self.state = folder / "state"
        self.checkpoint = folder / "model"
        self.seed = seed
        self.requests = requests
        self.faults = faults
        # The newest, since the caller may have other stacks.
        children = sorted(psutil.Process().children(), key=lambda child: -child.create_time())
        self.services = {
            role: next(child for child in children if module in child.cmdline()) for role, module in _MODULES.items()
        }
        self.gateway = self.services["gateway"]
        self.footprints: dict[int, tuple[str, Footprint]] = {}
        self.growth: Counter[str] = Counter()
        self.width = client.capabilities().embedding_width
        # Held while the weights, or their files, are being changed.
        self.changing = threading.Lock()
        # Clear from a fault until the stack has recovered.
        self.whole = threading.Event()
        self.whole.set()
        self.report = Report()
        self.weights = {"base": 0, "adapter": 0}
        self.versions = {max(model.push(client, *change) for change in self.weights.items()): dict(self.weights)}
        # No request can have been admitted at a later version than this, which counts a push that is under way.
        self.newest = max(self.versions)
        self.results: list[tuple[dict[str, Any], int, str]] = []
        self.restarts: list[float] = []
        self.in_flight: set[int] = set()
        self.pids: set[int] = set()
        self.numbers, self.faults_done, self.calls_done = itertools.count(), threading.Event(), threading.Event()

    def call(self, pause: float) -> None:
        """Send requests until there have been enough of them, and every fault has struck."""
        while (number := next(self.numbers)) < self.requests or not self.faults_done.is_set():
            rng = random.Random(f"{self.seed} {number}")
            manner, request = self.model.request(rng, self.width)
            self.report.counts[manner] += 1
            self.in_flight.add(number)
            try:
                if manner == "unread":
                    self.call_over_http(request, reads=rng.random() < 0.5)
                else:
                    self.call_over_grpc(request, manner, number)
            except flowtick.Error as error:
                causes = [cause for cause, words in _REFUSALS.items() if words in str(error)]
                if causes:
                    self.report.counts[f"refused for {causes[0]}"] += 1
                    time.sleep(0.3)
                else:
                    self.report.problems.append(f"request {number} failed: {error}")
            self.in_flight.discard(number)
            self.whole.wait(rng.uniform(0, pause))

    def call_over_grpc(self, request: dict[str, Any], manner: str, number: int) -> None:
        earliest = max(self.versions)
        latest = None
        with self.client.stream(**request, timeout=_PATIENCE) as events:
            for event in events:
                latest = latest or self.newest
                if event.kind == "restart":
                    self.restarts.append(time.monotonic())
                elif event.result:
                    self.keep(request, event.result, range(earliest, latest + 1))
                elif manner == "cancelled" and event.step >= number % 6:
                    break
                elif manner == "stalled" and event.total and event.step == event.total:
                    time.sleep(2)

    def keep(self, request: dict[str, Any], result: flowtick.Result | flowtick.Error, admitted: range) -> None:
        """`admitted` holds the versions that the stack may have had when it admitted the request."""
        if isinstance(result, flowtick.Error):
            self.report.problems.append(f"seed {request['seed']} failed: {result}")
            return
        if result.weights_version not in admitted:
            self.report.problems.append(f"seed {request['seed']} ran on {result.weights_version}, not in {admitted}")
        self.results.append((request, result.weights_version, digest(result.tensors)))

    def rollouts(self, count: int, name: str) -> list[dict[str, Any]]:
        """Plain ones on the adapter."""
        rng = random.Random(f"{self.seed} {name}")
        requests: list[dict[str, Any]] = []
        while len(requests) < count:
            manner, request = self.model.request(rng, self.width)
            if manner == "plain":
                requests.append(request | {"adapter": "policy", "sde_window_size": 2})
        return requests

    def call_with_a_pause(self) -> None:
        (request,) = self.rollouts(1, "paused")
        # With a result too large for gRPC to buffer, so that the call is still open when the caller goes on.
        request |= {"adapter": None, "height": 128, "width": 128, "return_trajectory_latents": True}
        earliest = max(self.versions)
        result = fault_callers.call_with_a_pause(self.client.address, request, self.state.with_name("paused"))
        self.keep(request, result, range(earliest, self.newest + 1))
        self.report.counts["paused callers"] += 1

    def call_over_http(self, request: dict[str, Any], reads: bool) -> None:
        status, reply = post_and_read_late(self.http, request, reads)
        if reply and status != 200:
            raise flowtick.Error(reply["error"]["message"])
        if reply:
            self.results.append((request, reply["weights_version"], digest({"pixels": pixels_of(reply)})))

    def watch_memory(self) -> None:
        """Each process counts from when it is first seen to be healthy."""
        while not self.calls_done.wait(0.5 if self.footprints else 0):
            pids = {process.pid: role for role, process in self.services.items()}
            pids |= {stage.pid: stage.role for stage in self.stages() if stage.healthy}
            for pid, role in pids.items():
                with contextlib.suppress(OSError, IndexError, psutil.Error):  # it has just been killed
                    if pid not in self.footprints:
                        self.footprints[pid] = role, Footprint(pid)
                    self.growth[role] = max(self.growth[role], self.footprints[pid][1].growth)

    def update(self) -> None:
        rng = random.Random(self.seed)
        troubles = itertools.cycle(
            (self.fill_disk, self.abandon_uploads, self.abandon_sleep, self.fork, self.suspend_and_push)
        )
        while not self.calls_done.wait(rng.uniform(1, 4)):
            with self.changing:
                self.push("base" if rng.random() < 0.25 else "adapter")
                next(troubles)()

    def push(self, kind: str) -> None:
        weights = self.weights | {kind: (self.weights[kind] + 1) % 3}
        self.newest = max(self.versions) + 1
        version = self.model.push(self.client, kind, weights[kind])
        self.versions = self.versions | {version: weights}  # other threads are reading the old one
        self.weights = weights
        self.report.counts[f"{kind} updates"] += 1

    def fork(self) -> None:
        problem = fault_callers.fork(self.stack, self.client)
        if problem:
            self.report.problems.append(problem)
        self.report.counts["forks"] += 1

    def suspend_and_push(self) -> None:
        """Rollouts that have begun keep their adapter through two pushes, and a list waits for the wake."""
        before = max(self.versions)
        requests = self.rollouts(12, f"suspend {before}")
        streams = [self.client.stream(**request, timeout=_PATIENCE) for request in requests[:4]]
        for stream in streams:
            next(stream)
        listed = self.client.rollout_many(requests[4:], 2)
        self.client.sleep(suspend=True)
        self.push("adapter")
        self.push("adapter")
        self.client.wake()
        for request, stream in zip(requests, streams, strict=False):
            self.keep(request, stream.result(), range(before, before + 1))
        for index, outcome in listed:
            self.keep(requests[4 + index], outcome, range(before, before + 3, 2))
        self.report.counts["suspends"] += 1

    def requeue(self, start: Callable[[int], flowtick.Stack]) -> None:
        """The same command starts the stack again, while a list of prompts waits for it."""
        requests = self.rollouts(8, "requeue")
        expected = dict(self.client.rollout_many(requests))
        self.client.sleep()
        listed = self.client.rollout_many(requests, 2)
        self.stack.close()  # which kills every service
        with start(split(self.stack.address)[1]):
            outcomes = dict(listed)
            self.stages()
        for index, outcome in outcomes.items():
            if _identity(outcome) != _identity(expected[index]):
                self.report.problems.append(f"after a requeue, seed {requests[index]['seed']} gave {outcome}")
        self.report.counts["requeues"] += 1

    def fill_disk(self) -> None:
        """For one push, every write of the gateway's to a file fails."""
        limits = self.gateway.rlimit(resource.RLIMIT_FSIZE)
        self.gateway.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            self.push("adapter")
            self.report.problems.append("an update was taken on a full disk")
        except flowtick.Error as error:
            if "--state-dir" not in str(error):
                self.report.problems.append(f"a full disk was not named: {error}")
        finally:
            self.gateway.rlimit(resource.RLIMIT_FSIZE, limits)
        self.report.counts["full disks"] += 1

    def abandon_uploads(self) -> None:
        parts = list(uploads.adapter("abandoned", self.model.adapter(0), 2).parts())

        def all_but_the_last(cancelled: threading.Event) -> Iterator[Any]:
            yield from parts[:-1]
            cancelled.wait()

        with grpc.insecure_channel(self.client.address) as channel:
            for number in range(10):
                cancelled = threading.Event()
                call = GatewayStub(channel).LoadAdapter.future(all_but_the_last(cancelled))
                time.sleep(number / 1000)
                call.cancel()
                cancelled.set()
                self.report.counts["abandoned uploads"] += 1

    def abandon_sleep(self) -> None:
        """No one calls wake. A request of its own keeps the sleep from ever finishing."""
        one_frame: dict[str, Any] = {"num_frames": 1} if self.model.makes_clips else {}
        endless = self.client.stream("a", height=16, width=16, num_inference_steps=2000, priority=1, **one_frame)
        with endless, grpc.insecure_channel(self.client.address) as channel:
            next(endless)
            sleep = GatewayStub(channel).Sleep.future(Empty(), timeout=0.2)
            if sleep.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                self.report.problems.append(f"a sleep ended with {sleep.code()} under a live request")
            wait_for(lambda: not any(line.startswith("sleep") for line in self.client.status().waiting))
        self.report.counts["abandoned sleeps"] += 1

    def damage(self) -> None:
        """Flip a bit of the stored adapter, have a new denoiser ask for it, and mend it by sending one again."""
        with self.changing:
            file = self.state / "updates" / f"{self.stored_policy()}.safetensors"
            data = bytearray(file.read_bytes())
            data[-8] ^= 1
            file.write_bytes(data)
            self.strike("kill", "denoiser")
            wait_for(lambda: self.client.status().damaged)
            time.sleep(1)
            self.push("adapter")
        self.report.counts["damaged files"] += 1

    def stored_policy(self) -> str:
        return json.loads((self.state / "state.json").read_text())["state"]["adapters"]["policy"]

    def change_checkpoint(self) -> None:
        """Add a stray file, cut the weights short, and write others over them. A denoiser that restarts on those must
        get no work, and must come back once the file is as it was.
        """
        (self.checkpoint / "eval.json").write_text(f'{{"changes": {self.report.counts["changed checkpoints"]}}}')
        (file,) = self.checkpoint.glob("transformer/*.safetensors")
        original = shutil.copy(file, self.checkpoint.parent)
        other = save({name: 1.1 * tensor for name, tensor in load(file.read_bytes()).items()})
        os.truncate(file, 0)
        time.sleep(1)
        file.write_bytes(other)

        def put_back() -> None:
            wait_for(lambda: any("another model" in stage.problem for stage in self.stages()))
            time.sleep(2)
            shutil.copyfile(original, file)

        self.strike("kill", "denoiser", put_back)
        self.report.counts["changed checkpoints"] += 1

    def usages(self) -> dict[str, dict[str, float]]:
        """Of the gateway and the HTTP server, and the most of any replica in each role."""
        found = {role: usage(process) for role, process in self.services.items()}
        for stage in self.stages():
            own = usage(psutil.Process(stage.pid))
            found[stage.role] = {name: max(value, found.get(stage.role, own)[name]) for name, value in own.items()}
        return found

    def check_leftovers(self, before: dict[str, dict[str, float]]) -> None:
        status = self.client.status()
        unwell = [stage.problem for stage in status.stages if not stage.healthy]
        self.report.problems += [*unwell, *status.damaged, *status.waiting]
        files = len(list(self.state.glob("updates/*")))
        # The base update, the adapter, and its one kept version.
        if status.queue_bytes or files != 3:
            self.report.problems.append(f"{status.queue_bytes} queued bytes and {files} stored updates were left")
        for role, budget in _BUDGETS.items():
            self.report.usage.append(
                f"{role}: at most {self.growth[role] // MIB} MiB more, for a budget of {budget // MIB}"
            )
            if role not in self.growth or self.growth[role] > 2 * budget:
                self.report.problems.append(self.report.usage[-1])
        for role, after in self.usages().items():
            for name, slack in _SLACK.items():
                self.report.usage.append(f"{role} {name}: {before[role][name]} to {after[name]}")
                if after[name] > before[role][name] + slack:
                    self.report.problems.append(self.report.usage[-1])

    def stages(self) -> list[Any]:
        self.pids |= {child.pid for child in psutil.Process().children(recursive=True)}
        return list(self.client.status().stages)

    def injure(self) -> None:
        try:
            for how, role in itertools.islice(itertools.cycle(FAULTS), self.faults):
                time.sleep(1)
                if how == "damage":
                    self.damage()
                elif how == "change":
                    self.change_checkpoint()
                else:
                    self.strike(how, role)
        finally:
            self.faults_done.set()

    def strike(self, how: str, role: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        victim = max((stage for stage in self.stages() if stage.role == role), key=lambda stage: stage.active_requests)
        began = time.monotonic()
        os.kill(victim.pid, signal.SIGKILL if how == "kill" else signal.SIGSTOP)
        self.report.counts[f"{role} {how}s"] += 1
        struck = set(self.in_flight)
        self.whole.clear()
        if how == "freeze":
            time.sleep(_FREEZE_SECONDS)
            os.kill(victim.pid, signal.SIGCONT)
        elif how == "hang":
            wait_for(lambda: not psutil.pid_exists(victim.pid))
        meanwhile()
        # A lone suspect that meets another death is failed by design, so these finish before the next fault.
        wait_for(lambda: struck.isdisjoint(self.in_flight) and all(stage.healthy for stage in self.stages()))
        self.whole.set()
        if role == "denoiser" and (later := [moment - began for moment in self.restarts if moment > began]):
            self.report.rerouted[how].append(min(later))

    def compare(self) -> None:
        """Run every request again, on a quiet stack, with the weights of the version that it reported."""
        by_weights = defaultdict(list)
        for request, version, bits in self.results:
            by_weights[tuple(self.versions[version].items())].append((request, bits))
        for weights, done in by_weights.items():
            for change in weights:
                self.model.push(self.client, *change)
            for request, bits in done:
                self.report.counts["compared"] += 1
                if digest(self.client.stream(**request).result().tensors) != bits:
                    self.report.problems.append(f"other bits than a quiet run's: seed {request['seed']}")


def run(model: str, requests: int, faults: int, seed: int, pause: float = 0) -> Report:
    """While a stage is down, callers rest up to `pause` seconds between requests, which leaves it cores to start on."""
    bystanders = {child.pid for child in psutil.Process().children(recursive=True)}
    flags: dict[str, Any] = {
        "device": "cpu",
        "denoisers": 2,
        "threads": 1,
        "log_level": "error",
        "http_port": 0,
        "freeze_timeout": _FREEZE_TIMEOUT,
        "max_queue_bytes": _BUDGETS["gateway"],
        "encoder_memory_budget": _BUDGETS["encoder"],
        "memory_budget": _BUDGETS["denoiser"],
        # Only where the policy starts: the run trains it from there.
        "adapter": {"policy": MODELS[model].start_adapter()},
    }

    def start(port: int) -> flowtick.Stack:
        return flowtick.serve(Path(folder, "model"), **flags, state_dir=Path(folder, "state"), port=port)

    with contextlib.ExitStack() as opened:
        folder = opened.enter_context(tempfile.TemporaryDirectory())
        MODELS[model].write(Path(folder, "model"))
        stack = opened.enter_context(start(0))
        client = opened.enter_context(flowtick.Client(stack.address))
        threads = opened.enter_context(ThreadPoolExecutor(_CALLERS + 4))
        this = Run(stack, client, MODELS[model], Path(folder), seed, requests, faults)
        before = this.usages()
        background = [
            threads.submit(this.watch_memory),
            threads.submit(this.update),
            threads.submit(this.call_with_a_pause),
        ]
        try:
            for task in [threads.submit(this.injure), *(threads.submit(this.call, pause) for _ in range(_CALLERS))]:
                task.result()
        finally:
            this.calls_done.set()
        for task in background:
            task.result()
        wait_for(lambda: not client.status().active_requests and not any(s.active_requests for s in this.stages()))
        this.report.counts["restarted"] = len(this.restarts)
        this.compare()
        this.check_leftovers(before)
        this.requeue(start)
    this.report.problems += [f"process {pid} was left" for pid in this.pids - bystanders if psutil.pid_exists(pid)]
    return this.report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500, help="at least this many")
    parser.add_argument("--faults", type=int, default=2 * len(FAULTS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=list(MODELS), action="append", help="(default: each in turn)")
    given = parser.parse_args()
    warnings.simplefilter("ignore", flowtick.RequestWarning)  # the photos are stretched on purpose
    failed = False
    for name in given.model or MODELS:
        outcome = run(name, given.requests, given.faults, given.seed)
        print(f"{name}:", ", ".join(f"{count} {what}" for what, count in sorted(outcome.counts.items())))
        for kind, seconds in outcome.rerouted.items():
            print(f"after a {kind}, requests ran elsewhere in", ", ".join(f"{one:.2f} s" for one in seconds))
        print("; ".join(outcome.usage))
        print("\n".join(outcome.problems) or "every result equals the quiet run's; nothing is left", flush=True)
        failed = failed or bool(outcome.problems)
    raise SystemExit(failed)
