"""Exact small problems over a norm ball cut by the box [0, 1]. Everything is NCHW and solved per image."""

import torch
from torch import Tensor

from a3d.core.rows import wide

TINY = 1e-30
PIXELS = (1, 2, 3)


def room(direction: Tensor, point: Tensor) -> Tensor:
    """How far each pixel of `point` can move along the sign of `direction` before it leaves the box."""
    return direction.sign().clamp_(min=0).sub_(point).abs_()


def level(slopes: Tensor, caps: Tensor, total: Tensor | float, limit: float = 1e18) -> Tensor:
    """The t in [0, limit] at which sum(min(t * slopes, caps)) reaches `total`, for non-negative inputs.

    The sum is concave and piecewise linear in t, so Newton's method climbs to the root in a few steps without
    passing it, and nothing needs sorting.
    """
    t = (total / slopes.sum(PIXELS).clamp(min=TINY)).clamp(max=limit)
    for _ in range(50):
        filled = (slopes * wide(t)).clamp_(max=caps)
        missing = total - filled.sum(PIXELS)
        unsettled = (missing > 2e-6 * total) & (t < limit)
        if not unsettled.any():
            break
        slope = torch.lt(filled, caps, out=filled).mul_(slopes).sum(PIXELS)
        t = torch.where(unsettled, (t + missing / slope).clamp(max=limit), t)
    return t


def stretch(direction: Tensor, origin: Tensor, radius: Tensor | float, limit: float = 1e9) -> Tensor:
    """clip(origin + t * direction) for the largest t <= limit that stays within an L2 `radius` of `origin`."""
    factor = level(direction.square(), room(direction, origin).square_(), radius**2, limit**2).sqrt()
    return origin.addcmul(direction, wide(factor)).clamp_(0, 1)


def greedy(priority: Tensor, amounts: Tensor, total: Tensor | float) -> Tensor:
    """The share in [0, 1] of each amount that is taken when `total` is filled in order of falling priority."""
    order = priority.flatten(1).argsort(1, descending=True)
    ranked = amounts.flatten(1).gather(1, order)
    left = torch.as_tensor(total, device=amounts.device).view(-1, 1) - (ranked.cumsum(1) - ranked)
    shares = (left / ranked.clamp(min=TINY)).clamp_(0, 1)
    return torch.empty_like(shares).scatter_(1, order, shares).view(amounts.shape)


def shrink(offset: Tensor, origin: Tensor, radius: Tensor | float) -> Tensor:
    """The Euclidean projection of origin + offset on the L1 ball within the box (Croce and Hein 2021).

    Every pixel's move is cut by the same amount, found by bisection.
    """
    size, cap = offset.abs(), room(offset, origin)

    def moves(cut: Tensor) -> Tensor:
        return (size - wide(cut)).clamp_(min=0).clamp_(max=cap)

    low = offset.new_zeros(len(offset))
    high = size.amax(PIXELS) * (moves(low).sum(PIXELS) > radius)
    for _ in range(24):
        middle = (low + high) / 2
        outside = moves(middle).sum(PIXELS) > radius
        low, high = torch.where(outside, middle, low), torch.where(outside, high, middle)
    return origin.addcmul(offset.sign(), moves(high)).clamp_(0, 1)


def to_plane(normal: Tensor, rise: Tensor, point: Tensor, norm: str) -> Tensor:
    """The shortest move d from `point`, inside the box, with normal . d = rise; or the move that comes closest."""
    sign = normal.sign().mul_(wide(rise.sign()))
    weights, cap, total = normal.abs(), sign.clamp(min=0).sub_(point).abs_(), rise.abs()
    if norm == "l1":
        return sign.mul_(cap).mul_(greedy(weights, weights * cap, total))
    if norm == "linf":
        return sign.mul_(cap.clamp_(max=wide(level(weights, weights * cap, total))))
    return sign.mul_(cap.clamp_(max=weights * wide(level(weights.square(), weights * cap, total))))
