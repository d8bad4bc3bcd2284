"""The standard AutoAttack protocol, for numbers that compare with leaderboards."""

from typing import Literal

from a3d.attacks.attack import Attack, Job, cascade
from a3d.attacks.goal import Found
from a3d.attacks.gradient.recipes import APGD, APGDT, FAB
from a3d.attacks.query.square import Square


class AutoAttack(Attack):
    """APGD-CE, APGD-T, FAB-T and Square; on a random model, APGD-CE and APGD-DLR (Croce and Hein 2020)."""

    name = "autoattack"
    variant: Literal["standard", "rand"] | None = None
    """By default rand for a random model, else standard."""

    def run(self, job: Job) -> Found:
        random = self.variant == "rand" if self.variant else job.oracle.random
        return cascade(job, [attack.run for attack in self._members(random=random)])

    def evaluations(self, classes: int) -> int:
        return sum(attack.evaluations(classes) for attack in self._members(random=self.variant == "rand"))

    def _members(self, *, random: bool) -> list[Attack]:
        if random:
            return [APGD(), APGD(loss="dlr")]
        return [APGD(), APGDT(), FAB(), Square(budget=5000, area=0.8, variant="autoattack")]
