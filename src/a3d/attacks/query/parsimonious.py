"""The parsimonious attack (Moon, An and Song 2019): lazy greedy flips of ever smaller blocks of signs."""

import heapq
from collections.abc import Generator
from itertools import product, repeat
from typing import ClassVar

import numpy as np
from torch import Tensor

from a3d.attacks.attack import Job
from a3d.attacks.goal import Batch, Found
from a3d.attacks.losses import LossName
from a3d.attacks.query.base import Proposing, Query
from a3d.attacks.query.solo import Offsets, Run
from a3d.core.spec import Count

GROUP = 64
Block = tuple[int, slice, slice]


def _search(signs: np.ndarray, side: int, generator: np.random.Generator) -> Run:
    channels, height, width = signs.shape
    while True:
        corners = list(product(range(channels), range(0, height, side), range(0, width, side)))
        order = generator.permutation(len(corners)).tolist()
        for first in range(0, len(order), GROUP):
            group = (corners[at] for at in order[first : first + GROUP])
            blocks = [(channel, slice(top, top + side), slice(left, left + side)) for channel, top, left in group]
            cost = yield signs
            for sign in (-1, 1):
                cost = yield from _greedy(signs, [block for block in blocks if signs[block][0, 0] == sign], cost, sign)
        side = max(side // 2, 1)


def _greedy(signs: np.ndarray, blocks: list[Block], cost: float, sign: int) -> Generator[np.ndarray, float, float]:
    """Flip the blocks that lower the cost, best first. A stale estimate is measured again when it comes to the top."""

    def change(number: int) -> Generator[np.ndarray, float, float]:
        signs[blocks[number]] *= -1
        after = yield signs
        signs[blocks[number]] *= -1
        return after - cost

    heap: list[tuple[float, int]] = []
    for number in range(len(blocks)):
        heapq.heappush(heap, ((yield from change(number)), number))
    first = True  # As in the authors' code, the best flip is made even if it does harm.
    while heap:
        gain, number = heapq.heappop(heap)
        if not first:
            gain = yield from change(number)
            if heap and gain > heap[0][0]:
                heapq.heappush(heap, (gain, number))
                continue
            if gain > 0 or (gain == 0 and sign > 0):
                break
        signs[blocks[number]] *= -1
        cost, first = cost + gain, False
    return cost


class Parsimonious(Query):
    """Local search over the ball's corners, block by block (Moon, An and Song 2019)."""

    name = "parsimonious"
    norms: ClassVar[tuple[str, ...]] = ("linf",)
    block: Count | None = None
    """The first blocks' side. By default the power of two nearest an eighth of the image's: 4 at 32 px, 32 at 224."""
    loss: LossName = "ce"

    def spend(self, job: Job, queries: int) -> Found:
        side = self.block or 2 ** max(round(np.log2(min(job.batch.origin.shape[2:]) / 8)), 0)

        def make(batch: Batch, start: Tensor) -> Offsets:
            signs = ((start > batch.origin).char() * 2 - 1).cpu().numpy()
            generators = (np.random.default_rng(key % 2**64) for key in batch.key.tolist())
            return Offsets(map(_search, signs, repeat(side), generators), batch.origin, job.threat.eps)

        return job.drive(job.begin(random=False), Proposing(job.threat, queries - 1, make), self.loss)
