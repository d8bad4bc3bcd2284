"""Stored files: each is written atomically, says what it is, and carries its format's version."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from a3d.core.errors import InputError, blaming, bounded

VERSION = 1
Record = dict[str, Any]


def cache_folder() -> Path:
    return Path(os.environ.get("A3D_DATA", "~/.cache/a3d")).expanduser()


def _stamp(kind: str, record: Mapping[str, Any]) -> Record:
    return {"format": f"a3d.{kind}", "version": VERSION, **record}


def _unstamp(kind: str, record: Any, path: Path) -> Record:
    if not isinstance(record, dict) or record.get("format") != f"a3d.{kind}":
        raise InputError(f'{path} is not an a3d {kind} file: it lacks "format": "a3d.{kind}".')
    if record.get("version") != VERSION:
        raise InputError(f"{path} has format version {record.get('version')}, and this a3d reads {VERSION}. Upgrade.")
    return {key: value for key, value in record.items() if key not in ("format", "version")}


@contextmanager
def synced(path: Path, mode: str) -> Iterator[Any]:
    """An open file, whose content is on the disk afterwards."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        fix = "Nothing that was saved is lost: mend that, and the same call goes on."
        raise InputError(f"Cannot write in {path.parent} ({error.strerror}). {fix}") from error


def write(path: Path, content: bytes, previous: Path | None = None) -> None:
    """Replace `path` in one step, so that no reader ever sees half a file. What it held moves to `previous`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with synced(partial, "wb") as file:
            file.write(content)
        if previous and path.exists():
            path.replace(previous)
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


def as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """A spreadsheet would run a text that starts like a formula, and needs the mark to see that this is UTF-8."""
    csv.writer(file := io.StringIO()).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in (*"=+-@",) else cell for cell in row]
        for row in rows
    )
    return file.getvalue().encode("utf-8-sig", "backslashreplace")


def write_json(path: Path, kind: str, record: Mapping[str, Any]) -> None:
    write(path, (json.dumps(_stamp(kind, record), indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path, kind: str, megabytes: int = 1000) -> Record:
    with blaming(f"Cannot read {path}", f"Give an a3d {kind} file."):
        return _unstamp(kind, json.loads(bounded(path, megabytes).read_bytes()), path)


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any], previous: Path | None = None
) -> None:
    packed = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    write(path, safetensors.torch.save(packed, {"a3d": json.dumps(_stamp(kind, record))}), previous)


def is_ours(path: Path) -> bool:
    with blaming(f"Cannot read {path}", "Give a whole safetensors file."), safe_open(path, "pt") as file:
        return "a3d" in (file.metadata() or {})


def read_tensors(path: Path, kind: str, without: str = "") -> tuple[dict[str, Tensor], Record]:
    with blaming(f"Cannot read {path}", f"Give a whole a3d {kind} file."), safe_open(path, "pt") as file:
        record = _unstamp(kind, json.loads((file.metadata() or {}).get("a3d", "{}")), path)
        return {name: file.get_tensor(name).clone() for name in file.keys() if name != without}, record  # noqa: SIM118
