"""The one reader of checkpoints: finding one, choosing its files, and hashing each tensor that is read."""

import contextlib
import importlib.metadata
import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from safetensors import SafetensorError, safe_open

from flowtick.checkpoint import accounting, hub, weight_names
from flowtick.errors import Error, invalid, quote
from flowtick.options import ModelOptions

DEMO = Path(__file__).parents[1] / "demo"
# Where packages register pipelines of their own.
ENTRY_POINTS = "flowtick.pipelines"
_FROM_SINGLE_FILE = (
    "flowtick serves a folder in diffusers' layout. To convert it, load it with the transformer's own class, as in "
    "WanTransformer3DModel.from_single_file(FILE), pass that as transformer= to its base model's "
    "DiffusionPipeline.from_pretrained, and call save_pretrained(FOLDER). Give a LoRA's file to --adapter instead"
)
_UNSCALE = (
    "diffusers' converters would drop them. For scaled fp8, multiply them in with `python -m "
    "flowtick.checkpoint.unscale FILE OUT`, and then convert OUT to a folder; or give the model's bf16 release"
)


def is_hub_name(model: str) -> bool:
    return model != "demo" and not (model and Path(model).expanduser().exists())


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path
    variant: str | None = None
    # The digest of each tensor that was loaded, by its folder and its name.
    digests: dict[str, dict[str, str]] = field(default_factory=dict, init=False, compare=False, repr=False)
    # Each JSON file as it was first read, or None if there was no such file.
    configs: dict[str, bytes | None] = field(default_factory=dict, init=False, compare=False, repr=False)
    _homes: dict[str, dict[str, Path]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, options: ModelOptions) -> "Checkpoint":
        """The one that `--model`, `--revision` and `--variant` name."""
        model = options.model
        variant = options.variant or None
        if is_hub_name(model):
            users_own = bool(options.pipeline or importlib.metadata.entry_points(group=ENTRY_POINTS))
            commit = hub.resolve(model, options.revision or None)
            checkpoint = cls(model, hub.download(model, commit, variant, every_weight=users_own), variant)
        elif model != "demo" and not Path(model).expanduser().is_dir():
            raise _single_file_error(model)
        elif options.revision:
            raise invalid("revision", f"is for a Hugging Face name, and {quote(model)} is local; leave it out")
        elif model == "demo":
            checkpoint = cls(model, DEMO, variant)
        else:
            path = Path(model).expanduser()
            checkpoint = cls(path.resolve().name, path, variant)
        files = [*checkpoint.path.glob("*"), *checkpoint.path.glob("[!.]*/*")]
        if variant and not any(f".{variant}." in file.name and ".safetensors" in file.name for file in files):
            raise invalid("variant", f"{checkpoint.name} has no files of the variant {quote(variant)}; leave it out")
        return checkpoint

    def config(self, relative: str) -> dict[str, Any]:
        """A JSON file's contents; empty when there is no such file. Later changes to the file do not show."""
        file = self.path / relative
        try:
            if relative not in self.configs:
                self.configs[relative] = file.read_bytes() if file.exists() else None
            content = self.configs[relative]
            return {} if content is None else dict(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            raise invalid("model", f"{file} is not a JSON object ({error}); download the model again") from None
        except OSError as error:
            raise _unreadable(file, error) from None

    def part_config(self, folder: str = "") -> dict[str, Any]:
        return self.config(str(Path(folder, "config.json")))

    def choice(self, folder: str = "") -> weight_names.Choice:
        names = [file.name for file in (self.path / folder).glob("*")]
        return weight_names.choose(names, self.part_config(folder), self.variant, self.path / folder)

    def weight_files(self, folder: str = "") -> list[Path]:
        """A component's safetensors files: those that its own library would read."""
        names = self.choice(folder).names
        if names[0].endswith(".json"):
            names = weight_names.shards(self.config(str(Path(folder, names[0]))), self.path / folder / names[0])
        files = [self.path / folder / name for name in names]
        for file in files:
            if not file.exists():
                raise invalid("model", f"{self.path / folder} lacks {quote(file.name)}; download the model again")
        return files

    def shapes(self, folder: str = "") -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self._headers(folder).items()}

    def plain_shapes(self, folder: str = "") -> dict[str, tuple[int, ...]]:
        """As `shapes`, for a reader that takes each tensor for the weight itself. Refuses files where it is not."""
        where = self.path / folder
        headers = self._headers(folder)
        if self.part_config(folder).get("quantization_config"):
            raise accounting.quantised_error(where, "its config has a quantization_config")
        if scale := accounting.quantised(headers):
            raise accounting.quantised_error(where, f"it holds {quote(scale)}")
        for name, (dtype, _) in headers.items():
            if name.endswith(".weight") and not dtype.startswith(("F", "BF")):
                raise accounting.quantised_error(where, f"{quote(name)} is {dtype}")
        return {name: shape for name, (_, shape) in headers.items()}

    def _headers(self, folder: str) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each tensor's dtype and shape."""
        headers: dict[str, tuple[str, tuple[int, ...]]] = {}
        homes: dict[str, Path] = {}
        for file in self.weight_files(folder):
            try:
                with safe_open(file, "np") as tensors:
                    for name in tensors.offset_keys():
                        if homes.setdefault(name, file) != file:
                            problem = f"{homes[name]} and {file.name} both hold {quote(name)}"
                            raise invalid("model", f"{problem}; keep only the files of one save_pretrained")
                        tensor = tensors.get_slice(name)
                        headers[name] = tensor.get_dtype(), tuple(tensor.get_shape())
            except (SafetensorError, OSError) as error:
                raise _unreadable(file, error) from None
        self._homes.setdefault(folder, homes)
        return headers

    def homes(self, folder: str) -> dict[str, Path]:
        """The file that holds each of a component's tensors."""
        if folder not in self._homes:
            self._headers(folder)
        return self._homes[folder]

    @contextlib.contextmanager
    def reading(self, folder: str) -> Iterator[Callable[[str], Any]]:
        """A function from a name to that component's torch tensor. Copy a tensor that must outlive the block.

        A tensor's first reading counts towards the fingerprint. Every later one gives the same bytes, or raises.
        """
        shards: dict[Path, Any] = {}

        def read(name: str) -> Any:
            file = self.homes(folder)[name]
            if name in self.digests.get(folder, ()):
                return _read_again(file, name, self.digests[folder][name])
            if file not in shards:
                shards[file] = opened.enter_context(safe_open(file, "pt"))
            tensor = shards[file].get_tensor(name)
            self.digests.setdefault(folder, {})[name] = _digest(tensor)
            return tensor

        with contextlib.ExitStack() as opened:
            yield read

    @contextlib.contextmanager
    def hashing(self, folder: str) -> Iterator[None]:
        """Count all of a component's tensors towards the fingerprint, on a thread, while its library loads them."""
        known = self.digests.setdefault(folder, {})
        files = set(self.homes(folder).values())

        def hash_tensors() -> None:
            for file in sorted(files):
                with safe_open(file, "pt") as tensors:
                    for name in tensors.offset_keys():
                        if name not in known:
                            known[name] = _digest(tensors.get_tensor(name))

        with ThreadPoolExecutor(1, "hashing") as thread:
            hashed = thread.submit(hash_tensors)
            yield
            hashed.result()

    def parameters(self, folder: str = "", without: tuple[str, ...] = ()) -> int:
        """How many numbers a component holds, in tensors whose names contain none of `without`."""
        shapes = self.shapes(folder).items()
        return sum(math.prod(shape) for name, shape in shapes if not any(part in name for part in without))


