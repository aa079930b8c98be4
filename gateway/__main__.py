"""`python -m gateway`: admits requests, routes them to the stages, and combines the results."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

from flowtick.client import defaults
from flowtick.options import STAGE_TOKEN_VARIABLE, DefaultOptions, GatewayOptions, Limits, ServerOptions
from flowtick.service import channels, heap, process, server
from flowtick.v1.stages_pb2_grpc import EncoderStub
from gateway.conditioning import DenoiserStub
from gateway.routing.discovery import Discovery
from gateway.routing.pool import Pool
from gateway.routing.stages import Stages
from gateway.service import GENERATE_METHODS, Gateway
from gateway.weights.store import Store
from gateway.weights.updates import Updates

STUBS = {"encoder": EncoderStub, "denoiser": DenoiserStub, "thinker": DenoiserStub, "preparer": DenoiserStub}
# The bounds of a call's flow-control window: gRPC's own default, and what fills 3 Gbit/s at a round trip of 20 ms.
_NARROWEST_WINDOW = 2**16
_WIDEST_WINDOW = 8 * 2**20
# Seconds. An idle client may take the shorter time to answer a ping, and gRPC's options hold 32 bits.
_SHORTEST_PAUSE = 5
_LONGEST_PAUSE = 2_000_000
# Seconds. --replica-wait may be 0, which is too short to connect.
_LEAST_START_WAIT = 30.0


def transport(options: GatewayOptions, limits: Limits) -> tuple[tuple[str, int], ...]:
    """gRPC's options for the callers' connections."""
    # What a call may send before it is read, so a full queue of such calls stays within the budget.
    window = min(max(limits.max_queue_bytes // limits.max_queue, _NARROWEST_WINDOW), _WIDEST_WINDOW)
    # A caller that is paused, as in a debugger, answers no ping.
    pause_ms = int(1000 * min(max(options.stall_timeout, _SHORTEST_PAUSE), _LONGEST_PAUSE))
    return (
        channels.FIXED_WINDOWS,
        ("grpc.http2.lookahead_bytes", window),
        ("grpc.http2.max_frame_size", 2**20),  # the default 16 KiB would slow uploads
        ("grpc.keepalive_timeout_ms", pause_ms),
        ("grpc.http2.ping_timeout_ms", pause_ms),
        ("grpc.http2.settings_timeout", pause_ms),
    )


async def main(flags: dict[str, Any]) -> None:
    options = GatewayOptions.pick(flags)
    limits = Limits.pick(flags)
    server_defaults = defaults.read(DefaultOptions.pick(flags).default)
    serving = ServerOptions.pick(flags)
    server.check(serving)
    options.check_tokens(serving)
    heap.reuse_message_buffers(limits.max_queue_bytes // 256)  # for jobs, which hold embeddings

    def pool(role: str) -> Pool:
        targets = [target.strip() for value in flags[role] for target in value.split(",")]
        token = os.environ.get(STAGE_TOKEN_VARIABLE) or serving.token
        return Pool(role, Discovery(role, targets, token, flags["stage_ca"]), STUBS[role], store, options)

    with contextlib.nullcontext(options.state_dir) if options.state_dir else tempfile.TemporaryDirectory() as folder:
        temporary = not options.state_dir or str(Path(folder).parent) == flags["parent_folder"]
        store = Store(Path(folder), durable=not temporary, reset=flags["reset_weights"])
        stages = Stages(store, *map(pool, STUBS))
        updates = Updates(store, stages, limits, options.keep_versions)
        gateway = Gateway(stages, updates, options, limits, server_defaults)
        if options.metrics_port is not None:
            gateway.metrics.serve(options.metrics_port, serving)
        limited = server.LimitedToken(options.generate_token, GENERATE_METHODS) if options.generate_token else None
        serve = server.serve(
            gateway, serving, limits.max_request_bytes, limited, flags["loopback_port"], transport(options, limits)
        )
        parts = [serve, store.keep_saved(), *(pool.watch() for pool in stages)]
        if flags["stages_are_up"]:
            parts.append(process.then_wait(stages.require_start(max(options.replica_wait, _LEAST_START_WAIT))))
        await process.first_to_end(*parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m gateway", description=__doc__)
    for name in STUBS:
        text = f"the {name}s: addresses, DNS names or @FILE (a file of those), separated by commas"
        how: dict[str, Any] = {"action": "append", "default": [], "required": name == "denoiser"}
        parser.add_argument(f"--{name}", metavar="HOST:PORT", help=text, **how)
    parser.add_argument("--stage-ca", metavar="FILE", help="reach the stages by TLS, trusting this PEM certificate")
    text = "also listen on this port of 127.0.0.1, with the token but without TLS, for the launcher and HTTP"
    parser.add_argument("--loopback-port", type=int, metavar="PORT", help=text)
    text = "if there are no stored weights, drop those that an earlier gateway sent to the denoisers"
    parser.add_argument("--reset-weights", action="store_true", help=text)
    text = "exit with the cause if the stages cannot serve, in place of waiting for others"
    parser.add_argument("--stages-are-up", action="store_true", help=text)
    GatewayOptions.add_flags(parser, "gateway")
    DefaultOptions.add_flags(parser, "defaults")
    Limits.add_flags(parser, "limits")
    process.run("gateway", parser, main)
