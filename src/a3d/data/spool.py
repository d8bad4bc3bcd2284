"""Pixels in a temporary file, for sources that are too large to hold or too unsteady to read twice."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import IO, Any

import torch
from torch import Tensor

from a3d.core import rows
from a3d.core.errors import InputError

KEPT = 2**26
"""The bytes up to which pixels simply stay in memory."""
_reading = threading.Lock()


@dataclass(frozen=True)
class Spool:
    file: IO[bytes]
    frame: tuple[int, ...]
    dtype: torch.dtype
    lines: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.lines), *self.frame)

    def __getitem__(self, index: Tensor | slice) -> "Spool":
        return replace(self, lines=self.lines[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.as_tensor, (self.read(),)

    def read(self) -> Tensor:
        pixels = torch.empty(self.shape, dtype=self.dtype)
        with _reading:
            for line, image in zip(self.lines.tolist(), pixels.numpy(), strict=True):
                self.file.seek(line * image.nbytes)
                self.file.readinto(image)  # type: ignore[attr-defined]
        return pixels

    def split(self, size: int) -> Iterator[Tensor]:
        return (self[at : at + size].read() for at in range(0, len(self.lines), size))


def spooled(parts: Iterable[Tensor]) -> Tensor | Spool:
    """The batches as one."""
    kept, rest = list[Tensor](), _alike(parts)
    for part in rest:
        kept.append(part)
        if sum(one.nbytes for one in kept) > KEPT:
            file, count = tempfile.TemporaryFile(), 0  # noqa: SIM115
            for batch in chain(kept, rest):
                file.write(batch.contiguous().numpy().data)
                count += len(batch)
            return Spool(file, tuple(part.shape[1:]), part.dtype, torch.arange(count))
    if not kept:
        raise InputError("The data holds no images.")
    return rows.concat(kept)


def _alike(parts: Iterable[Tensor]) -> Iterator[Tensor]:
    first = None
    for part in parts:
        if (kind := f"{part.dtype} {tuple(part.shape[1:])}") != (first := first or kind):
            raise InputError(f"Some images are {first} and others {kind}. Give them one size and type.")
        yield part
