"""Labelled images, checked once so that nothing downstream has to."""

import math
import os
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a3d.core import seeding
from a3d.core.classifier import digest
from a3d.core.errors import InputError, blaming
from a3d.data.photos import Photos

ROUND_OFF = 1e-5
HELD = 2**31


@dataclass(frozen=True)
class Images:
    """Images in memory or in files, their `labels`, and each one's position in its source."""

    store: Tensor | Photos
    labels: Tensor
    ids: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Images":
        return Images(self.store[index], self.labels[index], self.ids[index])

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
        if n > len(self):
            raise InputError(f"n is {n}, but the data has only {len(self)} images. Lower n, or leave it out.")
        runs, classes = len(self.labels.unique_consecutive()), len(self.labels.unique())
        if 1 < runs == classes <= len(self) / 2:
            return self[seeding.permutation(len(self), seed)[:n].sort().values]
        return self[:n]

    def split(self, size: int, seed: int) -> tuple["Images", "Images"]:
        """A seeded draw of `size` images, and the rest."""
        order = seeding.permutation(len(self), seed)
        return self[order[:size]], self[order[size:]]

    def moments(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's mean and standard deviation, over at most a few thousand evenly spaced images."""
        count = max(1, min(2000, 2**24 // math.prod(self.shape)))
        std, mean = torch.std_mean(self[:: len(self) // count + 1].floats(), (0, 2, 3))
        return tuple(mean.tolist()), tuple(std.clamp(min=0.01).tolist())

    def among(self, others: "Images") -> float:
        """The share of these images that the others hold too: as the same files, or else with the same pixels."""

        def marks(images: Images) -> list[Any]:
            if isinstance(images.store, Photos) and isinstance(self.store, Photos) and isinstance(others.store, Photos):
                return [os.path.realpath(path) for path in images.store.paths]
            parts = (as_bytes(images[at : at + 1024].pixels) for at in range(0, len(images), 1024))
            return [hash(image.tobytes()) for part in parts for image in part.contiguous().numpy()]

        known = set(marks(others))
        return sum(mark in known for mark in marks(self)) / len(self)

    def apart_from(self, training: "Images") -> "Images":
        """These, if they can serve as test images. Real sets share a few duplicates."""
        if self.shape != training.shape or self.among(training) > 0.02:
            raise InputError(
                "The test images must be others than the training images, of the same shape. Give them as test."
            )
        return self

    def fingerprint(self) -> str:
        return digest([self.store if isinstance(self.store, Tensor) else self.store.digest(), self.labels, self.ids])


def checked(images: Any, labels: Any) -> Images:
    store, classes = images if isinstance(images, Photos) else checked_pixels(images), class_numbers(labels, "labels")
    if store.shape[0] != len(classes):
        raise InputError(f"There are {store.shape[0]} images and {len(classes)} labels. Give one label per image.")
    return Images(store, classes, torch.arange(len(classes)))


def checked_pixels(images: Any) -> Tensor:
    """Accept tensors or arrays in any unambiguous form: NCHW, NHWC or NHW; uint8, or floats in [0, 1]."""
    if not (pixels := _channels_first(_tensor(images, "images"))).numel():
        raise InputError("The data holds no images.")
    return _in_range(pixels)


def as_bytes(pixels: Tensor) -> Tensor:
    return (pixels * 255).round_().byte() if pixels.is_floating_point() else pixels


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
