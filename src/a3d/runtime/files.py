"""Stored files: each is written atomically, says what it is, and carries its format's version."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from a3d.core.errors import InputError, blaming

VERSION = 1
Record = dict[str, Any]


def _stamp(kind: str, record: Mapping[str, Any]) -> Record:
    return {"format": f"a3d.{kind}", "version": VERSION, **record}


def _unstamp(kind: str, record: Any, path: Path) -> Record:
    if not isinstance(record, dict) or record.get("format") != f"a3d.{kind}":
        raise InputError(f'{path} is not an a3d {kind} file: it lacks "format": "a3d.{kind}".')
    if record.get("version") != VERSION:
        raise InputError(f"{path} has format version {record.get('version')}, and this a3d reads {VERSION}. Upgrade.")
    return {key: value for key, value in record.items() if key not in ("format", "version")}


def write(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that no reader ever sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, kind: str, record: Mapping[str, Any]) -> None:
    write(path, (json.dumps(_stamp(kind, record), indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path, kind: str) -> Record:
    with blaming(f"Cannot read {path}", f"Give an a3d {kind} file."):
        return _unstamp(kind, json.loads(path.read_bytes()), path)


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    packed = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    write(path, safetensors.torch.save(packed, {"a3d": json.dumps(_stamp(kind, record))}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], Record]:
    with blaming(f"Cannot read {path}", f"Give a whole a3d {kind} file."), safe_open(path, "pt") as file:
        record = _unstamp(kind, json.loads((file.metadata() or {}).get("a3d", "{}")), path)
        return {name: file.get_tensor(name).clone() for name in file.keys()}, record  # noqa: SIM118