def _single_file_error(model: str) -> Error:
    scale = None
    with contextlib.suppress(SafetensorError, OSError), safe_open(Path(model).expanduser(), "np") as tensors:
        scale = accounting.quantised(tensors.keys())
    if scale is None:
        return invalid("model", f"{quote(model)} is a single file, and {_FROM_SINGLE_FILE}")
    problem = f"{quote(model)} is a single file of quantised weights, with scales such as {quote(scale)}"
    return invalid("model", f"{problem}; {_UNSCALE}")


def bytes_of(tensor: Any) -> Any:
    """A torch tensor's bytes, as a NumPy array that shares them. The launcher imports this module without torch."""
    return tensor.reshape(-1).view(tensor.new_empty(0).byte().dtype).numpy()


def _digest(tensor: Any) -> str:
    import xxhash  # which a client does without

    digest = xxhash.xxh3_128(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(bytes_of(tensor))
    return digest.hexdigest()


def _read_again(file: Path, name: str, digest: str) -> Any:
    """Into memory of its own, so that the bytes that were checked are the bytes that are used."""
    with contextlib.suppress(SafetensorError, OSError), safe_open(file, "pt", backend="pread") as tensors:
        tensor = tensors.get_tensor(name)
        if _digest(tensor) == digest:
            return tensor
    problem = f"{file} no longer holds the {quote(name)} that was loaded from it"
    raise Error(
        f"model: {problem}; put the file back, or restart the stack", grpc.StatusCode.FAILED_PRECONDITION, "model"
    )


def _unreadable(file: Path, error: Exception) -> Error:
    try:
        with file.open("rb") as stream:
            start = stream.read(32)
    except OSError as cause:
        return invalid("model", f"{file} cannot be read ({cause.strerror}); make it a file that this user may read")
    if start.startswith(b"version https://git-lfs"):
        return invalid("model", f"{file} is a Git LFS pointer; fetch the file with `git lfs pull`")
    return invalid("model", f"{file} is damaged ({error}); download the model again")
