"""The blocking client."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

import grpc
from google.protobuf.empty_pb2 import Empty

from flowtick import v1 as pb
from flowtick.client import calls, many, uploads
from flowtick.client.backlog import Backlog, Outcome, Prompts
from flowtick.client.events import Collector, Event
from flowtick.client.forks import kept_in_forks
from flowtick.client.request import text
from flowtick.client.result import Result
from flowtick.client.scouting import Scouting
from flowtick.client.session import Session
from flowtick.errors import Error
from flowtick.options import DEFAULT_ADDRESS
from flowtick.service.channels import PAUSABLE, Peer
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from flowtick.v1.keywords import GenerateKeywords, RolloutKeywords


class _Switch:
    """Cancels a request from any thread, whether it is in a call or between tries."""

    def __init__(self) -> None:
        self.off = threading.Event()
        self.reply: Any = None

    def cancel(self) -> None:
        self.off.set()
        if self.reply is not None:
            self.reply.cancel()


class Stream(Iterator[Event]):
    """A request's events. The request starts when the first is read; closing or dropping this cancels it."""

    def __init__(self, stub: GatewayStub, peer: Peer, call: calls.Call) -> None:
        self._session = call.session
        self._switch = _Switch()
        # The generator holds no reference to this object, so both go as soon as the caller lets go.
        self._events = self._read(stub, peer, call, self._switch)

    @staticmethod
    def _read(stub: GatewayStub, peer: Peer, call: calls.Call, switch: _Switch) -> Iterator[Event]:
        while not switch.off.is_set():
            collector = Collector()
            last = None
            request, timeout = call.next_try()
            method = getattr(stub, call.method)
            switch.reply = reply = kept_in_forks(_start(method, request, peer, call.session, timeout, call.metadata))
            try:
                for message in () if switch.off.is_set() else reply:
                    call.receive(message)
                    if (event := collector.take(message)) and event.result:
                        last = event  # held until the call has ended, when the server no longer counts it
                    elif event:
                        yield event
                    if switch.off.is_set():
                        return
            except grpc.RpcError as failure:
                if not switch.off.is_set():
                    switch.off.wait(call.back_off(failure))
                continue
            finally:
                if not call.session.is_inherited:
                    reply.cancel()
            if last:
                yield last
            return

    def __next__(self) -> Event:
        self._session.check_process()
        return next(self._events)

    def result(self) -> Result:
        """Skip the remaining events."""
        try:
            for event in self:
                if event.result:
                    return event.result
        finally:
            self.close()
        raise calls.cut_short()

    def close(self) -> None:
        if not self._session.is_inherited:
            self._switch.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start(
    method: Any,
    request: Any,
    peer: Peer,
    session: Session,
    timeout: float | None = None,
    metadata: tuple[Any, ...] = (),
) -> Any:
    session.check_process()
    try:
        return method(request, metadata=peer.metadata + metadata, timeout=timeout)
    except grpc.RpcError as failure:
        raise calls.explain(failure, session) from None
    except ValueError as error:
        raise calls.closed(error) from None


