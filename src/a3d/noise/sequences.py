"""The perturbation sequences of ImageNet-P and CIFAR-10-P (Hendrycks and Dietterich 2019), and their metrics."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a3d.core import seeding
from a3d.noise import digital, grain, spatter, weather
from a3d.noise.corruptions import constants, salted
from a3d.noise.filters import centre, floats, gaussian, positions, sampled, streaked, truncated

Film = Callable[[int], Tensor]
"""From a frame's number to a new tensor that holds that frame of every image."""


def _redrawn(noise: Callable[..., Tensor], images: Tensor, key: Tensor, amount: float) -> Film:
    return lambda at: noise(images, seeding.fold(key, at), amount) if at else images.clone()


def _motion(images: Tensor, key: Tensor, radius: int, width: float, step: int, last: int) -> Film:
    return lambda at: streaked(images, radius, width, images.new_full((1,), step * (at - last)))


def _zoom(images: Tensor, key: Tensor, step: float) -> Film:
    @lru_cache(1)
    def total(at: int) -> Tensor:
        return total(at - 1) + _warped(_scaling, images, key, 1, step)(at) if at else images

    return lambda at: total(at) / (at + 1)


def _snow(images: Tensor, key: Tensor, zoom: float, radius: int, width: float) -> Film:
    flakes = weather.flakes(images, key, 0.05, 0.3, zoom, 0.5)
    return lambda at: weather.snowed(images, flakes, images.new_full((1,), 4 * at - 150), radius, width, 0.85)


def _brightness(images: Tensor, key: Tensor, step: float) -> Film:
    return lambda at: digital.brightness(images, key, step * (at - 15))


def _blur(images: Tensor, key: Tensor, first: float, step: float, cut: int) -> Film:
    return lambda at: gaussian(images, first + step * at, cut)


