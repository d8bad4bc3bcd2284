"""A torch `Dataset` or `DataLoader`, or anything like one. Items are kept as read, so a transform may be random."""

import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, default_collate

from a3d.core.errors import InputError, blaming
from a3d.data import labels
from a3d.data.images import Images, by_class, checked, checked_pixels, chosen, class_numbers
from a3d.data.photos import Photos
from a3d.data.reading import IMAGE_KEYS, LABEL_KEYS, Reading
from a3d.data.spool import spooled

PROBES = 64
"""The pairs of neighbours from which a data set is seen to be ordered by class."""


def gathered(source: Any, reading: Reading) -> Images:
    with blaming("Cannot read the data set", "Its items must be (image, label), or a dict with those keys."):
        if isinstance(source, DataLoader) and _plain(source):
            source = source.dataset
        ids, written = None, list[Any]()
        if isinstance(source, DataLoader):
            batches = map(_pair, source)
            pairs: Iterable[Any] = (
                pair for batch in batches for pair in (zip(*batch, strict=True) if source.batch_sampler else [batch])
            )
            pairs = islice(pairs, reading.n if isinstance(source.sampler, RandomSampler) else None)
        elif isinstance(source, IterableDataset) or not hasattr(source, "__getitem__"):
            pairs = map(_pair, source)
        else:
            ids = chosen(len(source), reading.n, reading.seed, drawn=bool(reading.n) and _ordered(source))
            pairs = (_pair(source[at]) for at in ids.tolist())

        def pictures() -> Iterator[Any]:
            for image, label in pairs:
                written.append(label)
                yield image

        if (first := next(rest := pictures(), None)) is None:
            raise InputError("The data holds no images.")
        if isinstance(first, Image.Image):
            store: Any = Photos.written(_files(chain([first], rest), ids), reading.size, reading.intake)
        else:
            store = spooled(_batches(chain([first], rest)))
        named = getattr(source, "classes", ()) if not getattr(source, "target_transform", None) else ()
        if isinstance(written[0], str):
            numbers, names = labels.numbered(written, reading.intake)
            return checked(store, numbers, ids, names)
        kind = labels.Sorted if hasattr(source, "find_classes") else dict  # That is an ImageFolder.
        names = kind(enumerate(named)) if all(isinstance(name, str) for name in named) else {}
        classes, names = labels.renumbered(class_numbers(written, "labels"), names, reading.intake)
        return checked(store, classes, ids, names)


def _plain(loader: DataLoader) -> bool:
    """Whether it gives just its data set's items, in order."""
    ordered = isinstance(getattr(loader.batch_sampler, "sampler", None), SequentialSampler)
    return ordered and loader.collate_fn is default_collate and not (loader.drop_last or loader.num_workers)


def _pair(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, Mapping):
        return item[0], item[1]
    image, label = (next((key for key in keys if key in item), keys[0]) for keys in (IMAGE_KEYS, LABEL_KEYS))
    return item[image], item[label]


def _ordered(source: Any) -> bool:
    """If the probes see one class alone, others may hide at an end."""
    if len(source) < 2:
        return False
    spread = torch.linspace(0, len(source) - 2, min(PROBES, len(source) - 1)).round().long().tolist()
    written = [_pair(source[at + step])[1] for step in (0, 1) for at in spread]
    numbers = list(map(written.index, written)) if isinstance(written[0], str) else written
    seen = class_numbers(numbers, "labels")
    return by_class(*seen.chunk(2)) or len(seen.unique()) == 1


def _batches(images: Iterator[Any]) -> Iterator[Tensor]:
    while batch := list(islice(images, 16)):
        if len(shapes := {tuple(image.shape) for image in batch}) > 1:
            raise InputError(
                f"The images have the shapes {min(shapes)} and {max(shapes)}. Give one size, or PIL images."
            )
        yield checked_pixels(batch)


def _files(pictures: Iterable[Image.Image], ids: Tensor | None) -> Iterator[tuple[str, bytes]]:
    for at, picture in enumerate(pictures):
        kind = "tiff" if picture.mode in ("CMYK", "F", "I") else "png"
        picture.save(file := io.BytesIO(), kind, compress_level=0, exif=picture.getexif())
        yield f"{at if ids is None else int(ids[at])}.{kind}", file.getvalue()
