"""The result of `search_attack`, and its stored form."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from a3d.attacks import Sequence
from a3d.attacks.attack import Attack
from a3d.core.errors import InputError
from a3d.core.statistics import wilson
from a3d.runtime.files import Record

_GROUPS = ("trials", "front", "baselines")


@dataclass(frozen=True)
class Trial:
    """One attack's result on `n` images. With several models, its figures are means over them."""

    attack: Sequence
    robust_accuracy: float
    passes: float
    """Forward and backward passes per image."""
    clean_accuracy: float
    n: int
    by_model: list[float] = field(default_factory=list)
    """The robust accuracy of each model."""
    seconds: float = field(default=0.0, compare=False)
    """Per image."""
    spent: int = field(default=0, compare=False)
    """The passes that the whole search had taken by then."""

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.robust_accuracy, self.n)

    def record(self) -> Record:
        return vars(self) | {"attack": self.attack.model_dump(mode="json"), "interval": self.interval}

    @classmethod
    def load(cls, record: Record) -> "Trial":
        known = {entry.name: record[entry.name] for entry in fields(cls) if entry.name in record}
        return cls(Sequence(cells=known.pop("attack")["cells"]), **known)


def affordable(trials: list[Trial], passes: float) -> list[Trial]:
    if not (allowed := [trial for trial in trials if trial.passes <= passes]):
        least = min(trial.passes for trial in trials)
        raise InputError(f"No attack took at most {passes:g} passes per image; the cheapest took {least:.1f}.")
    return allowed


@dataclass(frozen=True, repr=False)
class AttackSearch:
    trials: list[Trial]
    """Every attack that was tried, in order, on the search's half of the images."""
    front: list[Trial]
    """The Pareto front of those, strongest first, measured again on the other half."""
    baselines: list[Trial]
    """The usual hand-designed attacks on that other half."""
    reasons: list[str] = field(default_factory=list)
    """Why it is inconclusive, if it is."""

    @property
    def conclusive(self) -> bool:
        return not self.reasons

    @property
    def best(self) -> Attack:
        """The strongest attack on the search's half; of equals, the cheapest."""
        return self.front[0].attack

    def within(self, passes: float) -> Attack:
        """The same among those that took at most so many passes per image there."""
        return min(affordable(self.trials, passes), key=lambda trial: (trial.robust_accuracy, trial.passes)).attack

    def __repr__(self) -> str:
        best = self.front[0]
        return f"AttackSearch(best {self.best}: robust {best.robust_accuracy:.1%} on {best.n} unseen images)"

    def record(self) -> Record:
        return vars(self) | {name: [trial.record() for trial in getattr(self, name)] for name in _GROUPS}

    @classmethod
    def load(cls, folder: Path, record: Record) -> "AttackSearch":
        trials, front, baselines = ([Trial.load(trial) for trial in record.get(name, [])] for name in _GROUPS)
        return cls(trials, front, baselines, record.get("reasons", []))
