"""Natural and system noise: corruptions, perturbation sequences, and real decoders and resizers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from a3d.core import seeding
from a3d.core.errors import InputError, unknown
from a3d.core.spec import fold_case
from a3d.data.images import checked_pixels
from a3d.data.photos import as_bytes
from a3d.noise import corruptions, frost, sequences

__all__ = ["corrupt", "perturb"]


def corrupt(images: Any, name: str, severity: int, *, seed: int = 0) -> Tensor:
    """The images under one corruption, at a severity from 1 to 5: NCHW on their device, and uint8 if they were."""
    pixels, key = _opened(images, seed)
    name = _among("corruption", name, corruptions.available(pixels.shape[1:]))
    if severity not in corruptions.SEVERITIES:
        raise InputError(f"The severity cannot be {severity!r}. Give a whole number from 1 to 5.")
    photographs = frost.photographs(None) if name == "frost" else ()
    return _like(pixels, corruptions.corrupted(as_bytes(pixels), key, name, int(severity), photographs))


def perturb(images: Any, name: str, *, seed: int = 0) -> Tensor:
    """Each image's perturbation sequence, of shape (images, frames, C, H, W)."""
    pixels, key = _opened(images, seed)
    frames = sequences.frames(as_bytes(pixels), key, _among("perturbation", name, sequences.PERTURBATIONS))
    return _like(pixels, torch.stack(list(frames), 1))


def _opened(images: Any, seed: int) -> tuple[Tensor, Tensor]:
    pixels = checked_pixels(images).to(images.device if isinstance(images, Tensor) else "cpu")
    return pixels, seeding.keys(seed, torch.arange(len(pixels), device=pixels.device))


def _among(kind: str, name: str, names: Iterable[str]) -> str:
    if not (found := [known for known in names if fold_case(known) == fold_case(name)]):
        raise unknown(kind, name, names)
    return found[0]


def _like(pixels: Tensor, result: Tensor) -> Tensor:
    return result / 255 if pixels.is_floating_point() else result
