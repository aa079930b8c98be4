"""`python -m gateway`: admits requests, routes them to the stages, and combines the results."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any

from flowtick.options import STAGE_TOKEN_VARIABLE, GatewayOptions, Limits, ServerOptions
from flowtick.service import process, server
from flowtick.v1.stages_pb2_grpc import DenoiserStub, EncoderStub
from gateway.discovery import Discovery
from gateway.flow import Stages
from gateway.pool import Pool
from gateway.service import Gateway
from gateway.store import Store
from gateway.weights import Weights

STUBS = {"encoder": EncoderStub, "denoiser": DenoiserStub, "thinker": DenoiserStub}


async def main(flags: dict[str, Any]) -> None:
    options, limits, serving = GatewayOptions.pick(flags), Limits.pick(flags), ServerOptions.pick(flags)
    server.check(serving)

    def pool(role: str) -> Pool:
        targets = [target.strip() for value in flags[role] for target in value.split(",")]
        token = os.environ.get(STAGE_TOKEN_VARIABLE) or serving.token
        return Pool(role, Discovery(role, targets, token, flags["stage_ca"]), STUBS[role], store, options.replica_wait)

    with contextlib.nullcontext(options.state_dir) if options.state_dir else tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder))
        stages = Stages(*map(pool, STUBS))
        denoisers = stages.denoisers
        denoisers.required_fingerprint = lambda: store.fingerprint
        stages.encoders.required_fingerprint = lambda: (
            denoisers.model.capabilities.fingerprint if denoisers.model else None
        )
        gateway = Gateway(stages, Weights(store, denoisers, list(stages), limits.max_upload_bytes), options, limits)
        if options.metrics_port:
            gateway.metrics.serve(options.metrics_port, serving)
        serve = server.serve(gateway, serving, limits.max_request_bytes)
        await process.first_to_end(serve, *(pool.watch() for pool in stages))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m gateway", description=__doc__)
    for name in STUBS:
        text = f"the {name}s: addresses, DNS names or @FILE (a file of those), separated by commas"
        how: dict[str, Any] = {"action": "append", "default": [], "required": name == "denoiser"}
        parser.add_argument(f"--{name}", metavar="HOST:PORT", help=text, **how)
    parser.add_argument("--stage-ca", metavar="FILE", help="reach the stages by TLS, trusting this PEM certificate")
    GatewayOptions.add_flags(parser, "gateway")
    Limits.add_flags(parser, "limits")
    process.run("gateway", parser, main)
