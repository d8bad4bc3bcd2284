"""A record of an attack's loops, from which a killed attack goes on where it was."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from a3d.core import rows
from a3d.core.rows import Rows

Snapshot = dict[str, Tensor]


class Tape:
    """The loop reports to a tape. This one keeps nothing."""

    def enter(self, key: Tensor, state: Rows) -> tuple[int, Rows]:
        """A loop over the rows with these keys begins. Returns the step and the state to begin from."""
        return 0, state

    def mark(self, step: int, state: Any) -> None:
        """The latest loop has reached `step`."""

    def flush(self) -> None:
        """Keep all that has been marked."""


@dataclass
class Watcher(Tape):
    """Calls `tick` after every step."""

    tick: Callable[[], None]

    def mark(self, step: int, state: Any) -> None:
        self.tick()


class Recorder(Watcher):
    """Also hands a snapshot of every loop's state to `save` now and then.

    An attack is a deterministic chain of loops. Run again over a snapshot, each loop begins where it had got to, so
    the finished ones return at once.
    """

    PERIOD = 8.0

    def __init__(
        self, tick: Callable[[], None], bill: Any, save: Callable[[Snapshot], None], snapshot: Snapshot
    ) -> None:
        super().__init__(tick)
        self._bill, self._save, self._snapshot = bill, save, snapshot
        self._loops: list[list[Any]] = []
        self._saved_at = time.monotonic()

    def enter(self, key: Tensor, state: Rows) -> tuple[int, Rows]:
        number, step = len(self._loops), 0
        if torch.equal(self._snapshot.get(f"{number}/key", key[:0].cpu()), key.cpu()):
            step, state = int(self._snapshot[f"{number}/step"]), self._restored(str(number), state)
            rows.apply(Tensor.copy_, self._bill, self._restored("bill", self._bill))
        else:
            self._snapshot = {}
        if self._loops:  # Of a finished loop, let go of all that is not stored.
            self._loops[-1][2] = tuple(rows.leaves(self._loops[-1][2]))
        self._loops.append([key, step, state])
        return step, state

    def mark(self, step: int, state: Any) -> None:
        self.tick()
        self._loops[-1][1:] = step, state
        if time.monotonic() - self._saved_at >= self.PERIOD:
            self.flush()

    def flush(self) -> None:
        if f"{len(self._loops)}/key" in self._snapshot:
            return  # What is stored is ahead of this run.
        snapshot = _named("bill", self._bill)
        for number, (key, step, state) in enumerate(self._loops):
            snapshot |= {f"{number}/key": key, f"{number}/step": torch.tensor(step), **_named(str(number), state)}
        self._save(snapshot)
        self._saved_at = time.monotonic()

    def _restored(self, prefix: str, like: Rows) -> Rows:
        names = iter(_named(prefix, like))
        return rows.apply(lambda tensor: self._snapshot[next(names)].to(tensor.device), like)


def _named(prefix: str, state: Any) -> Snapshot:
    return {f"{prefix}/{number}": tensor for number, tensor in enumerate(rows.leaves(state))}
