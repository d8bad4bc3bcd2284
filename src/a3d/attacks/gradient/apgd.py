"""Auto-PGD: projected ascent that sets its own step size (Croce and Hein 2020; 2021 for L1)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Seen
from a3d.attacks.goal import Batch
from a3d.attacks.loop import Rule
from a3d.core import rows
from a3d.core.geometry import PIXELS
from a3d.core.rows import wide
from a3d.core.threat import unit


class _Best(NamedTuple):
    point: Tensor
    gradient: Tensor
    loss: Tensor

    @classmethod
    def at(cls, start: Tensor) -> "_Best":
        return cls(start.clone(), torch.zeros_like(start), start.new_full((len(start),), -torch.inf))

    def update(self, seen: Seen) -> None:
        better = (seen.loss > self.loss).nonzero()[:, 0]
        rows.put(self, better, rows.take(_Best(seen.point, seen.gradient, seen.loss), better))

    def resume(self, mask: Tensor, seen: Seen) -> tuple[Tensor, Tensor]:
        """The point and gradient to step from: the best ones where `mask` holds."""
        return rows.where(mask, (self.point, self.gradient), (seen.point, seen.gradient))


class _State(NamedTuple):
    best: _Best
    previous: Tensor
    size: Tensor
    last_loss: Tensor
    rises: Tensor
    best_at_check: Tensor
    halved: Tensor


@dataclass(frozen=True)
class Adaptive(Rule):
    """Under Linf and L2: halve the step and go back to the best point whenever progress stalls."""

    momentum: float = 0.25
    zero: float = 0.0
    """The reference compares the first step's loss with 0, not with the start's. This is that 0 on our scale."""

    @cached_property
    def checkpoints(self) -> dict[int, int]:
        """The steps after which progress is judged, each with the length of its window."""
        window, shrink, least = (max(int(share * self.steps), 1) for share in (0.22, 0.03, 0.06))
        windows, step = {}, window
        while step < self.steps:
            windows[step] = window
            window = max(window - shrink, least)
            step += window
        return windows

    def init(self, batch: Batch, start: Tensor) -> _State:
        zeros = start.new_zeros(len(start))
        return _State(_Best.at(start), start, zeros + 2 * self.threat.eps, zeros + self.zero, zeros, zeros, zeros == 0)

    def step(self, number: int, batch: Batch, state: _State, seen: Seen) -> tuple[Tensor, _State]:
        state.best.update(seen)
        point, gradient = seen.point, seen.gradient
        if number:
            state = state._replace(last_loss=seen.loss, rises=state.rises + (seen.loss > state.last_loss))
        if window := self.checkpoints.get(number):
            halve = (state.rises <= 0.75 * window) | (~state.halved & (state.best.loss <= state.best_at_check))
            point, gradient = state.best.resume(halve, seen)
            size, rises = torch.where(halve, state.size / 2, state.size), torch.zeros_like(state.rises)
            state = state._replace(size=size, rises=rises, best_at_check=state.best.loss.clone(), halved=halve)
        moved = self.threat.project(point.addcmul(self.threat.steepest(gradient), wide(state.size)), batch.origin)
        if number and self.momentum:
            mixed = (
                (moved - point).mul_(1 - self.momentum).add_(point).add_(point - state.previous, alpha=self.momentum)
            )
            moved = self.threat.project(mixed, batch.origin)
        return moved, state._replace(previous=point)


class _SparseState(NamedTuple):
    best: _Best
    size: Tensor
    changed: Tensor
    """How many pixels the best point had changed at the last checkpoint."""


@dataclass(frozen=True)
class Sparse(Rule):
    """Under L1: step on the steepest pixels only, about two thirds as many as the best point has changed."""

    def init(self, batch: Batch, start: Tensor) -> _SparseState:
        size = start.new_full((len(start),), self.threat.eps)
        return _SparseState(_Best.at(start), size, (start != batch.origin).sum(PIXELS))

    def step(self, number: int, batch: Batch, state: _SparseState, seen: Seen) -> tuple[Tensor, _SparseState]:
        state.best.update(seen)
        point, gradient, eps, pixels = seen.point, seen.gradient, self.threat.eps, seen.point[0].numel()
        if number and number % max(int(0.04 * self.steps), 1) == 0:
            changed = (state.best.point != batch.origin).sum(PIXELS)
            sparser = changed / state.changed < 0.95
            point, gradient = state.best.resume(sparser, seen)
            state = _SparseState(state.best, torch.where(sparser, eps, (state.size / 1.5).clamp(min=eps / 10)), changed)
        rank = pixels - 1 - ((1 - state.changed / pixels / 1.5) * pixels).clamp(0, pixels - 1).long()
        sizes = gradient.abs()
        threshold = sizes.flatten(1).topk(int(rank.max()) + 1).values.gather(1, rank[:, None])
        direction = unit(gradient.sign() * (sizes >= wide(threshold)), "l1")
        return self.threat.project(point.addcmul(direction, wide(state.size)), batch.origin), state
