"""Images and FlowGRPO rollouts from flow-matching models, over gRPC."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowtick.batch.sheet import contact_sheet
    from flowtick.client.aio import AsyncClient
    from flowtick.client.blocking import Client
    from flowtick.client.events import Event
    from flowtick.client.kv_cache import KVCache
    from flowtick.client.result import Result
    from flowtick.client.result_file import load
    from flowtick.errors import Error, RequestWarning
    from flowtick.launcher.stack import Stack, serve

__version__ = "0.2.0"
__all__ = [
    "AsyncClient",
    "Client",
    "Error",
    "Event",
    "KVCache",
    "RequestWarning",
    "Result",
    "Stack",
    "contact_sheet",
    "load",
    "serve",
]

# Each name is imported when first used, so that `flowtick --help` and the services load only what they need.
_HOMES = {
    "AsyncClient": "client.aio",
    "Client": "client.blocking",
    "Error": "errors",
    "Event": "client.events",
    "KVCache": "client.kv_cache",
    "RequestWarning": "errors",
    "Result": "client.result",
    "Stack": "launcher.stack",
    "contact_sheet": "batch.sheet",
    "load": "client.result_file",
    "serve": "launcher.stack",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"flowtick.{_HOMES[name]}"), name)
    if name in ("training", "compat", "models"):
        return importlib.import_module(f"flowtick.{name}")
    raise AttributeError(f"module 'flowtick' has no attribute {name!r}")
