"""RayS (Chen and Gu 2020): search for the sign pattern along which the boundary is nearest, from labels alone."""

from itertools import count
from typing import ClassVar

import numpy as np
from torch import Tensor

from a3d.attacks.attack import Job
from a3d.attacks.goal import Batch, Found
from a3d.attacks.loop import Keep
from a3d.attacks.query.base import Proposing, Query
from a3d.attacks.query.solo import Offsets, Run
from a3d.core.errors import InputError
from a3d.core.spec import Positive


def _search(size: int, tolerance: float) -> Run:
    """Yields offsets from the image. A negative cost means that the label has changed."""
    signs, radius = np.ones(size, np.float32), np.inf
    for level in count():
        chunk = -(-size // 2 ** (level % ((size - 1).bit_length() + 1)))
        for first in range(0, size, chunk):
            trial = signs.copy()
            trial[first : first + chunk] *= -1
            low, high = 0.0, min(radius, 1.0)
            if (yield high * trial) >= 0:
                continue
            while high - low > tolerance:
                middle = (low + high) / 2
                low, high = (low, middle) if (yield middle * trial) < 0 else (middle, high)
            if high < radius:
                signs, radius = trial, high


class RayS(Query):
    """The ray search, for models that give only a label. Its queries come from outside the ball (Chen and Gu 2020)."""

    name = "rays"
    norms: ClassVar[tuple[str, ...]] = ("linf",)
    needs_scores: ClassVar[bool] = False
    tolerance: Positive = 1e-3
    """The L2 length at which a bisection ends."""

    def spend(self, job: Job, queries: int) -> Found:
        if job.keep is Keep.STRONGEST:
            raise InputError("rays searches outside the ball, so it cannot serve as an objective. Use auto-query.")
        size = job.batch.origin[0].numel()

        def make(batch: Batch, start: Tensor) -> Offsets:
            return Offsets((_search(size, max(self.tolerance / size**0.5, 1e-7)) for _ in start), batch.origin, 1)

        return job.drive(job.batch.origin, Proposing(job.threat, queries - 1, make, inside=False), "hinge")
