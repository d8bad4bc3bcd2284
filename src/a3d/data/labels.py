"""From classes as they are written to the model's numbers for them."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

from a3d.core.errors import InputError, blaming, bounded
from a3d.core.intake import Intake


class Sorted(dict[int, str]):
    """Names that got their numbers from sorted order alone, which is right only if no class is missing."""


def listed(classes: Sequence[str]) -> tuple[str, ...]:
    """The option `classes`: the names, or the one name of their file."""
    if len(classes) > 1:
        return tuple(classes)
    with blaming(f"Cannot read the classes {classes[0]}", "Give several names, or a UTF-8 file with one on each line."):
        lines = bounded(Path(classes[0]).expanduser(), 16).read_text("utf-8-sig").splitlines()
    return tuple(name for line in lines if (name := line.strip()))


def shown(intake: Intake) -> dict[int, str]:
    return {number: name.partition(",")[0] for number, name in enumerate(intake.classes)}


def numbered(written: Sequence[str], intake: Intake) -> tuple[list[int], dict[int, str]]:
    """Each label's number, and the classes' names."""
    distinct = sorted(set(written))
    if not (numbers := by_name(distinct, intake) or _in_imagenet(distinct, intake) or _as_written(distinct)):
        numbers = _in_order(distinct, written)
        return [numbers[name] for name in written], Sorted(enumerate(distinct))
    names = {number: name for name, number in numbers.items() if _whole(name) is None}
    known = shown(intake) if all(_whole(name) is not None or _wordnet(name) for name in distinct) else {}
    return [numbers[name] for name in written], names | known


def renumbered(numbers: Tensor, names: dict[int, str], intake: Intake) -> tuple[Tensor, dict[int, str]]:
    """A source's own numbers stand, unless the model knows all their names."""
    distinct, found = list(names.values()), {}
    with nullcontext() if intake.strict else suppress(InputError):
        found = by_name(distinct, intake)
    if not (found := found or _in_imagenet(distinct, intake)) or numbers.max() >= len(names):
        return numbers, names
    return torch.tensor([found[name] for name in distinct])[numbers], {at: name for name, at in found.items()}


def by_name(distinct: Sequence[str], intake: Intake) -> dict[str, int]:
    """By the model's own names. Empty if the data does not use those."""

    def plain(name: str) -> str:
        return " ".join(re.split(r"[\s_-]+", name.strip().casefold()))

    owners: dict[str, set[int]] = {}
    for number, synonyms in enumerate(intake.classes):
        for name in [synonyms, *synonyms.split(",")]:
            owners.setdefault(plain(name), set()).add(number)
    found = {name: owners.get(plain(name), set()) for name in distinct}
    for name, numbers in found.items():  # A whole name as it is spelt goes before synonyms.
        found[name] = {number for number in numbers if intake.classes[number] == name} or numbers
    unmatched = [name for name, numbers in found.items() if not numbers]
    numeric = all(_whole(name) is not None for name in distinct)
    if unmatched and (numeric or (not intake.strict and 2 * len(unmatched) >= len(distinct))):
        return {}
    if odd := [name for name, numbers in found.items() if len(numbers) != 1]:
        count = "several classes" if found[odd[0]] else "no class"
        raise InputError(f"The model has {count} called {odd[0]!r}. Rename it, give class numbers, or set classes.")
    return {name: min(numbers) for name, numbers in found.items()}


def _in_imagenet(distinct: Sequence[str], intake: Intake) -> dict[str, int]:
    """WordNet ids are ImageNet's classes, except to a model that has just these classes."""
    if not (distinct and all(map(_wordnet, distinct))) or intake.outputs in (0, len(distinct)):
        return {}
    from timm.data import ImageNetInfo  # It takes a second to import.

    positions = {name: at for at, name in enumerate(ImageNetInfo().label_names())}
    return {name: positions[name] for name in distinct} if positions.keys() >= set(distinct) else {}


def _as_written(distinct: Sequence[str]) -> dict[str, int]:
    numbers = {name: number for name in distinct if (number := _whole(name)) is not None}
    return numbers if len(numbers) == len(distinct) else {}


def _in_order(distinct: Sequence[str], written: Sequence[str]) -> dict[str, int]:
    numbers = {name for name in distinct if _whole(name) is not None}
    if 2 * sum(name in numbers for name in written) > len(written) and len(numbers) > len(distinct) - 3:
        odd = next(name for name in distinct if name not in numbers)
        raise InputError(f"The label {odd!r} stands among class numbers. Give it a number, or remove it.")
    if len(folded := {name.casefold(): name for name in distinct}) < len(distinct):
        odd = next(name for name in distinct if folded[name.casefold()] != name)
        raise InputError(f"The labels {odd!r} and {folded[odd.casefold()]!r} differ only in case. Spell them alike.")
    return {name: at for at, name in enumerate(distinct)}


def _wordnet(name: str) -> bool:
    return bool(re.fullmatch(r"n\d{8}", name))


def _whole(text: str) -> int | None:
    """A whole number, as a spreadsheet may write it: 12, 12,0 or 1.20E+01."""
    if not re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]\d\d?)?", text):
        return None
    return int(number) if (number := float(text.replace(",", "."))).is_integer() else None
