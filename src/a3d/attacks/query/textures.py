"""The search of `auto-query`: paint windows with gratings, and learn for each image which kind raises the loss."""

import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Oracle, Seen
from a3d.attacks.goal import Batch, rivals
from a3d.attacks.loop import Rule
from a3d.attacks.query.transfer import transferred
from a3d.core import rows, seeding
from a3d.core.threat import length, unit

MEMORY = 0.98
"""What is left of a result after one more query."""
AHEAD = 32
"""Queries whose random choices are made together, which is faster."""


class Palette(NamedTuple):
    """The kinds of paint for one size of image.

    Each period has a grey grating, and then a coloured one, whose channels have phases of their own. The last three
    kinds are one colour, the opposite of what is there, and what the surrogates advise.
    """

    waves: Tensor
    """Per kind and each of four directions: 1 if coloured, then the angle at each row, then at each column."""
    likeness: Tensor
    """How much a result for one kind says about each other."""
    odds: Tensor
    """How likely each kind is before any result."""
    opening: list[int]
    """The kinds that are first tried on the whole image: fine grey gratings and coarse coloured ones, in turn."""
    flip: int
    advised: int


@cache
def palette(height: int, width: int, surrogates: bool, device: torch.device) -> Palette:
    bands = max(1, 1 + int(math.log(min(height, width) / 6, 1.5)))  # Periods from 2 pixels to a third of the image.
    kinds, angles = torch.arange(2 * bands + 3), torch.arange(4) * math.pi / 4
    grating, (flip, advised) = kinds < 2 * bands, kinds[-2:].tolist()
    waves = (grating * math.pi / 1.5 ** (kinds // 2))[:, None, None] * torch.stack([angles.sin(), angles.cos()], 1)
    waves[:2] = (waves[:2] / math.pi).round() * math.pi  # The finest diagonal is a chessboard.
    coloured = ((kinds % 2 == 1) | ~grating)[:, None, None].expand(-1, 4, 1)
    waves = torch.cat([coloured, waves[..., :1] * torch.arange(height), waves[..., 1:] * torch.arange(width)], 2)
    beside = ((kinds[:, None] - kinds).abs() == 2) & grating & grating[:, None]
    odds = torch.tensor([1] * 2 * bands + [2, 1.5, surrogates])
    pairs = zip(range(0, 2 * bands, 2), range(2 * bands - 3, 0, -2), strict=False)
    opening = [advised] * 3 * surrogates + ([kind for pair in pairs for kind in pair][:6] or [0])
    tensors = waves.flatten(0, 1)[:, None, None], (kinds[:, None] == kinds) + 0.4 * beside, odds
    return Palette._make([*(tensor.to(device) for tensor in tensors), opening, flip, advised])


class _Plan(NamedTuple):
    """The random choices for `AHEAD` queries, along axis 1."""

    choice: Tensor
    direction: Tensor
    grey: Tensor
    """The phase of a grey grating."""
    phases: Tensor
    down: Tensor
    across: Tensor
    """With `down`, the window's mask."""


class _Best(NamedTuple):
    field: Tensor
    """The perturbation, scaled to a mean square of 1."""
    loss: Tensor
    logits: Tensor


class _Tally(NamedTuple):
    """Per kind of paint, the recent gains in loss and the recent tries."""

    gains: Tensor
    tries: Tensor
    lowest: Tensor
    """The lowest loss of the opening, over which its other losses count as gains."""

    def opened(self, weights: Tensor, loss: Tensor) -> "_Tally":
        lowest = self.lowest.minimum(loss)
        gains = self.gains.addcmul(self.tries, (self.lowest - lowest).nan_to_num_(0, 0)[:, None])
        return _Tally(gains.addcmul_(weights, (loss - lowest)[:, None]), self.tries + weights, lowest)

    def updated(self, weights: Tensor, gain: Tensor, worth: float) -> "_Tally":
        gains = (self.gains * MEMORY).addcmul_(weights, gain.unsqueeze(1), value=worth)
        return _Tally(gains, weights.add(self.tries, alpha=MEMORY), self.lowest)

    def choose(self, odds: Tensor, draw: Tensor) -> Tensor:
        """A kind for each row, the likelier the higher its mean gain. Each starts with one try of average gain."""
        average = self.gains.sum(1, keepdim=True).div_(self.tries.sum(1, keepdim=True))
        means = (self.gains / average).nan_to_num_(0).add_(1).div_(self.tries + 1)
        bounds = means.square_().square_().mul_(odds).cumsum_(1)
        return (bounds < draw * bounds[:, -1:]).sum(1)


class _State(NamedTuple):
    best: _Best
    tally: _Tally
    field: Tensor
    """With `kind`, what was last proposed."""
    kind: Tensor
    plans: _Plan


@dataclass(frozen=True)
class Textures(Rule):
    """Random search that keeps what raises the loss, with windows that shrink, and a bandit that chooses the paint."""

    gradients: ClassVar[bool] = False

    surrogates: tuple[Oracle, ...] = ()
    fresh: bool = True
    """False if it goes on from another attack's point, which it then queries first in place of the opening."""

    def begin(self, batch: Batch, start: Tensor) -> tuple[Tensor, _State]:
        paints, zeros = self._palette(start), start.new_zeros(len(start))
        field, record = (start - batch.origin) / self._scale(start), start.new_zeros(len(start), len(paints.odds))
        best, tally = _Best(field, zeros, record[:, :0]), _Tally(record, record, zeros + torch.inf)
        state = _State(best, tally, field, zeros.long(), _planned(batch.key, 0, len(paints.opening), start.shape[1:]))
        return self._propose(0, batch, state) if self.fresh else (start, state)

    def step(self, number: int, batch: Batch, state: _State, seen: Seen) -> tuple[Tensor, _State]:
        paints, loss = self._palette(batch.origin), seen.loss.nan_to_num(-1e9, 1e9, -1e9)
        tried, weights = _Best(state.field, loss, seen.logits), paints.likeness.index_select(0, state.kind)
        best, later = state.best if number else tried, number - len(paints.opening)
        gain = (loss - best.loss).clamp_(min=0)
        if later < 0:
            tally = state.tally.opened(weights / 2, loss)
        else:
            tally = state.tally.updated(weights, gain, 2 / math.sqrt(_area(later)))
        if len(better := gain.nonzero().squeeze(1)):
            rows.put(best, better, rows.take(tried, better))
        return self._propose(number + 1, batch, state._replace(best=best, tally=tally))

    def _palette(self, images: Tensor) -> Palette:
        paints = palette(*images.shape[2:], bool(self.surrogates), images.device)
        return paints if self.fresh else paints._replace(opening=[])

    def _scale(self, images: Tensor) -> float:
        return self.threat.eps / (1 if self.threat.norm == "linf" else math.sqrt(images.shape[1:].numel()))

    def _propose(self, number: int, batch: Batch, state: _State) -> tuple[Tensor, _State]:
        paints, old, shape = self._palette(batch.origin), state.best.field, batch.origin.shape[1:]
        if number and number % AHEAD == 0:
            state = state._replace(plans=_planned(batch.key, number, len(paints.opening), shape))
        plan, later = _Plan._make(part.select(1, number % AHEAD) for part in state.plans), number - len(paints.opening)
        if later < 0:
            kind = torch.full_like(state.kind, paints.opening[number])
        else:
            kind = state.tally.choose(paints.odds, plan.choice)
        field = _gratings(paints, kind, plan)
        if self.threat.norm == "linf":
            field.sign_()
        elif later >= 0:
            field.mul_(2.5).add_(old)
        if self.surrogates and len(advised := (kind == paints.advised).nonzero()[:, 0]):
            part, start, replies = rows.take((batch, old, state.best.logits), advised)
            start = self.threat.project(part.origin.add(start, alpha=self._scale(old)), part.origin)
            if later >= 0 and not part.targeted:
                part = part._replace(rival=rivals(replies, part.label, 1)[:, 0])
            point = transferred(self.surrogates, self.threat, part, start, 10 if later < 0 else 1, number)
            field[advised] = (point - part.origin) / self._scale(old)
        if later >= 0:
            inside = plan.down * plan.across
            change = field.sub_(old).mul_(inside)
            # Paint that would change nothing flips too.
            if len(flipped := ((kind == paints.flip) | (length(change) == 0)).nonzero().squeeze(1)):
                change.index_copy_(0, flipped, torch.mul(*rows.take((old, inside), flipped)).mul_(-2))
            field = change.add_(old)
        if self.threat.norm == "l2":
            field = unit(field).mul_(math.sqrt(shape.numel()))
        return batch.origin.add(field, alpha=self._scale(old)), state._replace(field=field, kind=kind)


def _area(number: int) -> float:
    """The share of the image that a window covers."""
    return 0.35 / (1 + number / 10)


def _gratings(paints: Palette, kind: Tensor, plan: _Plan) -> Tensor:
    waves = paints.waves.index_select(0, plan.direction.add(kind, alpha=4))
    coloured, down, across = waves.split_with_sizes([1, plan.down.shape[2], plan.across.shape[3]], 3)
    return (plan.grey.lerp(plan.phases, coloured) + down.mT + across).sin_()


def _planned(key: Tensor, first: int, opening: int, shape: torch.Size) -> _Plan:
    """A window has the image's proportions. Its centre is uniform, and it is then pushed inside."""
    keys = key[:, None] + torch.arange(first, first + AHEAD, device=key.device)
    draws, masks = seeding.uniform(keys.flatten(), (4 + shape[0],)).view(len(key), AHEAD, -1), []
    widths = [math.sqrt(_area(max(first + ahead - opening, 0))) for ahead in range(AHEAD)]
    for draw, side in zip(draws.split(1, 2)[1:3], shape[1:], strict=True):
        extent = draws.new_tensor([[max(round(width * side), 1)] for width in widths])
        edge = (draw * side - extent / 2).round_().clamp_(min=0).minimum(side - extent)
        offsets = torch.arange(side, device=key.device) - edge
        masks.append(((offsets >= 0) & (offsets < extent)).to(draws.dtype))
    phases = draws[..., 4:, None, None] * (2 * math.pi)
    return _Plan(
        draws[..., :1],
        (draws[..., 3] * 4).long(),
        phases[:, :, :1],
        phases,
        masks[0][:, :, None, :, None],
        masks[1][:, :, None, None],
    )
