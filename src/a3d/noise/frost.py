"""Frost, from the benchmark's five photographs where they can be found, and else from a generated stand-in."""

import importlib.util
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from a3d.core import seeding
from a3d.core.errors import InputError
from a3d.data.photos import decoded
from a3d.noise.filters import coloured, gaussian, streaked

_PACKAGES = ("imagecorruptions", "imagenet_c")
_BANDS = (16, 9, 3, 4, 5, 6, 6, 12)
"""The generated texture's contrast from needles, grain and ever wider clouds: about that of the photographs."""


def photographs(folder: Path | None) -> tuple[Path, ...]:
    """frost1 to frost5: in the folder, or else in an installed package, which is not imported. Empty if nowhere."""
    specs = filter(None, map(importlib.util.find_spec, _PACKAGES))
    places = [folder] if folder else [Path(spec.origin).parent / "frost" for spec in specs if spec.origin]
    for place in places:
        files = {path.stem.lower(): path for path in place.glob("*")}
        if len(found := tuple(files[name] for number in range(1, 6) if (name := f"frost{number}") in files)) == 5:
            return found
    if folder:
        raise InputError(f"{folder} lacks some of the pictures frost1 to frost5. Give the benchmark's frost folder.")
    return ()


def frost(images: Tensor, key: Tensor, kept: float, added: float, scale: float, files: tuple[Path, ...]) -> Tensor:
    height, width = images.shape[2:]
    panes, crops = _panes(files, scale, height, width, images.device), []
    for which, down, across in seeding.uniform(key, (3,)).tolist():
        pane = panes[int(which * len(panes))]
        top, left = int(down * (pane.shape[1] - height)), int(across * (pane.shape[2] - width))
        crops.append(pane[:, top : top + height, left : left + width])
    return (kept * images).add_(coloured(torch.stack(crops), images), alpha=added)


@lru_cache(4)
def _panes(files: tuple[Path, ...], scale: float, height: int, width: int, device: torch.device) -> list[Tensor]:
    """The textures at this scale, or a larger one if the image would not fit."""
    panes = []
    for pane in map(texture, files) if files else map(_generated, range(5)):
        factor = max(scale, (height + 1) / pane.shape[1], (width + 1) / pane.shape[2])
        panes.append(F.interpolate(pane[None], scale_factor=factor, mode="bilinear")[0].round().byte().to(device))
    return panes


def texture(path: Path) -> Tensor:
    return torch.from_numpy(np.array(decoded(path))).permute(2, 0, 1).float().contiguous()


def _generated(number: int) -> Tensor:
    """Bright needles of several sizes over a cloudy, bluish ground."""
    layers, side = 12, 400
    key = seeding.keys(number, torch.arange(layers))
    seeds = (seeding.uniform(key, (1, side, side)) < 0.004).float()
    needles = streaked(seeds, 15, 12, 360 * seeding.uniform(seeding.fold(key, 1), ())).sum(0)[0]
    noise = seeding.normal(seeding.fold(key, 2), (side, side))
    parts = [gaussian(needles, 0.6), noise[0], *(gaussian(noise[at], 2**at, border="symmetric") for at in range(1, 7))]
    shade = sum(part.sub(part.mean()).div(part.std()) * weight for part, weight in zip(parts, _BANDS, strict=True))
    return (shade + 110 + 25 * number + torch.tensor([-15.0, 4, 16]).view(3, 1, 1)).clamp(0, 255)
