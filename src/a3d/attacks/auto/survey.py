"""Whether a model's gradients can be trusted, judged once on a few of its images."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from a3d.attacks.access.mend import mended
from a3d.attacks.access.oracle import Oracle, Survey
from a3d.attacks.attack import Job
from a3d.attacks.auto.climb import Climb
from a3d.attacks.auto.terrain import turn
from a3d.attacks.goal import rivals
from a3d.attacks.loop import Keep
from a3d.attacks.losses import hinge
from a3d.core import rows, seeding
from a3d.core.geometry import TINY
from a3d.core.rows import dot

RUGGED = 0.4
"""The usual turn from which gradients are suspect."""


def surveyed(probe: Job) -> Oracle:
    """The oracle with the most useful gradient, and with what was measured of it."""
    oracle = probe.oracle
    if oracle.random:
        return _best_gradient(probe)
    survey = _measured(probe)
    suspect = oracle.cut or survey.jagged or survey.turn > RUGGED
    if suspect and (oracle := _best_gradient(probe)) is not probe.oracle:
        survey = _measured(replace(probe, oracle=oracle))
    if survey.jagged:
        oracle = oracle.noting(
            "Gradients do not predict nearby scores: auto added restarts, and queries on every image."
        )
    elif max(survey.turn, survey.hidden) > RUGGED:
        oracle = oracle.noting("The loss is rugged: auto added restarts, smoothing and queries.")
    return replace(oracle, survey=survey, cheap=oracle.cheap if survey.draftable else None)


def _measured(probe: Job) -> Survey:
    oracle, origin, batch = replace(probe.oracle, rescues=()), probe.batch.origin, probe.batch
    if not batch.targeted:
        batch = batch.against(rivals(oracle.logits(batch, origin), batch.label, 1)[:, 0])
    near = oracle.evaluate(batch, origin, hinge, gradient=True)
    far = oracle.evaluate(batch, probe.threat.extreme(near.gradient, origin), hinge, gradient=True)
    coarse = oracle.soft(0.3).evaluate(batch, origin, hinge, gradient=True).gradient
    hidden = (hinge(oracle.logits(batch, probe.threat.extreme(coarse, origin)), batch) - far.loss).nan_to_num(0).max()
    reach = dot(near.gradient, far.point - origin).median()
    blur = hinge(oracle.draft().logits(batch, far.point), batch) - far.loss if oracle.cheap else far.loss * 0

    # A finite difference: short enough to cross few corners, long enough to step over rounding to 8 bits.
    size = float((far.point - origin).square().mean().sqrt())
    jitter = seeding.signs(batch.key, origin.shape[1:]) * min(size, max(size / 20, 1 / 255))
    ends = [(origin + sign * jitter).clamp_(0, 1) for sign in (1, -1)]
    rise = hinge(oracle.logits(batch, ends[0]), batch) - hinge(oracle.logits(batch, ends[1]), batch)
    surprise = (rise - dot(near.gradient, ends[0] - ends[1])).abs().nanmedian()
    return Survey(
        turn=float(turn(near.gradient, far.gradient).nanmedian()),
        reach=float(reach),
        hidden=float(hidden / (reach + oracle.tolerance + TINY)),
        softens=not coarse.equal(near.gradient),
        draftable=bool(blur.abs().mean() <= 0.015 * reach),
        jagged=bool(surprise > 0.6 * rise.abs().nanmedian() + oracle.tolerance),
    )


def _best_gradient(probe: Job) -> Oracle:
    """The model's own gradient, unless a short attack gets clearly further with a substitute."""
    own = probe.oracle
    joined = replace(own, view=partial(mended, own.view), cheap=None)
    bypassed = replace(own, view=partial(mended, own.view, bypass=True), cheap=None)
    contestants = [
        *[joined.noting("A step of the model cuts its gradient: auto joined it with a straight line.")] * own.cut,
        bypassed.noting("The model's preprocessing spoils its gradient: auto took it for a straight line."),
    ]
    if not (own.cut or own.random) and _agree(probe, bypassed):
        return own
    clean = probe.batch.margin(own.logits(probe.batch, probe.batch.origin))

    def gain(oracle: Oracle) -> Tensor:
        job = replace(probe, oracle=replace(oracle, draws=min(oracle.draws, 4), rescues=()), keep=Keep.STRONGEST)
        point = job.drive(job.batch.origin, Climb(job.threat, 6, momentum=0.5), hinge).point
        return (probe.batch.margin(own.logits(probe.batch, point)) - clean).mean()

    best, most = own, gain(own)
    for oracle in contestants:
        if (reached := gain(oracle)) > most + 0.02 * most.abs():
            best, most = oracle, reached
    return best


def _agree(probe: Job, other: Oracle) -> bool:
    """Whether both have the same gradients, as behind a mere normalisation. A contest could then show nothing."""
    batch = rows.take(probe.batch, slice(4))
    point = probe.threat.sample(batch.key, batch.origin)
    pair = (replace(one, rescues=()).evaluate(batch, point, hinge, gradient=True) for one in (probe.oracle, other))
    return bool((turn(*(seen.gradient for seen in pair)) < 0.003).all())
