"""The result of `evaluate`, and its stored form."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Bill
from a3d.attacks.attack import Attack, resolve
from a3d.attacks.query.base import Query
from a3d.core.errors import InputError
from a3d.core.metrics import headlines
from a3d.core.statistics import standard_error, wilson
from a3d.core.threat import Threat
from a3d.evaluation import doubts, shards
from a3d.evaluation.examiner import Outcome
from a3d.evaluation.gates import Gate, interval
from a3d.evaluation.profile import PROFILE, Profile
from a3d.evaluation.queries import QueryStatistics
from a3d.runtime.files import Record, as_csv, read_tensors, write

GALLERY, INDEX = "gallery.safetensors", "index.safetensors"


class Assault(NamedTuple):
    """The adversarial check."""

    attack: Attack
    threat: Threat
    outcome: Outcome
    """Without the examples."""
    examples: shards.Examples
    gallery: Mapping[str, Tensor]
    """A few of them, beside their clean images."""
    surrogates: int
    """How many other models' gradients the attack had."""
    targeted: bool


class Index(NamedTuple):
    """Which images they were."""

    ids: Tensor
    """Their positions in the data."""
    files: Sequence[str]
    names: Mapping[int, str]
    """Of the classes, where they are known."""
    marks: Tensor | None
    """In a run folder: their hashes, by which two runs are paired."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Accuracies are fractions. Every tensor has one row per image, and is on the CPU."""

    labels: Tensor
    clean_share: Tensor
    assault: Assault | None
    profile: Profile
    bill: Bill
    """The passes outside the profile's."""
    random: bool
    findings: tuple[str, ...]
    """What was seen of the model, and what was done about it."""
    seconds: float
    index: Index
    doubts: tuple[str, ...]
    """About the model on the clean images."""
    gates: tuple[Gate, ...] = ()

    @property
    def _assault(self) -> Assault:
        if self.assault is None:
            raise InputError("This evaluation ran no attack. Read its scores, or add adversarial to its checks.")
        return self.assault

    @property
    def attack(self) -> Attack:
        return self._assault.attack

    @property
    def threat(self) -> Threat:
        return self._assault.threat

    @property
    def outcome(self) -> Outcome:
        return self._assault.outcome

    @property
    def surrogates(self) -> int:
        return self.assault.surrogates if self.assault else 0

    @property
    def n(self) -> int:
        return len(self.labels)

    @property
    def clean_accuracy(self) -> float:
        return float(self.clean_share.double().mean())

    @property
    def robust_accuracy(self) -> float:
        """For a random model, the mean over fresh draws."""
        return float(self.outcome.robust_share.double().mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95 % interval of the robust accuracy, over the choice of images."""
        return wilson(self.robust_accuracy, self.n)

    @property
    def values(self) -> dict[str, Tensor]:
        """Under each score's name, the value of every image. The score is their mean."""
        adversarial = {"adversarial": self.outcome.robust_share} if self.assault else {}
        return {"clean": self.clean_share} | adversarial | self.profile.values

    @property
    def scores(self) -> dict[str, float]:
        return {name: float(values.double().mean()) for name, values in self.values.items()}

    @property
    def standard_errors(self) -> dict[str, float | None]:
        return {name: standard_error(values.double().numpy()) for name, values in self.values.items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float] | None]:
        """Each score's 95 % interval, over the choice of images."""
        return {name: interval(name, values) for name, values in self.values.items()}

    @property
    def sources(self) -> dict[str, str]:
        """By check, where its images came from: it starts with generated or released, where there is that choice."""
        return self.profile.sources

    @property
    def clean(self) -> Tensor:
        return self.clean_share > 0.5

    @property
    def robust(self) -> Tensor:
        return self.outcome.robust_share > 0.5

    @property
    def finished(self) -> Tensor:
        """False where time ran out."""
        return ~self.distances.isnan()

    @property
    def broken(self) -> Tensor:
        """The images that have an example."""
        return self.clean & ~self.robust & self.finished

    @cached_property
    def examples(self) -> Tensor:
        """NCHW; the clean image where nothing was found. Many are read from the run folder, when first asked for."""
        return self._assault.examples.whole()

    @property
    def predictions(self) -> Tensor:
        """The class that each example is given."""
        return self.outcome.predictions

    @property
    def distances(self) -> Tensor:
        """To the example found, even beyond eps: 0 for a misclassified image, infinite where there is none."""
        return self.outcome.distances

    @property
    def forwards(self) -> Tensor:
        return self.bill.forwards + self.profile.forwards

    @property
    def backwards(self) -> Tensor:
        return self.bill.backwards + self.profile.backwards

    @property
    def queries(self) -> Tensor:
        """Those of the forward passes that query attacks made."""
        return self.bill.queries

    @property
    def curve(self) -> list[tuple[float, float]] | None:
        """After a minimum-norm attack: (radius, robust accuracy from that radius on), at every change."""
        if self.random or not self.assault or not self.attack.minimal(self.threat.norm) or not self.finished.all():
            return None
        radii, counts = torch.cat([torch.zeros(1), self.distances[self.distances.isfinite()]]).unique(
            return_counts=True
        )
        return list(zip(radii.tolist(), ((self.n + 1 - counts.cumsum(0).double()) / self.n).tolist(), strict=True))

    @property
    def effort(self) -> list[tuple[int, float]]:
        """(passes, the share of the images that so many had not broken), from one pass to the most that any took."""
        spent, standing = self.bill.forwards + self.bill.backwards, int((self.clean & self.finished).sum())
        passes, counts = spent[self.broken].unique(return_counts=True)
        shares = [standing / self.n, *((standing - counts.cumsum(0).double()) / self.n).tolist()]
        return list(zip([1, *passes.tolist(), int(spent.max())], [*shares, shares[-1]], strict=True))

    @cached_property
    def query_statistics(self) -> QueryStatistics | None:
        """After a query attack: its success rate, and what the successes cost."""
        if not self.assault or not isinstance(self.attack, Query):
            return None
        outside = int((self.forwards - self.queries).sum())
        attacked = self.clean & self.finished
        return QueryStatistics.of(self.queries[attacked], self.broken[attacked], self.attack.budget, outside)

    @property
    def passed(self) -> bool:
        """Whether the result is conclusive, and every gate holds."""
        return self.conclusive and all(gate.passed for gate in self.gates)

    @property
    def reasons(self) -> list[str]:
        """Why the figures may be wrong, if there is a sign of that. A gate may hold without all images."""
        if not self.assault:
            return list(self.doubts)
        reasons = [*self.doubts, *doubts.of_attack(self.attack, self.threat, self.outcome)]
        held = [gate.passed for gate in self.gates if gate.requirement.startswith("adversarial")]
        if not self.finished.all() and not (held and all(held)):
            reasons.append("Time ran out, and unfinished images do not count as robust. The same run folder goes on.")
        return reasons

    @property
    def conclusive(self) -> bool:
        return not self.reasons

    def __repr__(self) -> str:
        others = [
            f"{name} {score:.4g}" for name, score in self.scores.items() if name in headlines(self.profile.values)
        ]
        if not self.assault:
            return f"Evaluation({', '.join([f'clean {self.clean_accuracy:.1%}', *others])}, n={self.n})"
        low, high = self.interval
        return (
            f"Evaluation(robust {self.robust_accuracy:.1%} [{low:.1%}, {high:.1%}], clean {self.clean_accuracy:.1%}, "
            + "".join(f"{other}, " for other in others)
            + f"n={self.n}, {self.threat}, attack {self.attack}{'' if self.conclusive else ', INCONCLUSIVE'})"
        )

    @property
    def classes(self) -> list[Record]:
        """For each class: its `label`, its number of images `n`, and its accuracies."""
        counts, shown = self.labels.bincount(), {"clean", "adversarial", "corruption", "system"}
        sums = {name: self.labels.bincount(values).tolist() for name, values in self.values.items() if name in shown}
        return [
            {"label": label, "n": n} | {name: totals[label] / n for name, totals in sums.items()}
            for label, n in enumerate(counts.tolist())
            if n
        ]

    def record(self) -> Record:
        """What `result.json` holds."""
        return {
            "scores": self.scores,
            "n": self.n,
            "intervals": self.intervals,
            "standard_errors": self.standard_errors,
            "sources": self.sources,
            "changes": self.profile.changes,
            "conclusive": self.conclusive,
            "reasons": self.reasons,
            "random": self.random,
            "findings": self.findings,
            "threat": self.assault and vars(self.threat),
            "attack": self.assault and self.attack.model_dump(mode="json"),
            "passes": {name: int(getattr(self, name).sum()) for name in ("forwards", "backwards", "queries")},
            "seconds": self.seconds,
            "classes": self.classes,
            "curve": self.curve,
            "query_statistics": self.query_statistics and asdict(self.query_statistics),
            "surrogates": self.surrogates,
            "targeted": bool(self.assault and self.assault.targeted),
            "unfinished": int((~self.finished).sum()) if self.assault else 0,
            "names": {str(label): name for label, name in self.index.names.items()},
            "doubts": self.doubts,
            "gates": list(map(asdict, self.gates)),
        }

    def table(self) -> dict[str, list[Any]]:
        """One row per image, by column: what `pandas.DataFrame` takes."""
        index, labels = self.index, self.labels.tolist()
        columns = {"id": index.ids.tolist(), "file": list(index.files), "label": labels, "class": self._named(labels)}
        columns |= {name: self.values[name].double().round(decimals=6).tolist() for name in headlines(self.values)}
        if self.assault:
            predictions, distances = self.predictions.tolist(), self.distances.tolist()
            columns |= {"finished": self.finished.int().tolist(), "prediction": predictions}
            columns |= {"predicted_class": self._named(predictions)}
            columns |= {"distance": [float(f"{value:.7g}") if math.isfinite(value) else None for value in distances]}
        columns |= {name: getattr(self, name).tolist() for name in ("forwards", "backwards", "queries")}
        return {name: column for name, column in columns.items() if column}

    def _named(self, classes: list[int]) -> list[str]:
        return [self.index.names.get(number, "") for number in classes] if self.index.names else []

    def to_csv(self, path: str | Path) -> None:
        table = self.table()
        write(Path(path).expanduser(), as_csv([list(table), *zip(*table.values(), strict=True)]))

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Evaluation":
        table, about = read_tensors(folder / PROFILE, "profile") if record.get("sources") else ({}, {})
        profile, assault = Profile.of(table, about) if table else Profile(), None
        if record["attack"]:
            table, examples = shards.stored(folder, record["n"])
            outcome, gallery = shards.unpacked(table), read_tensors(folder / GALLERY, "gallery")[0]
            attack, threat = resolve(record["attack"]), Threat(**record["threat"])
            assault = Assault(
                attack, threat, outcome, examples, gallery, record.get("surrogates", 0), record["targeted"]
            )
        names = {int(label): name for label, name in record.get("names", {}).items()}
        marks, listed = read_tensors(folder / INDEX, "index") if (folder / INDEX).exists() else ({}, {})
        return cls(
            table["labels"],
            assault.outcome.clean_share if assault else table["clean"],
            assault,
            profile,
            assault.outcome.bill if assault else Bill(*table["bill"]),
            record["random"],
            tuple(record["findings"]),
            record["seconds"],
            Index(table["ids"], listed.get("files", ()), names, marks.get("marks")),
            tuple(record.get("doubts", ())),
            tuple(Gate(**gate) for gate in record.get("gates", ())),
        )
