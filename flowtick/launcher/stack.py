"""A whole stack: the stages, and then a gateway that is told where they are."""

import atexit
import contextlib
import dataclasses
import os
import secrets
import shutil
import signal
import tempfile
import threading
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path
from typing import Any, Self

import psutil

import flowtick
from flowtick import options
from flowtick.checkpoint import Checkpoint, hub, is_hub_name
from flowtick.device import gpus
from flowtick.errors import did_you_mean, invalid
from flowtick.launcher import ray, start_adapters
from flowtick.launcher.child import Command
from flowtick.launcher.supervisor import LocalSupervisor, Supervisor, announce
from flowtick.service import server

# The roles that hold the model whose weights change.
_FULL_MODELS = ("denoiser", "preparer")
_PUBLISH_INTERVAL = 1.0


def serve(model: str | os.PathLike[str] = "demo", **flags: Any) -> "Stack":
    """Start a stack, and return once it is warm. Takes the flags of `flowtick serve`, but picks a free port."""
    return Stack({"model": model, "port": 0, "log_level": "warning", **flags})


class Stack:
    """Running services. Closing it, or the end of this process by any means, stops them. A fork leaves them alone."""

    def __init__(self, flags: dict[str, Any]) -> None:
        known = [field.name for group in options.SERVE.values() for field in dataclasses.fields(group)]
        for name in flags:
            if name not in known:
                raise invalid(name, "is not a flag; " + did_you_mean(name, known, "see `flowtick serve --help`"))
        self._flags = flags = {name: value for name, value in flags.items() if value is not None}
        for group in options.SERVE.values():
            group.pick(flags)
        self._serving = options.ServerOptions.pick(flags)
        self._layout = options.StackOptions.pick(flags)
        server.check(self._serving)
        self._denoiser = options.DenoiserOptions.pick(flags)
        self._denoiser.check_placing(options.ModelOptions.pick(flags))
        options.GatewayOptions.pick(flags).check_tokens(self._serving)
        self._http = options.HttpOptions.pick(flags)
        self._check_http()
        self._default_flags = _default_flags(options.DefaultOptions.pick(flags))
        adapters = start_adapters.find(options.AdapterOptions.pick(flags))
        # The HTTP server's HOST:PORT, given `http_port`.
        self.http_address: str | None = None
        self._http_server: LocalSupervisor | None = None
        self._stages: list[Supervisor] = []
        self._gateway: LocalSupervisor | None = None
        self._closing = contextlib.ExitStack()
        self._publishing = threading.Lock()
        self._pid = os.getpid()
        atexit.register(self.close)
        try:
            # Not a TemporaryDirectory, which a fork of this process would delete as it exits.
            self._folder = Path(tempfile.mkdtemp(prefix="flowtick-"))
            self._closing.callback(shutil.rmtree, self._folder, ignore_errors=True)
            # Only the gateway has it, so no one else can call the stages past its checks.
            stage_token = secrets.token_urlsafe()
            self._start_stages(stage_token)
            self._keep_published()
            keeps_state = bool(flags.get("state_dir"))
            loopback = bool(adapters or keeps_state or self._default_flags) or self._http.http_port is not None
            gateway = self._gateway_command(stage_token, loopback)
            self._gateway = LocalSupervisor(gateway, lambda: None, same_port=True, first_flags=["--stages-are-up"])
            self._closing.callback(self._gateway.stop)
            self.address = self._gateway.ready.result()
            if self._default_flags:
                with flowtick.Client(self._gateway_on_loopback(), self._serving.token) as client:
                    client.capabilities()  # which raises if the model does not take the defaults
            if adapters or keeps_state:
                with flowtick.Client(self._gateway_on_loopback(), self._serving.token) as client:
                    start_adapters.load(client, adapters, self._state_dir() if keeps_state else None)
            if self._http.http_port is not None:
                self._http_server = LocalSupervisor(self._http_command(), lambda: None, same_port=True)
                self._closing.callback(self._http_server.stop)
                self.http_address = self._http_server.ready.result()
        except BaseException:
            self.close()
            raise

    def drain(self) -> None:
        """Refuse new requests, and wait for those in flight, for up to `drain_timeout`."""
        if os.getpid() != self._pid:
            return
        entrances = [supervisor for supervisor in (self._http_server, self._gateway) if supervisor]
        for supervisor in entrances:
            supervisor.signal(signal.SIGTERM)
        for supervisor in entrances:
            supervisor.child.wait(self._serving.drain_timeout + 5)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_stages(self, token: str) -> None:
        commands = self._stage_commands(token)
        if self._layout.ray:
            library = self._closing.enter_context(ray.cluster(self._layout.ray))
            places = ray.places(library, commands, self._closing)
        on_gpus = any(place["num_gpus"] for place in places) if self._layout.ray else gpus.present()
        for wave in _waves(commands, on_gpus):
            for index in wave:
                supervisor: Supervisor = (
                    ray.RaySupervisor(commands[index], self._publish, library, places[index])
                    if self._layout.ray
                    else LocalSupervisor(commands[index], self._publish)
                )
                self._stages.append(supervisor)
                self._closing.callback(supervisor.stop)
            for ready in wait([supervisor.ready for supervisor in self._stages], return_when=FIRST_EXCEPTION).done:
                ready.result()
        self._publish()

    def _stage_commands(self, token: str) -> list[Command]:
        layout = self._layout
        model = self._pinned(options.ModelOptions.pick(self._flags))
        replicas = layout.denoisers + layout.preparers
        processes = replicas * self._denoiser.devices
        if model.threads is None and processes > 1 and not layout.ray:
            model = dataclasses.replace(model, threads=max(_cores() // processes, 1))
        aside = dataclasses.replace(model, device=layout.encoder_device or model.device)
        denoiser = self._denoiser.argv()

        def command(role: str, module: str, *flags: str) -> Command:
            listening = ["--port=0", f"--log-level={self._serving.log_level}"]
            if not layout.ray:
                listening.append(f"--parent-folder={self._folder}")
            if role in _FULL_MODELS and not (layout.ray or layout.send_updates):
                listening.append(f"--updates-dir={self._state_dir() / 'updates'}")
            devices = self._denoiser.devices if role in _FULL_MODELS else 1
            environment = {options.TOKEN_VARIABLE: token}
            return Command(role, module, [*listening, *flags], environment, layout.freeze_timeout, devices)

        commands = [command("encoder", "encoder_svc", *aside.argv(), *options.EncoderOptions.pick(self._flags).argv())]
        for index in range(layout.denoisers):
            commands.append(command("denoiser", "denoise_svc", *model.argv(), *denoiser, f"--replica={index}"))
        for index in range(layout.denoisers, replicas):
            flags = *model.argv(), *denoiser, f"--replica={index}", "--preparer"
            commands.append(command("preparer", "denoise_svc", *flags))
        if layout.thinker:
            its_own: dict[str, Any] = {"pipeline": None, "revision": None, "variant": None, "offload": False}
            thinker = dataclasses.replace(aside, model=layout.thinker, **its_own)
            commands.append(command("thinker", "denoise_svc", *self._pinned(thinker).argv()))
        return commands

    def _pinned(self, model: options.ModelOptions) -> options.ModelOptions:
        """Flags that name the same files in every stage, whenever it starts."""
        if not is_hub_name(model.model):
            if model.model != "demo":
                model = dataclasses.replace(model, model=os.path.abspath(os.path.expanduser(model.model)))
        elif not (self._layout.ray and os.path.isabs(model.model)):  # a folder that only the cluster's nodes have
            model = dataclasses.replace(model, revision=hub.resolve(model.model, model.revision or None))
        if not self._layout.ray:
            Checkpoint.of(model)  # one download, or one quick error, for all the stages
        return model

    def _state_dir(self) -> Path:
        # With a folder of its own, a gateway that is restarted keeps the adapters.
        return Path(self._flags.get("state_dir") or self._folder / "state").absolute()

    def _gateway_command(self, stage_token: str, loopback: bool) -> Command:
        gateway = options.GatewayOptions.pick({**self._flags, "state_dir": self._state_dir()})
        flags = [*self._serving.argv(), *gateway.argv(), *options.Limits.pick(self._flags).argv()]
        flags += [f"--{role}=@{self._folder / role}" for role in {supervisor.role for supervisor in self._stages}]
        tokens = {options.TOKEN_VARIABLE: self._serving.token or "", options.STAGE_TOKEN_VARIABLE: stage_token}
        tokens[options.GENERATE_TOKEN_VARIABLE] = gateway.generate_token or ""
        flags += [f"--parent-folder={self._folder}", *self._default_flags]
        if loopback:
            flags.append("--loopback-port=0")
        return Command("gateway", "gateway", flags, tokens, self._layout.freeze_timeout)

    def _gateway_on_loopback(self) -> str:
        """Its public address may have a certificate for a name that this machine does not go by."""
        assert self._gateway
        (flag,) = self._gateway.restart_flags
        return f"127.0.0.1:{flag.removeprefix('--loopback-port=')}"

    def _check_http(self) -> None:
        port = self._http.http_port
        if port is None and self._http.http_hosts:
            raise invalid("http_hosts", "is for the HTTP server; give --http-port too")
        if port and port in (self._serving.port, self._flags.get("metrics_port")):
            raise invalid("http_port", f"{port} is taken by --port or --metrics-port; choose another")
        if port:
            server.listenable(self._serving.host, port, "http_port").close()

    def _http_command(self) -> Command:
        gateway = options.GatewayOptions.pick(self._flags)
        flags = dataclasses.replace(self._serving, port=self._http.http_port or 0).argv()
        flags.append(f"--gateway={self._gateway_on_loopback()}")
        flags += [f"--stall-timeout={gateway.stall_timeout}", f"--http-hosts={self._http.http_hosts or ''}"]
        tokens = {options.TOKEN_VARIABLE: self._serving.token or ""}
        tokens[options.GENERATE_TOKEN_VARIABLE] = gateway.generate_token or ""
        return Command("http", "flowtick.http", flags, tokens, self._layout.freeze_timeout)

    def _publish(self) -> None:
        """Write the stages' addresses where the gateway reads them."""
        with self._publishing:
            self._folder.mkdir(exist_ok=True)
            self._folder.chmod(0o700)  # after a cleaner, the gateway may have been first to make it again
            up = [stage for stage in self._stages if stage.ready.done() and not stage.ready.exception()]
            for role in {stage.role for stage in up}:
                addresses = [stage.address or stage.ready.result() for stage in up if stage.role == role]
                draft = self._folder / "draft"
                draft.write_text("\n".join(addresses))
                draft.replace(self._folder / role)

    def _keep_published(self) -> None:
        """Write the addresses again whenever a cleaner of temporary files has deleted them."""
        closed = threading.Event()

        def watch() -> None:
            while not closed.wait(_PUBLISH_INTERVAL):
                if not all(os.path.exists(self._folder / stage.role) for stage in self._stages):
                    announce(self._publish, closed)

        thread = threading.Thread(target=watch, name="flowtick-addresses", daemon=True)
        thread.start()
        self._closing.callback(thread.join)
        self._closing.callback(closed.set)


def _default_flags(chosen: options.DefaultOptions) -> list[str]:
    """The gateway's --default flags. A bad name or type is refused here, before a model is loaded."""
    if not chosen.default:
        return []
    from flowtick.client import defaults  # which imports NumPy

    return defaults.as_flags(defaults.read(chosen.default))


def _waves(commands: list[Command], on_gpus: bool) -> list[list[int]]:
    """Which stages start together. A denoiser sizes its budgets by its GPU's free memory, so it follows the others."""
    on_gpu = [index for index, command in enumerate(commands) if on_gpus and "--device=cpu" not in command.flags]
    later = [index for index in on_gpu if commands[index].role in _FULL_MODELS]
    if len(later) in (0, len(on_gpu)):
        return [list(range(len(commands)))]
    return [[index for index in range(len(commands)) if index not in later], later]


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(psutil.cpu_count(logical=False) or allowed, allowed)
