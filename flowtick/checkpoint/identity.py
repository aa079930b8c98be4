"""What a stage has loaded of a checkpoint, as digests.

The loaders hash each tensor that they load, so an encoder and a denoiser have digests of different parts. Both also
make the checkpoint's outline, from its configs and a sample of every tensor, which shows that they read one checkpoint.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import xxhash
from safetensors import SafetensorError, safe_open

from flowtick.checkpoint import Checkpoint, bytes_of, parts, unmapping
from flowtick.errors import Error, invalid
from flowtick.protocol import fingerprints

T = TypeVar("T")
# What diffusers and transformers read in a part's folder, besides its weights.
_PART_FILES = (
    *("config.json", "generation_config.json", "scheduler_config.json", "guider_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json", "adapter_config.json", "adapter_model.safetensors"),
)
_TOP_FILES = ("model_index.json", "flowtick.json")
_SAMPLE_BYTES = 4096

# A file's inode, size and time of change.
Stamps = dict[Path, tuple[int, int, int] | None]


@dataclass(frozen=True)
class Identity:
    # By the name of each part that the stage loaded. "configs" stands for the small files of all parts.
    digests: dict[str, str]
    outline: str
    # The checkpoint's files as they were when the stage loaded it.
    stamps: Stamps

    @property
    def fingerprint(self) -> str:
        return fingerprints.of(self.digests)

    def changed_file(self) -> Path | None:
        for file, now in _stamp(self.stamps).items():
            if now != self.stamps[file]:
                return file
        return None


def load(checkpoint: Checkpoint, loader: Callable[[], T]) -> tuple[T, Identity]:
    """What `loader` makes of the checkpoint, and the digests of all that it read."""
    configs = _config_files(checkpoint)
    weights = _weight_files(checkpoint)
    indexes = [file for folder in weights for file in (checkpoint.path / folder).glob("*.index*.json")]
    stamps = _stamp([*configs, *indexes, *(file for files in weights.values() for file in files)])
    loaded = loader()
    digests = _tensor_digests(checkpoint)
    if loaded is not None and not digests:
        # A user's pipeline, which has read the folder in its own way.
        digests["weights"] = _digest_files(checkpoint, _every_weight_file(checkpoint))
    unmapping.release(checkpoint.path, loaded)
    digests["configs"] = _digest_files(checkpoint, configs)
    for name, content in checkpoint.configs.items():
        if content is not None and checkpoint.path / name not in stamps:
            digests[name] = xxhash.xxh3_128_hexdigest(content)
    identity = Identity(digests, _outline(digests["configs"], weights), stamps)
    if file := identity.changed_file():
        raise invalid("model", f"{file} changed while it was being loaded; start again once it is written")
    return loaded, identity


def _stamp(files: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(files)
    for file in stamps:
        with contextlib.suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps


def _folders(checkpoint: Checkpoint) -> list[str]:
    """A checkpoint that is one model has no folder for each part."""
    return parts.listed(checkpoint) or [""]


def _config_files(checkpoint: Checkpoint) -> list[Path]:
    files = {checkpoint.path / name for name in _TOP_FILES}
    for folder in _folders(checkpoint):
        for pattern in _PART_FILES:
            files.update((checkpoint.path / folder).glob(pattern))
    return sorted(file for file in files if file.is_file())


def _weight_files(checkpoint: Checkpoint) -> dict[str, list[Path]]:
    files = {}
    for folder in _folders(checkpoint):
        with contextlib.suppress(Error):  # it has no weights; or the stage that needs them says what is wrong
            files[folder] = checkpoint.weight_files(folder)
    return files


def _every_weight_file(checkpoint: Checkpoint) -> list[Path]:
    return sorted([*checkpoint.path.glob("*.safetensors"), *checkpoint.path.glob("[!.]*/*.safetensors")])


def _digest_files(checkpoint: Checkpoint, files: Iterable[Path]) -> str:
    digests = {}
    for file in files:
        try:
            with file.open("rb") as stream:
                digest = hashlib.file_digest(stream, xxhash.xxh3_128)
        except OSError as error:
            raise invalid("model", f"{file} cannot be read ({error.strerror}); let this user read it") from None
        digests[file.relative_to(checkpoint.path).as_posix()] = digest.hexdigest()
    return fingerprints.of(digests)


def _tensor_digests(checkpoint: Checkpoint) -> dict[str, str]:
    """Two stages may load different tensors of one part, so only a whole part goes by its plain name."""
    digests = {}
    for folder, tensors in checkpoint.digests.items():
        name = f"{folder}/"
        if tensors.keys() != checkpoint.homes(folder).keys():
            name += "some"
        digests[name] = fingerprints.of(tensors)
    return digests


def _outline(configs: str, weights: dict[str, list[Path]]) -> str:
    digests = {"configs": configs}
    for folder, files in weights.items():
        for file in files:
            with contextlib.suppress(SafetensorError, OSError), safe_open(file, "pt") as tensors:
                for name in tensors.offset_keys():
                    data = bytes_of(tensors.get_tensor(name))
                    start = max(len(data) - _SAMPLE_BYTES, 0) // 2
                    digests[f"{folder}/{name}"] = xxhash.xxh3_128_hexdigest(data[start : start + _SAMPLE_BYTES])
    return fingerprints.of(digests)
