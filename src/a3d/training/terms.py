"""The parts of an objective. Each gives a loss to learn from, and a cost to judge a finished network by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from a3d import smoothness
from a3d.attacks.attack import Attack, Job
from a3d.attacks.gradient.recipes import FGSM, MIFGSM, PGD
from a3d.attacks.loop import Keep
from a3d.core import seeding
from a3d.core.threat import Threat
from a3d.data.photos import Photos, as_bytes
from a3d.noise import corruptions, sequences, system
from a3d.training.feed import Lesson
from a3d.training.subject import Network, Subject

Loss = Callable[[Network], Tensor]
"""It can be taken any number of times. What is dear to prepare, such as an attack, has been done."""
VARIANTS = 4
"""The kinds of noise in one batch."""


@dataclass(frozen=True)
class CrossEntropy:
    images: Tensor
    labels: Tensor

    def __call__(self, network: Network) -> Tensor:
        return F.cross_entropy(network(self.images), self.labels)


@dataclass(frozen=True)
class Term:
    """The clean loss, and the base of the others."""

    name: ClassVar[str] = "clean"

    def shown(self, subject: Subject, lesson: Lesson, strength: float = 1) -> Tensor:
        """The images to learn from. An attack's radius is `strength` times its own."""
        return lesson.batch.origin

    def loss(self, subject: Subject, lesson: Lesson, strength: float = 1) -> Loss:
        return CrossEntropy(self.shown(subject, lesson, strength), lesson.batch.label)

    def cost(self, subject: Subject, lesson: Lesson) -> Tensor:
        """Per image: 1 for an error, else 0."""
        return (subject.exact(self.shown(subject, lesson))[0].argmax(1) != lesson.batch.label).float()


@dataclass(frozen=True)
class Adversarial(Term):
    name: ClassVar[str] = "adversarial"
    attack: Attack
    threat: Threat

    def shown(self, subject: Subject, lesson: Lesson, strength: float = 1) -> Tensor:
        plain = type(self.attack) in (FGSM, PGD, MIFGSM) and dict(self.attack)["restarts"] == 1
        with subject.oracle(len(lesson.images)) as oracle:
            return self.found(
                Job(oracle, self.threat.scaled(strength), lesson.batch, Keep.LAST if plain else Keep.STRONGEST)
            )

    def found(self, job: Job) -> Tensor:
        return self.attack.run(job).point

    def cost(self, subject: Subject, lesson: Lesson) -> Tensor:
        return super().cost(subject, lesson).maximum(Term().cost(subject, lesson))


@dataclass(frozen=True)
class Noisy(Term):
    """A share of each batch is replaced by noisy versions of the same training images (Sun et al., Eq. 13)."""

    name: ClassVar[str] = "noise"
    variants: tuple[str, ...]
    share: float
    frost: tuple[Path, ...]

    def shown(self, subject: Subject, lesson: Lesson, strength: float = 1) -> Tensor:
        images, key = lesson.batch.origin.clone(), seeding.fold(lesson.batch.key, -3)
        noisy = torch.arange(max(1, round(self.share * len(images))))
        for rows in noisy.tensor_split(min(VARIANTS, len(noisy))):
            which, when = seeding.uniform(key[rows[:1]], (2,))[0].tolist()
            check, kind, *severity = self.variants[int(which * len(self.variants))].split("/")
            pixels, store = as_bytes(images[rows]), lesson.images.store
            if check == "corruption":
                pixels = corruptions.corrupted(pixels, key[rows], kind, int(severity[0]), self.frost)
            elif check == "perturbation":
                pixels = next(
                    sequences.frames(pixels, key[rows], kind, [int(when * sequences.length(kind, images.shape[1:]))])
                )
            elif isinstance(store, Photos) and "-" in kind:
                decoder, resizer = kind.split("-")
                pixels = system.piped(store[rows], decoder, [resizer])[0]
            else:
                pixels = system.round_trip(pixels, kind, system.midway(images.shape[1:], None))
            images[rows] = pixels.to(images.device) / 255
        return images

    def cost(self, subject: Subject, lesson: Lesson) -> Tensor:
        return Term.cost(replace(self, share=1.0), subject, lesson)


@dataclass(frozen=True)
class Jacobian(Term):
    """The clean loss plus `gamma` times the norm (Sun et al., Eq. 14)."""

    name: ClassVar[str] = "jacobian"
    gamma: float = 1e-3

    def norms(self, network: Network, lesson: Lesson) -> Tensor:
        """Its last pass is over the clean images."""
        return smoothness.jacobian(network, lesson.batch.origin, 1, lesson.batch.key)

    def measured(self, network: Network, lesson: Lesson) -> Tensor:
        return smoothness.jacobian(network, lesson.batch.origin, 4, lesson.batch.key)

    def loss(self, subject: Subject, lesson: Lesson, strength: float = 1) -> Loss:
        def regularised(network: Network) -> Tensor:
            scores: list[Tensor] = []

            def noting(images: Tensor) -> Tensor:
                scores.append(network(images))
                return scores[-1]

            penalty = self.norms(noting, lesson).mean()
            return F.cross_entropy(scores[-1], lesson.batch.label) + self.gamma * penalty

        return regularised

    def cost(self, subject: Subject, lesson: Lesson) -> Tensor:
        """By the norm alone, a network that has learnt nothing would win."""
        with subject.resting(), torch.no_grad():
            norms = self.measured(replace(subject, half=False), lesson)
        return super().cost(subject, lesson) + self.gamma * norms


@dataclass(frozen=True)
class Hessian(Jacobian):
    name: ClassVar[str] = "hessian"
    gamma: float = 1e-5

    def norms(self, network: Network, lesson: Lesson) -> Tensor:
        return smoothness.curvature(network, lesson.batch.origin, lesson.batch.label, key=lesson.batch.key)

    def measured(self, network: Network, lesson: Lesson) -> Tensor:
        return self.norms(network, lesson)
