"""The released sets of corrupted and perturbed test images, in their own layouts. They are never resized."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from a3d.core import devices
from a3d.core.errors import InputError, blaming
from a3d.data.images import Images
from a3d.data.photos import Photos, decoded
from a3d.noise.corruptions import CORRUPTIONS, SEVERITIES
from a3d.noise.sequences import PERTURBATIONS
from a3d.noise.system import video

_KINDS = {*CORRUPTIONS, *PERTURBATIONS}


@dataclass(frozen=True)
class Released:
    """CIFAR's have a .npy file per kind, in the test set's order. ImageNet's have folders, and keep file names."""

    folder: Path

    @cached_property
    def places(self) -> dict[str, Path]:
        """Where each kind is. ImageNet's archives may have been unpacked into a subfolder each."""
        for pattern in ("*", "*/*"):
            paths = [path for path in sorted(self.folder.glob(pattern)) if path.suffix == ".npy" or path.is_dir()]
            if found := [path for path in paths if path.stem in _KINDS]:
                if len({path.stem for path in found}) < len(found):
                    raise InputError(f"{self.folder} holds several released sets. Give the folder of one.")
                return {path.stem: path for path in found}
        raise InputError(f"{self.folder} holds no released set. Give the folder with fog.npy, fog/ or the like.")

    @cached_property
    def _names(self) -> dict[str, Path]:
        """Each file's path under its kind and severity, by its class and stem, and by its stem if no other has it."""
        kind = next(iter(self.places.values()))
        files = sorted(kind.glob("1/*/*") if any(kind.glob("1/*/*")) else kind.glob("*/*"))
        paths = [Path(path.parent.name, path.name) for path in files]
        counts = Counter(path.stem for path in paths)
        alone = {path.stem: path for path in paths if counts[path.stem] == 1}
        return alone | {f"{path.parent}/{path.stem}": path for path in paths}

    def digest(self) -> str:
        """Tells sets apart by their kinds and the start of one file of each, wherever they lie."""
        state, first = hashlib.sha256(), min(self._names.values(), default="")
        for name, place in self.places.items():
            for path in filter(Path.is_file, (place, place / first, place / "1" / first)):
                with path.open("rb") as file:
                    state.update(name.encode() + file.read(2**16))
        return state.hexdigest()

    def check_labels(self, images: Images) -> None:
        if (path := next(iter(self.places.values())).with_name("labels.npy")).exists():
            if not np.array_equal(_array(path).take(images.ids.numpy(), mode="clip"), images.labels):
                raise InputError(f"The data's labels are not those in {path}. Give that test set, in its own order.")
        elif any(place.is_file() for place in self.places.values()):
            raise InputError(f"{path} is missing. Give the whole folder of the released set.")

    def corrupted(self, images: Images, name: str, severity: int) -> Tensor:
        if (place := self.places[name]).is_file():
            return _shaped(_rows(place, images, severity - 1, len(SEVERITIES)), images, place)
        paths = self._files(place / str(severity), images)
        return _shaped(devices.threaded(lambda path: np.asarray(decoded(path)), paths), images, place)

    def frames(self, images: Images, name: str) -> Iterator[Tensor]:
        if (place := self.places[name]).is_file():
            films = _rows(place, images, 0, 1)
        else:
            with blaming(f"Cannot read a film in {place}", "Give the released .mp4 files."):
                films = np.stack(devices.threaded(lambda path: np.stack(list(video(path))), self._files(place, images)))
        return (_shaped(frame, images, place) for frame in films.swapaxes(0, 1))

    def _files(self, root: Path, images: Images) -> list[Path]:
        if not isinstance(images.store, Photos):
            raise InputError(f"{self.folder} is matched to the data by file name. Give the data as a folder or a CSV.")
        paths = []
        for path in images.store.paths:
            if not (name := self._names.get(f"{path.parent.name}/{path.stem}", self._names.get(path.stem))):
                raise InputError(f"{root} has no version of {path}. Give the images that the set was made from.")
            paths.append(root / name)
        return paths


def _array(path: Path) -> np.ndarray:
    with blaming(f"Cannot read {path}", "Download it again."):
        return np.load(path, mmap_mode="r")


def _rows(path: Path, images: Images, block: int, blocks: int) -> np.ndarray:
    array = _array(path)
    if int(images.ids.max()) >= (size := len(array) // blocks):
        raise InputError(f"{path} was made from {size} images, and the data has more. Give that test set.")
    return array[block * size + images.ids.numpy()]


def _shaped(arrays: np.ndarray | list[np.ndarray], images: Images, place: Path) -> Tensor:
    colours, height, width = images.shape
    for array in arrays:
        if array.shape != (height, width, colours) or array.dtype != np.uint8:
            raise InputError(
                f"{place} gives {array.dtype} images of shape {array.shape}, and the data's are {height}x{width} with "
                f"{colours} channels. Give the matching set, or set size to its images' side."
            )
    return torch.from_numpy(np.stack(list(arrays))).permute(0, 3, 1, 2)


def refuse(source: object, why: str) -> None:
    """Stop a released set, or a part of one, from being read as plain data. `source` is a path, or images."""
    paths = []
    if isinstance(source, Images) and isinstance(source.store, Photos):
        paths = [path.absolute() for path in source.store.paths[:: len(source) // 1000 + 1]]
    elif isinstance(source, str | Path) and (root := Path(source).expanduser().absolute()).exists():
        paths = [
            root,
            *(path for kind in _KINDS for path in (root / f"{kind}.npy", root / kind / "1") if path.exists()),
        ]
    for path in paths:
        inside = any(kind in _KINDS and level in ("1", "2", "3", "4", "5") for kind, level in pairwise(path.parts))
        if inside or (path.suffix == ".npy" and path.stem in _KINDS):
            raise InputError(f"{path} is part of a released set of corrupted test images. {why}")
