"""What is found out about a model before any attack: what must be refused, and how it has to be run."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attacks.access.oracle import Bill
from a3d.core import seeding
from a3d.core.classifier import Classifier, TwoClasses, finite, spread, unmasked
from a3d.core.errors import InputError, ModelError
from a3d.data.images import Images

REPEATS = 16
"""Equal replies to one image, after which a model that draws random numbers is not taken for random."""


class Habits(NamedTuple):
    random: bool
    solitary: bool
    """Whether it must be shown one image at a time: it fails on a batch, or an image's scores depend on the rest."""
    signature: Tensor
    """Its scores on a few noisy images, which tell it from a model with other preprocessing."""
    replies: Tensor | None = None
    """If it may only be queried: its scores on the clean images, the first of which are then its signature."""

    def findings(self) -> list[str]:
        notes = {
            "The model is random: its passes were averaged, and examples judged on fresh draws.": self.random,
            "The model fails on a batch, or its scores depend on it: each image was shown alone.": self.solitary,
        }
        return [note for note, applies in notes.items() if applies]


def settled(classifier: Classifier, images: Images, bill: Bill) -> Classifier:
    """A single output is a probability if it lies in [0, 1] on some images and on their negatives, and else a logit."""
    if not isinstance(model := classifier.model, TwoClasses) or not 0 <= classifier.first[0, 1] <= 1:
        return classifier
    pixels = images[:REPEATS].floats(classifier.device)
    for at, image in enumerate(torch.cat([pixels, 1 - pixels]).split(1)):
        bill.forwards[at % len(pixels)] += 1
        if not 0 <= classifier.exact(image)[0, 1] <= 1:
            return classifier
    model.probability = True
    return replace(classifier, first=model.scores(classifier.first[:, 1]))


def habits(classifier: Classifier, data: Images, bill: Bill) -> Habits:
    """Try the model on the first images. If it is solitary, its batches are cut to one."""
    images = data[:4].floats(classifier.device)
    state, size, count = seeding.state(classifier.device), classifier.batcher.size, len(images)

    def scores(points: Tensor) -> Tensor:
        result = unmasked(classifier.exact(points))
        bill.forwards[: len(points)] += 1
        return result

    classifier.batcher.size = 1
    alone, solitary = scores(images), True
    drew = seeding.state(classifier.device) != state
    random = drew or not all(alike(alone[:1], scores(images[:1]), 1e-5) for _ in range(2))
    classifier.batcher.size = size
    with suppress(Exception):  # One image has passed, so whatever fails now is the batch.
        together = scores(images)
        solitary = not random and not alike(alone, together, 30 * torch.finfo(classifier.dtype).eps + 1e-3)
    if solitary:
        classifier.batcher.size = 1
    noise = seeding.normal(seeding.keys(0, torch.arange(count, device=images.device)), images.shape[1:])
    widths = torch.logspace(-2, -0.5, count, device=images.device).view(-1, 1, 1, 1)
    bill.forwards[:count] += 1
    return Habits(random, solitary, unmasked(classifier.scores(images.addcmul(noise, widths).clamp_(0, 1))).cpu())


def queried(classifier: Classifier, images: Images, bill: Bill) -> Habits:
    """What one query for each clean image shows. The first has been made. No later batch is larger than these."""
    rest, first, largest, random, solitary = images[1:], finite(classifier.first), 1, False, False

    def scores(part: slice) -> Tensor:
        nonlocal largest, solitary
        pixels = rest[part].floats(classifier.device)
        try:
            replies = classifier.exact(pixels).cpu()
        except ModelError:
            if part.start or classifier.batcher.size == 1:
                raise
            classifier.batcher.size, solitary = 1, True
            return scores(part)
        largest = max(largest, len(pixels))
        return replies

    for _ in range(REPEATS * classifier.drew):  # The draw may be a client's, and have no part in the answer.
        bill.forwards[0] += 1
        if random := not alike(first, classifier.exact(images[:1].floats(classifier.device)), 1e-5):
            break
    replies = torch.cat([first.cpu(), *([classifier.batcher.map(scores, len(rest))] if len(rest) else [])])
    classifier.batcher.size = min(classifier.batcher.size, largest)
    return Habits(random, solitary, unmasked(replies[:4]), replies)


def alike(a: Tensor, b: Tensor, share: float) -> bool:
    """Whether two sets of scores differ by no more than rounding and this share of their spread."""
    return torch.allclose(a, b, rtol=1e-6, atol=share * spread(a), equal_nan=True)


def check_classes(classes: int, labels: Tensor, targets: Tensor | None) -> None:
    for what, numbers in {"labels": labels, "targets": labels if targets is None else targets}.items():
        if numbers.max() >= classes:
            raise InputError(
                f"The {what} go up to {int(numbers.max())}, but the model has {classes} classes, 0 to {classes - 1}. "
                "Number the classes from 0 in the model's order, or name the model's classes with the option classes."
            )
    if targets is not None and len(same := (targets == labels).nonzero()):
        raise InputError(f"The target of image {int(same[0])} is its own label. Give every image a wrong class.")
