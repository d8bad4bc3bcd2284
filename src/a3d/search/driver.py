"""The one search driver. It knows nothing of images: a space decodes genomes, and a searcher proposes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from a3d.core import events
from a3d.core.spec import Spec

Candidate = TypeVar("Candidate", bound=Spec)
Produced = TypeVar("Produced", bound=Spec, covariant=True)
Genome = Sequence[int]
Objectives = tuple[float, ...]
"""Lower is better in each."""

STALL = 3
"""After so many proposals in a row with nothing new, the searcher begins again with other draws."""
PATIENCE = 20 * STALL
"""After so many, the space counts as exhausted."""


class Space(Protocol[Produced]):
    @property
    def sizes(self) -> Sequence[int]:
        """How many values each gene has."""

    def decode(self, genome: Genome) -> Produced:
        """Every genome gives a valid candidate."""


class Searcher(Protocol):
    def ask(self) -> Sequence[Genome]: ...

    def tell(self, objectives: Sequence[Objectives]) -> None: ...


def search(
    space: Space[Candidate],
    begin: Callable[[int], Searcher],
    measure: Callable[[list[Candidate]], Iterable[Objectives]],
    trials: int,
) -> dict[Candidate, Objectives]:
    """Measure up to `trials` different candidates, a generation at a time. `begin(attempt)` makes a seeded searcher.

    It asks the same again when told the same. So if `measure` answers from a journal, the search resumes exactly.
    """
    tried, idle, attempt, searcher = dict[Candidate, Objectives](), 0, 0, begin(0)
    while idle < PATIENCE:
        candidates, idle = [space.decode(genome) for genome in searcher.ask()], idle + 1
        fresh = [candidate for candidate in dict.fromkeys(candidates) if candidate not in tried][: trials - len(tried)]
        for candidate, objectives in zip(fresh, measure(fresh), strict=True):
            tried[candidate], idle = objectives, 0
            events.progress("Searching", len(tried), trials)
        if len(tried) == trials:
            return tried
        searcher.tell([tried[candidate] for candidate in candidates])
        if idle and idle % STALL == 0:
            searcher = begin(attempt := attempt + 1)
    return tried


def front(tried: Mapping[Candidate, Objectives]) -> list[Candidate]:
    """Those that no other equals or beats in every objective, best in the first objective first."""
    kept: list[Candidate] = []
    for candidate in sorted(tried, key=tried.__getitem__):
        if not any(all(a <= b for a, b in zip(tried[other], tried[candidate], strict=True)) for other in kept):
            kept.append(candidate)
    return kept
