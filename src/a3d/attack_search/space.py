"""Genomes of attack sequences (Sun et al., section 3.2)."""

from collections.abc import Sequence as Several
from dataclasses import dataclass
from typing import Any, NamedTuple

from a3d.attacks import Cell, Sequence, policies
from a3d.attacks.attack import Attack, resolve
from a3d.attacks.losses import LOSSES
from a3d.core.errors import InputError, unknown
from a3d.core.options import SearchAttackOptions
from a3d.search.driver import Genome

OPERATIONS: dict[str, dict[str, Any]] = {
    "climb": {"name": "climb"},
    "climb-soft": {"name": "climb", "softness": 0.6},
    "auto": {"name": "auto"},
    **policies.OPERATIONS,
    **{name: {"name": name} for name in ("pgd", "mi-fgsm", "apgd-t", "fmn", "fab")},
    **{
        name: {"name": name}
        for name in ("auto-query", "square", "dfo-c-cauchy", "dfo-c-cma", "parsimonious", "bandits")
    },
}
"""Each with the settings that no gene changes."""
_NOT_UNDER = {"linf": {"cw-l2"}, "l2": {"cw-linf"}, "l1": {"cw-linf"}}
PAPER_LOSSES = ("ce", "hinge", "l1", "dlr", "hinge-p", "l1-p", "dlr-p")
LEVELS = 8
"""Magnitudes and step counts are eighths of their largest value."""
QUERIES_PER_STEP = 20


class Genes(NamedTuple):
    """One cell's."""

    operation: int
    loss: int
    magnitude: int
    steps: int
    restart: int


@dataclass(frozen=True)
class SequenceSpace:
    """A length, and then the `Genes` of each cell."""

    operations: tuple[str, ...]
    losses: tuple[str, ...]
    cells: int
    steps: int

    @classmethod
    def of(cls, options: SearchAttackOptions) -> "SequenceSpace":
        norm = options.norm
        for kind, names, known in (("operation", options.operations, OPERATIONS), ("loss", options.losses, LOSSES)):
            for name in set(names or ()) - set(known):
                raise unknown(kind, name, known)
        usable = [
            name for name, fixed in OPERATIONS.items() if norm in resolve(fixed).norms and name not in _NOT_UNDER[norm]
        ]
        if options.space == "paper":
            if norm == "l1":
                raise InputError("The paper's space has no attacks under l1. Use the default space.")
            usual = [name for name in usable if name in policies.OPERATIONS and (name, norm) != ("fgsm", "l2")]
        else:  # auto sets its own steps, and would pass any lower limit.
            usual = [name for name in usable if name != "auto" or options.steps >= 50]
        if unfit := sorted(set(options.operations or ()) - set(usable)):
            raise InputError(f"{', '.join(unfit)} cannot run under {norm}. Choose from: {', '.join(usable)}.")
        return cls(tuple(options.operations or usual), options.losses or PAPER_LOSSES, options.cells, options.steps)

    @property
    def cell_sizes(self) -> Genes:
        return Genes(len(self.operations), len(self.losses), LEVELS, LEVELS, 2)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.cells, *self.cell_sizes * self.cells)

    def genome(self, cells: Several[Genes]) -> Genome:
        genes = [len(cells) - 1, *(gene for cell in cells for gene in cell)]
        return genes + [0] * (len(self.sizes) - len(genes))

    def decode(self, genome: Genome) -> Sequence:
        width = len(Genes._fields)
        cells = [Genes(*genome[1 + at * width :][:width]) for at in range(genome[0] + 1)]
        # A sequence that never has the whole ball is beaten by one that does.
        widest = max(range(len(cells)), key=lambda at: cells[at].magnitude)
        made = []
        for at, genes in enumerate(cells):
            attack = self._attack(genes)
            whole, anew = at == widest or attack.name == "auto", not at or attack.name == "auto"
            magnitude = 1 if whole else (genes.magnitude + 1) / LEVELS
            made.append(Cell(attack=attack, magnitude=magnitude, restart=anew or bool(genes.restart)))
        return Sequence(cells=tuple(made))

    def _attack(self, genes: Genes) -> Attack:
        fixed, steps = OPERATIONS[self.operations[genes.operation]], max(self.steps * (genes.steps + 1) // LEVELS, 1)
        chosen = {"loss": self.losses[genes.loss], "steps": steps, "budget": QUERIES_PER_STEP * steps}
        fields = type(resolve(fixed)).model_fields
        return resolve({name: value for name, value in chosen.items() if name in fields} | fixed)
