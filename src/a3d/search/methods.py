"""The searchers that work on any space, by name."""

import random
from collections.abc import Sequence

from a3d.search.driver import Genome, Objectives, Searcher


class RandomSearch:
    def __init__(self, sizes: Sequence[int], population: int, seed: int) -> None:
        self.sizes, self.population, self.random = sizes, population, random.Random(seed)

    def drawn(self) -> list[int]:
        return [self.random.randrange(size) for size in self.sizes]

    def ask(self) -> Sequence[Genome]:
        return [self.drawn() for _ in range(self.population)]

    def tell(self, objectives: Sequence[Objectives]) -> None:
        pass


class LocalSearch(RandomSearch):
    """From one random genome, it moves to the best of some neighbours that differ in one gene, unless all are worse."""

    best: tuple[Objectives, Genome] | None = None

    def ask(self) -> Sequence[Genome]:
        self.asked = [self._beside(self.best[1]) for _ in range(self.population)] if self.best else [self.drawn()]
        return self.asked

    def _beside(self, genome: Genome) -> list[int]:
        at = self.random.randrange(len(genome))
        value = (genome[at] + self.random.randrange(1, max(self.sizes[at], 2))) % self.sizes[at]
        return [*genome[:at], value, *genome[at + 1 :]]

    def tell(self, objectives: Sequence[Objectives]) -> None:
        results = [*zip(objectives, self.asked, strict=True), *([self.best] if self.best else [])]
        self.best = min(results, key=lambda result: result[0])


def usual_population(trials: int) -> int:
    return max(4, min(20, trials // 4))


def searcher(method: str, sizes: Sequence[int], population: int, seed: int) -> Searcher:
    if method in ("random", "local"):
        return (RandomSearch if method == "random" else LocalSearch)(sizes, population, seed)
    from a3d.search.evolution import Evolution  # pymoo takes half a second to import.

    return Evolution(method, sizes, population, seed)
