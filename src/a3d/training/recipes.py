"""The recipes of adversarial training that go beyond the loss on an attack's points."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from a3d.attacks import losses
from a3d.attacks.attack import Job
from a3d.attacks.goal import Batch, others, pick
from a3d.attacks.gradient.recipes import PGD
from a3d.attacks.gradient.rules import Ascent
from a3d.core import seeding
from a3d.core.threat import Threat
from a3d.training.feed import Lesson
from a3d.training.subject import Network, Subject
from a3d.training.terms import Adversarial, Loss


def training_attack(steps: int) -> PGD:
    return PGD(steps=steps, step_size=max(0.25, min(1.25, 2 / steps)))


@dataclass(frozen=True)
class Fast(Adversarial):
    """N-FGSM (de Jorge et al. 2022): noise of twice eps, then one step of eps, with no projection."""

    def found(self, job: Job) -> Tensor:
        loose = Ascent(job.threat.scaled(3), 1, 1 / 3)  # This ball is too wide to cut anything off.
        return job.drive(job.begin(random=True, reach=2), loose, "ce").point


def divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """Each row's KL(softmax(clean), softmax(attacked))."""
    return F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)


@dataclass(frozen=True)
class Trades(Adversarial):
    """Zhang et al. (2019): the clean loss, and the divergence at the points that raise it most."""

    attack: PGD
    beta: float = 6.0

    def found(self, job: Job) -> Tensor:
        origin = job.batch.origin
        start = job.threat.project(origin + 1e-3 * seeding.normal(job.batch.key, origin.shape[1:]), origin)
        rule = Ascent(job.threat, self.attack.steps, self.attack.step_size or 0.25)
        return job.drive(start, rule, self.ascended(job)).point

    def ascended(self, job: Job) -> str | losses.Loss:
        clean = job.oracle.logits(job.batch, job.batch.origin)
        return lambda scores, batch: divergence(clean[batch.line], scores)

    def loss(self, subject: Subject, lesson: Lesson, strength: float = 1) -> Loss:
        points, batch = self.shown(subject, lesson, strength), lesson.batch

        def total(network: Network) -> Tensor:
            return self.combined(network(batch.origin), network(points), batch).mean()

        return total

    def combined(self, clean: Tensor, attacked: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(clean, batch.label, reduction="none") + self.beta * divergence(clean, attacked)


@dataclass(frozen=True)
class Mart(Trades):
    """Wang et al. (2020): a boosted adversarial loss, and the divergence where the clean image is in doubt."""

    beta: float = 5.0

    def ascended(self, job: Job) -> str:
        return "ce"

    def combined(self, clean: Tensor, attacked: Tensor, batch: Batch) -> Tensor:
        rival = others(attacked.softmax(1), batch.label).amax(1)
        boosted = F.cross_entropy(attacked, batch.label, reduction="none") - torch.log(1.0001 - rival)
        return boosted + self.beta * divergence(clean, attacked) * (1 - pick(clean.softmax(1), batch.label))


def recipe(name: str, steps: int, threat: Threat, beta: float | None = None) -> Adversarial:
    term = {"pgd": Adversarial, "fast": Fast, "trades": Trades, "mart": Mart}[name](training_attack(steps), threat)
    return replace(term, beta=beta) if isinstance(term, Trades) and beta is not None else term
