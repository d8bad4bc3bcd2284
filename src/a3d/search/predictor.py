"""A searcher for dear measurements: a Gaussian process over structure, which at first expects larger to be better."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from a3d.search.driver import Genome, Objectives

Describe = Callable[[Genome], tuple[float, np.ndarray]]
"""A candidate's size and its features. Candidates with equal features are the same."""
POOL, PARENTS = 60, 4
"""Each choice is among so many random genomes, and the neighbours of so many of the best."""
NOISE, OPTIMISM = 0.15, 2.5


class Predictor:
    """It asks for one genome at a time, and lowers the first objective. Only the order of the results matters to it."""

    def __init__(self, sizes: Sequence[int], describe: Describe, seed: int) -> None:
        self.sizes, self.describe, self.random = np.array(sizes), cache(describe), np.random.default_rng(seed)
        self.genomes, self.costs = list[tuple[int, ...]](), list[float]()
        masses, features = self._described(self._drawn())
        self.unit, self.mean, self.spread = 2 * features.var(0).sum() + 1e-9, masses.mean(), masses.std() + 1e-9

    def _drawn(self) -> list[tuple[int, ...]]:
        return list(map(tuple, self.random.integers(self.sizes, size=(POOL, len(self.sizes))).tolist()))

    def _described(self, genomes: Sequence[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
        masses, features = zip(*map(self.describe, genomes), strict=True)
        return np.sqrt(masses), np.array(features)

    def _around(self, genomes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Those that differ from one of these in a single gene."""
        genes = [(at, value) for at, size in enumerate(self.sizes) for value in range(size)]
        return [(*genome[:at], value, *genome[at + 1 :]) for genome in genomes for at, value in genes]

    def ask(self) -> Sequence[Genome]:
        best = [self.genomes[at] for at in np.argsort(self.costs, kind="stable")[:PARENTS]]
        pool = self._drawn() + self._around(best)
        pool += self._around([pool[self._promise(pool).argmax()]])
        self.asked = pool[self._promise(pool).argmax()]
        return [self.asked]

    def _promise(self, pool: Sequence[tuple[int, ...]]) -> np.ndarray:
        """An upper confidence bound of each genome's rank."""
        masses, features = self._described([*self.genomes, *pool])
        prior, count = (masses - self.mean) / self.spread, len(self.genomes)
        if not count:
            return prior
        norms = np.square(features).sum(1)
        distances = np.maximum(norms[:, None] + norms[:count] - 2 * features @ features[:count].T, 0)
        kernel = np.exp(-distances / self.unit) + np.outer(prior, prior[:count]) / 4 + 10
        costs = np.array(self.costs)
        ranks = (costs[:, None] < costs).sum(1) + (costs[:, None] == costs).sum(1) / 2
        gains = (ranks - ranks.mean()) / (ranks.std() + 1e-9)
        weights = kernel @ np.linalg.inv(kernel[:count] + NOISE * np.eye(count))
        variance = np.maximum(11 + prior**2 / 4 - (weights * kernel).sum(1), 0)
        bound = prior + weights @ (gains - prior[:count]) + OPTIMISM * np.sqrt(variance)
        return np.where(distances.min(1) > 1e-6, bound, -np.inf)[count:]

    def tell(self, objectives: Sequence[Objectives]) -> None:
        self.genomes.append(self.asked)
        self.costs.append(objectives[0][0])
