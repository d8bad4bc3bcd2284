"""System noise (ImageNet-S; Wang et al. 2021): what real decoders and resizers do differently."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from a3d.core import devices, errors
from a3d.core.errors import InputError, blaming
from a3d.data.photos import CROP, Photos, decoded, opened
from a3d.noise.digital import each
from a3d.noise.filters import centre

_PACKAGES = {"cv2": "opencv-python-headless", "av": "av"}


def library(name: str) -> Any:
    return errors.library(name, _PACKAGES[name])


def _by_pillow(method: str, array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(array).resize(size, Image.Resampling[method]))


def _by_opencv(method: str, array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return (cv2 := library("cv2")).resize(array, size, interpolation=getattr(cv2, f"INTER_{method}"))


_PILLOW = {
    "bilinear": "BILINEAR",
    "nearest": "NEAREST",
    "box": "BOX",
    "hamming": "HAMMING",
    "cubic": "BICUBIC",
    "lanczos": "LANCZOS",
}
_OPENCV = {"nearest": "NEAREST", "bilinear": "LINEAR", "area": "AREA", "cubic": "CUBIC", "lanczos": "LANCZOS4"}
RESIZERS = {f"pil_{name}": partial(_by_pillow, method) for name, method in _PILLOW.items()}
RESIZERS |= {f"opencv_{name}": partial(_by_opencv, method) for name, method in _OPENCV.items()}


def _opencv(path: Path) -> Image.Image:
    cv2 = library("cv2")
    array = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)
    return Image.fromarray(cv2.cvtColor(array, cv2.COLOR_BGR2RGB))


def _ffmpeg(path: Path) -> Image.Image:
    picture = Image.fromarray(next(video(path)))
    with opened(path) as original:
        picture.getexif()[0x0112] = original.getexif().get(0x0112, 1)  # The other decoders turn it upright too.
    return ImageOps.exif_transpose(picture)


def video(path: Path) -> Iterator[np.ndarray]:
    """The RGB frames of a film, or of a picture. FFmpeg gets the open file, and so takes no name for a pattern."""
    with path.open("rb") as file, library("av").open(file) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


DECODERS: dict[str, Callable[[Path], Image.Image]] = {"pil": decoded, "opencv": _opencv, "ffmpeg": _ffmpeg}
PIPELINES = [f"{decoder}-{resizer}" for decoder in DECODERS for resizer in RESIZERS]


def require(variants: Sequence[str]) -> None:
    """Fail now if a library is missing."""
    for word, name in {"opencv": "cv2", "ffmpeg": "av"}.items():
        if any(word in variant for variant in variants):
            library(name)


def is_photographs(store: object) -> bool:
    """Whether these are files that any pipeline would resize, and not small images that are used as they are."""
    return isinstance(store, Photos) and (store.crop < 1 or min(store.frame[1:]) >= 128)


def midway(shape: Sequence[int], side: int | None) -> tuple[int, int]:
    """The (width, height) that a round trip passes through: 7/8 of the image's, unless the short side is given."""
    if side == min(shape[1:]):
        raise InputError(f"A round trip through the images' own size, {side}, changes nothing. Give another.")
    share = side / min(shape[1:]) if side else CROP
    return max(1, int(shape[2] * share + 1e-6)), max(1, int(shape[1] * share + 1e-6))


def round_trip(pixels: Tensor, resizer: str, through: tuple[int, int]) -> Tensor:
    resize = RESIZERS[resizer]
    return each(lambda array: resize(resize(array, through), (pixels.shape[3], pixels.shape[2])), pixels)


def piped(photos: Photos, decoder: str, resizers: Sequence[str]) -> Tensor:
    """Decode each file once, resize it to 8/7 of the frame and crop the centre. Of shape (resizers, N, C, H, W)."""
    colours, height, width = photos.frame

    def one(path: Path) -> np.ndarray:
        with blaming(f"The decoder {decoder} cannot read {path}", "Mend the file, or check only the other decoders."):
            array = np.asarray(DECODERS[decoder](path).convert("L" if colours == 1 else "RGB"))
        size = round(width / CROP), round(height / CROP)
        return np.stack([np.atleast_3d(RESIZERS[resizer](array, size)) for resizer in resizers])

    arrays = np.stack(devices.threaded(one, list(photos.paths)), 1)
    return centre(torch.from_numpy(arrays).permute(0, 1, 4, 2, 3), (height, width))
