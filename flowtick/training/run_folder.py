"""A run's folder: its log and its checkpoints. It replaces and deletes only what it wrote."""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from flowtick.errors import invalid
from flowtick.training import ranks

# What a trainer writes beside the checkpoints.
_OTHER_NAMES = ("eval", "lora", "lora_2", "reward.png", "tensorboard", "wandb")


class RunFolder:
    """Every rank makes the same calls, and rank 0 writes. A run that is killed at any moment can resume.

    log.json has the `settings`, the `train` metrics of each iteration, the `eval` rewards as [iteration, reward], all
    the `eval_metrics` by iteration, and the iterations whose `checkpoints` are this run's.
    """

    def __init__(
        self, path: Path, settings: Mapping[str, Any], iterations: int, defaults: Mapping[str, Any] | None = None
    ) -> None:
        """A run resumes only under the same `settings`. `defaults` stand for those that its log does not name."""
        self.path = path
        self._file = path / "log.json"
        self.log: dict[str, Any] = {"train": [], "eval": [], "eval_metrics": {}, "id": secrets.token_hex(8)}
        exists = self._file.exists()
        if exists:
            self.log |= self._read()
        self.log["id"] = ranks.of_each(self.log["id"])[0]
        self._return_to_checkpoint()
        if self.iteration:
            self._require_same(json.loads(json.dumps(settings)), defaults or {})
        self.log["settings"] = dict(settings)
        self._require_room(iterations, exists)
        ranks.wait_for_all()
        if ranks.rank() == 0:
            (path / "eval").mkdir(parents=True, exist_ok=True)
            self._settle_drafts()
            self._write()
        ranks.wait_for_all()
        if not all(ranks.of_each(self._file.exists() and self._read().get("id") == self.log["id"])):
            raise invalid("out", f"{path} is not one folder for all ranks; give one on a shared file system")

    @property
    def iteration(self) -> int:
        """How many are done."""
        return len(self.log["train"])

    @property
    def name(self) -> str:
        """The same when the run resumes, and unlike that of any other run, even of a copy of this folder."""
        return xxhash.xxh64_hexdigest(f"{self.log['id']} {self.path.resolve()}".encode())

    @property
    def saved(self) -> int:
        """The newest checkpoint's iteration, or 0."""
        return max(self.log["checkpoints"], default=0)

    def checkpoint(self, iteration: int) -> Path:
        return self.path / f"checkpoint-{iteration}"

    def add_iteration(self, metrics: Mapping[str, float]) -> None:
        self.log["train"].append(dict(metrics))
        self._write()

    def add_evaluation(self, metrics: Mapping[str, float]) -> None:
        if "reward" in metrics:
            self.log["eval"].append([self.iteration, metrics["reward"]])
        self.log["eval_metrics"][str(self.iteration)] = dict(metrics)
        self._write()

    @contextlib.contextmanager
    def saving(self, keep: int) -> Iterator[Path]:
        """A folder to fill, which becomes this iteration's checkpoint. The newest `keep` checkpoints stay."""
        draft = self._draft(self.iteration)
        yield draft
        ranks.wait_for_all()
        every = [*self.log["checkpoints"], self.iteration]
        self.log["checkpoints"] = every[-keep:]
        self._write()  # from here on, the draft counts as whole
        if ranks.rank() == 0:
            draft.rename(self.checkpoint(self.iteration))
            for iteration in every[:-keep]:
                shutil.rmtree(self.checkpoint(iteration), ignore_errors=True)
        ranks.wait_for_all()

    def _read(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            log = json.loads(self._file.read_text())
            if isinstance(log, dict) and {"settings", "train", "eval"} <= log.keys():
                return log
        raise invalid("out", f"{self._file} is not a run's log; move it away, or give another --out")

    def _return_to_checkpoint(self) -> None:
        """What was logged after the newest checkpoint will be done again."""
        # A log without the list ends at its one checkpoint.
        listed = self.log.get("checkpoints", [self.iteration] if self.iteration else [])
        self.log["checkpoints"] = [one for one in listed if self.checkpoint(one).exists() or self._draft(one).exists()]
        if listed and not self.saved:
            raise invalid("out", f"{self.checkpoint(listed[-1])} is missing; put it back, or give another --out")
        last = self.saved or -1
        self.log["train"] = self.log["train"][: self.saved]
        self.log["eval"] = [point for point in self.log["eval"] if point[0] <= last]
        self.log["eval_metrics"] = {key: own for key, own in self.log["eval_metrics"].items() if int(key) <= last}

    def _require_same(self, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        before = {**defaults, **self.log["settings"]}
        for name, value in settings.items():
            if before.get(name, value) != value:
                problem = f"{self.path} holds a run whose {name} was {before[name]!r}, and now it is {value!r}"
                raise invalid("out", f"{problem}; put that back, or give another --out")

    def _require_room(self, iterations: int, is_own: bool) -> None:
        """A signal can make any iteration a checkpoint."""
        for entry in sorted(self.path.glob("*")):
            number = re.fullmatch(r"checkpoint-(\d+)", entry.name)
            if (number and self.saved < int(number[1]) <= iterations) or (entry.name in _OTHER_NAMES and not is_own):
                raise invalid("out", f"this run would replace {entry}; move it away, or give another --out")

    def _draft(self, iteration: int | str) -> Path:
        return self.path / f".checkpoint-{iteration}.draft"

    def _settle_drafts(self) -> None:
        if self.saved and not self.checkpoint(self.saved).exists():
            self._draft(self.saved).rename(self.checkpoint(self.saved))
        for unfinished in self.path.glob(self._draft("*").name):
            shutil.rmtree(unfinished)

    def _write(self) -> None:
        if ranks.rank() == 0:
            draft = self._file.with_suffix(".json.new")
            draft.write_text(json.dumps(self.log, indent=1))
            draft.replace(self._file)
