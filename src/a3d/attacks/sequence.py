"""Attacks in a row, as attack search builds them (Sun et al., section 3.2)."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, SerializeAsAny

from a3d.attacks.attack import ALL_NORMS, Attack, Job, resolve
from a3d.attacks.goal import Found
from a3d.core.spec import Spec
from a3d.core.threat import Threat


class Cell(Spec):
    """One attack of a sequence."""

    attack: Annotated[SerializeAsAny[Attack], BeforeValidator(resolve)]
    magnitude: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The radius of its ball, as a share of eps."""
    restart: bool = True
    """Whether it begins anew, or goes on from the point of the cell before."""

    def __str__(self) -> str:
        notes = [f"{self.magnitude:g} eps"] * (self.magnitude < 1) + ["continued"] * (not self.restart)
        return f"{self.attack} ({', '.join(notes)})" if notes else str(self.attack)


class Sequence(Attack):
    """Cells that run one after the other, each on the images that are still standing."""

    name = "sequence"
    norms: ClassVar[tuple[str, ...]] = ALL_NORMS
    cells: Annotated[tuple[Cell, ...], Field(min_length=1)]

    def __str__(self) -> str:
        return " > ".join(map(str, self.cells))

    def run(self, job: Job) -> Found:
        found, last = Found.nothing(job.batch), job.begin(random=False).clone()
        for number, cell in enumerate(self.cells):
            if not len(standing := job.open(found)):
                break
            part = replace(job.subset(standing).salted(number), threat=job.threat.scaled(cell.magnitude))
            result = cell.attack.run(replace(part, start=None if cell.restart else last[standing]))
            found.absorb(standing, result)
            last[standing] = result.point
        return found

    def evaluations(self, classes: int) -> int:
        return sum(cell.attack.evaluations(classes) for cell in self.cells)

    def check(self, threat: Threat) -> None:
        for cell in self.cells:
            cell.attack.check(threat)
