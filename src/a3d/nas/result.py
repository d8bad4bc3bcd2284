"""The result of `search_architecture`, and its stored form."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from a3d.core.spec import Spec
from a3d.models.genotype import Genotype
from a3d.runtime.files import Record
from a3d.search import driver


class Trial(Spec):
    genotype: Genotype
    cost: float | None
    """The objective on the validation images: for attacks and noise, an error rate. None if its training diverged."""
    parameters: int
    latency: float | None
    """In milliseconds, if a limit was set."""
    seconds: float

    @property
    def objectives(self) -> tuple[float, int]:
        return (1e9 if self.cost is None else self.cost), self.parameters


@dataclass(frozen=True)
class ArchitectureSearch:
    genotype: Genotype
    mix: Tensor | None
    """After a differentiable method: the final strength of every operation, by (kind of cell, edge, operation)."""
    history: list[Record]
    """Each epoch of the supernet: its mean losses, and its `mix`."""
    trials: list[Trial] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """Over all the calls that it took."""
        return sum(entry["seconds"] for entry in self.history) + sum(trial.seconds for trial in self.trials)

    @property
    def front(self) -> list[Trial]:
        """The trials that none beats in both cost and size, the most robust first."""
        return driver.front({trial: trial.objectives for trial in self.trials if trial.cost is not None})

    @property
    def warnings(self) -> list[str]:
        warnings, skips = [], sum(name == "skip_connect" for name, _ in self.genotype.normal)
        if self.mix is not None and (self.mix[..., 1:].amax(2) / self.mix[..., 1:].amin(2)).median() < 1.1:
            warnings.append(
                "The architecture weights hardly moved, so these cells are little better than a random choice. "
                "Search for more epochs or on more images, or raise architecture_lr."
            )
        if self.mix is not None and skips >= 4:
            warnings.append(
                f"Skip connections took over: {skips} of the normal cell's 8 edges. "
                "Try a warmup, fewer epochs, fair-darts or smooth-darts."
            )
        if len(self.trials) > 1 and len({round(trial.objectives[0], 5) for trial in self.trials}) == 1:
            warnings.append("Every trial had the same cost, so the choice says little. Train for more epochs.")
        return warnings

    def __repr__(self) -> str:
        return f"ArchitectureSearch({self.genotype!r})"

    def record(self) -> Record:
        trials = [trial.model_dump(mode="json") for trial in self.trials]
        mix = None if self.mix is None else self.mix.tolist()
        return {"genotype": self.genotype.model_dump(), "mix": mix, "history": self.history, "trials": trials}

    @classmethod
    def load(cls, folder: Path, record: Record) -> "ArchitectureSearch":
        mix, trials = record["mix"] and torch.tensor(record["mix"]), [Trial(**t) for t in record.get("trials", ())]
        return cls(Genotype(**record["genotype"]), mix, record["history"], trials)
