"""One model and its images, checked and made ready once, to face any number of attacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Bill, Oracle, charge
from a3d.attacks.access.prepare import prepare
from a3d.attacks.attack import Attack, Job
from a3d.attacks.goal import Batch
from a3d.attacks.loop import Keep
from a3d.core import devices, rows, seeding
from a3d.core.classifier import Classifier, Model, borrow, digest
from a3d.core.errors import InputError
from a3d.core.threat import Threat
from a3d.data.images import Images
from a3d.evaluation.preflight import Habits, alike, check_classes, habits
from a3d.evaluation.verifier import DRAWS, Verdict, Verifier, commonest
from a3d.runtime.files import Record
from a3d.runtime.folder import Run, open_run

SIGNATURE = "signature.safetensors"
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
    """Whether the attack claims a success that the verifier does not see."""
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

    @property
    def clean(self) -> Tensor:
        return (self.classes == self.images.labels[:, None]).float().mean(1)

    def shards(self) -> list[Tensor]:
        """The positions of the images that are attacked together."""
        size = devices.shard_size(self.classifier.device, self.images.pixels[0].numel(), self.classifier.activations)
        return list(torch.arange(len(self.images)).tensor_split(-(-len(self.images) // size)))

    @contextmanager
    def run(self, folder: Path | None, settings: Record) -> Iterator[Run]:
        """Open a run folder, unless it is for other settings, other images, or a model that behaves otherwise."""
        if folder:
            model = digest([*self.classifier.weights(), self.classes]) + self.classifier.operations
            targets = None if self.targets is None else digest([self.targets])
            settings = settings | {"model": model, "data": self.images.fingerprint(), "targets": targets}
        with open_run(folder, settings) as run:
            scores = self.habits.signature
            if not (stored := run.load(SIGNATURE, "signature")):
                run.save(SIGNATURE, "signature", {"scores": scores}, {})
            elif not self.habits.random and not alike(stored[0]["scores"], scores, 1e-3):
                raise InputError(f"{folder} holds a run that differs in: model. Choose a new folder.")
            yield run

    def batch(self, positions: Tensor) -> Batch:
        device, images = self.classifier.device, self.images[positions]
        label = images.labels if self.targets is None else self.targets[positions]
        key = seeding.keys(self.seed, images.ids).to(device)
        return Batch(images.floats(device), label.to(device), positions.to(device), key, self.targets is not None)

    def oracle(self, attack: Attack | None = None) -> Oracle:
        """The best oracle for this model, as the attack judges it on the first images that are classified right."""
        right = self.clean > 0
        probe = self.batch((right if right.any() else ~right).nonzero()[:PROBE, 0])
        inside = attack is None or attack.white_box
        oracle = prepare(self.classifier, probe, self.bill, random=self.habits.random, inside=inside)
        oracle = replace(oracle, findings=(*self.habits.findings(), *oracle.findings))
        oracle = attack.survey(Job(oracle, self.threat, probe)) if attack and self.threat.eps else oracle
        for counts in (
            self.bill.gradients,
            self.bill.blanks,
            self.bill.faults,
        ):  # These judge the attack, not its preparations.
            counts.zero_()
        return oracle

    def examine(self, attack: Attack, oracle: Oracle, positions: Tensor) -> Outcome:
        """Attack the images at `positions`, and have the verifier judge what comes back."""
        clean, disputed = self.clean[positions], torch.zeros_like(positions, dtype=torch.bool)
        predictions, distances = commonest(self.classes[positions]), torch.where(clean > 0.5, torch.inf, 0.0)
        verdict = Verdict(self.images[positions].floats(), torch.zeros_like(clean), predictions, distances)
        keep = Keep.SMALLEST if attack.minimal(self.threat.norm) and not oracle.random else Keep.FIRST
        pending = ((clean > 0) & (self.threat.eps > 0 or keep is Keep.SMALLEST)).nonzero()[:, 0]
        # If the fast copy's successes do not hold on the model itself, the attack meets the model itself.
        for view in (oracle, replace(oracle, view=self.classifier, cheap=None)):
            if len(pending):
                batch = self.batch(positions[pending])
                found = attack.run(Job(view, self.threat, batch, keep))
                charge(oracle.bill.forwards, batch.line, self.verifier.draws)
                judged = self.verifier.judge(found.point, batch.origin, batch.label, targeted=batch.targeted)
                rows.put(verdict, pending, rows.apply(Tensor.cpu, judged))
                disputed[pending] = (found.broken & (judged.success == 0)).cpu()
                pending = disputed.nonzero()[:, 0]
        bill = rows.apply(lambda counts: counts.cpu()[positions], oracle.bill)
        predictions = torch.where(verdict.success > 0, verdict.predictions, commonest(self.classes[positions]))
        robust = clean.minimum(1 - verdict.success)
        return Outcome(clean, robust, verdict.examples, predictions, verdict.distances, disputed, bill)


@contextmanager
def examining(
    model: Model,
    images: Images,
    threat: Threat,
    *,
    device: torch.device,
    seed: int,
    targets: Tensor | None = None,
    batch_size: int | None = None,
) -> Iterator[Examiner]:
    """Refuse what cannot give a true number, classify the clean images, and leave no trace afterwards."""
    threat.check(images.shape)
    with seeding.seeded(seed, device), borrow(model, images[:1].floats(), device, batch_size) as classifier:
        check_classes(classifier.classes, images.labels, targets)
        bill = Bill.empty(len(images), device)
        bill.forwards[0] += 1
        seen = habits(classifier, images[:4].floats(device), bill)
        verifier = Verifier(classifier, threat, DRAWS if seen.random else 1)

        def classify(part: slice) -> Tensor:
            if not threat.on_grid(pixels := images[part].floats(device)).all():
                raise InputError("bits=8 needs images whose pixels are multiples of 1/255. Give them as uint8.")
            return verifier.classify(pixels).cpu()

        classes = classifier.batcher.map(classify, len(images))
        bill.forwards.add_(verifier.draws)
        yield Examiner(classifier, threat, images, targets, seed, bill, verifier, seen, classes)
