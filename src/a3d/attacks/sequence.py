"""Attacks in a row, as attack search builds them (Sun et al., section 3.2)."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field, SerializeAsAny
from torch import Tensor

from a3d.attacks.access.oracle import Oracle
from a3d.attacks.attack import ALL_NORMS, Attack, Job, resolve
from a3d.attacks.goal import Fence, Found
from a3d.core.spec import Spec
from a3d.core.threat import Threat


class Cell(Spec):
    """One attack of a sequence."""

    attack: Annotated[SerializeAsAny[Attack], BeforeValidator(resolve)]
    magnitude: Annotated[float, Field(gt=0, le=1)] = 1.0
    """How far it may go from where it begins, as a share of eps. At 1, it has the whole ball."""
    restart: bool = True
    """Whether it begins anew, or goes on from the point of the cell before."""

    def __str__(self) -> str:
        notes = [f"{self.magnitude:g} eps"] * (self.magnitude < 1) + ["continued"] * (not self.restart)
        return f"{self.attack} ({', '.join(notes)})" if notes else str(self.attack)

    def run(self, job: Job, last: Tensor | None) -> Found:
        """Attack, going on from the points `last` if there are any."""
        batch = job.batch
        if job.oracle.unsurveyed and not self.attack.surveys:
            job = replace(job, oracle=replace(job.oracle, view=job.oracle.unsurveyed))
        if last is not None and self.magnitude < 1:
            batch = batch._replace(origin=last, fence=Fence(batch.origin, job.threat))
        return self.attack.run(replace(job, threat=job.threat.scaled(self.magnitude), batch=batch, start=last))


class Sequence(Attack):
    """Cells that run one after the other, each on the images that are still standing."""

    name = "sequence"
    norms: ClassVar[tuple[str, ...]] = ALL_NORMS
    cells: Annotated[tuple[Cell, ...], Field(min_length=1)]

    def __str__(self) -> str:
        return " > ".join(map(str, self.cells))

    def salted_cells(self) -> Iterator[tuple[int, Cell]]:
        """Each cell with the salt of its draws, which depends only on the cells since the last restart.

        So those cells do the same to an image in any sequence. Only a repetition within one draws anew.
        """
        used, salt = set[int](), 0
        for cell in self.cells:
            salt = 0 if cell.restart else salt
            while (salt := int(hashlib.sha256(f"{salt} {cell}".encode()).hexdigest()[:15], 16)) in used:
                pass
            used.add(salt)
            yield salt, cell

    def survey(self, probe: Job) -> Oracle:
        surveyor = next((cell.attack for cell in self.cells if cell.attack.surveys), None)
        return replace(surveyor.survey(probe), unsurveyed=probe.oracle.view) if surveyor else probe.oracle

    def run(self, job: Job) -> Found:
        found, last = Found.nothing(job.batch), job.begin(random=False).clone()
        for salt, cell in self.salted_cells():
            if not len(standing := job.open(found)):
                break
            result = cell.run(job.subset(standing).salted(salt), None if cell.restart else last[standing])
            found.absorb(standing, result)
            last[standing] = result.point
        return found

    def evaluations(self, classes: int) -> int:
        return sum(cell.attack.evaluations(classes) for cell in self.cells)

    def check(self, threat: Threat) -> None:
        for cell in self.cells:
            cell.attack.check(threat)
