"""What the query attacks share: a budget, and a way for an ask-and-tell optimiser to run on the loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Seen
from a3d.attacks.attack import Attack, Job
from a3d.attacks.goal import Batch, Found
from a3d.attacks.loop import Rule
from a3d.core import rows
from a3d.core.spec import Count


class Query(Attack):
    """An attack that sees only the model's replies."""

    white_box: ClassVar[bool] = False
    budget: Count = 10_000
    """The most queries per image."""

    def run(self, job: Job) -> Found:
        job = replace(job, oracle=replace(job.oracle, draws=min(job.oracle.draws, self.budget)))
        return self.spend(job, self.budget // job.oracle.draws)

    def spend(self, job: Job, queries: int) -> Found:
        """Attack with at most so many points per image."""
        raise NotImplementedError

    def within(self, budget: int) -> Self:
        return self.model_copy(update={"budget": budget})

    def evaluations(self, classes: int) -> int:
        return self.budget


class Proposer:
    """Names a candidate for every row, is told its loss, and tries to raise that. It never sees the model.

    Every attribute that is a tensor, or a tuple of them, is rows. All its randomness comes from the rows' keys.
    """

    def ask(self) -> Tensor:
        raise NotImplementedError

    def tell(self, loss: Tensor) -> None:
        """The loss of what was last asked for."""

    def keep(self, positions: Tensor) -> None:
        """Forget all other rows."""
        for name, value in vars(self).items():
            if isinstance(value, Proposer):
                value.keep(positions)
            else:
                setattr(self, name, rows.take(value, positions))


@dataclass
class _Running:
    proposer: Proposer
    rows: int
    told: int = 0


class _Ledger(NamedTuple):
    slot: Tensor
    """The row's place in the proposer."""
    start: Tensor
    losses: Tensor
    running: _Running


@dataclass(frozen=True)
class Proposing(Rule):
    """Runs a proposer, whose state may be too large to copy at every success or to store.

    It sheds finished rows a quarter at a time. A run folder holds only the losses; on resuming, they are told again.
    """

    gradients: ClassVar[bool] = False

    make: Callable[[Batch, Tensor], Proposer]
    inside: bool = True
    """False if candidates may lie outside the ball."""

    def bounded(self, number: int) -> bool:
        return self.inside

    def begin(self, batch: Batch, start: Tensor) -> tuple[Tensor, _Ledger]:
        running, slot = _Running(self.make(batch, start), len(start)), torch.arange(len(start), device=start.device)
        return running.proposer.ask(), _Ledger(slot, start, start.new_zeros(len(start), 16), running)

    def step(self, number: int, batch: Batch, state: _Ledger, seen: Seen) -> tuple[Tensor, _Ledger]:
        slot, start, losses, running = state
        if running.told < number:
            _, (slot, _, _, running) = self.begin(batch, start)
            for loss in losses[:, :number].T:
                running.proposer.tell(loss)
                running.proposer.ask()
        elif len(slot) <= 0.75 * running.rows:
            running.proposer.keep(slot)
            slot, running.rows = torch.arange(len(slot), device=slot.device), len(slot)
        if number == losses.shape[1]:
            losses = torch.cat([losses, torch.zeros_like(losses)], 1)
        losses[:, number] = loss = seen.loss.nan_to_num(-1e30, 1e30, -1e30)
        whole = len(slot) == running.rows
        running.proposer.tell(loss if whole else loss.new_zeros(running.rows).index_copy_(0, slot, loss))
        running.told, point = number + 1, running.proposer.ask()
        return point if whole else rows.take(point, slot), _Ledger(slot, start, losses, running)
