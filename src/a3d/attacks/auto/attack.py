"""The default attack: its schedule, and the order of its stages."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from a3d.attacks.access.oracle import Oracle
from a3d.attacks.attack import Attack, Job
from a3d.attacks.auto.chance import outlast
from a3d.attacks.auto.climb import Climb
from a3d.attacks.auto.race import Round, race
from a3d.attacks.auto.survey import surveyed
from a3d.attacks.goal import Found
from a3d.attacks.loop import Keep
from a3d.attacks.query.square import Square

ROUGH = 0.45
ROUNDS = (
    Round((0.15, 2.5), 2, size=1, draft=True),
    Round((0.05, 1.2), 12, softness=0.3, restart=True, draft=True),
    Round((0.03, 0.25), 24, places=3, softness=0.05),
    Round((0.1, 0.25), 30, places=3, roughness=ROUGH, softness=1.0, restart=True),
    Round((0.01, 0.1), 60, places=2, softness=0.3, momentum=0.5, restart=True),
    Round((0.05, 0.2), 50, places=2, roughness=ROUGH, noise=1.0, momentum=0.7, restart=True),
    Round((0.05, 0.1), 60, places=2, roughness=ROUGH, softness=0.6, restart=True),
    Round((0.02, 0.05), 100, places=2, roughness=ROUGH, softness=0.3, restart=True),
    Round((0.005, 0.05), 40, places=2, size=0.5),
)
QUERIES = (100, 400, 1500, 3000)


class Auto(Attack):
    """The default. It spends passes only where they can change the answer, and sees through hidden gradients."""

    name = "auto"
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")

    def survey(self, probe: Job) -> Oracle:
        return surveyed(probe)

    def run(self, job: Job) -> Found:
        if job.oracle.random:
            return outlast(job)
        job = replace(job, keep=Keep.FIRST)
        lead = replace(job, oracle=job.oracle.draft())
        found = lead.drive(job.begin(random=False), Climb(job.threat, 2), "ce").doubted(lead.oracle.tolerance)
        terrain = race(job, ROUNDS, found)
        if job.threat.norm in Square.norms:
            blind = job.oracle.bill.blind()[job.batch.line] | job.oracle.survey.jagged
            close = (terrain.roughness >= ROUGH) & (found.margin + terrain.hope(0.05, 0.15) >= 0)
            _query(job, found, blind | close, blind)
        return found

    def evaluations(self, classes: int) -> int:
        return 300


def _query(job: Job, found: Found, wanted: Tensor, blind: Tensor) -> None:
    """Go on from the best points with Square Attack: to the end where `blind`, else while it gains fast enough."""
    for number, budget in enumerate(QUERIES):
        if not len(standing := (wanted & ~found.broken).nonzero()[:, 0]):
            break
        before = found.margin.clone()
        part = replace(job.subset(standing).salted(number), start=found.point[standing])
        found.absorb(standing, Square(budget=budget, area=0.3, loss="hinge").run(part))
        wanted = wanted & (blind | (found.margin + 8 * (found.margin - before) >= 0))
