"""A checkpoint by its Hugging Face name: one commit, and only the files that will be read."""

import contextlib
import errno
import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import grpc

from flowtick.checkpoint import weight_names
from flowtick.errors import Error, invalid, quote

# Neither pickles nor code are fetched.
SMALL_KINDS = (".json", ".txt", ".model", ".jinja")
_CONFIGS = ["model_index.json", "config.json"]
# What peft and diffusers call an adapter's file.
PEFT_FILE = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
ADAPTER_FILES = (PEFT_FILE, "pytorch_lora_weights.safetensors")
ADAPTER_FORM = "OWNER/REPO[/FILE][@REVISION]"
_ADAPTER_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([^@]*))?(?:@(.+))?")


def resolve(name: str, revision: str | None) -> str:
    """The commit that a branch or a tag stands for now."""
    with _explained(name, revision):
        return _fetch(name, revision, _CONFIGS).name


def download(name: str, commit: str, variant: str | None, every_weight: bool) -> Path:
    """`every_weight` is for a user's pipeline, which may read files that no config names."""
    with _explained(name, commit):
        root = _fetch(name, commit, _CONFIGS)
        index = _json(root / "model_index.json")
        # A diffusers repository often repeats its weights in one large file at the top.
        where = "*/*" if index else "*"
        kinds = (*SMALL_KINDS, ".safetensors") if every_weight else SMALL_KINDS
        _fetch(name, commit, [*(where + kind for kind in kinds), "flowtick.json"], ["onnx/*", "*.fp16*"])
        parts = [part for part, entry in index.items() if isinstance(entry, list) and entry[:1] != [None]]
        parts = [part for part in (parts if index else [""]) if (root / part / "config.json").exists()]
        listed, unreachable = _listing(name, commit, root)
        for part in parts:
            try:
                _fetch_weights(name, root, part, listed, variant)
            except Error:
                if every_weight:
                    continue
                if unreachable:
                    raise unreachable from None
                raise
        return root


def adapter(source: str) -> Path:
    """A file or a folder here; or else an adapter on the hub, of which one file and its config are fetched."""
    if source and os.path.exists(path := Path(source).expanduser()):
        return path
    named = _ADAPTER_NAME.fullmatch(source)
    if not named or named[1].endswith(".safetensors"):
        raise invalid("weights", f"{quote(source)} does not exist; give a file, a folder or {ADAPTER_FORM} on the hub")
    name = named[1]
    inside = PurePosixPath(named[2] or "")
    revision = named[3]
    with _explained(name, revision, "weights"):
        root = _fetch(name, revision, [])
        listed, unreachable = _listing(name, root.name, root)
        files = [file for file in listed if file.suffix == ".safetensors" and inside in (file, file.parent)]
        files = [file for file in files if file.name in ADAPTER_FILES] or files
        if not files and unreachable:
            raise unreachable
        if len(files) != 1:
            offered = [str(file) for file in files or listed if file.suffix == ".safetensors"]
            remedy = f"give one as {name}/FILE, of {quote(offered)}" if offered else "pickles are not read"
            raise invalid("weights", f"{quote(source)} holds {len(files)} .safetensors files; {remedy}")
        (chosen,) = files
        wanted = [chosen]
        neighbours = [file for file in listed if file.parent == chosen.parent and file.suffix == ".safetensors"]
        if chosen.name == PEFT_FILE or neighbours == [chosen]:  # otherwise the config may be a neighbour's
            wanted.append(chosen.with_name(PEFT_CONFIG))
        return _fetch(name, root.name, [glob.escape(str(file)) for file in wanted]) / chosen


def _fetch_weights(name: str, root: Path, part: str, listed: list[PurePosixPath], variant: str | None) -> None:
    def fetch(files: list[str]) -> None:
        _fetch(name, root.name, [glob.escape(str(PurePosixPath(part, file))) for file in files])

    names = [path.name for path in listed if path.parent == PurePosixPath(part)]
    chosen = weight_names.choose(names, _json(root / part / "config.json"), variant, PurePosixPath(name, part)).names
    fetch(chosen)
    if chosen[0].endswith(".json"):
        index = root / part / chosen[0]
        fetch(weight_names.shards(_json(index), index))


def _listing(name: str, commit: str, root: Path) -> tuple[list[PurePosixPath], Exception | None]:
    """The repository's files; or those in the cache, and why the hub did not answer."""
    from huggingface_hub import HfApi

    try:
        return [PurePosixPath(file) for file in HfApi().list_repo_files(name, revision=commit)], None
    except Exception as error:  # the hub's own, or those of whichever HTTP library it uses
        return [PurePosixPath(path.relative_to(root).as_posix()) for path in root.rglob("*")], error


def _fetch(name: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))


def _json(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.exists() else {}


@contextlib.contextmanager
def _explained(name: str, revision: str | None, field: str = "model") -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except Error:
        raise
    except Exception as error:
        code = grpc.StatusCode.NOT_FOUND
        if isinstance(error, errors.GatedRepoError):
            code = grpc.StatusCode.PERMISSION_DENIED
            problem = "is gated; accept its terms on its page, and log in with `hf auth login` or set HF_TOKEN"
        elif isinstance(error, errors.RevisionNotFoundError):
            field = "revision" if field == "model" else field
            problem = f"has no revision {quote(revision)}; give one of its branches, tags or commits"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = "is neither a folder nor a model on the hub; check the name, or log in if it is private"
        elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            code = grpc.StatusCode.RESOURCE_EXHAUSTED
            problem = f"does not fit: the disk of {constants.HF_HUB_CACHE} is full; make room, or set HF_HOME"
        elif isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS:
            code = grpc.StatusCode.PERMISSION_DENIED
            problem = f"cannot be stored: {constants.HF_HUB_CACHE} is not writable; set HF_HOME to a folder that is"
        elif constants.HF_HUB_OFFLINE:
            problem = "is not a folder, nor whole in the cache, and HF_HUB_OFFLINE is set; check the name, or unset it"
        else:
            cause = error.__cause__ or error
            # The hub's downloader for large files reports a full disk in this way too.
            remedy = "check the network and the room in HF_HOME, and try again"
            problem = f"is not a folder, and could not be downloaded ({quote(cause)}); {remedy}"
        raise Error(f"{field}: {quote(name)} {problem}", code, field) from None
