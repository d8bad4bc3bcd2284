"""Searches that take their own course on every image. Each row has a coroutine, and their candidates share a batch."""

from collections.abc import Generator, Iterable

import numpy as np
import torch
from torch import Tensor

from a3d.attacks.query.base import Proposer

Run = Generator[np.ndarray, float, None]
"""Yields a candidate, and is sent its cost: the negative of the loss."""


class Solo(Proposer):
    def __init__(self, runs: Iterable[Run], device: torch.device) -> None:
        self.runs, self.device = list(runs), device
        self.candidates = [next(run) for run in self.runs]

    def ask(self) -> Tensor:
        return torch.from_numpy(np.stack(self.candidates, dtype=np.float32)).to(self.device)

    def tell(self, loss: Tensor) -> None:
        self.candidates = [run.send(-value) for run, value in zip(self.runs, loss.tolist(), strict=True)]

    def keep(self, positions: Tensor) -> None:
        kept = positions.tolist()
        self.runs, self.candidates = [self.runs[at] for at in kept], [self.candidates[at] for at in kept]


class Offsets(Solo):
    """For coroutines that yield offsets from the clean image, in units of `scale`."""

    def __init__(self, runs: Iterable[Run], origin: Tensor, scale: float) -> None:
        super().__init__(runs, origin.device)
        self.origin, self.scale = origin, scale

    def ask(self) -> Tensor:
        return self.origin.add(super().ask().view_as(self.origin), alpha=self.scale)

    def keep(self, positions: Tensor) -> None:
        super().keep(positions)
        self.origin = self.origin[positions]
