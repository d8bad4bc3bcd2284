"""The predictor beside other searchers on NAS-RobBench-201, a table of 15,625 adversarially trained networks.

    python benchmarks/against_evolution.py nasrobbench201.csv --runs 200

The table has the column `ops`, six digits for the edges 0>1, 0>2, 1>2, 0>3, 1>3, 2>3 (none, skip, 1x1, 3x3, pool).
A searcher sees only the accuracies that it asks for, and each cell's own structure and size.
"""

import argparse
import csv
import random
from collections import deque
from functools import cache
from pathlib import Path

import numpy as np

from a3d.nas.structure import Edge, described
from a3d.search.predictor import Predictor

WIRES = [(0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]
WEIGHTS = [0, 0, 1, 9, 0]
SIZES = [5] * 6


@cache
def describe(genome):
    edges = [Edge(*wire, op, WEIGHTS[op]) for wire, op in zip(WIRES, genome, strict=True) if op]
    return described(edges, inputs=1, outputs=1, nodes=4, operations=5)


def predictor(table, queries, seed):
    searcher, seen = Predictor(SIZES, describe, seed), []
    for _ in range(queries):
        seen.append(table[tuple(searcher.ask()[0])])
        searcher.tell([(-seen[-1],)])
    return max(seen)


def evolution(table, queries, seed):
    """Regularised evolution (Real et al. 2019), with a population of 20 and tournaments of 5."""
    draw, seen, alive = random.Random(seed), [], deque(maxlen=20)
    for _ in range(queries):
        genome = [draw.randrange(5) for _ in SIZES]
        if len(alive) == 20:
            genome, at = list(max(draw.sample(alive, 5), key=table.get)), draw.randrange(6)
            genome[at] = (genome[at] + draw.randrange(1, 5)) % 5
        alive.append(tuple(genome))
        seen.append(table[alive[-1]])
    return max(seen)


def largest(table, queries, seed):
    """Ties in size are broken at random."""
    draw, cells = random.Random(seed), [cell for cell in table if cell.count(3) > 3]
    return max(
        map(table.get, sorted(cells, key=lambda cell: (-sum(WEIGHTS[op] for op in cell), draw.random()))[:queries])
    )


def chance(table, queries, seed):
    return max(random.Random(seed).sample(list(table.values()), queries))


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("table", type=Path)
    flags.add_argument("--columns", nargs="*", default=["c10_pgd8", "c100_pgd8", "in16_pgd8"])
    flags.add_argument("--runs", type=int, default=200)
    given = flags.parse_args()
    rows = list(csv.DictReader(given.table.read_text().splitlines()))
    for column in given.columns:
        table = {tuple(map(int, row["ops"])): float(row[column]) for row in rows}
        print(f"{column}: the optimum is {max(table.values())}. Mean best, with its 95 % interval:")
        for method, queries in [(predictor, 30), (evolution, 120), (evolution, 30), (largest, 30), (chance, 30)]:
            best = np.array([method(table, queries, seed) for seed in range(given.runs)])
            print(
                f"  {method.__name__} after {queries}: {best.mean():.2f} ± {1.96 * best.std() / len(best) ** 0.5:.2f}"
            )


if __name__ == "__main__":
    main()
