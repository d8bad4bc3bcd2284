"""A race of (image, rival class) pairs, in which only those that come close to success get more passes.

A pair's closure is the share of the clean image's score gap that its best point has closed: 1 is success.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.attack import Job
from a3d.attacks.auto.climb import Climb
from a3d.attacks.goal import Batch, Found, others, pick
from a3d.attacks.losses import Loss, hinge
from a3d.core import rows, seeding
from a3d.core.geometry import TINY
from a3d.core.rows import dot

HEAT = 9
"""Rivals that are raced together. Further heats follow for as long as one could succeed."""


class Round(NamedTuple):
    entry: float
    """The closure that a pair needs to take part."""
    steps: int
    places: int = HEAT
    """The most pairs of one image."""
    size: float = 2.0
    softness: float = 0.0
    noise: float = 0.0
    momentum: float = 0.0
    restart: bool = False
    draft: bool = False
    """Whether low precision will do."""


class _Pairs(NamedTuple):
    image: Tensor
    batch: Batch
    gap: Tensor
    point: Tensor
    closure: Tensor


def race(job: Job, rounds: Sequence[Round], found: Found) -> None:
    """Attack the rows that `found` leaves standing, and record there what is gained."""
    if not len(standing := (~found.broken).nonzero()[:, 0]):
        return
    if job.batch.targeted:
        batch = rows.take(job.batch, standing)
        gap = -batch.margin(job.oracle.logits(batch, batch.origin))
        pairs = _Pairs(standing, batch, gap.clamp(min=TINY), found.point[standing], torch.ones_like(gap))
        _run(job, pairs, 1, rounds, _smooth_margin, found)
        return
    ranked, gaps = _ranked(job.subset(standing))
    for first in range(0, ranked.shape[1], HEAT):
        heat = ranked[:, first : first + HEAT]
        gain = _run(job, _screened(job, standing, heat), heat.shape[1], rounds, hinge, found)
        hopeful = ~found.broken[standing] & (gain[:, None] >= 0.75 * gaps[:, first + HEAT :]).any(1)
        standing, ranked, gaps = rows.take((standing, ranked, gaps), hopeful)
        if not len(standing):
            break


def _ranked(job: Job) -> tuple[Tensor, Tensor]:
    """Every wrong class, nearest first, and its gap. A class that noise moves unusually far counts as nearer."""
    batch, oracle = job.batch, job.oracle
    clean = oracle.logits(batch, batch.origin)
    gaps = pick(clean, batch.label)[:, None] - others(clean, batch.label)
    if clean.shape[1] - 1 > HEAT:
        keys = (seeding.fold(batch.key, draw) for draw in range(4))
        moves = torch.stack([oracle.logits(batch, job.threat.sample(key, batch.origin)) - clean for key in keys])
        sway = (moves - moves.gather(2, batch.label[None, :, None].expand(4, -1, -1))).nan_to_num(0, 0, 0).norm(dim=0)
        usual = sway.gather(1, gaps.topk(HEAT, largest=False).indices).amax(1, keepdim=True)
        gaps = gaps / (sway / usual.clamp(min=TINY)).clamp(min=1)
    gaps, ranked = gaps.sort(1)
    return ranked[:, :-1], gaps[:, :-1]


def _screened(job: Job, standing: Tensor, heat: Tensor) -> _Pairs:
    """Each pair at the best point of its tangent plane, with the closure that the plane promises.

    This costs one forward pass per image and one backward pass per pair. On a linear model it is the exact answer.
    """
    batch = rows.take(job.batch, standing)._replace(rival=heat)
    losses = [_towards(column) for column in range(heat.shape[1])]
    logits, slopes = job.oracle.draft().differentiate(batch, batch.origin, losses)
    image = standing.repeat_interleave(heat.shape[1])
    batch, slope = rows.take(job.batch, image).against(heat.flatten()), torch.stack(slopes, 1).flatten(0, 1)
    gap = (pick(logits, job.batch.label[standing])[:, None] - logits.gather(1, heat)).flatten().clamp(TINY, 1 / TINY)
    point = job.threat.extreme(slope, batch.origin)
    return _Pairs(image, batch, gap, point, dot(slope, point - batch.origin) / gap)


def _towards(column: int) -> Loss:
    return lambda logits, batch: hinge(logits, batch._replace(rival=batch.rival[:, column]))  # type: ignore[index]


def _run(job: Job, pairs: _Pairs, width: int, rounds: Sequence[Round], loss: Loss, found: Found) -> Tensor:
    """Race `width` pairs per image. Returns the most score that each image's pairs gained."""
    for number, round in enumerate(rounds):
        place = pairs.closure.view(-1, width).argsort(dim=1, descending=True, stable=True).argsort(1).flatten()
        entered = ((pairs.closure >= round.entry) & (place < round.places)) | ((place == 0) & (number == 0))
        if not len(chosen := (entered & ~found.broken[pairs.image]).nonzero()[:, 0]):
            continue
        live = rows.take(pairs, chosen)
        oracle = job.oracle.draft() if round.draft else job.oracle
        part = replace(job, oracle=oracle, batch=live.batch.salted(number), start=None)
        rule = Climb(job.threat, round.steps, round.size, round.softness, round.noise, round.momentum)
        result = part.drive(part.begin(random=True) if round.restart else live.point, rule, loss)
        if oracle is not job.oracle:  # What may be rounding must not outrank a true success, however narrow.
            result = result._replace(margin=result.margin - oracle.tolerance)
        found.absorb(live.image, result)
        closure = 1 + result.merit / live.gap
        better = (closure > live.closure) | (number == 0)
        rows.put((pairs.point, pairs.closure), chosen[better], rows.take((result.point, closure), better))
    return (pairs.closure * pairs.gap).view(-1, width).amax(1)


def _smooth_margin(logits: Tensor, batch: Batch) -> Tensor:
    """The target's lead over a soft maximum of the rest: a hard one would zigzag between the classes that tie."""
    warmth = 0.03 * logits.detach().nan_to_num(neginf=0).std(1).clamp(min=TINY)
    return pick(logits, batch.label) - (others(logits, batch.label) / warmth[:, None]).logsumexp(1) * warmth
