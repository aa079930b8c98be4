"""When glibc keeps a service's freed memory for reuse, and when it gives it back to the system."""

import contextlib
import ctypes
from collections.abc import Iterator

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_DEFAULT_MMAP_MAX = 65536


def share_one_heap() -> None:
    """Call before starting threads. glibc's other heaps hold 64 MiB at most, and are unmapped when they empty."""
    _mallopt(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Have glibc reuse a tick's tensors. By default it returns large ones, and each tick faults them in anew."""
    _mallopt(_M_MMAP_MAX, 0)
    _mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextlib.contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Suspend `keep_freed_memory`. It is faster, but its heap grows to several times what is in use."""
    _mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    _mallopt(_M_MMAP_THRESHOLD, 2**20)
    try:
        yield
    finally:
        keep_freed_memory()


def reuse_message_buffers(size: int = 0) -> None:
    """Have glibc keep a few freed buffers of `size`, or of an upload's, and return every larger one at once."""
    largest = min(max(size, 2 * 2**20), 32 * 2**20)  # glibc takes no more
    _mallopt(_M_MMAP_THRESHOLD, largest)
    _mallopt(_M_TRIM_THRESHOLD, 8 * largest)


def _mallopt(setting: int, value: int) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # musl has none
    if mallopt:
        mallopt(setting, value)
