"""`compare`: runs of `evaluate` side by side, and each later one paired with the first, image by image."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a3d.core.errors import InputError
from a3d.core.metrics import headlines, metric
from a3d.core.statistics import around_mean
from a3d.evaluation.result import Evaluation
from a3d.runtime.folder import read_result, settings_of


class Change(NamedTuple):
    """Of one score, on the images that two runs share."""

    run: str
    score: str
    n: int
    difference: float
    """The later run's mean, less the first's."""
    interval: tuple[float, float] | None
    regressed: list[int]
    """The ids, in the later run, of the images that got worse."""
    improved: list[int]


class Regression(NamedTuple):
    run: str
    score: str
    id: int
    file: str
    label: str
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    results: Mapping[str, Evaluation]
    changes: list[Change]
    regressions: list[Regression]
    warnings: list[str]
    """How the runs are unlike, apart from their models."""


def compare(folders: Sequence[Path]) -> Comparison:
    if len({folder.resolve() for folder in folders}) < 2:
        raise InputError("Give at least two different run folders, the earlier one first.")
    short = len({folder.resolve().name for folder in folders}) == len(folders)
    named, results = {folder.resolve().name if short else str(folder): folder for folder in folders}, {}
    for name, folder in named.items():
        if (record := read_result(folder))["verb"] != "evaluate":
            raise InputError(f"{name} is not a run of evaluate. Only those can be compared.")
        results[name] = Evaluation.load(folder, record)
    (first, before), *later = results.items()
    changes, regressions, warnings = list[Change](), list[Regression](), _unlike(named, results)
    for name, after in later:
        old, new = _paired(before, after, named[first], named[name])
        if len(old) < max(before.n, after.n):
            warnings.append(
                f"{first} has {before.n} images and {name} {after.n}. Only the {len(old)} in both are paired."
            )
        if relabelled := int((before.labels[old] != after.labels[new]).sum()):
            warnings.append(f"{relabelled} of the paired images have another label in {name} than in {first}.")
        for score in headlines(before.values.keys() & after.values.keys()) if len(old) else ():
            if score == "adversarial" and not (before.finished[old].all() and after.finished[new].all()):
                warnings.append(f"Time ran out in {first} or {name}, so their robust accuracies are not compared.")
                continue
            was, now = before.values[score][old].double(), after.values[score][new].double()
            gain, ids = (now - was) * (1 if metric(score).kind == "accuracy" else -1), after.index.ids[new]
            worse, better = gain < -1e-6, gain > 1e-6
            figures = len(ids), float((now - was).mean()), _interval(score, now - was)
            changes.append(Change(name, score, *figures, ids[worse].tolist(), ids[better].tolist()))
            for at, *values in zip(*(column[worse].tolist() for column in (new, was, now)), strict=True):
                label, files = int(after.labels[at]), after.index.files
                about = int(after.index.ids[at]), files[at] if files else "", after.index.names.get(label, str(label))
                regressions.append(Regression(name, score, *about, *values))
    return Comparison(results, changes, regressions, warnings)


def _interval(score: str, differences: Tensor) -> tuple[float, float] | None:
    """For right-or-wrong, one made-up pair each way keeps it honest when few images differ (Bonett and Price 2012)."""
    extra = differences.new_tensor([-1, 1] if score in ("clean", "adversarial") else [])
    return around_mean(torch.cat([differences, extra]).numpy(), shares=False)


def _paired(before: Evaluation, after: Evaluation, *folders: Path) -> tuple[Tensor, Tensor]:
    """The positions of the same images in both, whatever their order and their preprocessing."""
    if before.index.marks is None or after.index.marks is None:
        same = len({settings_of(folder)["data"] for folder in folders}) == 1
        return torch.arange(before.n * same), torch.arange(before.n * same)

    def keyed(marks: Tensor) -> dict[Hashable, int]:
        seen, positions = Counter[int](), dict[Hashable, int]()
        for at, mark in enumerate(marks.tolist()):
            seen[mark] += 1
            positions[mark, seen[mark]] = at
        return positions

    old, new = keyed(before.index.marks), keyed(after.index.marks)
    pairs = torch.tensor([(old[key], at) for key, at in new.items() if key in old], dtype=torch.long).view(-1, 2)
    return pairs[:, 0], pairs[:, 1]


def _unlike(folders: Mapping[str, Path], results: Mapping[str, Evaluation]) -> list[str]:
    conditions: dict[str, list[Any]] = {}
    for name, result in results.items():
        targets = settings_of(folders[name]).get("targets")
        attack = {"threat or attack": (result.threat, result.attack, targets)} if result.assault else {}
        noise = {f"{check} source": text for check, text in result.sources.items() if metric(check).kind != "number"}
        for what, value in (attack | noise).items():
            conditions.setdefault(what, []).append(value)
    unlike = [what for what, values in conditions.items() if any(value != values[0] for value in values)]
    doubts = [f"{name} is inconclusive. {reason}" for name, result in results.items() for reason in result.reasons]
    return [f"These runs differ in their {what}." for what in unlike] + doubts
