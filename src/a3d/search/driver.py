"""The one search driver. It knows nothing of images: a space decodes genomes, and a searcher proposes them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from a3d.core import events
from a3d.core.spec import Spec
from a3d.runtime.folder import Run

Candidate = TypeVar("Candidate", bound=Spec)
Produced = TypeVar("Produced", bound=Spec, covariant=True)
Genome = Sequence[int]
Objectives = tuple[float, ...]
"""Lower is better in each."""

PATIENCE = 30
"""After so many proposals in a row with nothing new, the space counts as exhausted."""


class Space(Protocol[Produced]):
    @property
    def sizes(self) -> Sequence[int]:
        """How many values each gene has."""

    def decode(self, genome: Genome) -> Produced:
        """Every genome gives a valid candidate."""


class Searcher(Protocol):
    def ask(self) -> Sequence[Genome]: ...

    def tell(self, objectives: Sequence[Objectives]) -> None: ...


@dataclass(frozen=True)
class Tried(Generic[Candidate]):
    candidate: Candidate
    objectives: Objectives
    seconds: float


def search(
    space: Space[Candidate], searcher: Searcher, measure: Callable[[Candidate], Objectives], trials: int, run: Run
) -> list[Tried[Candidate]]:
    """Measure up to `trials` different candidates.

    A seeded searcher asks the same again when told the same, so replaying the journal resumes a search exactly.
    """
    journal, tried, idle = run.journal(), dict[Candidate, Tried[Candidate]](), 0
    while idle < PATIENCE:
        candidates, idle = [space.decode(genome) for genome in searcher.ask()], idle + 1
        for candidate in candidates:
            if candidate not in tried:
                record, started = candidate.model_dump(mode="json"), time.perf_counter()
                if not (entry := next((entry for entry in journal if entry["candidate"] == record), None)):
                    objectives = measure(candidate)
                    entry = {"candidate": record, "objectives": objectives, "seconds": time.perf_counter() - started}
                    run.log(entry)
                tried[candidate], idle = Tried(candidate, tuple(entry["objectives"]), entry["seconds"]), 0
                events.progress("Searching", len(tried), trials)
                if len(tried) == trials:
                    return list(tried.values())
        searcher.tell([tried[candidate].objectives for candidate in candidates])
    return list(tried.values())


def front(trials: Sequence[Tried[Candidate]]) -> list[Tried[Candidate]]:
    """The trials that no other equals or beats in every objective, best in the first objective first."""
    kept: list[Tried[Candidate]] = []
    for trial in sorted(trials, key=lambda trial: trial.objectives):
        if not any(all(a <= b for a, b in zip(other.objectives, trial.objectives, strict=True)) for other in kept):
            kept.append(trial)
    return kept
