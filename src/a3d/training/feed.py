"""Seeded, augmented batches."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.goal import Batch
from a3d.core import seeding
from a3d.core.errors import InputError
from a3d.core.fit_options import FitOptions
from a3d.data.augment import cut_out, shift
from a3d.data.images import Images
from a3d.runtime import ranks


class Lesson(NamedTuple):
    batch: Batch
    images: Images
    """The same, as they are stored."""
    weight: float = 1.0
    """Its size, as a share of the ranks' mean size."""


@dataclass(frozen=True)
class Feed:
    """Sets of positions in the images, of one size, served side by side in even batches."""

    images: Images
    sets: Sequence[Tensor]
    options: FitOptions
    device: torch.device
    mean: tuple[float, ...]

    def __len__(self) -> int:
        return self._batches(len(self.sets[0]))

    def _batches(self, images: int) -> int:
        """Batch norm cannot learn from a single image."""
        return max(1, min(math.ceil(images / self.options.batch_size), images // 2))

    def epoch(self, number: int, first: int = 0) -> Iterator[list[Lesson]]:
        """Its steps from the `first` on. Files are decoded one step ahead."""
        seed = self.options.seed + (number + 1) * 2**32
        steps = seeding.permutation(len(self.sets[0]), seed).tensor_split(len(self))[first:]
        if len(self.sets[0]) // len(self) < 2 * ranks.count() and ranks.count() > 1:
            raise InputError(f"Each of the {ranks.count()} ranks needs two images of a batch. Raise batch_size.")

        mine = slice(ranks.own(), None, ranks.count())

        def fetch(at: int) -> list[tuple[Images, Tensor]]:
            parts = [self.images[positions[step[mine]]] for step in steps[at : at + 1] for positions in self.sets]
            return [(images, images.pixels) for images in parts]

        with ThreadPoolExecutor(1) as pool:
            ahead = not isinstance(self.images.store, Tensor) and pool.submit(fetch, 0)
            for at in range(len(steps)):
                fetched, ahead = ahead.result() if ahead else fetch(at), ahead and pool.submit(fetch, at + 1)
                weight = len(steps[at][mine]) * ranks.count() / len(steps[at])
                yield [self._augmented(self.lesson(images, seed))._replace(weight=weight) for images, _ in fetched]

    def lesson(self, images: Images, seed: int) -> Lesson:
        key, lines = seeding.keys(seed, images.ids).to(self.device), torch.arange(len(images), device=self.device)
        return Lesson(Batch(images.floats(self.device), images.labels.to(self.device), lines, key), images)

    def plain(self, positions: Tensor) -> Iterator[Lesson]:
        """Those images in order, without augmentation, and with the same draws every time."""
        parts = positions.tensor_split(self._batches(len(positions)))
        return (self.lesson(self.images[part], self.options.seed) for part in parts)

    def _augmented(self, lesson: Lesson) -> Lesson:
        pixels, key = lesson.batch.origin, lesson.batch.key
        augment = self.options.augment or ("crop-flip" if pixels.shape[1] == 3 else "none")
        if augment != "none":
            pixels = shift(pixels, seeding.fold(key, -1), flip=augment == "crop-flip").contiguous()
        if self.options.cutout:
            pixels = cut_out(pixels, seeding.fold(key, -2), self.options.cutout, self.mean)
        return lesson._replace(batch=lesson.batch._replace(origin=pixels))
