"""The Jacobian's and the Hessian's norms, of the user's own model in full precision."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from a3d import smoothness
from a3d.attacks.access.unwrap import Trail, Unwrapper
from a3d.core import devices, seeding
from a3d.core.errors import InputError, ModelError, described
from a3d.core.options import EvaluateOptions
from a3d.evaluation.checks.base import Check, Part, Values
from a3d.noise.names import selected

STEP = 4 / 255


class NoDerivative(InputError):
    """A norm near zero would pass for smoothness, so none is given."""


def norm(patterns: Sequence[str], whole: Part, options: EvaluateOptions) -> Check:
    (name,), classifier = selected(patterns, ["jacobian", "hessian"]), whole.classifier
    points = whole.images[: min(4, classifier.batcher.size)].floats(classifier.device)

    network = partial(classifier, layout=classifier.fastest)

    def counted(images: Tensor) -> Tensor:
        whole.forwards += len(images)
        return network(images)

    def billed(part: Part, count: int, scores: Tensor) -> Tensor:
        def charge(_: Tensor) -> None:
            part.backwards += count

        scores.register_hook(charge)
        return scores

    def measure(logits: smoothness.Network, images: Tensor, labels: Tensor, key: Tensor) -> Tensor:
        if name == "jacobian":
            return smoothness.jacobian(logits, images, key=key)
        return smoothness.hessian(logits, images, labels, key=key)

    def task(part: Part) -> Values:
        images, labels = part.images.floats(classifier.device), part.images.labels

        def run(rows: slice) -> tuple[Tensor, Tensor]:
            tally = replace(part, backwards=0)
            norms = measure(
                lambda leaf: billed(tally, 1, unwrap(network, leaf)), images[rows], labels[rows], part.key[rows]
            )
            return norms.cpu(), torch.full((len(norms),), int(tally.backwards))

        with torch.no_grad(), devices.full_precision(classifier.device):
            norms, backwards = classifier.batcher.map(run, len(images))
        if not norms.isfinite().all():
            image = int(part.images.ids[~norms.isfinite()][0])
            raise InputError(f"The {name} norm is not finite at image {image}. Leave it out of checks.")
        part.forwards, part.backwards = 1, backwards
        return {name: norms}

    if classifier.labels_only:
        raise NoDerivative(f"The {name} norm needs scores, and the model gives labels.")
    try:
        with devices.full_precision(classifier.device):
            unwrap = _unwrapper(counted, points, classifier.classes)
            logits, key = partial(unwrap, counted), seeding.keys(0, torch.arange(len(points), device=points.device))

            def watched(leaf: Tensor) -> Tensor:
                return billed(whole, len(leaf), logits(leaf))

            with torch.no_grad():
                tried = slope = smoothness.jacobian(watched, points, 4, key)
                if name == "hessian":
                    tried = smoothness.hessian(watched, points[:1], whole.images.labels[:1], 1, key[:1])
                here, again, there = map(
                    logits, (points, points, (points + STEP * seeding.signs(key, points.shape[1:])).clamp(0, 1))
                )
    except (RuntimeError, ModelError) as error:
        raise NoDerivative(f"The {name} norm needs derivatives that the model lacks ({described(error)}).") from error
    if not tried.isfinite().all():
        raise NoDerivative(f"The {name} norm is not finite on the first images.")
    chance = (again - here).square().sum() + (torch.finfo(classifier.dtype).eps * here).square().sum()
    if not slope.any() or (there - here).square().sum() > 10 * (STEP**2 * slope.sum() + chance):
        raise NoDerivative(
            f"The {name} norm needs true gradients, and the model's are far too small for how its scores move."
        )
    output = "the log of the output" if unwrap.logarithm else "the output"
    of = output if unwrap.stage is None else "the logits behind the output"
    exact = name == "jacobian" and classifier.classes <= smoothness.PASSES
    return Check({name: task}, f"{'exact' if exact else 'estimated without bias'}, from {of}, in pixel units")


def _unwrapper(model: Callable[[Tensor], Tensor], points: Tensor, classes: int) -> Unwrapper:
    """The logits at their own scale: what a final softmax was given, or else what attacks would read."""
    with Trail(len(points), classes) as trail:
        output = model(points.clone().requires_grad_())
    for stage, scores in enumerate(trail.stages[:-1]):
        if any(
            torch.allclose(form, output, rtol=0.02, atol=1e-6) for form in (scores.softmax(1), scores.log_softmax(1))
        ):
            return Unwrapper(classes, stage)
    found = trail.logit_stage(output, partial(model, points))
    return replace(Unwrapper.fit((output if found is None else trail.stages[found]).detach(), found), scale=1.0)
