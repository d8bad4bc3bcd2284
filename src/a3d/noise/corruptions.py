"""The 19 corruptions of Hendrycks and Dietterich (2019), with their constants for 32 and for 224 pixels."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from a3d.core import devices, seeding
from a3d.core.errors import InputError
from a3d.noise import blur, digital, grain, weather
from a3d.noise.filters import floats, truncated
from a3d.noise.frost import frost
from a3d.noise.spatter import spatter

SEVERITIES = range(1, 6)


class Corruption(NamedTuple):
    function: Callable[..., Tensor]
    """Takes the images, their keys, and one severity's constants."""
    small: Sequence[Any]
    large: Sequence[Any]
    lengths: tuple[int, ...] = ()
    """Which of the constants are lengths in pixels."""
    alexnet: float | None = None
    """AlexNet's mean error on ImageNet-C. Only the 15 standard kinds have one."""


def _times(unit: int, *severities: tuple[float, ...]) -> list[tuple[float, ...]]:
    return [tuple(unit * value for value in constants) for constants in severities]


# fmt: off
_ALL = [
    Corruption(grain.gaussian_noise, [.04, .06, .08, .09, .1], [.08, .12, .18, .26, .38], (), .886428),
    Corruption(grain.shot_noise, [500, 250, 100, 75, 50], [60, 25, 12, 5, 3], (), .894468),
    Corruption(grain.impulse_noise, [.01, .02, .03, .05, .07], [.03, .06, .09, .17, .27], (), .922640),
    Corruption(blur.defocus_blur,
               [(.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)],
               [(3, .1), (4, .5), (6, .5), (8, .5), (10, .5)], (0, 1), .819880),
    Corruption(blur.glass_blur,
               [(.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)],
               [(.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)], (0, 1), .826268),
    Corruption(blur.motion_blur,
               [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
               [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)], (0, 1), .785948),
    Corruption(blur.zoom_blur,
               [(.01, 7), (.01, 12), (.01, 16), (.01, 21), (.01, 26)],
               [(.01, 12), (.01, 16), (.02, 11), (.02, 13), (.03, 11)], (), .798360),
    Corruption(weather.snow,
               [(.1, .2, 1, .6, 8, 3, .95), (.1, .2, 1, .5, 10, 4, .9), (.15, .3, 1.75, .55, 10, 4, .9),
                (.25, .3, 2.25, .6, 12, 6, .85), (.3, .3, 1.25, .65, 14, 12, .8)],
               [(.1, .3, 3, .5, 10, 4, .8), (.2, .3, 2, .5, 12, 4, .7), (.55, .3, 4, .9, 12, 8, .7),
                (.55, .3, 4.5, .85, 12, 8, .65), (.55, .3, 2.5, .85, 12, 12, .55)], (2, 4, 5), .866816),
    Corruption(frost,
               [(1, .2, .2), (1, .3, .2), (.9, .4, .2), (.85, .4, .2), (.75, .45, .2)],
               [(1, .4, 1), (.8, .6, 1), (.7, .7, 1), (.65, .7, 1), (.6, .75, 1)], (2,), .826572),
    Corruption(weather.fog,
               [(.2, 3), (.5, 3), (.75, 2.5), (1, 2), (1.5, 1.75)],
               [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)], (), .819324),
    Corruption(digital.brightness, [.05, .1, .15, .2, .3], [.1, .2, .3, .4, .5], (), .564592),
    Corruption(digital.contrast, [.75, .5, .4, .3, .15], [.4, .3, .2, .1, .05], (), .853204),
    Corruption(blur.elastic_transform,  # The released images were made with 244, not 224.
               _times(32, (0, 0, .08), (.05, .2, .07), (.08, .06, .06), (.1, .04, .05), (.1, .03, .03)),
               _times(244, (2, .7, .1), (2, .08, .2), (.05, .01, .02), (.07, .01, .02), (.12, .01, .02)),
               (0, 0, 1, 2), .646056),  # Blurring divides the field by the width, so its strength is an area.
    Corruption(digital.pixelate, [.95, .9, .85, .75, .65], [.6, .5, .4, .3, .25], (), .717840),
    Corruption(digital.jpeg_compression, [80, 65, 58, 50, 40], [25, 18, 15, 10, 7], (), .606500),
    Corruption(grain.speckle_noise, [.06, .1, .12, .16, .2], [.15, .2, .35, .45, .6]),
    Corruption(blur.gaussian_blur, [.4, .6, .7, .8, 1], [1, 2, 3, 4, 6], (0,)),
    Corruption(spatter,
               [(.62, .1, .7, .7, .5, False), (.65, .1, .8, .7, .5, False), (.65, .3, 1, .69, .5, False),
                (.65, .1, .7, .69, .6, True), (.65, .1, .5, .68, .6, True)],
               [(.65, .3, 4, .69, .6, False), (.65, .3, 3, .68, .6, False), (.65, .3, 2, .68, .5, False),
                (.65, .3, 1, .65, 1.5, True), (.67, .4, 1, .65, 1.5, True)], (1, 2)),
    Corruption(digital.saturate,
               [(.3, 0), (.1, 0), (1.5, 0), (2, .1), (2.5, .2)], [(.3, 0), (.1, 0), (2, 0), (5, .1), (20, .2)]),
]
# fmt: on
CORRUPTIONS = {corruption.function.__name__: corruption for corruption in _ALL}
ALEXNET = {name: corruption.alexnet for name, corruption in CORRUPTIONS.items() if corruption.alexnet}
ALEXNET_CLEAN = 0.435
STANDARD = tuple(ALEXNET)


def calibration(shape: Sequence[int]) -> tuple[int, int]:
    """Which constants images of this CHW shape get, 32 or 224, and the whole number that multiplies their lengths."""
    if shape[0] not in (1, 3) or min(shape[1:]) < 3:
        raise InputError(f"Noise is defined for grey and RGB images of 3x3 or more, not for the shape {tuple(shape)}.")
    reference = 32 if min(shape[1:]) < 128 else 224
    return reference, max(1, min(shape[1:]) // reference)


def constants(small: Any, large: Any, lengths: Sequence[int], shape: Sequence[int]) -> list[Any]:
    reference, multiple = calibration(shape)
    chosen = small if reference == 32 else large
    values = list(chosen) if isinstance(chosen, tuple) else [chosen]
    for at in lengths:
        values[at] *= multiple
    return values


def available(shape: Sequence[int]) -> list[str]:
    """Grey images have no saturation."""
    return [name for name in CORRUPTIONS if name != "saturate" or shape[0] == 3]


def salted(key: Tensor, name: str) -> Tensor:
    return seeding.fold(key, zlib.crc32(name.encode()))


@devices.keeping_memory()
def corrupted(pixels: Tensor, key: Tensor, name: str, severity: int, photographs: tuple[Path, ...] = ()) -> Tensor:
    """From uint8 NCHW images to the same. Each depends only on its own pixels and key."""
    function, small, large, lengths, _ = CORRUPTIONS[name]
    values = constants(small[severity - 1], large[severity - 1], lengths, pixels.shape[1:])
    if function in (digital.jpeg_compression, digital.pixelate):
        return function(pixels, key, *values)
    values += [photographs] * (function is frost)
    result, key = pixels.new_empty(pixels.shape), salted(key, f"{name}/{severity}")
    for out, part, keys in zip(*(rows.split(devices.cached(pixels)) for rows in (result, pixels, key)), strict=True):
        out.copy_(truncated(function(floats(part), keys, *values)))
    return result
