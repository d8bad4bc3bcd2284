"""Which files a folder of classes or a CSV manifest holds, and their labels."""

import csv
import os
import re
from collections.abc import Sequence
from pathlib import Path

from a3d.core.errors import InputError, blaming

Listing = tuple[list[Path], list[int]]
SUFFIXES = {f".{end}" for end in "avif bmp gif heic jfif jpeg jpg pgm png ppm tif tiff webp".split()}  # noqa: SIM905
SPLITS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_SPLIT_NAMES = {*SPLITS["train"], *SPLITS["test"]}


def folder(root: Path, split: str) -> Listing:
    """One subfolder per class; or subfolders such as train and val, of which the split's is read."""
    classes = _subfolders(root)
    splits = {path.name.lower(): path for path in classes if path.name.lower() in _SPLIT_NAMES}
    if len(splits) > 1 or any(map(_subfolders, splits.values())):
        for name in SPLITS[split]:
            if name in splits:
                return folder(splits[name], split)
        raise InputError(f"{root} has no {split} split. Give the subfolder that holds the classes.")
    files = [sorted(path for path in inner.rglob("*") if _is_image(path, root)) for inner in classes]
    if not any(files):
        raise InputError(f"{root} has no subfolders with images. Give it one per class, or list the files in a CSV.")
    if not all(files):
        raise InputError(f"{classes[files.index([])]} holds no images. Add some if it is a class, or move it away.")
    if loose := [path for path in root.iterdir() if _is_image(path, root)]:
        raise InputError(f"The image {loose[0]} is in no class's folder. Move it into one, or out of {root}.")
    # A split that lacks a class must number the others as its siblings do.
    siblings = _subfolders(root.absolute().parent) if root.absolute().name.lower() in _SPLIT_NAMES else []
    names = [inner.name for inner in classes]
    groups = ({inner.name for inner in _subfolders(path)} for path in siblings if path.name.lower() in _SPLIT_NAMES)
    labels = numbered(names + [name for group in groups if group & set(names) for name in group])
    pairs = [(path, label) for paths, label in zip(files, labels, strict=False) for path in paths]
    return [path for path, _ in pairs], [label for _, label in pairs]


def _subfolders(root: Path) -> list[Path]:
    with os.scandir(root) as entries:
        return sorted(path for entry in entries if entry.is_dir() and _visible(path := Path(entry.path)))


def _visible(path: Path) -> bool:
    return not path.name.startswith((".", "__", "@"))


def _is_image(path: Path, root: Path) -> bool:
    inner = path.parts[len(root.parts) :]
    return path.suffix.lower() in SUFFIXES and all(_visible(Path(part)) for part in inner)


def manifest(path: Path) -> Listing:
    """The columns path and label, under the first row that names both. Paths start from the manifest's folder."""
    with blaming(f"Cannot read {path}", "Save it as CSV in UTF-8."):
        lines = path.read_text("utf-8-sig").splitlines()
        tables = [
            [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=mark, skipinitialspace=True)]
            for mark in ",;\t"
        ]
    for rows in tables:
        for at, row in enumerate(rows):
            if {"path", "label"} <= set(header := [cell.lower() for cell in row]):
                body = enumerate(rows[at + 1 :], at + 2)
                return _entries(path, {line: dict(zip(header, row, strict=False)) for line, row in body if any(row)})
    raise InputError(f"{path} has no header with the columns path and label. Add the line: path,label")


def _entries(path: Path, rows: dict[int, dict[str, str]]) -> Listing:
    if not rows:
        raise InputError(f"{path} lists no images. Add a row for each.")
    files = []
    for line, row in rows.items():
        if not (row.get("path") and row.get("label")):
            raise InputError(f"Line {line} of {path} lacks a path or a label. Give both.")
        files.append(path.parent / row["path"].replace("\\", "/"))
        if not files[-1].is_file():
            raise InputError(f"Line {line} of {path} names {files[-1]}, which is not a file. Correct the path.")
    return files, numbered([row["label"] for row in rows.values()])


def _whole(text: str) -> int | None:
    """A whole number, as a spreadsheet may write it: 12, 12,0 or 1.20E+01."""
    if not re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]\d\d?)?", text):
        return None
    return int(number) if (number := float(text.replace(",", "."))).is_integer() else None


def numbered(names: Sequence[str]) -> list[int]:
    """A number is itself, and a WordNet id its ImageNet class. Other names count from 0, in sorted order."""
    numbers = list(map(_whole, names))
    if None not in numbers:
        return [number for number in numbers if number is not None]
    order = sorted(set(names))
    if all(re.fullmatch(r"n\d{8}", name) for name in order):
        from timm.data import ImageNetInfo  # It takes a second to import.

        order = imagenet if set(order) <= set(imagenet := ImageNetInfo().label_names()) else order
    elif 2 * numbers.count(None) < len(names) and sum(name.isdigit() for name in order) > len(order) - 3:
        odd = names[numbers.index(None)]
        raise InputError(f"The label {odd!r} stands among class numbers. Give it a number, or remove it.")
    positions = {name: at for at, name in enumerate(order)}
    return [positions[name] for name in names]
