"""Genomes of attack sequences (Sun et al., section 3.2)."""

import math
from dataclasses import dataclass

from a3d.attacks import APGD, PGD, Cell, Sequence
from a3d.attacks.losses import LossName
from a3d.search.driver import Genome

OPERATIONS = (PGD, APGD)
LOSSES: tuple[LossName, ...] = ("ce", "hinge", "l1", "dlr", "hinge-p", "l1-p", "dlr-p")
LEVELS = 8
"""Magnitudes and step counts are eighths of their largest value."""
_CELL = (len(OPERATIONS), len(LOSSES), LEVELS, LEVELS, 2)


@dataclass(frozen=True)
class SequenceSpace:
    """A length, then for each cell: operation, loss, magnitude, steps, and whether it restarts."""

    cells: int
    steps: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.cells, *_CELL * self.cells)

    def decode(self, genome: Genome) -> Sequence:
        cells, length = [], genome[0] + 1
        for number in range(length):
            operation, loss, magnitude, steps, restart = genome[1 + number * len(_CELL) :][: len(_CELL)]
            attack = OPERATIONS[operation](loss=LOSSES[loss], steps=math.ceil(self.steps * (steps + 1) / LEVELS))
            # A sequence that never reaches the full radius is beaten by one that does.
            share = 1 if number == length - 1 else (magnitude + 1) / LEVELS
            cells.append(Cell(attack=attack, magnitude=share, restart=bool(restart) or not number))
        return Sequence(cells=tuple(cells))
