"""Show a running stack's stages, capabilities, queue and adapters."""

import argparse
import json
import textwrap
from typing import Any

from google.protobuf.json_format import MessageToDict

from flowtick import v1 as pb
from flowtick.cli import flags as shared
from flowtick.cli.terminal import inert
from flowtick.protocol.parameters import keywords


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    shared.add_connection(parser, own_stack=False)


def describe_adapter(adapter: pb.AdapterStatus) -> str:
    kept = f" (also {', '.join(map(str, adapter.kept_versions))})" if adapter.kept_versions else ""
    return f"{adapter.name}: rank {adapter.rank}, {adapter.bytes:,} bytes, version {adapter.version}{kept}"


def _describe_numerics(capabilities: pb.Capabilities) -> str:
    if not capabilities.HasField("numerics"):
        return ""
    numerics = capabilities.numerics
    kernels = f"{numerics.kernels} in {numerics.quantization}" if numerics.quantization else numerics.kernels
    return f"{kernels}, with {numerics.attention} attention, {'exact' if numerics.exact else 'not exact'}"


def _sleep_note(status: pb.Status) -> str:
    if status.suspended:
        return ", suspended"
    return ", asleep" if status.asleep else ""


def run(flags: dict[str, Any]) -> None:
    with shared.connect(flags) as client:
        status = client.status()
        # Asking for the capabilities would wait for a denoiser, and for the encoder whose weights they name too.
        encoders = [stage.healthy for stage in status.stages if stage.role == "encoder"]
        serving = any(stage.role == "denoiser" and stage.healthy for stage in status.stages)
        serving = serving and (any(encoders) or not encoders)
        capabilities = client.capabilities() if serving else pb.Capabilities()
    if flags["json"]:
        how = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
        both = {"status": status, "capabilities": capabilities}
        print(json.dumps({name: MessageToDict(message, **how) for name, message in both.items()}, indent=1))  # type: ignore[arg-type]
        return
    rows = {
        "model": f"{capabilities.model} ({capabilities.pipeline}, {capabilities.dtype})" if serving else "unknown",
        "about": capabilities.description,
        "kernels": _describe_numerics(capabilities),
        "methods": ", ".join(capabilities.methods),
        "takes": ", ".join(capabilities.parameters),
        "defaults": ", ".join(f"{name}={value}" for name, value in keywords(capabilities.defaults).items()),
        "requests": f"{status.active_requests} active, {status.queued_requests} queued" + _sleep_note(status),
        "weights": f"version {status.weights_version}",
    }
    lines = list(rows.items())
    lines += [("adapters", text) for text in [*map(describe_adapter, status.adapter_details)] or ["none"]]
    lines += [("fallback", text) for text in capabilities.numerics.fallbacks]
    lines += [("damaged", text) for text in status.damaged]
    lines += [("waiting", text) for text in status.waiting]
    if status.metrics_port:
        lines.append(("metrics", f"port {status.metrics_port}"))
    for name, text in lines:
        if text:
            print(textwrap.fill(inert(text), 100, initial_indent=f"{name:<10}", subsequent_indent=" " * 10))
    for stage in status.stages:
        health = stage.problem or f"healthy on {stage.device}, pid {stage.pid}, {stage.active_requests} active"
        print(inert(f"{stage.role:<10}{stage.address:<22}{health}"))
