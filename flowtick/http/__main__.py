"""`python -m flowtick.http`: OpenAI's image routes and the playground, in front of a gateway."""

import argparse
import asyncio
from typing import Any

from aiohttp import web

from flowtick.http import errors
from flowtick.http.bodies import PIECE_BYTES
from flowtick.http.gateway import Gateway
from flowtick.http.guard import Guard, add_browser_headers
from flowtick.http.routes import Routes
from flowtick.options import DEFAULT_ADDRESS, GatewayOptions, HttpOptions, ServerOptions
from flowtick.service import channels, heap, process, server
from flowtick.service.logs import log

# Above the 60 seconds for which common proxies keep a connection.
_IDLE_SECONDS = 75


async def main(flags: dict[str, Any]) -> None:
    # Freed bodies and replies go back to the system, so that the budget bounds what the process holds.
    heap.share_one_heap()
    heap.reuse_message_buffers()
    serving = ServerOptions.pick(flags)
    callers = GatewayOptions.pick(flags)
    # The weaker token first: that is the one which the gateway is shown.
    tokens = [token for token in (callers.generate_token, serving.token) if token]
    if not tokens:
        server.require_loopback(serving)
    guard = Guard(tokens, [serving.host, *HttpOptions.pick(flags).names()])
    gateway = Gateway(flags["gateway"], tokens[0] if tokens else None, flags["gateway_ca"])
    app = web.Application(middlewares=[errors.answer_errors, guard.check])
    app.on_response_prepare.append(add_browser_headers)
    app.add_routes(Routes(gateway, callers.stall_timeout).table())
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        keepalive_timeout=_IDLE_SECONDS,
        shutdown_timeout=None,
        read_bufsize=PIECE_BYTES,
    )
    await runner.setup()
    tls = server.tls_context(serving)
    socket = server.listenable(serving.host, serving.port)
    address = channels.join(serving.host, socket.getsockname()[1])
    stop = server.stop_signals(serving)
    await web.SockSite(runner, socket, ssl_context=tls, backlog=1024).start()
    print(process.READY + address, flush=True)
    grace = await stop.get()
    log("info", "draining", seconds=grace)
    # A second signal ends the wait.
    endings = [asyncio.create_task(runner.cleanup()), asyncio.create_task(stop.get())]
    await asyncio.wait(endings, timeout=grace, return_when=asyncio.FIRST_COMPLETED)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m flowtick.http", description=__doc__)
    parser.add_argument("--gateway", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="(default: %(default)s)")
    parser.add_argument("--gateway-ca", default=False, metavar="FILE", help="reach it by TLS, trusting this PEM file")
    HttpOptions.add_flags(parser, "http", only=("http_hosts",))
    GatewayOptions.add_flags(parser, "callers", only=("generate_token", "stall_timeout"))
    process.run("http", parser, main)
