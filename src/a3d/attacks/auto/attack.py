"""The default attack: the order of its stages."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from a3d.attacks.access.oracle import Oracle
from a3d.attacks.attack import ALL_NORMS, Attack, Job
from a3d.attacks.auto.chance import outlast
from a3d.attacks.auto.climb import Climb
from a3d.attacks.auto.race import race
from a3d.attacks.auto.schedule import ROUGH, ROUNDS
from a3d.attacks.auto.survey import surveyed
from a3d.attacks.goal import Found
from a3d.attacks.gradient.recipes import Gradient
from a3d.attacks.loop import Keep
from a3d.attacks.losses import LossName
from a3d.attacks.query.square import Square
from a3d.core.spec import Count

QUERIES = (100, 400, 1500, 3000)
FRESH_QUERIES = 5000


class Auto(Attack):
    """The default. It spends passes only where they can change the answer, and sees through hidden gradients."""

    name = "auto"
    norms: ClassVar[tuple[str, ...]] = ALL_NORMS

    def survey(self, probe: Job) -> Oracle:
        return surveyed(probe)

    def run(self, job: Job) -> Found:
        if job.oracle.random:
            return outlast(job)
        job = replace(job, keep=Keep.FIRST)
        found = job.draft(job.begin(random=False), Climb(job.threat, 3), "ce")
        terrain = race(job, ROUNDS[job.threat.norm], found)
        if job.threat.norm in Square.norms:
            blind = job.oracle.bill.blind()[job.batch.line] | job.oracle.survey.jagged
            close = (terrain.roughness >= ROUGH) & (found.margin + terrain.hope(0.05, 0.15) >= 0)
            _query(job, found, blind | close, blind)
        return found

    def evaluations(self, classes: int) -> int:
        return 300


class Climbing(Gradient):
    """A single run of the step rule of `auto`, which needs few steps."""

    name = "climb"
    norms: ClassVar[tuple[str, ...]] = ALL_NORMS
    loss: LossName = "hinge-p"
    steps: Count = 10
    softness: Annotated[float, Field(ge=0, le=10)] = 0.0
    """How far the ReLUs' corners are rounded in the early steps' gradients."""

    def once(self, job: Job, restart: bool) -> Found:
        return job.drive(job.begin(random=restart), Climb(job.threat, self.steps, softness=self.softness), self.loss)


def _query(job: Job, found: Found, wanted: Tensor, blind: Tensor) -> None:
    """Square Attack from the best points, while it gains fast enough; where `blind`, to the end and anew."""
    for number, budget in enumerate(QUERIES):
        if not len(standing := (wanted & ~found.broken).nonzero()[:, 0]):
            break
        before = found.margin.clone()
        part = replace(job.subset(standing).salted(number), start=found.point[standing])
        found.absorb(standing, Square(budget=budget, area=0.3, loss="hinge").run(part))
        wanted = wanted & (blind | (found.margin + 8 * (found.margin - before) >= 0))
    if len(standing := (blind & ~found.broken).nonzero()[:, 0]):
        found.absorb(standing, Square(budget=FRESH_QUERIES, area=0.3).run(replace(job.subset(standing), start=None)))
