"""The attack, shard by shard. Each is stored as soon as it is done, and many examples then stay on the disk."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Bill, Oracle
from a3d.attacks.access.tape import Recorder, Snapshot, Watcher
from a3d.attacks.attack import Attack
from a3d.core import events, rows, seeding
from a3d.core.errors import InputError, ModelError
from a3d.core.options import EvaluateOptions
from a3d.data.spool import KEPT
from a3d.evaluation.examiner import Examiner, Outcome, Share
from a3d.runtime.files import read_tensors
from a3d.runtime.folder import Run, settings_of
from a3d.runtime.workers import Workers

TAPE = "tape.safetensors"


def planned(examiner: Examiner, options: EvaluateOptions) -> list[Tensor]:
    """The shards' positions. A folder keeps those that it began with; a time limit and workers want more."""
    count, images = len(examiner.shards()), len(examiner.images)
    count = max(count, min(8 * count, images // 16)) if options.minutes else count
    count = settings_of(options.out).get("shards") or -(-count // options.workers) * options.workers
    return list(torch.arange(images).tensor_split(min(count, images)))


class _Job(NamedTuple):
    number: int
    first: int
    share: Share
    seconds: float
    """That it may take."""


class _OutOfTime(BaseException):
    """No attack's handler of errors takes it."""


@dataclass(frozen=True)
class _Attacker:
    examiner: Examiner
    attack: Attack
    oracle: Oracle
    run: Run
    total: int

    def __call__(self, job: _Job) -> tuple[Outcome, float]:
        """The outcome and its seconds. The attack goes on from where the tape left off."""
        started, examiner, size = time.perf_counter(), self.examiner.given(job.share), len(job.share.images)
        oracle = replace(self.oracle, bill=examiner.bill)
        passes = (
            self.attack.evaluations(examiner.classifier.classes) * oracle.draws * (20 if oracle.survey.jagged else 1)
        )

        def tick() -> None:
            if time.perf_counter() - started > job.seconds:
                raise _OutOfTime
            if events.heard():
                share = min(float(oracle.bill.forwards.max()) / passes, 0.95)
                events.progress("Attacking", job.first + share * size, self.total)

        def save(snapshot: Snapshot) -> None:
            self.run.save(_tape(job.number), "tape", snapshot, {})

        snapshot, _ = self.run.load(_tape(job.number), "tape") or ({}, {})
        snapshot = snapshot if len(snapshot.get("bill/0", ())) == size else {}
        tape = Recorder(tick, oracle.bill, save, snapshot) if self.run.folder else Watcher(tick)
        try:
            tick()
            with seeding.seeded(examiner.seed, examiner.classifier.device, 1, job.number):
                outcome = examiner.examine(self.attack, replace(oracle, tape=tape), torch.arange(size))
        except _OutOfTime:
            if job.seconds > 0:
                tape.flush()
            outcome = examiner.unfinished()
        except ModelError as error:
            tape.flush()
            kept = f"The progress is saved: the same call on {self.run.folder} goes on from here."
            advice = kept if self.run.folder else "Give `out`, and a run can be resumed."
            raise ModelError(f"{error} {advice}") from error.__cause__
        return outcome, time.perf_counter() - started


def attacked(
    examiner: Examiner, attack: Attack, oracle: Oracle, shards: Sequence[Tensor], run: Run, workers: Workers, end: float
) -> tuple[Outcome, "Examples"]:
    """Every image's outcome, and apart from that the examples. Nothing is attacked after the time `end`."""
    images, done, whole = examiner.images, set[int](), list[Outcome]()
    held = None if run.folder and 4 * math.prod(images.store.shape) > KEPT else torch.empty(images.store.shape)

    def note(number: int, outcome: Outcome) -> None:
        if held is not None:
            held[shards[number]] = outcome.examples
        outcome = outcome._replace(examples=torch.empty(len(shards[number]), 0))
        if not whole:  # Kept apart, each shard's small tensors would pin the memory that its large ones had.
            whole.append(rows.apply(lambda column: column.new_empty(len(images), *column.shape[1:]), outcome))
        rows.put(whole[0], shards[number], outcome)
        done.add(number)
        events.progress("Attacking", sum(len(shards[number]) for number in done), len(images))

    for number in range(len(shards)):
        stored = run.load(_shard(number), "shard", "examples" * (held is None))
        if stored and not stored[0]["distances"].isnan().any():
            note(number, unpacked(stored[0]))
    logged = {entry.get("shard") for entry in run.journal()}
    pending = [number for number in range(len(shards)) if number not in done]
    jobs = (_Job(at, int(shards[at][0]), examiner.share(shards[at]), end - time.perf_counter()) for at in pending)
    attacker = _Attacker(examiner.portable(), attack, oracle, workers.run(run), len(images))
    for position, (outcome, seconds) in workers.mapper(attacker)(jobs) if pending else ():
        positions = shards[number := pending[position]]
        about = {"labels": images.labels[positions], "ids": images.ids[positions]}
        run.save(_shard(number), "shard", packed(outcome) | about, {})
        if not outcome.distances.isnan().any():
            if number not in logged:  # Else its file was damaged.
                run.log({"shard": number, "images": len(positions), "seconds": seconds / workers.count})
            run.discard(_tape(number))
        note(number, outcome)
        del outcome
    files = [run.folder.absolute() / _shard(number) for number in range(len(shards))] if run.folder else []
    return whole[0], Examples(held, files, list(map(len, shards)))


def _shard(number: int) -> str:
    return f"shards/{number:06}.safetensors"


def _tape(number: int) -> str:
    return TAPE.replace(".", f"-{number}.") if number else TAPE


@dataclass(frozen=True)
class Examples:
    held: Tensor | None
    files: Sequence[Path]
    sizes: Sequence[int]

    def parts(self, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Shard by shard, the positions where the mask holds, and the examples there."""
        for number, positions in enumerate(torch.arange(len(wanted)).split(list(self.sizes))):
            if len(chosen := positions[wanted[positions]]) and self.held is not None:
                yield chosen, self.held[chosen]
            elif len(chosen):
                yield chosen, read_tensors(self.files[number], "shard")[0]["examples"][chosen - positions[0]]

    def whole(self) -> Tensor:
        if self.held is not None:
            return self.held
        return rows.collected((read_tensors(file, "shard")[0]["examples"] for file in self.files), sum(self.sizes))


def stored(folder: Path, images: int) -> tuple[dict[str, Tensor], Examples]:
    """The shards of a finished run, as one."""
    files = sorted(folder.absolute().glob("shards/*.safetensors"))
    shards = [read_tensors(path, "shard", "examples")[0] for path in files]
    if sum(sizes := [len(shard["labels"]) for shard in shards]) != images:
        raise InputError(f"{folder} lacks some of its shards. Run its command again.")
    examples = Examples(None, files, sizes)
    if sum(file.stat().st_size for file in files) <= KEPT:
        examples = replace(examples, held=examples.whole())
    return {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}, examples


def packed(outcome: Outcome) -> dict[str, Any]:
    named = outcome._asdict()
    return named.pop("bill")._asdict() | named


def unpacked(tensors: Mapping[str, Any]) -> Outcome:
    bill = Bill(*(tensors[name] for name in Bill._fields))
    named = {"examples": torch.empty(len(bill.forwards), 0), **tensors, "bill": bill}
    return Outcome(*(named[name] for name in Outcome._fields))
