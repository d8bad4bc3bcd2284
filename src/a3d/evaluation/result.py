"""The result of `evaluate`, and its stored form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Bill
from a3d.attacks.attack import Attack, resolve
from a3d.attacks.query.base import Query
from a3d.core import rows
from a3d.core.errors import InputError
from a3d.core.statistics import wilson
from a3d.core.threat import Threat
from a3d.evaluation.examiner import Outcome
from a3d.evaluation.queries import QueryStatistics
from a3d.runtime.files import Record, read_tensors


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Accuracies are fractions. Every tensor has one row per image, and is on the CPU."""

    attack: Attack
    threat: Threat
    labels: Tensor
    outcome: Outcome
    random: bool
    findings: tuple[str, ...]
    """What was seen of the model, and what was done about it."""
    seconds: float
    surrogates: int = 0
    """How many other models' gradients the attack had."""

    @property
    def n(self) -> int:
        return len(self.labels)

    @property
    def clean_accuracy(self) -> float:
        return float(self.outcome.clean_share.double().mean())

    @property
    def robust_accuracy(self) -> float:
        """For a random model, the mean over fresh draws."""
        return float(self.outcome.robust_share.double().mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95 % interval of the robust accuracy, over the choice of images."""
        return wilson(self.robust_accuracy, self.n)

    @property
    def scores(self) -> dict[str, float]:
        return {"clean": self.clean_accuracy, "adversarial": self.robust_accuracy}

    @property
    def clean(self) -> Tensor:
        return self.outcome.clean_share > 0.5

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
        return self.outcome.bill.forwards

    @property
    def backwards(self) -> Tensor:
        return self.outcome.bill.backwards

    @property
    def queries(self) -> Tensor:
        """Those of the forward passes that query attacks made."""
        return self.outcome.bill.queries

    @property
    def curve(self) -> list[tuple[float, float]] | None:
        """After a minimum-norm attack: (radius, robust accuracy from that radius on), at every change."""
        if self.random or not self.attack.minimal(self.threat.norm):
            return None
        radii, counts = torch.cat([torch.zeros(1), self.distances[self.distances.isfinite()]]).unique(
            return_counts=True
        )
        return list(zip(radii.tolist(), ((self.n + 1 - counts.cumsum(0).double()) / self.n).tolist(), strict=True))

    @cached_property
    def query_statistics(self) -> QueryStatistics | None:
        """After a query attack: its success rate, and what the successes cost."""
        if not isinstance(self.attack, Query):
            return None
        outside = int((self.forwards - self.queries).sum())
        return QueryStatistics.of(self.queries[self.clean], ~self.robust[self.clean], self.attack.budget, outside)

    @property
    def reasons(self) -> list[str]:
        """Why the robust accuracy may be too high, if there is a sign of that."""
        bill, reasons = self.outcome.bill, []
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
        low, high = self.interval
        return (
            f"Evaluation(robust {self.robust_accuracy:.1%} [{low:.1%}, {high:.1%}], clean {self.clean_accuracy:.1%}, "
            f"n={self.n}, {self.threat}, attack {self.attack}{'' if self.conclusive else ', INCONCLUSIVE'})"
        )

    def record(self) -> Record:
        """What `result.json` holds."""
        sums = [self.labels.bincount(shares).tolist() for shares in (None, *self.outcome[:2])]
        return {
            "scores": self.scores,
            "n": self.n,
            "intervals": {name: wilson(score, self.n) for name, score in self.scores.items()},
            "conclusive": self.conclusive,
            "reasons": self.reasons,
            "random": self.random,
            "findings": self.findings,
            "threat": vars(self.threat),
            "attack": self.attack.model_dump(mode="json"),
            "passes": {name: int(getattr(self, name).sum()) for name in ("forwards", "backwards", "queries")},
            "seconds": self.seconds,
            "classes": [
                {"label": label, "n": n, "clean": clean / n, "adversarial": robust / n}
                for label, (n, clean, robust) in enumerate(zip(*sums, strict=True))
                if n
            ],
            "curve": self.curve,
            "query_statistics": self.query_statistics and asdict(self.query_statistics),
            "surrogates": self.surrogates,
        }

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Evaluation":
        shards = [read_tensors(path, "shard")[0] for path in sorted(folder.glob("shards/*.safetensors"))]
        if sum(len(shard["labels"]) for shard in shards) != record["n"]:
            raise InputError(f"{folder} lacks some of its shards. Run its command again.")
        labels, outcome = torch.cat([shard["labels"] for shard in shards]), rows.concat(list(map(unpacked, shards)))
        threat, findings = Threat(**record["threat"]), tuple(record["findings"])
        rest = record["random"], findings, record["seconds"], record.get("surrogates", 0)
        return cls(resolve(record["attack"]), threat, labels, outcome, *rest)


def packed(outcome: Outcome) -> dict[str, Any]:
    named = outcome._asdict()
    return named.pop("bill")._asdict() | named


def unpacked(tensors: Mapping[str, Any]) -> Outcome:
    named = {**tensors, "bill": Bill(*(tensors[name] for name in Bill._fields))}
    return Outcome(*(named[name] for name in Outcome._fields))
