"""Which files a folder of classes or a CSV manifest holds, and their labels."""

import csv
import os
from pathlib import Path
from unicodedata import normalize

from a3d.core.errors import InputError, blaming, bounded

Listing = tuple[list[Path], list[str]]
"""The files, and each one's class as it is written. Any further ones only help to number those."""
MANIFEST_MB = 256
_ENDS = (
    "apng avif bmp cr2 dcm dng gif heic heif j2k jfif jp2 jpe jpeg jpg jxl nef pbm pgm png pnm ppm tga tif tiff webp"
)
SUFFIXES = {f".{end}" for end in _ENDS.split()}
"""Pillow cannot read them all, but an image must be named in an error, and never passed over."""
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
    files = [sorted(path for path in _within(inner) if _is_image(path, root)) for inner in classes]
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
    labels = [name for paths, name in zip(files, names, strict=True) for _ in paths]
    others = [name for group in groups if group & set(names) for name in group]
    return [path for paths in files for path in paths], labels + others


def _subfolders(root: Path) -> list[Path]:
    with os.scandir(root) as entries:
        return sorted(path for entry in entries if entry.is_dir() and _visible(path := Path(entry.path)))


def _within(root: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(root, followlinks=True) for name in names]


def _visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name not in ("__MACOSX", "__pycache__", "@eaDir")


def _is_image(path: Path, root: Path) -> bool:
    inner = path.parts[len(root.parts) :]
    return path.suffix.lower() in SUFFIXES and all(_visible(Path(part)) for part in inner)


def manifest(path: Path) -> Listing:
    """The columns path and label, under the first row that names both. Paths start from the manifest's folder."""
    with blaming(f"Cannot read {path}", "Save it as CSV in UTF-8."):
        lines = bounded(path, MANIFEST_MB).read_text("utf-8-sig").splitlines()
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
        written = row["path"].replace("\\", "/")
        forms = (path.parent / normalize(form, written) for form in ("NFC", "NFD"))  # macOS writes accents apart.
        files.append(file if (file := path.parent / written).is_file() else next(filter(Path.is_file, forms), file))
        if not files[-1].is_file():
            raise InputError(f"Line {line} of {path} names {files[-1]}, which is not a file. Correct the path.")
    return files, [row["label"] for row in rows.values()]
