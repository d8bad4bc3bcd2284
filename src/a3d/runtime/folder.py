"""A run folder: everything one job has done, written so that a kill at any moment loses nothing finished."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from torch import Tensor

from a3d import __version__
from a3d.core import events
from a3d.core.errors import InputError, blaming
from a3d.runtime.files import Record, read_json, read_tensors, synced, write_json, write_tensors


class Run:
    """One job's files. With no folder it keeps nothing, so that a job has one code path either way."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def journal(self) -> list[Record]:
        """The entries so far. A last line that a kill tore is left out."""
        if self.folder is None or not (path := self.folder / "journal.jsonl").exists():
            return []
        with blaming(f"Cannot read {path}", "Start again in a new folder."):
            return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]

    def log(self, entry: Record) -> None:
        if self.folder:
            with synced(self.folder / "journal.jsonl", "ab") as file:
                file.write(json.dumps(entry).encode() + b"\n")

    def save(self, name: str, kind: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        """A checkpoint holds all the work so far, so the one before it is kept too."""
        if self.folder:
            path, previous = self._paths(name)
            write_tensors(path, kind, tensors, record, previous if kind == "checkpoint" else None)

    def load(self, name: str, kind: str, without: str = "") -> tuple[dict[str, Tensor], Record] | None:
        """None if it is missing or damaged: its work is then done again."""
        for path in filter(Path.exists, self._paths(name)):
            try:
                return read_tensors(path, kind, without)
            except InputError as error:
                if not isinstance(error.__cause__, SafetensorError):
                    raise
                events.note(f"{path} is damaged. Its work is done again.")
                path.unlink()
        return None

    def discard(self, name: str) -> None:
        for path in self._paths(name):
            path.unlink(missing_ok=True)

    def _paths(self, name: str) -> list[Path]:
        return [self.folder / name, self.folder / f"{name}.previous"] if self.folder else []

    def finish(self, verb: str, result: Mapping[str, Any]) -> None:
        if self.folder:
            write_json(self.folder / "result.json", "result", {"verb": verb, **result})


@contextmanager
def open_run(folder: Path | None, settings: Mapping[str, Any], assumed: Record | None = None) -> Iterator[Run]:
    """Start or resume the run that `settings` describe: all that decides its result, as JSON values.

    `assumed` stands in for the settings that a folder does not record.
    """
    if folder is None:
        yield Run(None)
        return
    manifest, settings = folder / "run.json", json.loads(json.dumps(settings))
    with blaming(f"Cannot use {folder} as a run folder", "Choose another."):
        folder.mkdir(parents=True, exist_ok=True)
        if not manifest.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} holds files that are not an a3d run. Choose a new or empty folder.")
        try:
            lock = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is using {folder}. Wait for it, or choose another folder.") from None
    with lock:
        if manifest.exists():
            before = (assumed or {}) | settings_of(folder)
            if changed := [key for key in settings | before if settings.get(key) != before.get(key)]:
                raise InputError(f"{folder} holds a run that differs in: {', '.join(changed)}. Choose a new folder.")
        else:
            versions = {"a3d": __version__, "python": platform.python_version()}
            versions |= {name: version(name) for name in ("torch", "numpy", "pillow")}
            write_json(manifest, "run", {"settings": settings, "versions": versions})
        if (journal := folder / "journal.jsonl").exists():
            os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        yield Run(folder)


def settings_of(folder: Path | None) -> Record:
    """Those of the run that a folder holds, if any."""
    return read_json(folder / "run.json", "run")["settings"] if folder and (folder / "run.json").is_file() else {}


def read_result(folder: Path) -> Record:
    if not (folder / "result.json").exists():
        cause = "has not finished: run its command again" if (folder / "run.json").exists() else "is not a run folder"
        raise InputError(f"{folder} {cause}.")
    return read_json(folder / "result.json", "result")
