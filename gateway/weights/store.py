"""The stack's state on disk: `state.json`, and each update that it names as `updates/ID.safetensors`."""

import asyncio
import contextlib
import copy
import dataclasses
import json
import os
import re
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import grpc
from google.protobuf import json_format

from flowtick import v1 as pb
from flowtick.errors import Error, invalid, quote
from flowtick.options import START_ADAPTERS_FILE
from flowtick.protocol import fingerprints
from flowtick.service.logs import log
from gateway.weights.pins import Pin, Pins
from gateway.weights.update_file import Damaged, Reader, owners_alone

# Format 1 has no "updates" and no "crc32". Formats 1 and 2 hold the model's sampled fingerprint.
# Any format may lack "history".
FORMAT = 3
_UPDATE_ID = re.compile(r"[0-9a-f]{32}")
_DOWN_FACTOR = re.compile(r"lora[_.](A|down)\b")
# What a state folder holds.
_NAMES = ("lock", "state.json", "state.json.new", "updates", START_ADAPTERS_FILE)
_SAVE_INTERVAL = 1.0
_PLACING_INTERVAL = 0.005
# Cleaners of temporary folders delete what has not been used for days.
_TOUCH_INTERVAL = 3600.0
_LOST = "was lost when the gateway restarted without the --state-dir that held it"
_RESTORE = "restore it, or give an empty folder and send the weights again"


@dataclasses.dataclass(frozen=True)
class Record:
    """What is known of an update without opening its file."""

    # Empty for an update that was damaged or lost before it could get one.
    digest: str
    size: int
    rank: int
    # The weights version that it began.
    version: int

    @classmethod
    def of(cls, header: pb.WeightsHeader, digest: str, size: int, version: int) -> "Record":
        ranks = [spec.shape[0] for spec in header.tensors if spec.shape and _DOWN_FACTOR.search(spec.name)]
        return cls(digest, size, max(ranks, default=0), version)


