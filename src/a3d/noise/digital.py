"""Changes of colour, and what Pillow's codec and resizer do."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from a3d.core import devices

TINY = 1e-6


def contrast(images: Tensor, key: Tensor, factor: float) -> Tensor:
    return (images * factor).add_(images.mean((2, 3), keepdim=True), alpha=1 - factor)


def brightness(images: Tensor, key: Tensor, shift: float) -> Tensor:
    """Shifts the value of HSV."""
    value = images.amax(1, keepdim=True).add_(TINY)
    return (images + TINY).mul_((value + shift).clamp_(0, 1).div_(value))


def saturate(images: Tensor, key: Tensor, factor: float, shift: float) -> Tensor:
    """Scales and shifts the saturation of HSV. A grey pixel's hue is red."""
    value = images.amax(1, keepdim=True)
    lack = value - images
    lack[:, 1:] += TINY / 10
    chroma = lack.amax(1, keepdim=True)
    wanted = (factor * chroma).add_(value, alpha=shift).minimum(value)
    return lack.mul_(wanted.div_(chroma)).neg_().add_(value)


def jpeg_compression(pixels: Tensor, key: Tensor, quality: int) -> Tensor:
    def compress(array: np.ndarray) -> Image.Image:
        (picture := Image.fromarray(array)).save(file := io.BytesIO(), "JPEG", quality=quality)
        decoded = Image.new(picture.mode, picture.size, None)
        decoded.frombytes(file.getvalue(), "jpeg", picture.mode, "")  # Half the time of Image.open, at 32 px.
        return decoded

    return each(compress, pixels)


def pixelate(pixels: Tensor, key: Tensor, share: float) -> Tensor:
    height, width = pixels.shape[2:]
    rows, columns = max(1, int(height * share)), max(1, int(width * share))
    down, across = ((2 * np.arange(old) + 1) * new // (2 * old) for old, new in ((height, rows), (width, columns)))

    def coarsen(stack: np.ndarray) -> np.ndarray:
        """Pillow shrinks the width and then the height, so each step can take several images as one picture."""
        count, colours, box = len(stack), stack.shape[3:], Image.Resampling.BOX
        picture = Image.fromarray(stack.reshape(-1, width, *colours)).resize((columns, count * height), box)
        if count > 1:
            side_by_side = np.asarray(picture).reshape(count, height, -1).swapaxes(0, 1)
            picture = Image.fromarray(side_by_side.reshape(height, -1, *colours))
        small = np.asarray(picture.resize((count * columns, rows), box)).reshape(rows, count, columns, *colours)
        return small.take(across, 2).take(down, 0).swapaxes(0, 1)

    return _in_stacks(coarsen, pixels)


def each(function: Callable[[np.ndarray], Image.Image | np.ndarray], pixels: Tensor) -> Tensor:
    """Have a library change each uint8 image, which it is shown as HWC, or as HW if it is grey."""
    return _in_stacks(lambda stack: [np.asarray(function(array)) for array in stack], pixels)


def _in_stacks(function: Callable[[np.ndarray], Any], pixels: Tensor) -> Tensor:
    arrays = pixels.permute(0, 2, 3, 1).squeeze(3).contiguous().cpu().numpy()
    results, size = np.empty_like(arrays), max(1, 2**17 // arrays[0].size)

    def run(firsts: range) -> None:
        for first in firsts:
            results[first : first + size] = function(arrays[first : first + size])

    threads = torch.get_num_threads() if size < 4 else 1  # On small images they would only contend for the interpreter.
    devices.threaded(run, [range(0, len(arrays), size)[thread::threads] for thread in range(threads)])
    return torch.from_numpy(results).view(*results.shape[:3], -1).permute(0, 3, 1, 2).to(pixels.device)
