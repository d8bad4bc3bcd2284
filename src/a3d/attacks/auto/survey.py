"""Whether a model's gradients can be trusted, judged once on a few of its images."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from a3d.attacks.access.mend import mended
from a3d.attacks.access.oracle import Oracle
from a3d.attacks.attack import Job
from a3d.attacks.auto.climb import Climb
from a3d.attacks.goal import rivals
from a3d.attacks.loop import Keep
from a3d.attacks.losses import hinge
from a3d.core import seeding
from a3d.core.geometry import TINY
from a3d.core.rows import dot
from a3d.core.threat import unit

RUGGED = 0.4
"""Robust models with honest gradients measure under 0.3, and those that hide behind their ReLUs over 0.5."""


def survey(probe: Job) -> Oracle:
    oracle = probe.oracle
    rugged = not oracle.random and roughness(probe) > RUGGED
    if rugged or oracle.cut or oracle.random:
        best = _best_gradient(probe)
        rugged, oracle = rugged or best is not oracle, best
    if rugged and not oracle.random:
        note = "The loss is rugged, so gradients mislead: auto added smoothed gradients, restarts and queries."
        return replace(oracle.noting(note), rugged=True)
    return oracle


def roughness(probe: Job) -> float:
    """0 for a linear model. It grows as the gradient turns across the ball, or fails to predict nearby values."""
    oracle, origin, threat = probe.oracle, probe.batch.origin, probe.threat
    batch = probe.batch._replace(targeted=False)
    batch = batch.against(rivals(oracle.logits(batch, origin), batch.label, 1)[:, 0])
    near = oracle.evaluate(batch, origin, hinge, gradient=True)
    far = oracle.evaluate(batch, threat.extreme(near.gradient, origin), hinge, gradient=True)
    turn = 1 - dot(unit(near.gradient), unit(far.gradient)).median()

    jitter = seeding.signs(batch.key, origin.shape[1:]) * (far.point - origin).square().mean().sqrt() / 4
    ends = [(origin + sign * jitter).clamp_(0, 1) for sign in (1, -1)]
    rise = hinge(oracle.logits(batch, ends[0]), batch) - hinge(oracle.logits(batch, ends[1]), batch)
    predicted = dot(near.gradient, ends[0] - ends[1])
    surprise = (rise - predicted).abs().median() / (rise.abs().median() + oracle.tolerance + TINY)
    return max(float(turn), float(surprise) / 2)


def _best_gradient(probe: Job) -> Oracle:
    """The model's own gradient, unless a short attack gets clearly further with a substitute."""
    own = probe.oracle
    joined = replace(own, view=partial(mended, own.view), cheap=None)
    bypassed = replace(own, view=partial(mended, own.view, bypass=True), cheap=None)
    contestants = [
        *[joined.noting("A step of the model cuts its gradient: auto joined it with a straight line.")] * own.cut,
        bypassed.noting("The model's preprocessing spoils its gradient: auto took it for a straight line."),
    ]
    clean = probe.batch.margin(own.logits(probe.batch, probe.batch.origin))

    def gain(oracle: Oracle) -> Tensor:
        job = replace(probe, oracle=replace(oracle, draws=min(oracle.draws, 4), rescue=None), keep=Keep.STRONGEST)
        point = job.drive(job.batch.origin, Climb(job.threat, 6, momentum=0.5), hinge).point
        return (probe.batch.margin(own.logits(probe.batch, point)) - clean).mean()

    best, most = own, gain(own)
    for oracle in contestants:
        if (reached := gain(oracle)) > most + 0.02 * most.abs():
            best, most = oracle, reached
    return best