def _spatter(
    images: Tensor, key: Tensor, mean: float, deviation: float, blur: float, least: float, *flow: float
) -> Film:
    drops, size = spatter.drops(images, key, mean, deviation, blur, least), images.shape[2]
    shifts = [torch.eye(size + 4).roll((len(flow) - 1) // 2 - at, 1)[2:-2, 2:-2] for at in range(len(flow))]
    fall = torch.tensordot(torch.tensor(flow).double(), torch.stack(shifts).double(), 1)
    return lambda at: spatter.wet(images, torch.threshold(fall.matrix_power(at), 1e-9, 0).to(drops) @ drops, 0.6)


def _warped(matrix: Callable[[float, float], Any], images: Tensor, key: Tensor, first: float, step: float) -> Film:
    """`matrix(amount, diagonal)` takes a source pixel's (x, y, 1), counted from the centre, to where it goes."""
    middle = images.new_tensor([(images.shape[3] - 1) / 2, (images.shape[2] - 1) / 2, 0])
    grid = positions(images) - middle

    def frame(at: int) -> Tensor:
        forwards = torch.as_tensor(matrix(first + step * at, math.hypot(*images.shape[2:])), dtype=torch.float64)
        sources = grid @ forwards.inverse().T.to(images)
        return sampled(images, sources[..., :2] / sources[..., 2:] + middle[:2], "black").add_(0.5 / 255)

    return frame


def _shifting(pixels: float, diagonal: float) -> Any:
    return [[1, 0, pixels], [0, 1, 0], [0, 0, 1]]


def _scaling(factor: float, diagonal: float) -> Any:
    return [[factor, 0, 0], [0, factor, 0], [0, 0, 1]]


def _shearing(degrees: float, diagonal: float) -> Any:
    return [[1, math.tan(math.radians(degrees)), 0], [0, 1, 0], [0, 0, 1]]


def _turning(degrees: float, diagonal: float, axes: tuple[int, int] = (0, 1)) -> Tensor:
    matrix, (a, b), angle = torch.eye(3).double(), axes, math.radians(degrees)
    matrix[a, a] = matrix[b, b] = math.cos(angle)
    matrix[a, b], matrix[b, a] = -math.sin(angle), math.sin(angle)
    return matrix


def _tilting(degrees: float, diagonal: float) -> Tensor:
    matrix = _turning(degrees, diagonal, (1, 2)) @ _turning(degrees, diagonal, (0, 2))
    matrix[:2] *= diagonal
    matrix[2, 2] += diagonal
    return matrix


class Perturbation(NamedTuple):
    film: Callable[..., Film]
    small: Any
    large: Any
    lengths: tuple[int, ...] = ()
    frames: tuple[int, int] = (31, 31)


_NOISES: dict[Any, list[Any]] = {
    grain.gaussian_noise: [(0.02, 0.03), (0.04, 0.05), (0.06, 0.08)],
    grain.shot_noise: [(700, 300), (400, 120), (200, 60)],
    grain.speckle_noise: [(0.05, 0.05), (0.07, 0.1), (0.1, 0.15)],
}
PERTURBATIONS = {
    **{
        noise.__name__ + suffix: Perturbation(partial(_redrawn, noise), *amounts)
        for noise, difficulties in _NOISES.items()
        for suffix, amounts in zip(("", "_2", "_3"), difficulties, strict=True)
    },
    "motion_blur": Perturbation(_motion, (6, 1.8, 9, 20), (10, 3, 4, 30), (0, 1), (21, 31)),
    "zoom_blur": Perturbation(_zoom, 0.004, 0.004),
    "snow": Perturbation(_snow, (2, 10, 2), (3, 14, 4), (0, 1, 2)),
    "brightness": Perturbation(_brightness, 0.015, 0.02),
    "translate": Perturbation(partial(_warped, _shifting), (-7, 1), (-20, 1), (0, 1), (16, 41)),
    "rotate": Perturbation(partial(_warped, _turning), (-15, 1), (-15, 1)),
    "tilt": Perturbation(partial(_warped, _tilting), (-11.25, 0.75), (-15, 1)),
    "scale": Perturbation(partial(_warped, _scaling), (0.7, 0.02), (0.4, 0.025)),
    "gaussian_blur": Perturbation(_blur, (0.3, 0.015, 7), (0.25, 0.035, 6), (0, 1)),
    "spatter": Perturbation(
        _spatter, (0.6, 0.265, 1.75, 0.7, 0.2, 0.8), (0.65, 0.27, 3.7, 0.69, 0.05, 0.1, 0.15, 0.7), (1, 2)
    ),
    "shear": Perturbation(partial(_warped, _shearing), (-15, 1), (-15, 1)),
}
STANDARD = (
    "gaussian_noise",
    "shot_noise",
    "motion_blur",
    "zoom_blur",
    "snow",
    "brightness",
    "translate",
    "rotate",
    "tilt",
    "scale",
)
WARPS = ("translate", "rotate", "tilt", "scale", "shear")


def length(name: str, shape: Sequence[int]) -> int:
    return constants(*PERTURBATIONS[name].frames, (), shape)[0]


def frames(
    pixels: Tensor, key: Tensor, name: str, numbers: Iterable[int] | None = None, shape: Sequence[int] = ()
) -> Iterator[Tensor]:
    """All frames or those with these numbers, one at a time, as uint8. With a CHW `shape`, only their centres."""
    film, small, large, lengths, _ = PERTURBATIONS[name]
    shape = shape or pixels.shape[1:]
    frame = film(floats(pixels), salted(key, name), *constants(small, large, lengths, shape))
    numbers = range(length(name, shape)) if numbers is None else numbers
    return (truncated(centre(frame(at), shape[1:])) for at in numbers)


def leaders(scores: Tensor) -> Tensor:
    """The five likeliest classes in order. Ties go to the lower class."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :5]


def instability(ranked: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Each sequence's flip probability and top-5 distance, from `leaders` of shape (sequences, frames, 5).

    A frame of noise is compared with the first frame, and any other with the one before it.
    """
    before, after = ranked[:, :1] if "noise" in name else ranked[:, :-1], ranked[:, 1:]
    places = torch.arange(ranked.shape[2], device=ranked.device)
    moved = torch.where(before[..., None] == after[..., None, :], places, 5).amin(3)
    return (before[..., 0] != after[..., 0]).float().mean(1), (moved - places).abs().sum(2).float().mean(1)
