"""The checks other than the attack: run on a few images at a time, so that nothing they generate is kept."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from a3d.core import devices, events, seeding
from a3d.core.errors import InputError
from a3d.core.options import EvaluateOptions
from a3d.evaluation.checks.base import Check, Part, Values
from a3d.evaluation.checks.natural import corruption, perturbation
from a3d.evaluation.checks.norms import NoDerivative, norm
from a3d.evaluation.checks.system import CHANGE, system
from a3d.evaluation.examiner import Examiner
from a3d.runtime.files import Record
from a3d.runtime.folder import Run

PROFILE, SAVE_PERIOD = "profile.safetensors", 8.0
MAKERS: dict[str, Callable[[Sequence[str], Part, EvaluateOptions], Check]] = {
    "corruption": corruption,
    "perturbation": perturbation,
    "system": system,
    "jacobian": norm,
    "hessian": norm,
}


@dataclass(frozen=True)
class Profile:
    values: Values = field(default_factory=dict)
    changes: dict[str, float] = field(default_factory=dict)
    """How many levels of 255 each variant of system noise moved the pixels."""
    sources: dict[str, str] = field(default_factory=dict)
    forwards: Tensor | int = 0
    backwards: Tensor | int = 0

    @classmethod
    def of(cls, table: Mapping[str, Tensor], record: Record) -> "Profile":
        """From the stored form."""
        values = {name: table[name] for name in record["scores"]}
        changes = {name.removeprefix(CHANGE): float(row.mean()) for name, row in table.items() if CHANGE in name}
        return cls(values, changes, record["sources"], table["forwards"], table["backwards"])


def planned(examiner: Examiner, options: EvaluateOptions) -> tuple[dict[str, Check], list[str]]:
    """The checks, each refused now if it cannot run; and why `all` leaves any out."""
    whole, checks, notes = Part(examiner.classifier, examiner.images, examiner.seed), {}, []
    for kind, make in MAKERS.items():
        try:
            if patterns := options.patterns(kind):
                checks[kind] = make(patterns, whole, options)
        except NoDerivative as error:
            if kind in options.checks:
                raise InputError(f"{error} Leave it out of checks, or give a differentiable model.") from error
            notes.append(f"{error} It was left out.")
    examiner.bill.forwards[0] += whole.forwards
    examiner.bill.backwards[0] += whole.backwards
    return checks, notes


def profile(examiner: Examiner, checks: Mapping[str, Check], run: Run) -> Profile:
    """Go on from the run's table of values, in which NaN marks what is still to do."""
    classifier, images, count = examiner.classifier, examiner.images, len(examiner.images)
    table, record = run.load(PROFILE, "profile") or ({}, {})
    table = {name: torch.zeros(count, dtype=torch.long) for name in ("forwards", "backwards")} | table
    tasks = [pair for check in checks.values() for pair in check.tasks.items()]
    size, saved = devices.batch_size(classifier.device, classifier.activations), time.perf_counter()

    def save() -> None:
        nonlocal saved
        run.save(PROFILE, "profile", table, record)
        run.log({"checking": True, "seconds": time.perf_counter() - saved})
        saved = time.perf_counter()

    def perform(task: Callable[[Part], Values], part: Part, rows: slice) -> None:
        part.forwards = part.backwards = 0
        for name, values in task(part).items():
            table.setdefault(name, torch.full((count,), torch.nan))[rows] = values
        table["forwards"][rows] += part.forwards
        table["backwards"][rows] += part.backwards

    try:
        for first in range(0, count, size):
            part = Part(classifier, images[rows := slice(first, first + size)], examiner.seed)
            with seeding.seeded(examiner.seed, classifier.device, 2, first):
                for number, (name, task) in enumerate(tasks, 1):
                    if name not in table or table[name][rows].isnan().any():
                        perform(task, part, rows)
                    if time.perf_counter() - saved > SAVE_PERIOD:
                        save()
                    events.progress("Checking", first + len(part.images) * number / len(tasks), count)
        bill = torch.stack(examiner.bill)
        table |= (other := {"clean": examiner.clean, "labels": images.labels, "ids": images.ids, "bill": bill})
        for check in checks.values():
            table |= check.summary(table)
        record["scores"] = sorted(
            name for name in table.keys() - {*other, "forwards", "backwards"} if CHANGE not in name
        )
        record["sources"] = {kind: check.source for kind, check in checks.items()}
    except InputError:
        save()
        raise
    save()
    return Profile.of(table, record)


def samples(examiner: Examiner, checks: Mapping[str, Check]) -> dict[str, Tensor]:
    """The first image, and what the checks make of it."""
    part = Part(examiner.classifier, examiner.images[:1], examiner.seed)
    shown = {name: pixels[0] for check in checks.values() for name, pixels in check.samples(part).items()}
    return shown and {"clean": part.pixels[0]} | shown
