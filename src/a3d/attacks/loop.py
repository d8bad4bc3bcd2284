"""The one attack loop. It evaluates, counts, records and retires; a `Rule` only names the next point."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Oracle, Seen, charge
from a3d.attacks.goal import Batch, Found
from a3d.attacks.losses import Loss
from a3d.core import rows
from a3d.core.threat import Threat


class Keep(Enum):
    FIRST = auto()
    """Stop at a row's first success; failing that, keep its highest loss. For evaluation."""
    STRONGEST = auto()
    """Take every step and keep the highest loss. For training, and for random models."""
    LAST = auto()
    """Take every step and keep the last point, unseen. For training with a plain attack."""
    SMALLEST = auto()
    """Take every step and keep the success nearest to the image, however far. For minimum-norm attacks."""


@dataclass(frozen=True)
class Rule:
    """How an attack moves. Its state is rows, and it never sees the model."""

    threat: Threat
    steps: int

    gradients: ClassVar[bool] = True
    """False for a query attack: every evaluation is then one query."""

    def init(self, batch: Batch, start: Tensor) -> Any:
        return ()

    def begin(self, batch: Batch, start: Tensor) -> tuple[Tensor, Any]:
        """The first point and state."""
        return start, self.init(batch, start)

    def step(self, number: int, batch: Batch, state: Any, seen: Seen) -> tuple[Tensor, Any]:
        """The next point and state, given the evaluation of the last point."""
        raise NotImplementedError

    def bounded(self, number: int) -> bool:
        """False if this step's point may lie outside the ball."""
        return True

    def needs_gradient(self, number: int) -> bool:
        return self.gradients and number < self.steps

    def lens(self, number: int, oracle: Oracle) -> Oracle:
        """The oracle to evaluate this step's point with."""
        return oracle


class _Live(NamedTuple):
    position: Tensor
    batch: Batch
    point: Tensor
    state: Any


def drive(oracle: Oracle, batch: Batch, start: Tensor, rule: Rule, loss: Loss, keep: Keep = Keep.FIRST) -> Found:
    """Evaluate `start` and then up to `rule.steps` more points for every row."""
    found = Found.nothing(batch)
    if not len(start):
        return found
    if oracle.random and keep is Keep.FIRST:
        keep = Keep.STRONGEST  # A lucky draw is no reason to stop.
    live = _Live(torch.arange(len(start), device=start.device), batch, *rule.begin(batch, start))
    first, (found, live) = oracle.tape.enter(batch.key, (found, live))
    for number in range(first, rule.steps + 1):
        if not len(live.position):
            break
        if fence := live.batch.fence:
            live = live._replace(point=fence.threat.project(live.point, fence.centre))
        shown = live.point if rule.gradients else live.point.nan_to_num().clamp_(0, 1)  # A query is a valid image.
        shown = rule.threat.snap(shown, live.batch.origin, bounded=rule.bounded(number))
        shown = fence.threat.snap(shown, fence.centre) if fence else shown
        if keep is Keep.LAST and number == rule.steps:
            return found._replace(point=shown)
        seen = rule.lens(number, oracle).evaluate(live.batch, shown, loss, gradient=rule.needs_gradient(number))
        if keep is not Keep.LAST:
            broken = _record(found, live, seen, rule.threat, oracle, keep, bounded=rule.bounded(number))
        if not rule.gradients:
            charge(oracle.bill.queries, live.batch.line, oracle.draws)
        if number == rule.steps:
            live = rows.take(live, live.position[:0])
        else:
            point, state = rule.step(number, live.batch, live.state, seen._replace(point=live.point))
            live = live._replace(point=point, state=state)
            if keep is Keep.FIRST and broken.any():  # One success retires every row of its image.
                live = rows.take(live, ~torch.isin(live.batch.line, live.batch.line[broken]))
        oracle.tape.mark(number + 1, (found, live))
    if not rule.gradients:
        oracle.bill.query_breaks[batch.line[found.broken]] = 1
    return rows.apply(Tensor.clone, found)  # The tape may hold the original.


def _record(
    found: Found, live: _Live, seen: Seen, threat: Threat, oracle: Oracle, keep: Keep, *, bounded: bool
) -> Tensor:
    """Keep the points that beat what is held. Returns which rows have succeeded."""
    broken, merit = seen.margin > oracle.tolerance, seen.loss
    if keep is Keep.SMALLEST:
        distance = threat.distance(seen.point, live.batch.origin)
        merit, broken = torch.where(broken, -distance, -torch.inf), broken & threat.within(distance)
    elif not bounded:
        inside = threat.within(threat.distance(seen.point, live.batch.origin))
        merit, broken = torch.where(inside, merit, -torch.inf), broken & inside
    best, held = found.merit.index_select(0, live.position), found.margin.index_select(0, live.position)
    better = merit > best
    if oracle.sealed and bounded:
        oracle.bill.blanks.index_add_(0, live.batch.line, (merit == best).long())
    if keep is Keep.FIRST and (narrow := seen.margin.maximum(held) > 0).any():
        # A success too narrow to stop at still outranks any loss: the verifier may well accept it.
        better = torch.where(narrow & (merit > -torch.inf), seen.margin > held, better)
    if len(chosen := better.nonzero().squeeze(1)):
        sure = broken if not oracle.random else torch.zeros_like(broken)
        rows.put(
            found, live.position.index_select(0, chosen), rows.take(Found(seen.point, merit, seen.margin, sure), chosen)
        )
    return broken