class Client:
    """A connection to a gateway, safe to share between threads. Every failure raises `flowtick.Error`.

    `token` defaults to FLOWTICK_TOKEN. `tls` is True for the system's authorities, or the path of a PEM file.
    While the server's queue is full, a request tries again for up to `queue_wait` seconds. A list of prompts waits as
    long for a server that restarts.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        token: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        queue_wait: float = 600.0,
    ) -> None:
        self.address = address
        self._session = Session(address, queue_wait)
        self._peer = Peer.of(address, token, tls)
        self._channel = kept_in_forks(self._peer.open(grpc, *PAUSABLE))
        self._stub = GatewayStub(self._channel)
        _open_clients.add(self)

    def generate(self, prompt: str | None = None, **parameters: Unpack[GenerateKeywords]) -> Result:
        """Generate images, text or both."""
        return self._stream("Generate", {"prompt": prompt, **parameters}).result()

    def rollout(self, prompt: str | None = None, **parameters: Unpack[RolloutKeywords]) -> Result:
        """Generate a group of images, with their trajectories and log-probs."""
        return self._stream("Rollout", {"prompt": prompt, **parameters}).result()

    def encode(self, prompt: str | None = None, **parameters: Unpack[GenerateKeywords]) -> Result:
        """Return the embeddings and mask of the prompt, and of the negative prompt if one is given."""
        return self._stream("Encode", {"prompt": prompt, **parameters}).result()

    def decode(self, latents: Any, height: int | None = None, width: int | None = None, **parameters: Any) -> Result:
        """Turn a result's `latents` into pixels, by the VAE alone. Frames and layers are counted from them."""
        return self._stream("Decode", {"latents": latents, "height": height, "width": width, **parameters}).result()

    def stream(self, prompt: str | None = None, **parameters: Unpack[RolloutKeywords]) -> Stream:
        """Yield the events of `generate`, or of `rollout` if you give its parameters. Closing the stream cancels it."""
        return self._stream(None, {"prompt": prompt, **parameters})

    def rollout_many(
        self, prompts: Prompts, concurrency: int = 16, **parameters: Any
    ) -> Generator[tuple[int, Result | Error], None, None]:
        """Yield each prompt's index and its result or error, as they finish. Closing or dropping this cancels the rest.

        A prompt is a string, or a dict of parameters that win over `parameters`. The requests start at once, and a
        list's go on while you do other work. Any other iterable is read as results are. They wait while the stack
        sleeps or restarts, each within its `timeout`.
        """
        return run_backlog(self, "Rollout", Backlog(prompts, parameters, concurrency), self._session.queue_wait)

    def generate_many(
        self, prompts: Prompts, concurrency: int = 16, **parameters: Any
    ) -> Generator[tuple[int, Result | Error], None, None]:
        """Do for `generate` what `rollout_many` does for `rollout`."""
        return run_backlog(self, "Generate", Backlog(prompts, parameters, concurrency), self._session.queue_wait)

    def scout(
        self,
        prompt: str | None = None,
        *,
        score: Callable[[Result], Any],
        candidates: int,
        keep: int,
        draft: Mapping[str, Any] | None = None,
        **parameters: Any,
    ) -> Result:
        """Roll out the best and the worst `keep / 2` of so many `candidates`.

        They are drafted first, with the parameters in `draft` overriding the others. `score` gives a number for each.
        """
        scouting = Scouting(score, candidates, keep, draft, {"prompt": prompt, **parameters})
        try:
            drafts = self._stream("Rollout", scouting.drafts).result()
        except Error as error:
            raise scouting.blame(error) from None
        return self._stream("Rollout", scouting.rollout(drafts, score(drafts))).result()

    def check(self, method: str, prompt: str | None = None, **parameters: Any) -> list[str]:
        """Raise what this call of `method` would, or return its warnings. Nothing is tokenised, decoded or run."""
        return list(self._unary(self._stub.Check, calls.check(method, {"prompt": prompt, **parameters})).warnings)

    def capabilities(self, sampled: bool = False) -> pb.Capabilities:
        """Return the model's parameters, defaults and limits, as in status.proto.

        `sampled` adds the fingerprints by which flowtick 0.1 named the model.
        """
        return self._unary(self._stub.GetSampledCapabilities if sampled else self._stub.GetCapabilities, Empty())

    def status(self) -> pb.Status:
        """Return the stages' health, the loaded weights and what is waiting, as in status.proto."""
        return self._unary(self._stub.GetStatus, Empty())

    def load_adapter(
        self, name: str, weights: uploads.WeightsSource, alpha: float | None = None, *, transformer: str | None = None
    ) -> int:
        """Load a LoRA, or replace the one of that name, and return the new weights version.

        `weights` is a model with a peft adapter, a safetensors file or a folder on this machine, or a dict of tensors.
        `alpha` is the `lora_alpha` of a dict of peft's tensors, which does not hold it, and overrides a file's config.
        `transformer` says which of a model's two the adapter is for: "transformer", or "transformer_2" for low noise.
        """
        return self._upload(self._stub.LoadAdapter, uploads.adapter(name, weights, alpha, transformer))

    def unload_adapter(self, name: str) -> int:
        """Drop an adapter with its kept versions, and return the new weights version."""
        reply = self._unary(self._stub.UnloadAdapter, pb.UnloadAdapterRequest(name=text("name", name)))
        self._session.note_unload(name)
        return reply.weights_version

    def update_weights(self, weights: uploads.WeightsSource, *, transformer: str | None = None) -> int:
        """Replace some or all of the transformer's weights, and return the new weights version.

        Of a model with two, `transformer` says which is meant, unless the tensors' names or their folder's name do.
        """
        return self._upload(self._stub.UpdateWeights, uploads.base(weights, transformer))

    def digests(self, names: Sequence[str] = (), adapter: str = "", adapter_version: int | None = None) -> pb.Digests:
        """Return digests of those base weights, or of an adapter. The trainer kit compares a model with them."""
        asked = pb.DigestsRequest(names=names, adapter=adapter, adapter_version=adapter_version)
        return self._unary(self._stub.GetDigests, asked)

    def sleep(self, suspend: bool = False) -> None:
        """Wait for the requests in flight, then free the GPUs. Weights can still be updated.

        With `suspend` those requests pause instead, and go on after `wake` with the weights that they began with.
        """
        self._unary(self._stub.Suspend if suspend else self._stub.Sleep, Empty())

    def wake(self) -> None:
        """Take the GPUs back after `sleep`."""
        self._unary(self._stub.Wake, Empty())

    def abort_all(self, tag: str | None = None) -> int:
        """End every caller's requests with ABORTED, or only those with this `tag`. Returns how many there were."""
        if tag is not None:
            return self._unary(self._stub.AbortTagged, pb.AbortTaggedRequest(tag=text("tag", tag))).aborted
        return self._unary(self._stub.AbortAll, Empty()).aborted

    def close(self) -> None:
        if not self._session.is_inherited:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, method: str | None, parameters: Mapping[str, Any], outage: calls.Outage | None = None) -> Stream:
        return Stream(self._stub, self._peer, calls.Call(method, parameters, self._session, outage))

    def _unary(self, method: Any, request: Any) -> Any:
        reply = _start(method, request, self._peer, self._session)
        self._session.answered = True
        return reply

    def _upload(self, method: Any, upload: uploads.Upload) -> int:
        with upload.blame():
            reply = self._unary(method, upload.parts())
        self._session.note_upload(upload.header, reply)
        return reply.weights_version


_open_clients = weakref.WeakSet[Client]()


@atexit.register
def _close_all() -> None:
    """End the calls in flight, so that none of gRPC's threads is at work while Python is torn down."""
    many.end_all()
    for client in list(_open_clients):
        client.close()


def run_backlog(client: Client, method: str, backlog: Backlog, patience: float) -> Generator[Outcome, None, None]:
    """The requests wait `patience` seconds for a server that is gone. A batch job must see a restart, and gives 0."""
    client._session.check_process()
    return many.on_threads(backlog, partial(client._stream, method, outage=calls.Outage(patience)), client._session)
