"""A fork inherits its parent's channels and calls. Freeing one there would cancel it, or wait on a lock for ever."""

import ctypes
import os
import weakref
from typing import Any, TypeVar

T = TypeVar("T")
_in_use = weakref.WeakSet[Any]()


def kept_in_forks(channel_or_call: T) -> T:
    _in_use.add(channel_or_call)
    return channel_or_call


def _keep_for_good() -> None:
    for inherited in list(_in_use):
        # Any reference that Python knows of is dropped as it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


os.register_at_fork(after_in_child=_keep_for_good)
