"""Labelled images, checked once so that nothing downstream has to."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a3d.core import rows, seeding
from a3d.core.classifier import digest
from a3d.core.errors import InputError, blaming
from a3d.data.photos import LONGEST, Photos, as_bytes
from a3d.data.spool import Spool

ROUND_OFF = 1e-5
HELD = 2**31


@dataclass(frozen=True)
class Images:
    """Images in memory or in files, their `labels`, and each one's position in its source."""

    store: Tensor | Photos | Spool
    labels: Tensor
    ids: Tensor
    names: Mapping[int, str] = field(default_factory=dict)
    """Of the classes, where they are known."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Images":
        return Images(self.store[index], self.labels[index], self.ids[index], self.names)

    @cached_property
    def pixels(self) -> Tensor:
        """NCHW: uint8, or float32 in [0, 1]."""
        return self.store if isinstance(self.store, Tensor) else self.store.read()

    def held(self, device: torch.device | str = "cpu") -> "Images":
        """For work that reads them many times: decoded once and kept on the device, unless they are too many."""
        return replace(self, store=self.pixels.to(device)) if math.prod(self.store.shape) <= HELD else self

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.store.shape[1:])

    def floats(self, device: torch.device | str = "cpu") -> Tensor:
        # Divide on the CPU: CUDA multiplies by the reciprocal, which rounds differently.
        pixels = self.pixels if self.pixels.is_floating_point() else self.pixels / 255
        return pixels.to(device, copy=True, memory_format=torch.contiguous_format)

    def first(self, n: int | None, seed: int) -> "Images":
        """The first `n`; or, if the images come class by class, a seeded draw of `n`."""
        if n is None or n == len(self):
            return self
        _check_count(len(self), n)
        drawn = by_class(self.labels[:-1], self.labels[1:])
        return self[chosen(len(self), n, seed, drawn=True) if drawn else slice(n)]

    def parts(self) -> Iterator["Images"]:
        size = rows.fitting(self.shape)
        return (self[at : at + size] for at in range(0, len(self), size))

    def split(self, size: int, seed: int) -> tuple["Images", "Images"]:
        """A seeded draw of `size` images, and the rest."""
        order = seeding.permutation(len(self), seed)
        return self[order[:size]], self[order[size:]]

    def moments(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation, over at most a few thousand evenly spaced images."""
        count = max(1, min(2000, 2**24 // math.prod(self.shape)))
        std, mean = torch.std_mean(self[:: len(self) // count + 1].floats(), (0, 2, 3))
        return tuple(mean.tolist()), tuple(std.clamp(min=0.01).tolist())

    def marks(self, *, by_file: bool = True) -> Tensor:
        """A hash of each image's file, however that is framed, or else of its pixels."""
        if by_file and isinstance(self.store, Photos):
            contents = (path.read_bytes() for path in self.store.paths)
        else:
            contents = (image for part in self.parts() for image in as_bytes(part.pixels).contiguous().numpy())
        return torch.tensor([int.from_bytes(hashlib.sha256(content).digest()[:7]) for content in contents])

    def among(self, others: "Images") -> float:
        """The share of these images that the others hold too."""
        by_file = isinstance(self.store, Photos) and isinstance(others.store, Photos)
        return float(torch.isin(self.marks(by_file=by_file), others.marks(by_file=by_file)).double().mean())

    def apart_from(self, training: "Images") -> "Images":
        """These, if they can serve as test images. Real sets share a few duplicates."""
        if self.shape != training.shape or self.among(training) > 0.02:
            raise InputError(
                "The test images must be others than the training images, of the same shape. Give them as test."
            )
        return self

    def fingerprint(self) -> str:
        return digest([self.store.digest() if isinstance(self.store, Photos) else self.store, self.labels, self.ids])


def by_class(labels: Tensor, following: Tensor) -> bool:
    """Whether an image has its neighbour's class far more often than in a shuffled order."""
    same = float((labels == following).double().mean())
    counts = torch.cat([labels, following]).unique(return_counts=True)[1]
    shuffled = float((counts / counts.sum()).square().sum())
    return len(counts) > 1 and same - shuffled > 0.3 * (1 - shuffled)


def chosen(count: int, n: int | None, seed: int, *, drawn: bool) -> Tensor:
    """The positions of `n` among so many images: the first, or a seeded draw."""
    _check_count(count, n or 0)
    return seeding.permutation(count, seed)[:n].sort().values if drawn else torch.arange(n or count)


def _check_count(count: int, n: int) -> None:
    if n > count:
        raise InputError(f"n is {n}, but the data has only {count} images. Lower n, or leave it out.")


def checked(images: Any, labels: Any, ids: Tensor | None = None, names: Mapping[int, str] | None = None) -> Images:
    store = images if isinstance(images, Photos | Spool) else checked_pixels(images)
    classes = class_numbers(labels, "labels")
    if store.shape[0] != len(classes):
        raise InputError(f"There are {store.shape[0]} images and {len(classes)} labels. Give one label per image.")
    return Images(store, classes, torch.arange(len(classes)) if ids is None else ids, names or {})


def checked_pixels(images: Any) -> Tensor:
    """Accept tensors or arrays in any unambiguous form: NCHW, NHWC or NHW; uint8, or floats in [0, 1]."""
    if not (pixels := _channels_first(_tensor(images, "images"))).numel():
        raise InputError("The data holds no images.")
    if max(pixels.shape[1:]) > LONGEST:
        raise InputError(
            f"The images have shape {tuple(pixels.shape[1:])}, and a side's limit is {LONGEST}. Resize them."
        )
    return _in_range(pixels)


def class_numbers(values: Any, what: str) -> Tensor:
    """Accept whole numbers of any type, a column of them, or one-hot rows."""
    classes = _tensor(values, what).double()
    if classes.ndim == 2 and classes.shape[1] == 1:
        classes = classes[:, 0]
    elif classes.ndim == 2 and ((classes == 0) | (classes == 1)).all() and (classes.sum(1) == 1).all():
        classes = classes.argmax(1)
    classes = torch.atleast_1d(classes)
    if classes.ndim != 1 or not (classes.isfinite() & (classes == classes.round())).all():
        raise InputError(f"The {what} must be one whole class number per image, or one-hot rows.")
    if (classes < 0).any():
        raise InputError(f"The {what} include {int(classes.min())}. Classes count from 0: remove unlabelled images.")
    return classes.long()


def _tensor(values: Any, what: str) -> Tensor:
    with blaming(f"The {what} are not an array of numbers", "Give a tensor or a NumPy array."):
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        if isinstance(values, np.memmap):  # It stays on disk, and is only ever read.
            with warnings.catch_warnings(action="ignore"):
                return torch.from_numpy(values)
        tensor = (
            values.detach().cpu()
            if isinstance(values, Tensor)
            else torch.from_numpy(np.require(values, requirements=["C", "W"]))
        )
        return tensor.clone() if tensor.is_inference() else tensor


def _channels_first(pixels: Tensor) -> Tensor:
    if pixels.ndim == 3:
        return pixels[:, None]
    if pixels.ndim != 4:
        raise InputError(f"The images have shape {tuple(pixels.shape)}. Give a batch: NCHW, NHWC, or NHW for grey.")
    return pixels.permute(0, 3, 1, 2) if pixels.shape[3] in (1, 3) and pixels.shape[1] not in (1, 3) else pixels


def _in_range(pixels: Tensor) -> Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    pixels = pixels.float()
    low, high = float(pixels.min()), float(pixels.max())
    if not (low >= -ROUND_OFF and high <= 1 + ROUND_OFF):
        fix = "Give the images before normalisation, and let the model normalise them itself."
        if not np.isfinite(low + high):
            fix = "Remove the images that hold NaN or infinity."
        elif low >= 0 and high > 8:
            fix = "Divide by 255, or give them as uint8."
        raise InputError(f"Pixels must lie in [0, 1], but these run from {low:.4g} to {high:.4g}. {fix}")
    return pixels if low >= 0 and high <= 1 else pixels.clamp(0, 1)
