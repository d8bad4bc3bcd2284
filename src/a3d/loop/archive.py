"""The attacks that earlier rounds found, as one objective."""

from pydantic import SerializeAsAny

from a3d.attack_search.result import AttackSearch
from a3d.attacks.attack import ALL_NORMS, Attack, Job
from a3d.attacks.goal import Found
from a3d.core.threat import Threat


class Archive(Attack):
    """Each batch meets one of the attacks, so none is forgotten and a step costs no more as they grow in number."""

    attacks: tuple[SerializeAsAny[Attack], ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.attacks))

    def run(self, job: Job) -> Found:
        return self.attacks[int(job.batch.key[0]) % len(self.attacks)].run(job)

    def check(self, threat: Threat) -> None:
        for attack in self.attacks:
            attack.check(threat)


Archive.name, Archive.norms = "archive", ALL_NORMS  # Named only now, it stays out of the catalogue.


def affordable(search: AttackSearch, passes: int, classes: int) -> Attack | None:
    """The strongest trial that keeps to the limit in training, where no success ends an attack early."""
    trials = [trial for trial in search.trials if 2 * trial.attack.evaluations(classes) <= passes]
    return min(trials, key=lambda trial: (trial.robust_accuracy, trial.passes)).attack if trials else None
