"""What the attacker may do: a norm ball around each image, inside the box [0, 1]."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from a3d.core import geometry, seeding
from a3d.core.errors import InputError
from a3d.core.geometry import PIXELS, TINY
from a3d.core.rows import wide

_ORDER = {"linf": math.inf, "l2": 2, "l1": 1}
_DUAL = {"linf": "l1", "l2": "l2", "l1": "linf"}


def length(offset: Tensor, norm: str = "l2") -> Tensor:
    """The norm of each NCHW row."""
    if norm == "l2":
        return torch.linalg.vector_norm(offset, dim=PIXELS)
    return offset.abs().amax(PIXELS) if norm == "linf" else offset.abs().sum(PIXELS)


def unit(offset: Tensor, norm: str = "l2") -> Tensor:
    """Each row scaled to norm 1. Zero stays zero."""
    return offset / wide(length(offset, norm).clamp(min=TINY))


@dataclass(frozen=True)
class Threat:
    """The set of allowed images. With `bits=8`, only multiples of 1/255 are allowed."""

    norm: str
    eps: float
    bits: int | None = None

    def __str__(self) -> str:
        levels = self.eps * 255
        in_levels = abs(levels - round(levels)) < 1e-6 and round(levels) % 51  # 51/255 is better known as 0.2.
        radius = f"{levels:.0f}/255" if in_levels else f"{self.eps:.4g}"
        return f"{self.norm.capitalize()} {radius}" + (f", {self.bits}-bit" if self.bits else "")

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuse a ball that holds every image of this shape."""
        widest = math.prod(shape) ** (1 / _ORDER[self.norm])
        if self.eps >= widest:
            raise InputError(
                f"An {self.norm} eps of {self.eps:g} allows any image at all, because pixels lie in [0, 1]. "
                f"If you meant pixel levels, write {self.eps:g}/255."
            )

    def scaled(self, factor: float) -> "Threat":
        return replace(self, eps=self.eps * factor)

    def distance(self, point: Tensor, origin: Tensor) -> Tensor:
        return length(point - origin, self.norm)

    def dual(self, gradient: Tensor) -> Tensor:
        """How much a unit step can raise a linear function with this gradient."""
        return length(gradient, _DUAL[self.norm])

    def within(self, distance: Tensor) -> Tensor:
        """Whether a distance is at most eps, allowing for float32's rounding of the pixels and nothing more."""
        return distance <= self.eps * (1 + 1e-5 * (self.norm != "linf")) + 2e-7

    def on_grid(self, images: Tensor) -> Tensor:
        """Whether each image has only the allowed levels."""
        return length(self.snap(images, images, bounded=False) - images, "linf") <= 1e-6

    def project(self, point: Tensor, origin: Tensor, radius: Tensor | None = None) -> Tensor:
        """Bring `point` into the ball (of `radius` per row, if given) and the box.

        Under L2 this is the customary shrink-then-clip; `nearest` is the exact projection.
        """
        if self.norm == "linf":
            reach: Any = self.eps if radius is None else wide(radius)
            return (point - origin).clamp_(-reach, reach).add_(origin).clamp_(0, 1)
        offset, bound = point - origin, self.eps if radius is None else radius
        if self.norm == "l1":
            return geometry.shrink(offset, origin, bound)
        return origin.addcmul(offset, wide((bound / length(offset).clamp(min=TINY)).clamp(max=1))).clamp_(0, 1)

    def nearest(self, point: Tensor, origin: Tensor) -> Tensor:
        """The allowed image closest to `point`."""
        if self.norm == "l2":
            return geometry.stretch(point - origin, origin, self.eps, limit=1)
        return self.project(point, origin)

    def extreme(self, gradient: Tensor, origin: Tensor) -> Tensor:
        """The allowed image that maximises a linear function with this gradient."""
        if self.norm == "linf":
            return origin.add(gradient.sign(), alpha=self.eps).clamp_(0, 1)
        if self.norm == "l2":
            return geometry.stretch(unit(gradient), origin, self.eps)
        room = geometry.room(gradient, origin)
        return origin.addcmul(gradient.sign(), room * geometry.greedy(gradient.abs(), room, self.eps)).clamp_(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that Linf and L2 attacks take along a gradient."""
        return gradient.sign() if self.norm == "linf" else unit(gradient)

    def sample(self, key: Tensor, origin: Tensor) -> Tensor:
        """A random start: uniform under Linf, on the sphere under L2, a projected Gaussian under L1."""
        shape = origin.shape[1:]
        if self.norm == "l1":
            return geometry.shrink(seeding.normal(key, shape), origin, self.eps)
        noise = seeding.uniform(key, shape) * 2 - 1 if self.norm == "linf" else unit(seeding.normal(key, shape))
        return origin.add(noise, alpha=self.eps).clamp_(0, 1)

    def snap(self, point: Tensor, origin: Tensor, *, bounded: bool = True) -> Tensor:
        """Round to the allowed levels; if `bounded`, as far towards `origin` as it takes to stay in the ball."""
        if self.bits is None:
            return point
        if not bounded:
            return (point * 255).round_() / 255
        base, offset = (origin * 255).round_(), (point - origin) * 255
        sign, size = offset.sign(), offset.abs()
        if self.norm == "linf":
            return (base + sign * size.round_().clamp_(max=math.floor(self.eps * 255 + 1e-5))) / 255
        low, high = origin.new_zeros(len(origin)), origin.new_full((len(origin),), 0.5)
        for _ in range(10):
            middle = (low + high) / 2
            fits = length((size + wide(middle)).floor_(), self.norm) <= self.eps * 255
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
        return (base + sign * (size + wide(low)).floor_()) / 255
