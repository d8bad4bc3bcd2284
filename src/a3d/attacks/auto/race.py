"""A race of (image, rival class) pairs, in which only those that could still succeed get more passes.

A pair's merit is the rival's lead at the best point so far: above 0 is success. How much more a round could gain is
judged from the image's `Terrain`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.attack import Job
from a3d.attacks.auto.climb import Climb
from a3d.attacks.auto.terrain import Terrain, turn
from a3d.attacks.goal import Batch, Found, others, pick
from a3d.attacks.loop import Rule
from a3d.attacks.losses import Loss, hinge
from a3d.core import rows, seeding
from a3d.core.classifier import unmasked
from a3d.core.geometry import TINY
from a3d.core.rows import dot
from a3d.core.threat import Threat

HEAT = 9
"""Rivals that are raced together. Further heats follow for as long as one could succeed."""


class Round(NamedTuple):
    slack: tuple[float, float]
    """What it may gain at most; see `Terrain.hope`."""
    rule: Callable[[Threat], Rule]
    places: int = HEAT
    """The most pairs of one image."""
    roughness: float = 0.0
    """Smoother images skip it."""
    restart: bool = False
    draft: bool = False
    """Whether low precision will do."""


class _Pairs(NamedTuple):
    """Each image's pairs, side by side."""

    image: Tensor
    batch: Batch
    gap: Tensor
    point: Tensor
    merit: Tensor
    terrain: Terrain


def race(job: Job, rounds: Sequence[Round], found: Found) -> Terrain:
    """Attack the rows that `found` leaves standing, and record there what is gained. Returns what was seen of them."""
    terrain = Terrain(torch.zeros_like(found.merit), torch.zeros_like(found.merit))
    if not len(standing := job.open(found)):
        return terrain
    loss = _smooth_margin if job.batch.targeted else hinge
    ranked, gaps = _ranked(job.subset(standing))
    for first in range(0, ranked.shape[1], HEAT):
        heat = ranked[:, first : first + HEAT]
        pairs = _screened(job, standing, heat, loss)
        if not first:
            rows.put(terrain, standing, rows.take(pairs.terrain, slice(None, None, heat.shape[1])))
        gain = _run(job, pairs, heat.shape[1], rounds, loss, found)
        hopeful = ~found.broken[standing] & (gain[:, None] >= 0.75 * gaps[:, first + HEAT :]).any(1)
        standing, ranked, gaps = rows.take((standing, ranked, gaps), hopeful)
        if not len(standing):
            break
    return terrain


def _ranked(job: Job) -> tuple[Tensor, Tensor]:
    """Every class worth reaching, nearest first, and its gap. One that noise moves unusually far counts as nearer."""
    batch, oracle = job.batch, job.oracle
    if batch.targeted:
        return batch.label[:, None], batch.origin.new_zeros(len(batch.label), 1)
    clean = oracle.logits(batch, batch.origin)
    gaps = pick(clean, batch.label)[:, None] - others(clean, batch.label)
    if clean.shape[1] - 1 > HEAT:
        keys = (seeding.fold(batch.key, draw) for draw in range(4))
        moves = torch.stack([oracle.logits(batch, job.threat.sample(key, batch.origin)) - clean for key in keys])
        sway = (moves - moves.gather(2, batch.label[None, :, None].expand(4, -1, -1))).nan_to_num(0, 0, 0).norm(dim=0)
        usual = sway.gather(1, gaps.topk(HEAT, largest=False).indices).amax(1, keepdim=True)
        gaps = gaps / (sway / usual.clamp(min=TINY)).clamp(min=1)
    gaps, ranked = gaps.scatter(1, batch.label[:, None], -torch.inf).sort(1)
    return ranked[:, 1:], gaps[:, 1:]


def _screened(job: Job, standing: Tensor, heat: Tensor, loss: Loss) -> _Pairs:
    """Each pair at the best point of its tangent plane, with the merit that the plane promises.

    This costs two forward passes per image and one backward pass per pair. On a linear model it is the exact answer.
    """
    oracle, images, width = job.oracle.draft(), rows.take(job.batch, standing), heat.shape[1]

    def towards(column: int) -> Loss:
        return lambda logits, part: loss(logits, part._replace(rival=part.rival[:, column]))  # type: ignore[index]

    logits, slopes = oracle.differentiate(images._replace(rival=heat), images.origin, [*map(towards, range(width))])
    image = standing.repeat_interleave(width)
    batch, slope = rows.take(job.batch, image).against(heat.flatten()), torch.stack(slopes, 1).flatten(0, 1)
    gap = -loss(logits.repeat_interleave(width, 0), batch)
    point = job.threat.extreme(slope, batch.origin)
    reach = dot(slope, point - batch.origin).view(-1, width)
    far = oracle.evaluate(images.against(heat[:, 0]), point[::width], loss, gradient=True)
    terrain = Terrain.of(turn(slopes[0], far.gradient), reach[:, 0].maximum(reach.mean(1)), oracle.survey)
    if oracle.saturating:  # No gap is then wide enough to rule success out.
        terrain = Terrain(terrain.roughness.clamp(min=1), terrain.reach.maximum(4 * gap[::width]))
    terrain = rows.apply(lambda values: values.repeat_interleave(width), terrain)
    return _Pairs(image, batch, gap, point, reach.flatten() - gap, terrain)


def _run(job: Job, pairs: _Pairs, width: int, rounds: Sequence[Round], loss: Loss, found: Found) -> Tensor:
    """Race `width` pairs per image. Returns the most score that each image's pairs gained."""
    promised = torch.ones_like(pairs.merit, dtype=torch.bool)
    for number, round in enumerate(rounds):
        place = pairs.merit.view(-1, width).argsort(dim=1, descending=True, stable=True).argsort(1).flatten()
        entered = (pairs.merit + pairs.terrain.hope(*round.slack) >= 0) & (pairs.terrain.roughness >= round.roughness)
        if not len(chosen := (entered & (place < round.places) & ~found.broken[pairs.image]).nonzero()[:, 0]):
            continue
        live = rows.take(pairs, chosen)
        part = replace(job, batch=live.batch.salted(number), start=None)
        rule = round.rule(job.threat)
        if round.restart and isinstance(rule, Climb) and not job.oracle.survey.softens:
            rule = rule.by_noise()
        start = part.begin(random=True) if round.restart else live.point
        result = (part.draft if round.draft else part.drive)(start, rule, loss)
        found.absorb(live.image, result)
        better = (result.merit > live.merit) | promised[chosen]  # The plane's promise gives way to a measurement.
        promised[chosen] = False
        rows.put((pairs.point, pairs.merit), chosen[better], rows.take((result.point, result.merit), better))
        pairs.terrain.reach[chosen] = live.terrain.reach.maximum(result.merit + live.gap)
    return (pairs.merit + pairs.gap).nan_to_num(0).view(-1, width).amax(1)


def _smooth_margin(logits: Tensor, batch: Batch) -> Tensor:
    """The target's lead over a soft maximum of the rest: a hard one would zigzag between the classes that tie."""
    warmth = 0.02 * unmasked(logits.detach()).std(1).clamp(min=TINY)
    return pick(logits, batch.label) - (others(logits, batch.label) / warmth[:, None]).logsumexp(1) * warmth
