"""The named gradient attacks, each a short recipe over the loop, a rule and a loss."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from a3d.attacks.attack import ALL_NORMS, Attack, Job, each_rival, restarted
from a3d.attacks.goal import Found
from a3d.attacks.gradient.apgd import Adaptive, Sparse
from a3d.attacks.gradient.minimal import Boundary, Decoupled, FastMinimum, Penalised
from a3d.attacks.gradient.rules import Ascent, Momentum
from a3d.attacks.loop import Keep
from a3d.attacks.losses import LossName
from a3d.core.spec import Count, Positive


class Gradient(Attack):
    """What the gradient attacks share. Every restart after the first begins at a random point."""

    loss: LossName = "ce"
    steps: Count = 100
    restarts: Count = 1

    def run(self, job: Job) -> Found:
        return restarted(job, self.restarts, self.once)

    def once(self, job: Job, restart: bool) -> Found:
        raise NotImplementedError

    def evaluations(self, classes: int) -> int:
        return self.restarts * (self.steps + 1)


class Rivalled(Gradient):
    """Runs towards each of the highest-scoring wrong classes."""

    rivals: Count = 9

    def run(self, job: Job) -> Found:
        return each_rival(job, self.rivals, super().run)

    def evaluations(self, classes: int) -> int:
        return min(self.rivals, classes - 1) * super().evaluations(classes)


class Minimal(Gradient):
    def minimal(self, norm: str) -> bool:
        return True


class FGSM(Gradient):
    """One step of length eps (Goodfellow, Shlens and Szegedy 2015)."""

    name = "fgsm"
    steps: Annotated[int, Field(ge=1, le=1)] = 1

    def once(self, job: Job, restart: bool) -> Found:
        return job.drive(job.begin(random=restart), Ascent(job.threat, 1, 1.0), self.loss)


class PGD(Gradient):
    """Projected gradient ascent (Madry et al. 2018)."""

    name = "pgd"
    steps: Count = 40
    step_size: Positive | None = None
    """As a share of eps. By default a quarter, or more if the steps could not otherwise cross the ball."""
    random_start: bool = True

    def once(self, job: Job, restart: bool) -> Found:
        rule = Ascent(job.threat, self.steps, self.step_size or max(0.25, 2 / self.steps))
        return job.drive(job.begin(random=self.random_start or restart), rule, self.loss)


class MIFGSM(Gradient):
    """Iterated FGSM with momentum (Dong et al. 2018)."""

    name = "mi-fgsm"
    steps: Count = 40
    step_size: Positive | None = None
    """As a share of eps. By default a quarter, or more if the steps could not otherwise reach the ball's edge."""
    decay: Annotated[float, Field(ge=0, le=1)] = 1.0

    def once(self, job: Job, restart: bool) -> Found:
        rule = Momentum(job.threat, self.steps, self.step_size or max(0.25, 1 / self.steps), self.decay)
        return job.drive(job.begin(random=restart), rule, self.loss)


class CW(Gradient):
    """Carlini and Wagner (2017): their minimum-norm attack under L2, and PGD on their margin under Linf."""

    name = "cw"
    loss: LossName = "hinge"
    searches: Count = 5
    """Under L2, how many weights of the margin are tried, each for `steps` steps."""
    weight: Positive = 1.0
    """Under L2, the first of those weights."""
    rate: Positive = 0.01
    """Under L2, Adam's learning rate."""

    def minimal(self, norm: str) -> bool:
        return norm == "l2"

    def evaluations(self, classes: int) -> int:
        return self.searches * super().evaluations(classes)

    def once(self, job: Job, restart: bool) -> Found:
        if job.threat.norm == "linf":
            return PGD(loss=self.loss, steps=self.steps).once(job, restart)
        rule = Penalised(job.threat, self.searches * (self.steps + 1) - 1, self.steps, self.rate, self.weight)
        return job.drive(job.begin(random=restart, reach=0.5), rule, self.loss)


class APGD(Gradient):
    """Auto-PGD (Croce and Hein 2020). Under L1 it closes in through radii of 3, 2 and 1 times eps (2021)."""

    name = "apgd"
    norms: ClassVar[tuple[str, ...]] = ALL_NORMS
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.25

    def once(self, job: Job, restart: bool) -> Found:
        if job.threat.norm != "l1":
            rule = Adaptive(job.threat, self.steps, self.momentum, self._zero(job))
            return job.drive(job.begin(random=True), rule, self.loss)
        wide_steps = min(math.ceil(0.3 * self.steps), (self.steps - 1) // 2)
        for factor in (3, 2) if wide_steps else ():
            wider = replace(job, threat=job.threat.scaled(factor), keep=Keep.STRONGEST)
            found = wider.drive(wider.begin(random=True), Sparse(wider.threat, wide_steps), self.loss)
            job = replace(job, start=found.point)
        return job.drive(job.begin(random=True), Sparse(job.threat, self.steps - 2 * wide_steps), self.loss)

    def _zero(self, job: Job) -> float:
        """Where the reference's loss is 0. Our `ce` is a log-odds, on which that lies at infinity."""
        if self.loss != "ce":
            return 0.0
        return math.inf if job.batch.targeted or job.batch.rival is not None else -math.inf


class APGDT(Rivalled, APGD):
    """Auto-PGD on the targeted DLR loss, towards each of the top wrong classes (Croce and Hein 2020)."""

    name = "apgd-t"
    loss: LossName = "dlr"


class MT(Rivalled, APGD):
    """MultiTargeted (Gowal et al. 2019): the margin to each of the top wrong classes, with Auto-PGD's steps."""

    name = "mt"
    loss: LossName = "hinge"
    steps: Count = 50


class DDN(Minimal):
    """Decoupled direction and norm, a minimum-norm attack (Rony et al. 2019)."""

    name = "ddn"

    def once(self, job: Job, restart: bool) -> Found:
        return job.drive(job.begin(random=restart, reach=0.5), Decoupled(job.threat, self.steps), self.loss)


class FMN(Minimal):
    """Fast minimum-norm attack (Pintor et al. 2021)."""

    name = "fmn"
    norms: ClassVar[tuple[str, ...]] = ALL_NORMS
    loss: LossName = "hinge"
    step_size: Positive | None = None
    """The L2 length of the first step. By default 10 under Linf, else 1."""

    def once(self, job: Job, restart: bool) -> Found:
        rule = FastMinimum(job.threat, self.steps, self.step_size or (10 if job.threat.norm == "linf" else 1))
        return job.drive(job.begin(random=restart, reach=0.5), rule, self.loss)


class FAB(Rivalled, Minimal):
    """Fast adaptive boundary, a minimum-norm attack, towards each of the top wrong classes (Croce and Hein 2020)."""

    name = "fab"
    norms: ClassVar[tuple[str, ...]] = ALL_NORMS
    loss: LossName = "hinge"

    def once(self, job: Job, restart: bool) -> Found:
        return job.drive(job.begin(random=restart, reach=0.5), Boundary(job.threat, 2 * self.steps - 1), self.loss)

    def evaluations(self, classes: int) -> int:
        return 2 * super().evaluations(classes)
