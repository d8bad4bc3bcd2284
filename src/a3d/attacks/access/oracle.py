"""The model as attacks see it: logits and input gradients, batched, with every pass billed to its image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.soften import softened
from a3d.attacks.access.tape import Tape
from a3d.attacks.goal import Batch
from a3d.attacks.losses import Loss
from a3d.core import rows
from a3d.core.devices import Batcher
from a3d.core.threat import length

View = Callable[[Tensor], Tensor]


class Bill(NamedTuple):
    """Counts per image."""

    forwards: Tensor
    backwards: Tensor
    queries: Tensor
    """The forward passes that query attacks made."""
    gradients: Tensor
    """The gradients asked for."""
    blanks: Tensor
    """Those of them that were missing, zero or not finite, whatever was tried; if sealed, the queries that tied."""
    faults: Tensor
    """The points at which the scores were NaN."""
    query_breaks: Tensor
    """1 if a query attack broke the image."""

    @classmethod
    def empty(cls, images: int, device: torch.device) -> "Bill":
        return cls(*(torch.zeros(images, dtype=torch.long, device=device) for _ in cls._fields))

    def blind(self) -> Tensor:
        """The images on which most gradients were blank."""
        return 2 * self.blanks > self.gradients


def charge(counter: Tensor, index: Tensor, times: int = 1) -> None:
    counter.index_add_(0, index, torch.full_like(index, times))


class Seen(NamedTuple):
    """One evaluation of each row."""

    point: Tensor
    logits: Tensor
    loss: Tensor
    margin: Tensor
    gradient: Tensor


class Survey(NamedTuple):
    """What the loss around a model's images is usually like; see `auto.terrain`."""

    turn: float = 0.0
    reach: float = 0.0
    hidden: float = 0.0
    """The most, in reaches, that a step gained by seeing past the ReLUs' corners."""
    softens: bool = True
    """Whether the model has ReLUs that `Oracle.soft` can reach."""
    draftable: bool = False
    """Whether low precision's rounding, of the pixels too, is small beside what an attack gains."""
    jagged: bool = False
    """Whether gradients fail to predict even nearby scores."""


@dataclass(frozen=True)
class Oracle:
    view: View
    batcher: Batcher
    bill: Bill
    tolerance: float = 0.0
    """A margin above this is a success on the user's own model too."""
    draws: int = 1
    """Passes averaged per evaluation of a random model."""
    random: bool = False
    cut: bool = False
    """Whether some step of the model passes no gradient."""
    saturating: bool = False
    """Whether the scores come from probabilities, which can lie flat until just before the boundary."""
    discrete: bool = False
    """Whether the scores are labels or votes. Any gradient is then a guess, and counts as blank."""
    survey: Survey = field(default_factory=Survey)
    findings: tuple[str, ...] = ()
    """What was seen of the model, and what is done about it."""
    rescues: tuple[View, ...] = ()
    """Asked in turn for the rows whose gradient is blank."""
    cheap: tuple[View, float, Batcher] | None = None
    """A faster view in low precision, with its own tolerance and batches."""
    unsurveyed: View | None = None
    """In a sequence, the view from before another cell's survey."""
    sealed: View | None = None
    """If `view` only calls the model: what it then does to the scores."""
    surrogates: tuple["Oracle", ...] = ()
    """Other models of the same task, which may be differentiated."""
    tape: Tape = field(default_factory=Tape)

    def noting(self, finding: str) -> "Oracle":
        return replace(self, findings=(*self.findings, finding))

    def draft(self) -> "Oracle":
        """The fastest view, for work that a little rounding cannot spoil."""
        return replace(self, view=self.cheap[0], tolerance=self.cheap[1], batcher=self.cheap[2]) if self.cheap else self

    def soft(self, width: float) -> "Oracle":
        """The same values, with the gradients of ReLUs whose corners are rounded."""
        return replace(self, view=partial(softened, self.view, width)) if width else self

    def logits(self, batch: Batch, point: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self._averaged(lambda part: self.view(point[part]), len(point))
        charge(self.bill.forwards, batch.line, self.draws)
        return logits

    def evaluate(self, batch: Batch, point: Tensor, loss: Loss, *, gradient: bool) -> Seen:
        if gradient:
            logits, (slope,) = self.differentiate(batch, point, [loss])
        else:
            logits, slope = self.logits(batch, point), point.new_empty(len(point), 0)
        margin = batch.margin(logits)
        if math.isnan(margin.max()):
            self.bill.faults.index_add_(0, batch.line, margin.isnan().long())
        return Seen(point, logits, loss(logits, batch), margin, slope)

    def differentiate(self, batch: Batch, point: Tensor, losses: Sequence[Loss]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The logits, and the input gradient of each loss, from one forward pass."""
        logits, slopes = self._averaged(partial(self._pass, batch, point, losses), len(point))
        charge(self.bill.gradients, batch.line)
        blank = _blank(slopes)
        for view in self.rescues:
            if len(blank):
                again = partial(replace(self, view=view)._pass, rows.take(batch, blank), point[blank], losses)
                rows.put(slopes, blank, self._averaged(again, len(blank))[1])
                blank = _blank(slopes)
        if len(blank) or self.discrete:
            charge(self.bill.blanks, batch.line if self.discrete else batch.line[blank])
            slopes = tuple(slope.nan_to_num(0, 0, 0) for slope in slopes)
        return logits, slopes

    def _pass(
        self, batch: Batch, point: Tensor, losses: Sequence[Loss], part: slice
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        batch, leaf = rows.take(batch, part), point[part].detach().requires_grad_()
        with torch.enable_grad():
            logits = self.view(leaf)
            slopes = []
            for number, loss in enumerate(losses, 1):
                slope = None
                if logits.requires_grad:
                    total = loss(logits, batch).sum()
                    (slope,) = torch.autograd.grad(total, leaf, retain_graph=number < len(losses), allow_unused=True)
                slopes.append(torch.zeros_like(leaf) if slope is None else slope.contiguous())
        charge(self.bill.forwards, batch.line)
        charge(self.bill.backwards, batch.line, 0 if slope is None else len(losses))
        return logits.detach(), tuple(slopes)

    def _averaged(self, function: Callable[[slice], rows.Rows], count: int) -> rows.Rows:
        total = self.batcher.map(function, count)
        for _ in range(self.draws - 1):
            total = rows.apply(torch.add, total, self.batcher.map(function, count))
        return total if self.draws == 1 else rows.apply(lambda tensor: tensor / self.draws, total)


def _blank(slopes: Sequence[Tensor]) -> Tensor:
    size = torch.stack([length(slope) for slope in slopes]).sum(0)
    return (~((size > 0) & (size < torch.inf))).nonzero()[:, 0]
