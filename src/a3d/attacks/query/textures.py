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
from a3d.core.rows import wide
from a3d.core.threat import unit


class Palette(NamedTuple):
    """The kinds of paint for one size of image.

    Each period has a grey grating, and then a coloured one, whose channels have phases of their own. The last three
    kinds are one colour, the opposite of what is there, and what the surrogates advise.
    """

    waves: Tensor
    """Per kind and direction, the radians per pixel down and across."""
    coloured: Tensor
    likeness: Tensor
    """How much a result for one kind says about each other."""
    odds: Tensor
    """How likely each kind is before any result."""
    opening: list[int]
    """The kinds that are first tried on the whole image: fine grey gratings and coarse coloured ones, in turn."""
    flip: int
    advised: int


@cache
def palette(side: int, surrogates: bool, device: torch.device) -> Palette:
    bands = max(1, 1 + int(math.log(side / 6, 1.5)))  # Periods from 2 pixels to a third of the image.
    kinds, angles = torch.arange(2 * bands + 3), torch.arange(4) * math.pi / 4
    grating, (flip, advised) = kinds < 2 * bands, kinds[-2:].tolist()
    waves = (grating * math.pi / 1.5 ** (kinds // 2))[:, None, None] * torch.stack([angles.sin(), angles.cos()], 1)
    waves[:2] = (waves[:2] / math.pi).round() * math.pi  # The finest diagonal is a chessboard.
    beside = ((kinds[:, None] - kinds).abs() == 2) & grating & grating[:, None]
    odds = torch.tensor([1] * 2 * bands + [2, 1.5, surrogates])
    pairs = zip(range(0, 2 * bands, 2), range(2 * bands - 3, 0, -2), strict=False)
    opening = [advised] * 3 * surrogates + ([kind for pair in pairs for kind in pair][:6] or [0])
    tensors = waves, (kinds % 2 == 1) | ~grating, (kinds[:, None] == kinds) + 0.4 * beside, odds
    return Palette._make([*(tensor.to(device) for tensor in tensors), opening, flip, advised])


class _Best(NamedTuple):
    field: Tensor
    """The perturbation, scaled to a mean square of 1."""
    loss: Tensor
    logits: Tensor


class _State(NamedTuple):
    best: _Best
    field: Tensor
    kind: Tensor
    gains: Tensor
    """Per kind of paint, the recent gains in loss for a window of unit size."""
    tries: Tensor
    lowest: Tensor
    """The lowest loss of the opening, against which its other losses count as gains."""


@dataclass(frozen=True)
class Textures(Rule):
    """Random search that keeps what raises the loss, with windows that shrink, and a bandit that chooses the paint."""

    gradients: ClassVar[bool] = False

    surrogates: tuple[Oracle, ...] = ()
    fresh: bool = True
    """False if it goes on from another attack's point, which it then queries first in place of the opening."""

    def begin(self, batch: Batch, start: Tensor) -> tuple[Tensor, _State]:
        field, zeros = (start - batch.origin) / self._scale(start), start.new_zeros(len(start))
        record = start.new_zeros(len(start), len(self._palette(start).odds))
        state = _State(_Best(field, zeros, record[:, :0]), field, zeros.long(), record, record, zeros + torch.inf)
        return self._propose(0, batch, state) if self.fresh else (start, state)

    def step(self, number: int, batch: Batch, state: _State, seen: Seen) -> tuple[Tensor, _State]:
        paints, tried = (
            self._palette(batch.origin),
            _Best(state.field, seen.loss.nan_to_num(-1e9, 1e9, -1e9), seen.logits),
        )
        best, lowest, weights = state.best if number else tried, state.lowest, paints.likeness[state.kind]
        gain = (tried.loss - best.loss).clamp_(min=0)
        if number < len(paints.opening):
            lowest, weights = lowest.minimum(tried.loss), weights / 2
            shift = (state.lowest - lowest).nan_to_num_(0, 0)[:, None] * state.tries
            gains, tries = (
                (state.gains + shift).addcmul_(weights, (tried.loss - lowest)[:, None]),
                state.tries + weights,
            )
        else:
            worth = 2 / math.sqrt(_area(number - len(paints.opening)))
            gains = (state.gains * 0.98).addcmul_(weights, gain[:, None], value=worth)
            tries = weights.add_(state.tries, alpha=0.98)
        if len(better := gain.nonzero()[:, 0]):
            rows.put(best, better, rows.take(tried, better))
        return self._propose(number + 1, batch, _State(best, state.field, state.kind, gains, tries, lowest))

    def _palette(self, images: Tensor) -> Palette:
        paints = palette(min(images.shape[2:]), bool(self.surrogates), images.device)
        return paints if self.fresh else paints._replace(opening=[])

    def _scale(self, images: Tensor) -> float:
        return self.threat.eps / (1 if self.threat.norm == "linf" else math.sqrt(images.shape[1:].numel()))

    def _propose(self, number: int, batch: Batch, state: _State) -> tuple[Tensor, _State]:
        paints, old, (channels, height, width) = self._palette(batch.origin), state.best.field, batch.origin.shape[1:]
        draws, later = seeding.uniform(batch.key + number, (4 + channels,)), number - len(paints.opening)
        if later < 0:
            kind = torch.full_like(state.kind, paints.opening[number])
        else:
            kind = _chosen(state.gains, state.tries, paints.odds, draws[:, :1])
        field = _gratings(paints, kind, draws[:, 3:], height, width)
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
            inside = _window(draws[:, 1:3], _area(later), height, width)
            change = field.sub_(old).mul_(inside)
            flipped = (kind == paints.flip) | ~change.flatten(1).any(1)  # No query is spent on the same image.
            field = torch.where(wide(flipped), old * (-2 * inside), change).add_(old)
        if self.threat.norm == "l2":
            field = unit(field).mul_(math.sqrt(channels * height * width))
        return batch.origin.add(field, alpha=self._scale(old)), state._replace(field=field, kind=kind)


def _area(number: int) -> float:
    """The share of the image that a window covers."""
    return 0.35 / (1 + number / 10)


def _chosen(gains: Tensor, tries: Tensor, odds: Tensor, draw: Tensor) -> Tensor:
    """A kind for each row, the likelier the higher its mean gain. Each starts with one try of average gain."""
    average = (gains.sum(1, keepdim=True) + 1e-12) / (tries.sum(1, keepdim=True) + 1e-12)
    bounds = (gains / average).add_(1).div_(tries + 1).pow_(4).mul_(odds).cumsum_(1)
    return (bounds < draw * bounds[:, -1:]).sum(1)


def _gratings(paints: Palette, kind: Tensor, draws: Tensor, height: int, width: int) -> Tensor:
    wave = paints.waves[kind, (draws[:, 0] * 4).long()][..., None, None, None]
    phase = torch.where(paints.coloured[kind, None], draws[:, 1:], draws[:, 1:2])[..., None, None] * (2 * math.pi)
    pixels = torch.arange(max(height, width), device=kind.device)
    return phase.addcmul(wave[:, 0], pixels[:height, None]).addcmul(wave[:, 1], pixels[:width]).sin_()


def _window(draws: Tensor, area: float, height: int, width: int) -> Tensor:
    """A mask with the image's proportions. Its centre is uniform, and it is then pushed inside."""
    masks = []
    for draw, side in zip(draws.T, (height, width), strict=True):
        extent = max(round(math.sqrt(area) * side), 1)
        first = (draw * side - extent / 2).round_().clamp_(0, side - extent)
        offsets = torch.arange(side, device=draws.device) - first[:, None]
        masks.append(((offsets >= 0) & (offsets < extent)).to(draws.dtype))
    return masks[0][:, None, :, None] * masks[1][:, None, None]
