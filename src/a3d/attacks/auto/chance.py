"""`auto` on a random model, where the aim is an example that succeeds on most draws."""

from dataclasses import replace

import torch
from torch import Tensor

from a3d.attacks.attack import Job
from a3d.attacks.auto.climb import Climb
from a3d.attacks.goal import Found, rivals
from a3d.core.geometry import TINY

SAMPLES = 32
"""Draws from which an example's steadiness is estimated."""
CERTAIN = 3.5
"""So many standard deviations from the boundary, the outcome no longer depends on the draw."""


def outlast(job: Job) -> Found:
    """Climb on averaged gradients, towards several classes, then polish the examples whose fate is still open."""
    found = Found.nothing(job.batch)
    ranked = rivals(job.oracle.logits(job.batch, job.batch.origin), job.batch.label, 0 if job.batch.targeted else 4)

    def attempt(salt: int, least: float, rule: Climb, draws: int, loss: str, rival: Tensor | None = None) -> None:
        if not len(standing := ((found.margin < CERTAIN) & (found.margin >= least)).nonzero()[:, 0]):
            return
        part = replace(job.subset(standing).salted(salt), oracle=replace(job.oracle, draws=draws))
        if rival is None:
            result = part.drive(found.point[standing], rule, loss)
        else:
            result = part.against(rival[standing]).drive(part.batch.origin, rule, loss)
        found.absorb(standing, result._replace(margin=_steadiness(part, result.point)))

    attempt(0, -torch.inf, Climb(job.threat, 20, momentum=0.5), 4, "ce")
    for rank, rival in enumerate(ranked.unbind(1), 1):
        attempt(rank, -4 * CERTAIN, Climb(job.threat, 20, momentum=0.5), 4, "hinge", rival)
    attempt(-1, -2 * CERTAIN, Climb(job.threat, 60, 1.0, momentum=0.5), 12, "ce")
    attempt(-2, -CERTAIN, Climb(job.threat, 40, 0.3, momentum=0.5), job.oracle.draws, "probability-margin")
    return found


def _steadiness(job: Job, point: Tensor) -> Tensor:
    """The mean margin over fresh draws, in standard deviations."""
    once = replace(job.oracle, draws=1)
    margins = torch.stack([job.batch.margin(once.logits(job.batch, point)) for _ in range(SAMPLES)])
    return margins.mean(0) / margins.std(0).clamp(min=TINY)
