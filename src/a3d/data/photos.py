"""Image files, which are decoded only when their pixels are asked for."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from a3d.core import devices
from a3d.core.errors import blaming

CROP, USUAL, LARGEST = 7 / 8, 224, 512


@dataclass(frozen=True)
class Photos:
    paths: np.ndarray
    frame: tuple[int, int, int]
    """The CHW shape that each is given."""
    crop: float = 1.0
    """The share of the short side that is kept, around the centre."""

    @classmethod
    def of(cls, paths: Sequence[Path], size: int | None) -> "Photos":
        """Small files of one size are used as they are. Others get ImageNet's usual scaling and centre crop."""
        sizes, grey = set(), True
        for path in paths[:: len(paths) // 1000 + 1]:
            with opened(path) as picture:
                sizes.add(picture.size[:: 1 if picture.getexif().get(0x0112, 1) > 4 else -1])
                grey &= Image.getmodebase(picture.mode) == "L"
        first, colours = next(iter(sizes)), 1 if grey else 3
        if len(sizes) == 1 and (first == (size, size) if size else max(first) <= LARGEST):
            return cls(np.array(paths), (colours, first[0], first[1]))
        return cls(np.array(paths), (colours, size or USUAL, size or USUAL), CROP)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.paths), *self.frame)

    def __getitem__(self, index: Tensor | slice) -> "Photos":
        return replace(self, paths=self.paths[index if isinstance(index, slice) else index.numpy()])

    def uncropped(self) -> "Photos":
        colours, height, width = self.frame
        return Photos(self.paths, (colours, int(height / self.crop), int(width / self.crop)))

    def read(self) -> Tensor:
        """NCHW, as uint8."""
        colours, height, width = self.frame
        arrays = np.empty((len(self.paths), height, width, colours), np.uint8)

        def fill(at: int) -> None:
            arrays[at] = np.asarray(self._framed(decoded(self.paths[at], colours))).reshape(arrays.shape[1:])

        devices.threaded(fill, range(len(arrays)))
        return torch.from_numpy(arrays).permute(0, 3, 1, 2)

    def _framed(self, picture: Image.Image) -> Image.Image:
        _, height, width = self.frame
        scale = max(int(width / self.crop) / picture.width, int(height / self.crop) / picture.height)
        wide, tall = (int(scale * side + 1e-6) for side in picture.size)
        left, top = round((wide - width) / 2), round((tall - height) / 2)
        return picture.resize((wide, tall), Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))

    def digest(self) -> Tensor:
        """A hash of the files' bytes and of how they are framed."""
        state = hashlib.sha256(repr((self.frame, self.crop)).encode())
        for path in self.paths:
            state.update(path.read_bytes())
        return torch.tensor(list(state.digest()))


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    with blaming(f"Cannot read the image {path}", "Mend it or remove it."), Image.open(path) as picture:
        yield picture


def decoded(path: Path, colours: int = 3) -> Image.Image:
    """Upright, with 8 bits per channel, and without transparency."""
    with opened(path) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        picture.info.pop("transparency", None)
        return picture.convert("L" if colours == 1 else "RGB")
