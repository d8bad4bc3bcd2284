"""From whatever the user calls their data to `Images`."""

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from a3d.core.errors import InputError, blaming
from a3d.core.spec import fold_case
from a3d.data import listings
from a3d.data.images import Images, checked
from a3d.data.photos import Photos

Split = Literal["train", "test"]

SAMPLE = Path(__file__).parent / "sample"
DOWNLOADS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
NAMES = ("sample", *DOWNLOADS)
FORMS = (
    f"Give (images, labels), a torch Dataset, a .npz file, a folder of classes, a CSV, or one of: {', '.join(NAMES)}."
)


def load(source: Any, split: Split, size: int | None = None) -> Images:
    """Read a source, whose files are framed at `size`. One without splits is used whole."""
    images = _opened(source, split, size)
    if size and images.shape[1:] != (size, size):
        raise InputError(f"size is {size}, but only files are resized, and these images are arrays of {images.shape}.")
    return images


def _opened(source: Any, split: Split, size: int | None) -> Images:
    if isinstance(source, Images):
        return source
    if isinstance(source, str | Path):
        return _named(str(source), split, size)
    if isinstance(source, Dataset | DataLoader):
        return _gathered(source)
    if isinstance(source, tuple | list) and len(source) == 2:
        return checked(*source)
    raise InputError(f"A {type(source).__name__} is not data. {FORMS}")


def _named(source: str, split: Split, size: int | None) -> Images:
    name, path = fold_case(source), Path(source).expanduser()
    if name == "sample":
        return _archive(SAMPLE / f"{split}.npz")
    if name in DOWNLOADS:
        return _downloaded(name, split)
    if path.suffix.lower() == ".npz":
        return _archive(path)
    if path.is_dir() or path.suffix.lower() in (".csv", ".tsv"):
        paths, labels = listings.folder(path, split) if path.is_dir() else listings.manifest(path)
        return checked(Photos.of(paths, size), labels)
    raise InputError(f"Unknown data {source!r}. {FORMS}")


def _archive(path: Path) -> Images:
    fix = "Save it with numpy.savez(path, images=..., labels=...)."
    with blaming(f"Cannot read {path}", fix), np.load(path) as archive:
        names = {name.lower(): name for name in archive}
        if not {"images", "labels"} <= names.keys():
            raise InputError(f"{path} holds {', '.join(archive) or 'nothing'}, not images and labels. {fix}")
        return checked(archive[names["images"]], archive[names["labels"]])


def _downloaded(name: str, split: Split) -> Images:
    from torchvision import datasets  # It takes a second to import.

    root = Path(os.environ.get("A3D_DATA", "~/.cache/a3d")).expanduser()
    fix = f"Without a network, put torchvision's copy in {root} (or set A3D_DATA), or give a .npz file."
    with blaming(f"Cannot get {name}", fix):
        dataset = getattr(datasets, DOWNLOADS[name])(root, train=split == "train", download=True)
    return checked(dataset.data, dataset.targets)


def _gathered(source: Any) -> Images:
    with blaming("Cannot read the data set", "Its items must be (image tensor, label), with images of one size."):
        if isinstance(source, DataLoader):
            batches = [(images, labels) for images, labels, *_ in source]
            return checked(*(torch.cat(column) for column in zip(*batches, strict=True)))
        items = iter(source) if isinstance(source, IterableDataset) else (source[i] for i in range(len(source)))
        pairs = [(image, label) for image, label, *_ in items]
        return checked(*(list(column) for column in zip(*pairs, strict=True)))
