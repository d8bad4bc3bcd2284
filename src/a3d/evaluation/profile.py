"""The checks other than the attack: run on a few images at a time, so that nothing they generate is kept."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from a3d.core import devices, events, seeding
from a3d.core.errors import InputError
from a3d.core.options import EvaluateOptions
from a3d.data.images import Images
from a3d.evaluation.checks.base import Check, Part, Values
from a3d.evaluation.checks.natural import corruption, perturbation
from a3d.evaluation.checks.norms import NoDerivative, norm
from a3d.evaluation.checks.system import CHANGE, system
from a3d.evaluation.examiner import Examiner
from a3d.runtime.files import Record
from a3d.runtime.folder import Run
from a3d.runtime.workers import Workers

PROFILE, SAVE_PERIOD = "profile.safetensors", 8.0
_Job = tuple[int, Images, Sequence[int]]
"""A batch's first position, its images, and the numbers of the tasks."""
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


def _perform(
    examiner: Examiner, tasks: Sequence[Callable[[Part], Values]], job: _Job
) -> tuple[slice, Values, int, Any]:
    (first, images, numbers), values = job, Values()
    part = Part(examiner.classifier, images, examiner.seed)
    for number in numbers:
        with seeding.seeded(examiner.seed, examiner.classifier.device, 2, first, number):
            values |= tasks[number](part)
    return slice(first, first + len(images)), values, part.forwards, part.backwards


def profile(examiner: Examiner, checks: Mapping[str, Check], run: Run, workers: Workers) -> Profile:
    """Go on from the run's table of values, in which NaN marks what is still to do."""
    classifier, images, count = examiner.classifier, examiner.images, len(examiner.images)
    table, record = run.load(PROFILE, "profile") or ({}, {})
    table = {name: torch.zeros(count, dtype=torch.long) for name in ("forwards", "backwards")} | table
    names, tasks = zip(*(pair for check in checks.values() for pair in check.tasks.items()), strict=True)
    done = sum(int((~table[name].isnan()).sum()) for name in names if name in table) / len(names)
    size, saved = devices.batch_size(classifier.device, classifier.activations), time.perf_counter()

    def save() -> None:
        nonlocal saved
        run.save(PROFILE, "profile", table, record)
        run.log({"checking": True, "seconds": time.perf_counter() - saved})
        saved = time.perf_counter()

    def jobs() -> Iterator[_Job]:
        """A worker gets all that is left of a batch. This process takes one task at a time, to save more often."""
        for first in range(0, count, size):
            some = images[positions := torch.arange(first, min(first + size, count))]
            left = [at for at, name in enumerate(names) if name not in table or table[name][positions].isnan().any()]
            yield from ((first, some, group) for group in ([left] if workers.engine else zip(left)) if group)

    performed = workers.mapper(partial(_perform, examiner.portable(), tasks))
    try:
        for _, (rows, values, forwards, backwards) in performed(jobs()):
            for name, column in values.items():
                table.setdefault(name, torch.full((count,), torch.nan))[rows] = column
            table["forwards"][rows] += forwards
            table["backwards"][rows] += backwards
            if time.perf_counter() - saved > SAVE_PERIOD:
                save()
            done += (rows.stop - rows.start) * len(values.keys() & names) / len(names)
            events.progress("Checking", done, count)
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
