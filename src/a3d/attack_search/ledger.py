"""What every cell has done to every image, so that none meets the same image twice.

A case is one image on one model. A cell's effect on it depends only on the cells since the last restart, so what
is recorded here serves every sequence that has those cells in a row.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from collections.abc import Sequence as Several
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks import Cell, Sequence
from a3d.attacks.access.oracle import Bill, Oracle
from a3d.attacks.attack import Job
from a3d.attacks.goal import Batch, Found
from a3d.core import rows, seeding
from a3d.evaluation.examiner import Examiner
from a3d.runtime.files import Record
from a3d.runtime.folder import Run
from a3d.runtime.workers import Mapper, Workers

POINTS = 2**29
"""The bytes of cells' last points that are kept. Older ones are computed again if a cell goes on from them."""


class Effect(NamedTuple):
    """Per case."""

    broken: Tensor
    margin: Tensor
    """The nearest that it came to success."""
    passes: Tensor
    seconds: Tensor

    @classmethod
    def none(cls, cases: int) -> "Effect":
        zeros = torch.zeros(cases, dtype=torch.float64)
        return cls(zeros > 0, zeros - torch.inf, zeros, zeros.clone())


@dataclass
class _Page:
    """One cell after certain others."""

    salt: int
    cell: Cell
    before: "_Page | None"
    effect: Effect
    group: Tensor
    """Per case, its place in `groups`, or -1 if the cell has not met it."""
    groups: list[Tensor] = field(default_factory=list)
    """The cases that were attacked together."""


class _Strike(NamedTuple):
    """One worker's part of a group. Candidates share their cells, so it is a cell's images that are divided."""

    cell: Cell
    salt: int
    first: int
    batch: Batch
    last: Tensor | None


def _strike(examiner: Examiner, oracle: Oracle, strike: _Strike) -> tuple[Found, Tensor]:
    """What the cell finds, and its passes."""
    batch, device = strike.batch.salted(strike.salt), examiner.classifier.device
    oracle = replace(oracle, bill=Bill.empty(int(batch.line.max()) + 1, device))
    with seeding.seeded(examiner.seed, device, 1, strike.salt, strike.first):
        found = strike.cell.run(Job(oracle, examiner.threat, batch), strike.last)
    return found, (oracle.bill.forwards + oracle.bill.backwards)[batch.line]