class Store:
    def __init__(self, folder: Path, durable: bool = True, reset: bool = False) -> None:
        """A folder that is not `durable` need not outlive the machine's uptime, so nothing waits for the disk.

        With `reset`, an empty store drops the weights that an earlier gateway left in the denoisers.
        """
        self._reset = reset
        self.folder = folder
        self.durable = durable
        self.state = pb.StageState()
        # Names this line of states. A client that meets another one knows that the weights it sent are gone.
        self.history = uuid.uuid4().hex
        # Of the updates that the state names, and of those in `_retired`.
        self.records: dict[str, Record] = {}
        self.pins = Pins()
        # Updates that the state has dropped, and that a request in flight still needs.
        self._retired: set[str] = set()
        self._has_met = False
        # The fingerprint of the denoisers that the updates belong to; empty while there are none.
        self.fingerprint = ""
        # Rises with each change of `state`.
        self.revision = 0
        # Updates that are on their way in.
        self.pending: set[str] = set()
        # What is wrong with each update that cannot be read back.
        self.damaged: dict[str, str] = {}
        # Why `state.json` is behind `state`, if it is.
        self.unsaved = ""
        # Whether `state.json` is to be written again, though no caller has changed the state.
        self._outdated = False
        self._saving = asyncio.Lock()
        try:
            self._claim()
            self._open()
            self._close_to_others()
        except filelock.Timeout:
            raise invalid("state_dir", f"another gateway uses {folder}; give each its own") from None
        except OSError as error:
            raise invalid("state_dir", f"{folder} cannot be used ({error.strerror}); give another folder") from None

    def path(self, update: str) -> Path:
        return self.folder / "updates" / f"{update}.safetensors"

    @property
    def may_inherit(self) -> bool:
        """Whether weights that a denoiser holds can only be those of an earlier gateway."""
        return not (self._reset or self.state.weights_version)

    def objection(self, served: pb.Capabilities) -> str:
        """Why the stored updates cannot go to this denoiser; empty if they can."""
        if not self.fingerprint or self.fingerprint in fingerprints.of_model(served):
            return ""
        return (
            f"serves another model ({served.fingerprint}) than the weights in --state-dir are for ({self.fingerprint})"
        )

    def meet(self, served: pb.Capabilities, held: Sequence[pb.StageState]) -> None:
        """Take note of the denoisers' model, and of the states that they hold."""
        newest = max(held, key=lambda state: state.weights_version, default=pb.StageState())
        if self.may_inherit and newest.weights_version:
            self._inherit(newest)
        if self.fingerprint != served.fingerprint and _updates(self.state):
            self.fingerprint = served.fingerprint
            self._outdated = True
        if not self._has_met and self.state.asleep and not any(state.asleep for state in held):
            self._wake()
        self._has_met = True

    def _wake(self) -> None:
        """A sleep ends with the denoisers that slept: whoever would have woken them went down too."""
        self.state = copy.deepcopy(self.state)
        self.state.asleep = False
        self.state.suspended = False
        self.revision += 1
        self._outdated = True

    def _inherit(self, held: pb.StageState) -> None:
        """Go on from an earlier gateway's state, with every update as lost: no request may run as if without them."""
        self.state = pb.StageState(
            weights_version=held.weights_version,
            base_id=held.base_id,
            base={**held.base, **held.lost_base},
            adapters={**held.adapters, **held.lost_adapters},
            asleep=self.state.asleep,
            suspended=self.state.suspended,
        )
        for update in _updates(self.state):
            self.records[update] = Record("", 0, 0, held.weights_version)
            self.mark_damaged(update, Damaged(_LOST))
        self.revision += 1
        self._outdated = True

    def servable(self) -> pb.StageState:
        """The state for denoisers to hold: with what earlier requests still need, and without the damaged updates."""
        state = self.state
        next_up = self.pins.oldest_waiting() or state
        base = {name: update for name, update in next_up.base.items() if update not in self.damaged}
        is_whole = len(base) == len(next_up.base)
        kept = dict.fromkeys(self.pins.adapters() & self._retired, "") | dict(state.kept)
        later_bases = {*state.base.values(), *self.pins.base_updates()} - set(base.values())
        return pb.StageState(
            weights_version=state.weights_version,
            base_id=next_up.base_id if is_whole else f"{next_up.base_id} but for {len(base)} tensors",
            base=base,
            adapters={name: update for name, update in state.adapters.items() if update not in self.damaged},
            asleep=state.asleep,
            suspended=state.suspended,
            kept={update: name for update, name in kept.items() if update not in self.damaged},
            pending=self.pending | later_bases,
            lost_base={name: update for name, update in state.base.items() if base.get(name) != update},
            lost_adapters={name: update for name, update in state.adapters.items() if update in self.damaged},
        )

    def mark_damaged(self, update: str, damage: Damaged) -> None:
        if update in self.records:
            self.damaged[update] = str(damage)
            log("error", "a stored update is damaged", update=update, reason=str(damage))

    def damage(self) -> list[str]:
        """What is to be sent again."""
        return [self.explain_damage(update, self.state) for update in self.damaged if update not in self._retired]

    def explain_damage(self, update: str, state: pb.StageState) -> str:
        cause = f"its file updates/{update}.safetensors {self.damaged[update]}"
        for name, held in state.adapters.items():
            if held == update:
                return f"the stored adapter {quote(name)} is damaged: {cause}; send it again with load_adapter"
        if update in state.kept:
            adapter = f"version {self.records[update].version} of the adapter {quote(state.kept[update])}"
            return f"{adapter} is damaged: {cause}; ask for a newer adapter_version"
        names = sorted(name for name, held in state.base.items() if held == update)
        remedy = f"send its {len(names)} tensors again with update_weights: {quote(names)}"
        return f"a stored update of the base weights is damaged: {cause}; {remedy}"

    @contextlib.contextmanager
    def new_update(self) -> Iterator[str]:
        """An ID, whose file is deleted at the end unless the state has come to need it."""
        self._recover()
        update = uuid.uuid4().hex
        self.pending.add(update)
        try:
            yield update
        finally:
            self.pending.remove(update)
            if update not in self.records:
                self.path(update).unlink(missing_ok=True)

    @contextlib.contextmanager
    def pinned(self, pin: Pin) -> Iterator[None]:
        """Keep a request's weights on disk and in the replicas, whatever replaces them."""
        self.pins.append(pin)
        try:
            yield
        finally:
            self.pins.remove(pin)
            if self._retired:
                asyncio.get_running_loop().run_in_executor(None, self._delete, self._forget_unused())

    async def until_base_is_served(self, version: int) -> None:
        """Wait until every request from before that version has reached a replica."""
        while (oldest := self.pins.oldest_waiting()) and oldest.weights_version < version:
            await asyncio.sleep(_PLACING_INTERVAL)
        self.revision += 1

    async def commit(self, state: pb.StageState, fingerprint: str, added: dict[str, Record]) -> None:
        """Make `state` the stack's, and delete the updates that it no longer needs.

        A change that adds an update fails if it cannot be saved. Any other goes ahead, and is saved when there is room.
        """
        async with self._saving:
            records = self.records | added
            fingerprint = fingerprint if _updates(state) else ""
            try:
                self._recover()
                await asyncio.to_thread(self._save, state, fingerprint, records)
                self.unsaved = ""
            except OSError as error:
                if added:
                    raise no_room(error) from None
                self.unsaved = f"the state waits for room in --state-dir ({error.strerror}); a restart would lose it"
                log("warning", self.unsaved)
            self.state = state
            self.fingerprint = fingerprint
            self.records |= added
            self._retired = self.records.keys() - _updates(state)
            self.revision += 1
        await asyncio.to_thread(self._delete, self._forget_unused())

    def _forget_unused(self) -> set[str]:
        unused = self._retired - self.pins.adapters() - self.pins.base_updates()
        self._retired -= unused
        for update in unused:
            del self.records[update]
            self.damaged.pop(update, None)
        return unused

    def _delete(self, updates: set[str]) -> None:
        for update in updates:
            with contextlib.suppress(OSError):  # the next start sweeps it up
                self.path(update).unlink()

    async def keep_saved(self) -> None:
        touched = time.monotonic()
        while True:
            await asyncio.sleep(_SAVE_INTERVAL)
            async with self._saving:
                with contextlib.suppress(OSError):
                    self._recover()
                    if self.unsaved or self._outdated:
                        saving = self.state, self.fingerprint, dict(self.records)
                        await asyncio.to_thread(self._save, *saving)
                        self.unsaved = ""
                        self._outdated = saving != (self.state, self.fingerprint, self.records)
            if time.monotonic() - touched >= _TOUCH_INTERVAL:
                touched = time.monotonic()
                await asyncio.to_thread(self._touch)

    def _claim(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.folder / "lock", timeout=0, mode=0o600, thread_local=False)
        self._lock.acquire()
        (self.folder / "updates").mkdir(0o700, exist_ok=True)

    def _close_to_others(self) -> None:
        """A folder that also holds the user's own files keeps its mode."""
        ours = [self.folder / name for name in _NAMES]
        ours += map(self.path, self.records)
        if set(os.listdir(self.folder)) <= set(_NAMES):
            ours.append(self.folder)
        for path in ours:
            if path.exists() and path.stat().st_uid == os.geteuid():
                path.chmod(0o700 if path.is_dir() else 0o600)

    def _recover(self) -> None:
        """Make the folder again if it was deleted. An update's file is missed only when a denoiser needs it."""
        if not (self.folder / "lock").exists():
            log("warning", "the state folder was deleted; send the weights again, or a restart will ask for them")
            self._lock.release()
            self._claim()
        (self.folder / "updates").mkdir(0o700, exist_ok=True)
        if not (self.folder / "state.json").exists():
            self._outdated = True

    def _touch(self) -> None:
        for file in [self.folder / "lock", self.folder / "state.json", *self.folder.glob("updates/*")]:
            with contextlib.suppress(OSError):
                os.utime(file, ns=(time.time_ns(), file.stat().st_mtime_ns))

    def _open(self) -> None:
        files = (self.folder / "updates").glob("*.safetensors")
        found = {file.stem for file in files if _UPDATE_ID.fullmatch(file.stem)}
        if not (self.folder / "state.json").exists():
            if found:
                raise invalid("state_dir", f"{self.folder} holds updates, but its state.json is missing; {_RESTORE}")
            self._save(self.state, "", {})
            return
        self._load()
        for update in _updates(self.state):
            self._inspect(update)
        # A state that names missing files may be an old copy, and the other files all that is left of the true one.
        if found >= self.records.keys():
            for update in found - self.records.keys():
                self.path(update).unlink()  # an upload that a crash cut short

    def _load(self) -> None:
        file = self.folder / "state.json"
        try:
            saved = json.loads(file.read_bytes())
            if saved["format"] > FORMAT:
                raise invalid("state_dir", f"{self.folder} is in format {saved['format']}; upgrade flowtick")
            if saved["format"] != 1 or "crc32" in saved:
                if saved.pop("crc32") != _checksum(saved):
                    raise ValueError("its checksum does not match")
                self.records = {update: Record(**record) for update, record in saved["updates"].items()}
            self.fingerprint = saved["fingerprint"]
            self.history = saved.get("history", self.history)
            json_format.ParseDict(saved["state"], self.state)
            if not all(map(_UPDATE_ID.fullmatch, _updates(self.state))):
                raise ValueError("it names an update wrongly")
        except (ValueError, KeyError, TypeError, RecursionError, json_format.ParseError) as error:
            raise invalid("state_dir", f"{file} is damaged ({quote(str(error))}); {_RESTORE}") from None

    def _inspect(self, update: str) -> None:
        """Find the damage that shows without reading the tensors. An update of format 1 is read, for its record."""
        version = self.state.weights_version
        try:
            reader = Reader(self.path(update))
            if update not in self.records:
                size = sum(len(block) for block in reader.blocks(None))
                self.records[update] = Record.of(reader.header, str(reader.digest), size, version)
        except Damaged as damage:
            self.records.setdefault(update, Record("", 0, 0, version))
            self.mark_damaged(update, damage)

    def _save(self, state: pb.StageState, fingerprint: str, records: dict[str, Record]) -> None:
        saved: dict[str, Any] = {
            "format": FORMAT,
            "fingerprint": fingerprint,
            "history": self.history,
            "state": json_format.MessageToDict(state),
            "updates": {update: dataclasses.asdict(records[update]) for update in _updates(state)},
        }
        saved["crc32"] = _checksum(saved)
        draft = self.folder / "state.json.new"
        with open(draft, "w", opener=owners_alone) as file:
            file.write(json.dumps(saved, indent=1, sort_keys=True) + "\n")
        self._flush(draft)
        self._flush(self.folder / "updates")
        draft.replace(self.folder / "state.json")
        self._flush(self.folder)

    def _flush(self, path: Path) -> None:
        if self.durable:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def no_room(error: OSError) -> Error:
    message = f"the gateway cannot write to its --state-dir ({error.strerror}); make room there, and try again"
    return Error(message, grpc.StatusCode.RESOURCE_EXHAUSTED)


def _updates(state: pb.StageState) -> set[str]:
    return {*state.base.values(), *state.adapters.values(), *state.kept}


def _checksum(saved: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(saved, sort_keys=True).encode())
