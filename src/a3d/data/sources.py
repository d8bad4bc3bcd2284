"""From whatever the user calls their data to `Images`."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from a3d.core import rows
from a3d.core.errors import InputError, blaming
from a3d.core.spec import fold_case
from a3d.data import datasets, labels, listings, parquet
from a3d.data.images import Images, checked, checked_pixels, class_numbers
from a3d.data.photos import Photos
from a3d.data.reading import Reading
from a3d.data.spool import KEPT, spooled
from a3d.runtime.files import cache_folder

Split = Literal["train", "test"]

SAMPLE = Path(__file__).parent / "sample"
DOWNLOADS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
NAMES = ("sample", *DOWNLOADS)
FORMS = (
    "Give (images, labels), a torch Dataset, a .npz file, a folder of classes, a CSV, parquet files, or one of: "
    f"{', '.join(NAMES)}."
)
_FASHION = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def load(source: Any, split: Split, reading: Reading | None = None) -> Images:
    """Read a source. One without splits is used whole."""
    images = _opened(source, split, reading := reading or Reading())
    if (size := reading.size) and images.shape[1:] != (size, size):
        raise InputError(f"size is {size}, but only files are resized, and these images are arrays of {images.shape}.")
    known = labels.shown(reading.intake)
    return replace(images, names=known) if known and (reading.intake.strict or not images.names) else images


def _opened(source: Any, split: Split, reading: Reading) -> Images:
    if isinstance(source, Images):
        return source
    if isinstance(source, str | Path):
        return _named(str(source), split, reading)
    if isinstance(source, tuple | list) and len(source) == 2 and not _item(source[1]):
        return checked(*source)
    if isinstance(source, Dataset | DataLoader | Iterable) and not isinstance(source, Tensor | np.ndarray | dict):
        return datasets.gathered(source, reading)
    raise InputError(f"A {type(source).__name__} is not data. {FORMS}")


def _item(value: Any) -> bool:
    """Whether this is one (image, label), and not the labels of all."""
    return isinstance(value, tuple) and len(value) == 2 and np.ndim(value[0]) > 1


def _named(source: str, split: Split, reading: Reading) -> Images:
    name, path = fold_case(source), Path(source).expanduser()
    if name == "sample":
        return replace(_archive(SAMPLE / f"{split}.npz", reading), names=dict(enumerate(_FASHION.split(","))))
    if name in DOWNLOADS:
        return _downloaded(name, split)
    if (suffix := path.suffix.lower()) == ".npz":
        return _archive(path, reading)
    if suffix == ".parquet" or (path.is_dir() and parquet.inside(path)):
        return parquet.read(path, split, reading)
    if path.is_dir() or suffix in (".csv", ".tsv", ".txt"):
        paths, written = listings.folder(path, split) if path.is_dir() else listings.manifest(path)
        numbers, names = labels.numbered(written, reading.intake)
        return checked(Photos.of(paths, reading.size, reading.intake), numbers[: len(paths)], None, names)
    hint = "Save it as CSV." if suffix in (".xlsx", ".xls", ".ods") else FORMS
    raise InputError(f"Unknown data {source!r}. {hint}")


def _archive(path: Path, reading: Reading) -> Images:
    fix = "Save it with numpy.savez(path, images=..., labels=...)."
    with blaming(f"Cannot read {path}", fix), np.load(path) as archive:
        names = {name.lower(): name for name in archive}
        if not {"images", "labels"} <= names.keys():
            raise InputError(f"{path} holds {', '.join(archive) or 'nothing'}, not images and labels. {fix}")
        numbers = class_numbers(archive[names["labels"]], "labels")
        with archive.zip.open(f"{names['images']}.npy") as file:
            np.lib.format.read_magic(file)
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
            if math.prod(shape) * dtype.itemsize <= KEPT or by_column or shape[0] != len(numbers):
                return checked(archive[names["images"]], numbers)
            ids = reading.positions(numbers)
            return checked(spooled(_streamed(file, shape, dtype, ids)), numbers[ids], ids)


def _streamed(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, ids: Tensor) -> Iterator[Tensor]:
    size = rows.fitting(shape[1:])
    for first in range(0, int(ids[-1]) + 1, size):
        part = np.frombuffer(file.read(size * math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(-1, *shape[1:])
        if len(wanted := torch.isin(first + torch.arange(len(part)), ids).nonzero()[:, 0]):
            yield checked_pixels(part[wanted.numpy()])


def _downloaded(name: str, split: Split) -> Images:
    import torchvision  # It takes a second to import.

    root = cache_folder()
    fix = f"Without a network, put torchvision's copy in {root} (or set A3D_DATA), or give a .npz file."
    with blaming(f"Cannot get {name}", fix):
        dataset = getattr(torchvision.datasets, DOWNLOADS[name])(root, train=split == "train", download=True)
    return checked(dataset.data, dataset.targets, None, dict(enumerate(dataset.classes)))
