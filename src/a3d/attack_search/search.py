"""`search_attack`: find the sequences that are best in strength and cost, then measure them on unseen images."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

import torch
from torch import Tensor

from a3d.attack_search.space import SequenceSpace
from a3d.attacks.access.oracle import Bill, Oracle
from a3d.attacks.attack import Attack, resolve
from a3d.core import events, rows, seeding
from a3d.core.classifier import Model
from a3d.core.errors import InputError
from a3d.core.options import SearchAttackOptions
from a3d.core.statistics import wilson
from a3d.core.threat import Threat
from a3d.data.images import Images
from a3d.evaluation.examiner import Examiner, examining
from a3d.runtime.files import Record
from a3d.search.driver import Objectives, front, search


@dataclass(frozen=True)
class Trial:
    """One attack's result on `n` images."""

    attack: Attack
    robust_accuracy: float
    passes: float
    """Forward and backward passes per image."""
    clean_accuracy: float
    n: int

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.robust_accuracy, self.n)

    def record(self) -> Record:
        return vars(self) | {"attack": self.attack.model_dump(mode="json"), "interval": self.interval}

    @classmethod
    def load(cls, record: Record) -> "Trial":
        return cls(resolve(record["attack"]), *(record[field.name] for field in fields(cls)[1:]))


@dataclass(frozen=True, repr=False)
class AttackSearch:
    trials: list[Trial]
    """Every attack that was tried, in order, on the search's half of the images."""
    front: list[Trial]
    """The Pareto front of those, strongest first, measured again on the other half."""

    @property
    def best(self) -> Attack:
        """The strongest attack on the search's half; of equals, the cheapest."""
        return self.front[0].attack

    def __repr__(self) -> str:
        best = self.front[0]
        return f"AttackSearch(best {self.best}: robust {best.robust_accuracy:.1%} on {best.n} unseen images)"

    @classmethod
    def load(cls, folder: Path, record: Record) -> "AttackSearch":
        return cls(*([Trial.load(trial) for trial in record[name]] for name in ("trials", "front")))


def search_attack(model: Model, data: Images, options: SearchAttackOptions, device: torch.device) -> AttackSearch:
    from a3d.search.evolution import Nsga2  # pymoo takes half a second to import.

    images, threat = data.first(options.n, options.seed), Threat(options.norm, options.eps)
    if len(images) < 2:
        raise InputError("A search needs at least two images: it searches on one half and reports on the other.")
    space = SequenceSpace(options.cells, options.steps)
    space.decode([0] * len(space.sizes)).check(threat)
    seen, unseen = seeding.permutation(len(images), options.seed).tensor_split(2)
    with (
        examining(model, images, threat, device=device, seed=options.seed, batch_size=options.batch_size) as examiner,
        examiner.run(options.out, {"verb": "search-attack"} | options.settings()) as run,
    ):
        oracle = examiner.oracle()
        searcher = Nsga2(space.sizes, 2, max(4, min(20, options.trials // 4)), options.seed)
        tried = search(space, searcher, lambda attack: _measure(examiner, oracle, attack, seen), options.trials, run)

        def described(attack: Attack, objectives: Objectives, half: Tensor) -> Trial:
            return Trial(attack, objectives[0], objectives[1], float(examiner.clean[half].double().mean()), len(half))

        best, kept = front(tried), []
        for trial in best:
            kept.append(described(trial.candidate, _measure(examiner, oracle, trial.candidate, unseen), unseen))
            events.progress("Measuring the front", len(kept), len(best))
        result = AttackSearch([described(trial.candidate, trial.objectives, seen) for trial in tried], kept)
        if run.folder:
            result.best.save(run.folder / "attack.json")
        record = {name: [trial.record() for trial in trials] for name, trials in vars(result).items()}
        summary = {"n": len(images), "threat": vars(threat)}
        run.finish("search-attack", summary | record | {"seconds": sum(trial.seconds for trial in tried)})
    return result


def _measure(examiner: Examiner, oracle: Oracle, attack: Attack, positions: Tensor) -> Objectives:
    """Robust accuracy, and passes per image."""
    oracle = replace(oracle, bill=Bill.empty(len(examiner.images), examiner.classifier.device))
    with seeding.seeded(examiner.seed, examiner.classifier.device, 1):
        parts = positions.tensor_split(min(len(examiner.shards()), len(positions)))
        outcome = rows.concat([examiner.examine(attack, oracle, part) for part in parts])
    passes = outcome.bill.forwards + outcome.bill.backwards
    return float(outcome.robust_share.double().mean()), float(passes.double().mean())
