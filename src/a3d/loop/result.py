"""The result of `circuit`, and its stored form."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny
from torch import nn

from a3d.attacks.attack import Attack, resolve
from a3d.core.spec import Spec
from a3d.evaluation.tabulate import Table
from a3d.models.genotype import Genotype
from a3d.runtime.files import Record
from a3d.runtime.folder import read_result
from a3d.training.train import Training

StoredAttack = Annotated[SerializeAsAny[Attack], BeforeValidator(resolve)]


class Round(Spec):
    """One model. Its accuracies are under the judge, on images that nothing was trained, searched or chosen on."""

    name: str
    genotype: Genotype | None
    objective: str | None = None
    """What its cells were searched under."""
    attack: StoredAttack | None = None
    """The strongest that was found against it and all earlier models."""
    parameters: int
    validation: float
    """Its robust accuracy on the other images, by which the best model is chosen."""
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    reasons: tuple[str, ...]
    """Why either measurement is inconclusive, if it is."""
    seconds: float = 0.0


def best_of(rounds: Sequence[Round]) -> Round:
    """Hidden gradients must not win."""
    return max(rounds, key=lambda entry: (not entry.reasons, entry.validation))


@dataclass(frozen=True, repr=False)
class Circuit:
    model: nn.Module
    """Of the best round."""
    rounds: list[Round]
    baseline: Round | None
    """Random cells, trained and judged alike."""
    matrix: Table
    """Every attack on every model."""
    stopped: str

    @property
    def best(self) -> Round:
        return best_of(self.rounds)

    @property
    def genotype(self) -> Genotype | None:
        return self.best.genotype

    @property
    def attack(self) -> Attack | None:
        """The last one, which was searched against every round's model."""
        return self.rounds[-1].attack

    @property
    def conclusive(self) -> bool:
        return not self.best.reasons

    def __repr__(self) -> str:
        best = self.best
        return f"Circuit({best.name} of {len(self.rounds)}: robust {best.robust_accuracy:.1%}, n={self.matrix.n})"

    def record(self) -> Record:
        rounds, baseline = [entry.model_dump(mode="json") for entry in self.rounds], self.baseline
        about = {"best": self.rounds.index(self.best), "stopped": self.stopped, "matrix": asdict(self.matrix)}
        return about | {"rounds": rounds, "baseline": baseline and baseline.model_dump(mode="json")}

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Circuit":
        trained = folder / f"round-{record['best'] + 1}" / "train"
        rounds = [Round(**entry) for entry in record["rounds"]]
        baseline = record["baseline"] and Round(**record["baseline"])
        return cls(
            Training.load(trained, read_result(trained)).model,
            rounds,
            baseline,
            Table.load(folder, record["matrix"]),
            record["stopped"],
        )
