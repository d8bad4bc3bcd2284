"""The result of `evaluate`, and its stored form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Bill
from a3d.attacks.attack import Attack, resolve
from a3d.attacks.query.base import Query
from a3d.core import rows
from a3d.core.errors import InputError
from a3d.core.statistics import around_mean, standard_error, wilson
from a3d.core.threat import Threat
from a3d.evaluation.examiner import Outcome
from a3d.evaluation.metrics import headlines, metric
from a3d.evaluation.profile import PROFILE, Profile
from a3d.evaluation.queries import QueryStatistics
from a3d.runtime.files import Record, read_tensors


class Assault(NamedTuple):
    """The adversarial check."""

    attack: Attack
    threat: Threat
    outcome: Outcome
    surrogates: int
    """How many other models' gradients the attack had."""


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
        found: dict[str, Any] = {
            name: wilson(score, self.n) for name, score in self.scores.items() if name not in self.profile.values
        }
        for name, values in self.profile.values.items():
            span = around_mean(values.double().numpy(), shares=metric(name).kind in ("accuracy", "share"))
            found[name] = span and (span[0] if name == "relative_mce" else max(span[0], 0), span[1])
        return found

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
    def examples(self) -> Tensor:
        """NCHW; the clean image where nothing was found."""
        return self.outcome.examples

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
        if self.random or not self.assault or not self.attack.minimal(self.threat.norm):
            return None
        radii, counts = torch.cat([torch.zeros(1), self.distances[self.distances.isfinite()]]).unique(
            return_counts=True
        )
        return list(zip(radii.tolist(), ((self.n + 1 - counts.cumsum(0).double()) / self.n).tolist(), strict=True))

    @cached_property
    def query_statistics(self) -> QueryStatistics | None:
        """After a query attack: its success rate, and what the successes cost."""
        if not self.assault or not isinstance(self.attack, Query):
            return None
        outside = int((self.forwards - self.queries).sum())
        return QueryStatistics.of(self.queries[self.clean], ~self.robust[self.clean], self.attack.budget, outside)

    @property
    def reasons(self) -> list[str]:
        """Why the robust accuracy may be too high, if there is a sign of that."""
        if not self.assault:
            return []
        bill, reasons = self.bill, []
        flat = int((self.robust & (bill.queries >= 10) & (bill.blanks == bill.queries - 1)).sum())
        room = not self.threat.bits or self.threat.eps * 255 > 0.999
        if flat and room and not self.attack.white_box:
            reasons.append(
                f"The model's scores never changed on {flat} of the images that count as robust. "
                "Give unrounded scores, or give labels and use auto-query or rays."
            )
        if self.attack.white_box and (blind := int((self.robust & bill.blind()).sum())):
            reasons.append(
                f"The model gave no usable gradient on {blind} of the images that count as robust. "
                "Evaluate a differentiable version of it, or use auto-query."
            )
        if faulty := int((self.robust & (bill.faults > 0)).sum()):
            reasons.append(
                f"The model's output was NaN near {faulty} of the images that count as robust. "
                "Make it defined for all pixels in [0, 1]."
            )
        late = int(((bill.query_breaks > 0) & (bill.gradients > 0)).sum())
        if self.robust.any() and late >= max(3, 0.05 * int(self.clean.sum())):
            reasons.append(
                f"Queries broke {late} images that gradients could not, so the gradients hide what a stronger attack "
                "would find. Evaluate the model without the step that hides them."
            )
        if disputed := int(self.outcome.disputed.sum()):
            reasons.append(
                f"The model changed its answer on {disputed} examples between two passes. "
                "Check whether it is random or keeps state; if it depends on its batch, set batch_size to 1."
            )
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

    def record(self) -> Record:
        """What `result.json` holds."""
        counts, shown = self.labels.bincount(), {"clean", "adversarial", "corruption", "system"}
        sums = {name: self.labels.bincount(values).tolist() for name, values in self.values.items() if name in shown}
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
            "classes": [
                {"label": label, "n": n} | {name: totals[label] / n for name, totals in sums.items()}
                for label, n in enumerate(counts.tolist())
                if n
            ],
            "curve": self.curve,
            "query_statistics": self.query_statistics and asdict(self.query_statistics),
            "surrogates": self.surrogates,
        }

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Evaluation":
        table, about = read_tensors(folder / PROFILE, "profile") if record.get("sources") else ({}, {})
        profile = Profile.of(table, about) if table else Profile()
        rest = record["random"], tuple(record["findings"]), record["seconds"]
        if not record["attack"]:
            return cls(table["labels"], table["clean"], None, profile, Bill(*table["bill"]), *rest)
        shards = [read_tensors(path, "shard")[0] for path in sorted(folder.glob("shards/*.safetensors"))]
        if sum(len(shard["labels"]) for shard in shards) != record["n"]:
            raise InputError(f"{folder} lacks some of its shards. Run its command again.")
        labels, outcome = torch.cat([shard["labels"] for shard in shards]), rows.concat(list(map(unpacked, shards)))
        assault = Assault(resolve(record["attack"]), Threat(**record["threat"]), outcome, record.get("surrogates", 0))
        return cls(labels, outcome.clean_share, assault, profile, outcome.bill, *rest)


def packed(outcome: Outcome) -> dict[str, Any]:
    named = outcome._asdict()
    return named.pop("bill")._asdict() | named


def unpacked(tensors: Mapping[str, Any]) -> Outcome:
    named = {**tensors, "bill": Bill(*(tensors[name] for name in Bill._fields))}
    return Outcome(*(named[name] for name in Outcome._fields))
