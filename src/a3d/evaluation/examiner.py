"""One model and its images, checked and made ready once, to face any number of attacks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Bill, Oracle, charge
from a3d.attacks.access.prepare import prepare, sealed
from a3d.attacks.attack import Attack, Job
from a3d.attacks.goal import Batch, Found
from a3d.attacks.loop import Keep
from a3d.core import devices, rows, seeding
from a3d.core.borrow import borrow
from a3d.core.classifier import Classifier, Model, digest, spread, unmasked
from a3d.core.errors import InputError
from a3d.core.threat import Threat
from a3d.data.images import Images
from a3d.evaluation.preflight import Habits, alike, check_classes, habits, queried, settled
from a3d.evaluation.verifier import DRAWS, Verdict, Verifier, commonest
from a3d.runtime.files import Record
from a3d.runtime.folder import Run, open_run

PROBE = 16
"""The images on which the model is surveyed."""


class Outcome(NamedTuple):
    """What one attack did to each image. The shares are of draws: 0 or 1, unless the model is random."""

    clean_share: Tensor
    robust_share: Tensor
    examples: Tensor
    predictions: Tensor
    distances: Tensor
    disputed: Tensor
    """Whether the attack claims a success, or saw scores, that the verifier does not see."""
    bill: Bill


class Share(NamedTuple):
    """All that an examiner holds of some of its images."""

    images: Images
    targets: Tensor | None
    classes: Tensor
    bill: Bill


@dataclass(frozen=True)
class Examiner:
    classifier: Classifier
    threat: Threat
    images: Images
    targets: Tensor | None
    seed: int
    bill: Bill
    verifier: Verifier
    habits: Habits
    classes: Tensor
    """The clean images' classes, per draw."""
    surveyed: Tensor | None = None
    """The positions of the images on which the model may be surveyed, if not all."""

    @property
    def clean(self) -> Tensor:
        return (self.classes == self.images.labels[:, None]).float().mean(1)

    def share(self, positions: Tensor) -> Share:
        """With the files decoded, so that a worker needs none."""
        targets = None if self.targets is None else self.targets[positions]
        bill = rows.take(self.bill, positions.to(self.classifier.device))
        return Share(self.images[positions].held(), targets, self.classes[positions], bill)

    def given(self, share: Share) -> "Examiner":
        return replace(self, **share._asdict())

    def portable(self) -> "Examiner":
        """With only the first image, on which a worker can see that its copy of the model is the same."""
        return self.given(self.share(torch.arange(1)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A function may reach a model by import, and a worker then has other weights, or one in training mode."""
        vars(self).update(state)
        scores = self.classifier.scores(self.images[:1].floats(self.classifier.device))
        first = self.classifier.first.cpu()
        if not (self.habits.random or alike(unmasked(first), unmasked(scores.cpu()), 0.05)):
            raise InputError(
                "In a worker the model gives other scores. Give the nn.Module itself, or leave out workers."
            )

    def shards(self) -> list[Tensor]:
        """The positions of the images that are attacked together."""
        size = devices.shard_size(self.classifier.device, math.prod(self.images.shape), self.classifier.activations)
        return list(torch.arange(len(self.images)).tensor_split(-(-len(self.images) // size)))

    def fingerprint(self) -> str:
        return digest([*self.classifier.weights(), self.classes]) + self.classifier.operations

    @contextmanager
    def run(self, folder: Path | None, settings: Record) -> Iterator[Run]:
        """Open a run folder, unless it is for other settings, other images, or a model that behaves otherwise."""
        if folder:
            targets = None if self.targets is None else digest([self.targets])
            settings = settings | {"model": self.fingerprint(), "data": self.images.fingerprint(), "targets": targets}
        with open_run(folder, settings) as run:
            scores = self.habits.signature
            name = "signature.safetensors" if self.habits.replies is None else "replies.safetensors"
            if not (stored := run.load(name, "signature")):
                run.save(name, "signature", {"scores": scores}, {})
            elif not self.habits.random and not alike(stored[0]["scores"], scores, 1e-3):
                raise InputError(f"{folder} holds a run that differs in: model. Choose a new folder.")
            yield run

    def batch(self, positions: Tensor) -> Batch:
        device, images = self.classifier.device, self.images[positions]
        label = images.labels if self.targets is None else self.targets[positions]
        key = seeding.keys(self.seed, images.ids).to(device)
        return Batch(images.floats(device), label.to(device), positions.to(device), key, self.targets is not None)

    def probe(self) -> Batch:
        """The first images that are classified right."""
        allowed = torch.arange(len(self.images)) if self.surveyed is None else self.surveyed
        right = allowed[self.clean[allowed] > 0]
        return self.batch((right if len(right) else allowed)[:PROBE])

    def oracle(self, attack: Attack | None = None) -> Oracle:
        """The best oracle for this model, as the attack judges it."""
        random = self.habits.random
        if self.habits.replies is not None:
            oracle = sealed(self.classifier, self.habits.replies, self.bill, random=random)
        elif attack and not (self.threat.eps or attack.minimal(self.threat.norm)):  # Nothing will be attacked.
            oracle = Oracle(self.classifier, self.classifier.batcher, self.bill, random=random)
        else:
            oracle = prepare(
                self.classifier, self.probe(), self.bill, random=random, drafts=not attack or attack.surveys
            )
        oracle = replace(oracle, findings=(*self.habits.findings(), *oracle.findings))
        oracle = attack.survey(Job(oracle, self.threat, self.probe())) if attack and self.threat.eps else oracle
        for counts in (self.bill.gradients, self.bill.blanks, self.bill.faults):
            counts.zero_()  # These judge the attack, not its preparations.
        return oracle

    def unfinished(self) -> Outcome:
        """The outcome without an attack. No image is robust, and those still to attack have no distance."""
        distances, bill = torch.where(self.clean > 0, torch.nan, 0.0), rows.apply(Tensor.cpu, self.bill)
        none = torch.zeros_like(self.clean)
        return Outcome(self.clean, none, self.images.floats(), commonest(self.classes), distances, none.bool(), bill)

    def examine(self, attack: Attack, oracle: Oracle, positions: Tensor) -> Outcome:
        """Attack the images at `positions`, and have the verifier judge what comes back."""
        clean, disputed = self.clean[positions], torch.zeros_like(positions, dtype=torch.bool)
        predictions, distances = commonest(self.classes[positions]), torch.where(clean > 0.5, torch.inf, 0.0)
        verdict = Verdict(self.images[positions].floats(), torch.zeros_like(clean), predictions, distances)
        keep = Keep.SMALLEST if attack.minimal(self.threat.norm) and not oracle.random else Keep.FIRST
        pending = ((clean > 0) & (self.threat.eps > 0 or keep is Keep.SMALLEST)).nonzero()[:, 0]
        # If the fast copy's successes do not hold on the model itself, the attack meets the model itself.
        itself = replace(oracle, view=self.classifier, unsurveyed=None, cheap=None)
        for view in [oracle] if oracle.sealed else [oracle, itself]:
            if len(pending):
                batch = self.batch(positions[pending])
                found = attack.run(Job(view, self.threat, batch, keep))
                charge(oracle.bill.forwards, batch.line, self.verifier.draws)
                judged, scores = self.verifier.judge(found.point, batch.origin, batch.label, targeted=batch.targeted)
                rows.put(verdict, pending, rows.apply(Tensor.cpu, judged))
                doubted = found.broken | _unsteady(oracle, batch, found, scores)
                disputed[pending] = (doubted & (judged.success == 0)).cpu()
                pending = disputed.nonzero()[:, 0]
        bill = rows.apply(lambda counts: counts.cpu()[positions], oracle.bill)
        predictions = torch.where(verdict.success > 0, verdict.predictions, commonest(self.classes[positions]))
        robust = clean.minimum(1 - verdict.success)
        return Outcome(clean, robust, verdict.examples, predictions, verdict.distances, disputed, bill)


def _unsteady(oracle: Oracle, batch: Batch, found: Found, scores: Tensor) -> Tensor:
    """Where a sealed model gave the verifier other scores than the attack. It was spared the checks that find why."""
    if oracle.sealed is None or oracle.random:
        return torch.zeros_like(found.broken)
    logits = oracle.sealed(scores)
    return found.margin.isfinite() & ((batch.margin(logits) - found.margin).abs() > 0.05 * spread(logits))


@contextmanager
def examining(
    model: Model,
    images: Images,
    threat: Threat,
    attack: type[Attack] | Attack | None = Attack,
    *,
    device: torch.device,
    seed: int,
    targets: Tensor | None = None,
    batch_size: int | None = None,
) -> Iterator[Examiner]:
    """Refuse what cannot give a true number, classify the clean images, and leave no trace afterwards.

    For an attack that may only query, the model is shown nothing but each clean image, once.
    """
    threat.check(images.shape)
    if threat.bits and not all(threat.on_grid(part.floats()).all() for part in images.parts()):
        raise InputError("bits=8 needs images whose pixels are multiples of 1/255. Give them as uint8.")
    labels = 1 + int(max(images.labels.max(), 0 if targets is None else targets.max()))
    with seeding.seeded(seed, device), borrow(model, images[:1].floats(), labels, device, batch_size) as classifier:
        check_classes(classifier.classes, images.labels, targets)
        if classifier.labels_only and attack and attack.needs_scores:
            raise InputError("The model gives only labels, and this needs scores. Evaluate it with auto-query or rays.")
        bill = Bill.empty(len(images), device)
        classifier = settled(classifier, images, bill)
        seen = (queried if attack and not attack.white_box else habits)(classifier, images, bill)
        verifier = Verifier(classifier, threat, DRAWS if seen.random else 1)
        if seen.replies is None or seen.random:
            classes = classifier.batcher.map(
                lambda part: verifier.classify(images[part].floats(device)).cpu(), len(images)
            )
            bill.forwards[: 1 if seen.replies is None else None] += 1  # The passes that came before these draws.
        else:
            classes = classifier.decide(seen.replies)[:, None]
        bill.forwards.add_(verifier.draws)
        yield Examiner(classifier, threat, images, targets, seed, bill, verifier, seen, classes)
