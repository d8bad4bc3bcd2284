"""The Jacobian's and the Hessian's norms, of the user's own model in full precision."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from a3d import smoothness
from a3d.attacks.access.unwrap import Trail, Unwrapper
from a3d.core import devices
from a3d.core.errors import InputError, ModelError, described
from a3d.core.options import EvaluateOptions
from a3d.evaluation.checks.base import Check, Part, Values
from a3d.noise.names import selected


class NoDerivative(InputError):
    """A norm of zero would pass for perfect smoothness, so none is given."""


def norm(patterns: Sequence[str], whole: Part, options: EvaluateOptions) -> Check:
    (name,), classifier = selected(patterns, ["jacobian", "hessian"]), whole.classifier
    probe = Part(classifier, whole.images[: min(4, classifier.batcher.size)], whole.seed)

    def run(images: Tensor) -> Tensor:
        whole.forwards += len(images)
        return classifier(images)

    if classifier.labels_only:
        raise NoDerivative(f"The {name} norm needs scores, and the model gives labels.")
    points = probe.images.floats(classifier.device)
    with devices.full_precision(classifier.device):
        with Trail(len(points), classifier.classes) as trail:
            output = run(points.clone().requires_grad_())
        stage = trail.logit_stage(output, lambda: run(points))
    unwrap = replace(Unwrapper.fit((output if stage is None else trail.stages[stage]).detach(), stage), scale=1.0)

    def task(part: Part) -> Values:
        images, labels = part.images.floats(classifier.device), part.images.labels

        def measure(rows: slice) -> tuple[Tensor, Tensor]:
            passes: list[None] = []

            def logits(leaf: Tensor) -> Tensor:
                scores = unwrap(classifier, leaf)
                scores.register_hook(lambda _: passes.append(None))
                return scores

            if name == "jacobian":
                norms = smoothness.jacobian(logits, images[rows], key=part.key[rows])
            else:
                norms = smoothness.hessian(logits, images[rows], labels[rows], key=part.key[rows])
            return norms.cpu(), torch.full((len(norms),), len(passes))

        with torch.no_grad(), devices.full_precision(classifier.device):
            norms, backwards = classifier.batcher.map(measure, len(images))
        if not norms.isfinite().all():
            raise NoDerivative(f"The {name} norm is not finite at image {int(part.images.ids[~norms.isfinite()][0])}.")
        part.forwards += 1
        part.backwards += backwards
        return {name: norms}

    try:
        if not task(probe)[name].any():
            raise NoDerivative(f"The {name} norm needs gradients, and the model's are all zero.")
    except (RuntimeError, ModelError) as error:
        raise NoDerivative(f"The {name} norm needs derivatives that the model lacks ({described(error)}).") from error
    finally:
        whole.forwards += probe.forwards * len(probe.images)
        whole.backwards += int(torch.as_tensor(probe.backwards).sum())
    of = (
        "the logits behind the output"
        if stage is not None
        else "the log of the output"
        if unwrap.logarithm
        else "the output"
    )
    exact = name == "jacobian" and classifier.classes <= smoothness.PASSES
    return Check({name: task}, f"{'exact' if exact else 'estimated without bias'}, from {of}, in pixel units")
