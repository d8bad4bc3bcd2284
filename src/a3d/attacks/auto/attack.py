"""The default attack: its schedules, and the order of its stages."""

import math
from dataclasses import replace
from typing import ClassVar

from a3d.attacks.access.oracle import Oracle
from a3d.attacks.attack import Attack, Job
from a3d.attacks.auto.chance import outlast
from a3d.attacks.auto.climb import Climb
from a3d.attacks.auto.race import Round, race
from a3d.attacks.auto.survey import survey
from a3d.attacks.goal import Found
from a3d.attacks.loop import Keep
from a3d.attacks.query.square import Square

ALL = -math.inf

SMOOTH = (
    Round(0.55, 2, size=1, draft=True),
    Round(0.75, 8, draft=True),
    Round(0.92, 24, softness=0.05),
    Round(0.97, 60, places=3, restart=True),
)
RUGGED = (
    Round(ALL, 12, softness=1.0),
    Round(0.5, 30, places=5, softness=0.5, restart=True),
    Round(0.65, 50, places=3, noise=1.0, momentum=0.7, restart=True),
    Round(0.75, 60, places=3, softness=1.0, restart=True),
    Round(0.8, 60, places=3, softness=0.3, restart=True),
    Round(0.9, 100, places=2, softness=0.3, restart=True),
    Round(0.9, 50, places=2, size=0.5),
)
QUERIES = (100, 400, 1500, 3000)
"""An image goes on to the next of these only while queries still gain on it."""


class Auto(Attack):
    """The default. It spends passes only where they can change the answer, and sees through hidden gradients."""

    name = "auto"
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")

    def survey(self, probe: Job) -> Oracle:
        return survey(probe)

    def run(self, job: Job) -> Found:
        if job.oracle.random:
            return outlast(job)
        job = replace(job, keep=Keep.FIRST)
        lead = replace(job, oracle=job.oracle.draft())
        found = lead.drive(job.begin(random=False), Climb(job.threat, 2), "ce")
        found = found._replace(margin=found.margin - lead.oracle.tolerance)
        race(job, SMOOTH, found)
        blind = job.oracle.bill.blanks[job.batch.line] > 0
        if len(doubtful := (~found.broken & (blind | job.oracle.rugged)).nonzero()[:, 0]):
            found.absorb(doubtful, _persist(job.subset(doubtful).salted(1), Found(*(row[doubtful] for row in found))))
        return found

    def evaluations(self, classes: int) -> int:
        return 100


def _persist(job: Job, found: Found) -> Found:
    """Where gradients mislead: a race with smoothed ones, and then queries."""
    race(job, RUGGED, found)
    if job.threat.norm not in Square.norms:
        return found
    standing = (~found.broken).nonzero()[:, 0]
    for number, budget in enumerate(QUERIES):
        before = found.margin[standing]
        part = replace(job.subset(standing).salted(number), start=found.point[standing])
        found.absorb(standing, Square(budget=budget, area=0.1, loss="hinge").run(part))
        standing = standing[~found.broken[standing] & (found.margin[standing] >= 0.9 * before)]
    return found
