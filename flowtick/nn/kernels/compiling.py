"""Compiles the C kernels, and keeps each library in the user's cache folder for the next start."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).parent
_FLAGS = ("-march=native", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp", "-fPIC")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def load(source: str, *flags: str) -> ctypes.CDLL:
    """The library of one of this folder's C files. Raises OSError or CalledProcessError if it cannot be built."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    return _load(source, (*compiler, *_FLAGS, *flags))


@functools.cache
def _load(source: str, command: tuple[str, ...]) -> ctypes.CDLL:
    name = f"{Path(source).stem}-{_key(command)}.so"
    # The cache only saves time, so a folder that is missing, full or read-only is no error. Nor is having no home.
    with contextlib.suppress(OSError, RuntimeError):
        return _read(_cache_folder() / name)
    with tempfile.TemporaryDirectory(prefix="flowtick-") as folder:
        built = Path(folder, name)
        _run(*command, "-shared", str(_SOURCES / source), "-o", str(built), "-lm")
        library = ctypes.CDLL(str(built))
        with contextlib.suppress(OSError, RuntimeError):
            _write(_cache_folder() / name, built.read_bytes())
        return library


def _key(command: tuple[str, ...]) -> str:
    """Of all that decides a library's code. Machines with different processors may share one home folder."""
    # The predefined macros name the compiler's version, and the processor and instructions that -march=native found.
    macros = _run(*command, "-E", "-dM", "-x", "c", os.devnull)
    hashed = hashlib.sha256(repr((command, sorted(macros.splitlines()))).encode())
    for file in sorted(_SOURCES.glob("*.[ch]")):
        hashed.update(file.read_bytes())
    return hashed.hexdigest()[:32]


def _cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not root.is_absolute():
        root = Path.home() / ".cache"
    return root / "flowtick" / "kernels"


def _read(file: Path) -> ctypes.CDLL:
    """Loading a damaged library can crash the process, so the checksum at the file's end is compared first."""
    content = file.read_bytes()
    if hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() != content[-_CHECKSUM_BYTES:]:
        raise OSError(f"{file} is damaged")
    return ctypes.CDLL(str(file))


def _write(file: Path, library: bytes) -> None:
    """By a rename, so that another process never sees half a file, and keeps the one that it has loaded."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.write_bytes(library + hashlib.sha256(library).digest())
        draft.replace(file)


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
