"""A checkpoint's folder: finding it, reading its configs, and telling it from others."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc
from safetensors import SafetensorError, safe_open

from flowtick.errors import Error, invalid, quote

DEMO = Path(__file__).parent / "demo"
# Neither pickles nor code are fetched.
_KINDS = (".safetensors", ".json", ".txt", ".model", ".jinja")
_HASH_WHOLE_BYTES = 64 * 2**20
_HASH_SAMPLES = 16384


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path

    @classmethod
    def find(cls, model: str) -> "Checkpoint":
        """`demo`, a folder, or a hub name, which is downloaded."""
        if model == "demo":
            return cls(model, DEMO)
        if model and (path := Path(model).expanduser()).is_dir():
            return cls(path.resolve().name, path)
        return cls(model, _download(model))

    def config(self, relative: str) -> dict[str, Any]:
        """A JSON file's contents; empty when there is no such file."""
        file = self.path / relative
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (ValueError, TypeError) as error:
            raise invalid("model", f"{file} is not a JSON object ({error}); download the model again") from None

    def weight_files(self, folder: str = "") -> list[Path]:
        """A component's safetensors files, leaving out variants such as `model.fp16.safetensors`."""
        indexes = [file for file in (self.path / folder).glob("*.safetensors.index.json") if file.name.count(".") == 3]
        if indexes:
            names = self.config(str(indexes[0].relative_to(self.path)))["weight_map"].values()
            files = sorted({self.path / folder / name for name in names})
        else:
            files = sorted(file for file in (self.path / folder).glob("*.safetensors") if file.name.count(".") == 1)
        if not files or not all(file.exists() for file in files):
            raise invalid("model", f"{self.path / folder} lacks its .safetensors files; download the model again")
        return files

    def shapes(self, folder: str = "") -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for file in self.weight_files(folder):
            try:
                with safe_open(file, "np") as tensors:
                    shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys()}
            except SafetensorError as error:
                raise invalid("model", f"{file} is damaged ({error}); download the model again") from None
        return shapes

    @contextlib.contextmanager
    def reading(self, folder: str) -> Iterator[Callable[[str], Any]]:
        """A function from a name to that component's torch tensor, in whichever shard that is."""
        with contextlib.ExitStack() as opened:
            files = [opened.enter_context(safe_open(path, "pt")) for path in self.weight_files(folder)]
            shard = {name: file for file in files for name in file.offset_keys()}
            yield lambda name: shard[name].get_tensor(name)

    def parameters(self, folder: str = "", without: tuple[str, ...] = ()) -> int:
        """How many numbers a component holds, in tensors whose names contain none of `without`."""
        shapes = self.shapes(folder).items()
        return sum(math.prod(shape) for name, shape in shapes if not any(part in name for part in without))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the configs and weights. Large files are sampled evenly, so that 50 GB take seconds."""
        digest = hashlib.sha256()
        for file in sorted([*self.path.glob("*"), *self.path.glob("[!.]*/*")]):
            if file.suffix not in _KINDS or not file.is_file():
                continue
            size = file.stat().st_size
            digest.update(f"{file.relative_to(self.path).as_posix()} {size}".encode())
            with file.open("rb", buffering=0) as stream:
                if size <= _HASH_WHOLE_BYTES:
                    digest.update(stream.read())
                    continue
                for start in range(0, size, size // _HASH_SAMPLES):
                    stream.seek(start)
                    digest.update(stream.read(256))
        return digest.hexdigest()[:16]


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=["model_index.json", "config.json"]))
        # A diffusers repository often repeats its weights in one large file at the top.
        where = "*/*" if (folder / "model_index.json").exists() else "*"
        patterns = [where + kind for kind in _KINDS] + ["flowtick.json"]
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "*.fp16*"]))
    except Exception as error:
        raise Error(
            f"model: {quote(name)} is not a folder and could not be downloaded ({type(error).__name__}); "
            "check the name, log in with `hf auth login` if it is gated, or use demo",
            grpc.StatusCode.NOT_FOUND,
            "model",
        ) from None
