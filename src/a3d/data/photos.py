"""Image files, which are decoded only when their pixels are asked for."""

import hashlib
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from a3d.core import devices
from a3d.core.errors import InputError, blaming, bounded
from a3d.core.intake import Framing, Intake
from a3d.data.spool import KEPT

CROP, USUAL, LARGEST = 7 / 8, 224, 512
LONGEST, MEGAPIXELS, FILE_MB = 4096, 80, 256
"""The limits: on a side as the model sees it, and on a file."""


class Scratch(tempfile.TemporaryDirectory):
    """Files that last as long as something refers to them."""

    def __del__(self) -> None:
        self.cleanup()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


@dataclass(frozen=True)
class Photos:
    paths: np.ndarray
    frame: tuple[int, int, int]
    """The CHW shape that each is given."""
    crop: float = 1.0
    """The share of the short side that is kept, around the centre."""

    framing: Framing | None = None
    """The model's own, in place of that."""
    scratch: Scratch | None = None
    pixels: Tensor | None = None
    """Theirs, if they are kept."""

    @classmethod
    def written(cls, files: Iterable[tuple[str, bytes]], size: int | None, intake: Intake) -> "Photos":
        """From the names and contents of files that exist only inside something else."""
        scratch, paths = Scratch(prefix="a3d-"), []
        for name, content in files:
            paths.append(Path(scratch.name, name))
            paths[-1].write_bytes(content)
        return replace(cls.of(paths, size, intake), scratch=scratch)

    @classmethod
    def of(cls, paths: Sequence[Path], size: int | None, intake: Intake) -> "Photos":
        """Framed as the model's library does. Without one, small files of one size are used as they are."""
        if intake.framing and intake.size and not size:
            return cls(np.array(paths), (3, *intake.size), CROP, intake.framing)
        sizes, grey = set(), True
        for path in paths[:: len(paths) // 1000 + 1]:
            with opened(path) as picture:
                sizes.add(picture.size[:: 1 if picture.getexif().get(0x0112, 1) > 4 else -1])
                grey &= Image.getmodebase(picture.mode) == "L"
        first, wanted = next(iter(sizes)), (size, size) if size else intake.size
        colours = intake.colours if grey and intake.colours else 1 if grey else 3
        if len(sizes) == 1 and (first == wanted if wanted else max(first) <= LARGEST):
            return cls(np.array(paths), (colours, first[0], first[1]))
        return cls(np.array(paths), (colours, *(wanted or (USUAL, USUAL))), CROP)

    def __str__(self) -> str:
        size = "{2}x{1}".format(*self.frame)
        if self.framing:
            return f"resized to {size} by the preprocessing of {self.framing.name}"
        return f"used at {size}" if self.crop == 1 else f"scaled bilinearly, and the central 7/8 cropped to {size}"

    def names(self) -> list[str]:
        return [path.name if self.scratch else str(path) for path in self.paths]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.paths), *self.frame)

    def __getitem__(self, index: Tensor | slice) -> "Photos":
        paths = self.paths[index if isinstance(index, slice) else index.numpy()]
        return replace(self, paths=paths, pixels=None if self.pixels is None else self.pixels[index])

    def kept(self) -> "Photos":
        """Decoded once and for all, if they are few."""
        return replace(self, pixels=self.read()) if math.prod(self.shape) <= KEPT else self

    def uncropped(self) -> "Photos":
        colours, height, width = self.frame
        frame = colours, int(height / self.crop), int(width / self.crop)
        return replace(self, frame=frame, crop=1.0, framing=None, pixels=None)

    def read(self) -> Tensor:
        """NCHW, as uint8."""
        if self.pixels is not None:
            return self.pixels
        colours, height, width = self.frame
        arrays = np.empty((len(self.paths), height, width, colours), np.uint8)

        def fill(at: int) -> None:
            arrays[at] = np.asarray(self._framed(decoded(self.paths[at], colours))).reshape(arrays.shape[1:])

        devices.threaded(fill, range(len(arrays)))
        return torch.from_numpy(arrays).permute(0, 3, 1, 2)

    def _framed(self, picture: Image.Image) -> Any:
        if self.framing:
            return as_bytes(self.framing.steps(picture)).permute(1, 2, 0)
        _, height, width = self.frame
        scale = max(int(width / self.crop) / picture.width, int(height / self.crop) / picture.height)
        wide, tall = (int(scale * side + 1e-6) for side in picture.size)
        left, top = round((wide - width) / 2), round((tall - height) / 2)
        return picture.resize((wide, tall), Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))

    def digest(self) -> Tensor:
        """A hash of the files' bytes and of how they are framed."""
        state = hashlib.sha256(repr((self.frame, self.crop)).encode())
        if self.framing:
            state.update(self[:1].read().numpy().tobytes())
        for path in self.paths:
            with blaming(f"Cannot read the image {path}", "Mend it or remove it."):
                state.update(bounded(path, FILE_MB).read_bytes())
        return torch.tensor(list(state.digest()))


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    with (
        blaming(f"Cannot read the image {path}", "Mend it or remove it."),
        Image.open(bounded(path, FILE_MB)) as picture,
    ):
        if picture.width * picture.height > MEGAPIXELS * 1e6 or max(picture.size) > 100 * min(picture.size):
            limits = f"the limits are {MEGAPIXELS} megapixels, and sides in the ratio 100 to 1"
            raise InputError(f"The image {path} is {picture.width}x{picture.height}; {limits}. Resize it.")
        yield picture


def as_bytes(pixels: Tensor) -> Tensor:
    return (pixels * 255).round_().byte() if pixels.is_floating_point() else pixels


def decoded(path: Path, colours: int = 3) -> Image.Image:
    """Upright, with 8 bits per channel, and without transparency."""
    with opened(path) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            if not 0 <= (values := np.asarray(picture)).min() <= values.max() < 2**16:
                raise ValueError("its values do not fit in 16 bits")
            levels = picture.mode == "I" and picture.format == "TIFF" and values.max() < 256
            picture = Image.fromarray((values if levels else values >> 8).astype(np.uint8))
        elif picture.mode == "F":
            if not 0 <= (values := np.asarray(picture)).min() <= values.max() <= 1:
                raise ValueError("its floats are not all in [0, 1]")
            picture = Image.fromarray((255 * values).round().astype(np.uint8))
        picture.info.pop("transparency", None)
        return picture.convert("L" if colours == 1 else "RGB")