class Ledger:
    def __init__(self, examiners: Several[Examiner], run: Run, workers: Workers) -> None:
        self.workers = workers
        self.examiners, self.run, self.images = examiners, run, len(examiners[0].images)
        self.clean = torch.cat([examiner.clean > 0.5 for examiner in examiners])
        self._random = torch.tensor([examiner.habits.random for examiner in examiners]).repeat_interleave(self.images)
        """Where no success is sure, so that every cell runs."""
        self._strikers: dict[tuple[int, str], Mapper[_Strike, tuple[Found, Tensor]]] = {}
        self._pages: dict[int, _Page] = {}
        self._points = OrderedDict[tuple[int, int], Tensor]()
        self._journal = {(entry["salt"], *entry["cases"]): entry for entry in run.journal()}
        self._passes, self.seconds = 0, 0.0

    @property
    def passes(self) -> int:
        """All that has been spent on the models, checks and the verifier included."""
        return self._passes + sum(int((one.bill.forwards + one.bill.backwards).sum()) for one in self.examiners)

    def cases(self, positions: Tensor) -> Tensor:
        """A mask of the images at these positions, on every model."""
        return torch.isin(torch.arange(len(self.clean)) % self.images, positions)

    def measure(self, sequence: Sequence, cases: Tensor) -> Effect:
        """Its effect where the mask `cases` holds. The passes are those that it takes when run by itself."""
        total, page = Effect.none(len(cases)), None
        for salt, cell in sequence.salted_cells():
            if salt not in self._pages:
                before, unmet = None if cell.restart else page, torch.full((len(cases),), -1)
                self._pages[salt] = _Page(salt, cell, before, Effect.none(len(cases)), unmet)
            page, standing = self._pages[salt], cases & self.clean & (self._random | ~total.broken)
            for group in self._grouped(standing & (page.group < 0)):
                self._enter(page, group)
            broken, margin, passes, seconds = rows.where(standing, page.effect, Effect.none(len(cases)))
            total = Effect(
                total.broken | broken, total.margin.maximum(margin), total.passes + passes, total.seconds + seconds
            )
        return total

    def _grouped(self, cases: Tensor) -> Iterator[Tensor]:
        for model, (examiner, mask) in enumerate(zip(self.examiners, cases.split(self.images), strict=True)):
            if mask.any():
                yield from (mask.nonzero()[:, 0] + model * self.images).split(len(examiner.shards()[0]))

    def _enter(self, page: _Page, group: Tensor) -> None:
        page.group[group] = len(page.groups)
        page.groups.append(group)
        self._striker(int(group[0]) // self.images, page.cell)  # A resumed search counts its checks alike.
        if not (entry := self._journal.pop((page.salt, *group.tolist()), None)):
            self.run.log(entry := self._judged(page))
        passes = torch.tensor(entry["passes"], dtype=torch.float64)
        seconds = passes * entry["seconds"] / passes.sum().clamp(min=1)
        margin = torch.tensor(entry["margin"], dtype=torch.float64)
        rows.put(page.effect, group, Effect(torch.tensor(entry["broken"]), margin, passes, seconds))
        self._passes += sum(entry["passes"]) + entry["verified"]
        self.seconds += entry["seconds"]

    def _judged(self, page: _Page) -> Record:
        """Attack the page's latest group. Only the verifier's word breaks a case."""
        examiner, batch, found, passes, seconds = self._attack(page, len(page.groups) - 1)
        broken, claimed = torch.zeros_like(found.broken), (found.margin > 0).nonzero()[:, 0]
        if len(claimed):
            points, origin, label = rows.take((found.point, batch.origin, batch.label), claimed)
            with seeding.seeded(examiner.seed, origin.device, 2, page.salt):
                broken[claimed] = examiner.verifier.judge(points, origin, label, targeted=False)[0].success > 0.5
        return {
            "salt": page.salt,
            "cell": str(page.cell),
            "cases": page.groups[-1].tolist(),
            "broken": broken.tolist(),
            "margin": [round(margin, 4) for margin in found.margin.nan_to_num(-1e9, 1e9, -1e9).tolist()],
            "passes": passes.tolist(),
            "verified": len(claimed) * examiner.verifier.draws,
            "seconds": seconds,
        }

    def _attack(self, page: _Page, number: int) -> tuple[Examiner, Batch, Found, Tensor, float]:
        group = page.groups[number]
        model, last = int(group[0]) // self.images, self._last_points(page.before, group) if page.before else None
        examiner, started = self.examiners[model], time.perf_counter()
        batch, parts = examiner.batch(group % self.images), 1 if examiner.habits.random else self.workers.count
        strikes = [
            _Strike(page.cell, page.salt, int(group[0]), *rows.take((batch, last), part.to(batch.line.device)))
            for part in torch.arange(len(group)).tensor_split(min(parts, len(group)))
        ]
        replies = dict(self._striker(model, page.cell)(strikes))
        found, passes = rows.concat([replies[at] for at in range(len(strikes))])
        self._points[page.salt, number] = found.point
        while len(self._points) > 1 and sum(points.nbytes for points in self._points.values()) > POINTS:
            self._points.popitem(last=False)
        return examiner, batch, found, passes, time.perf_counter() - started

    def _last_points(self, page: _Page, cases: Tensor) -> Tensor:
        """Points that were let go are computed again in the same company, so that they come out the same."""
        parts, order = [], []
        for number in page.group[cases].unique().tolist():
            if (page.salt, number) not in self._points:
                *_, passes, seconds = self._attack(page, number)
                self._passes, self.seconds = self._passes + int(passes.sum()), self.seconds + seconds
            self._points.move_to_end((page.salt, number))
            wanted = torch.isin(page.groups[number], cases)
            parts.append(self._points[page.salt, number][wanted])
            order.append(page.groups[number][wanted])
        return torch.cat(parts)[torch.cat(order).argsort()]

    def _striker(self, model: int, cell: Cell) -> Mapper[_Strike, tuple[Found, Tensor]]:
        """With the oracle that `evaluate` would make for this cell's attack."""
        if (key := (model, cell.attack.name if cell.attack.surveys else "")) not in self._strikers:
            examiner = self.examiners[model]
            with seeding.seeded(examiner.seed, examiner.classifier.device, 3):
                oracle = examiner.oracle(cell.attack)
            self._strikers[key] = self.workers.mapper(partial(_strike, examiner.portable(), oracle))
        return self._strikers[key]
