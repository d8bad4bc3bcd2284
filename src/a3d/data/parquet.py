"""The Hugging Face hub's parquet files: one column of encoded images, and one of labels."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from a3d.core.errors import InputError, blaming, library
from a3d.data import labels
from a3d.data.images import Images, checked, class_numbers
from a3d.data.listings import SPLITS
from a3d.data.photos import Photos
from a3d.data.reading import IMAGE_KEYS, LABEL_KEYS, Reading

_FIX = "Give whole parquet files with the columns image and label."


def inside(root: Path) -> list[Path]:
    return sorted([*root.glob("*.parquet"), *root.glob("*/*.parquet")])


def read(source: Path, split: str, reading: Reading) -> Images:
    parquet = library("pyarrow.parquet", "pyarrow")
    with blaming(f"Cannot read {source}", _FIX):
        for paths in _splits(source, split):
            files = [parquet.ParquetFile(path) for path in paths]
            schema = files[0].schema_arrow
            image, label = (_column(schema.names, keys, paths[0]) for keys in (IMAGE_KEYS, LABEL_KEYS))
            written = [value for file in files for value in file.read([label])[0].to_pylist()]
            if set(written) != {-1}:  # The hub's mark for a split whose labels are secret.
                break
        if None in written:
            raise InputError(f"Row {written.index(None)} of {source} has no label. Remove it.")
        if isinstance(written[0], str):
            written, names = labels.numbered(written, reading.intake)
            numbers = class_numbers(written, "labels")
        else:
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            names = dict(enumerate(features.get(label, {}).get("names", ())))
            numbers, names = labels.renumbered(class_numbers(written, "labels"), names, reading.intake)
        ids = reading.positions(numbers)
        store = Photos.written(_contents(files, image, ids), reading.size, reading.intake)
        return checked(store, numbers[ids], ids, names)


def _splits(source: Path, split: str) -> list[list[Path]]:
    """The groups of files that could be this split, best first."""
    if not source.is_dir():
        return [[source]]
    words = {path: set(re.split(r"[\W_]", str(path.relative_to(source)).lower())) for path in inside(source)}
    if not any(found & {*SPLITS["train"], *SPLITS["test"]} for found in words.values()):
        return [list(words)]
    if not (groups := [group for name in SPLITS[split] if (group := [path for path in words if name in words[path]])]):
        raise InputError(f"{source} has no {split} split. Give the file, or a folder with only the files, to use.")
    if len(folders := {path.parent for path in groups[0]}) > 1:
        raise InputError(f"{source} holds several data sets, such as {min(folders).name}. Give the folder of one.")
    return groups


def _column(columns: Sequence[str], keys: Sequence[str], path: Path) -> str:
    if not (found := [column for key in keys for column in columns if column.lower() == key]):
        raise InputError(f"{path} has the columns {', '.join(columns)}, and no {keys[0]}. {_FIX}")
    return found[0]


def _contents(files: Sequence[Any], column: str, ids: Tensor) -> Iterator[tuple[str, bytes]]:
    wanted, first = set(ids.tolist()), 0
    for file, group in [(one, number) for one in files for number in range(one.num_row_groups)]:
        rows = range(first, first := first + file.metadata.row_group(group).num_rows)
        if not wanted.isdisjoint(rows):
            cells = (cell for batch in file.iter_batches(64, [group], [column]) for cell in batch[0])
            for row, cell in zip(rows, cells, strict=True):
                if row in wanted:
                    content = value["bytes"] if isinstance(value := cell.as_py(), dict) else value
                    if not isinstance(content, bytes):
                        raise InputError(f"Row {row} holds no encoded image in the column {column}. {_FIX}")
                    yield f"row-{row}", content
