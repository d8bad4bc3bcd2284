"""Models that stand in for the victim when an attack wants a gradient."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from a3d.attacks.access.oracle import Bill, Oracle
from a3d.attacks.access.prepare import prepare
from a3d.attacks.losses import hinge
from a3d.core.borrow import borrow
from a3d.core.classifier import Model, digest
from a3d.core.errors import InputError
from a3d.evaluation.examiner import Examiner
from a3d.runtime.files import Record


class Surrogates(NamedTuple):
    oracles: tuple[Oracle, ...]
    settings: Record
    """What tells them from others in a run folder."""

    def beside(self, victim: Oracle) -> Oracle:
        if not self.oracles:
            return victim
        finding = f"The attack had the gradients of {len(self.oracles)} surrogate(s): more than queries alone give."
        return replace(victim, surrogates=self.oracles).noting(finding)


@contextmanager
def consulting(models: Sequence[Model], examiner: Examiner) -> Iterator[Surrogates]:
    """Borrow the models. Their passes are no queries, and go on bills of their own."""
    victim, oracles, names = examiner.classifier, [], []
    if models and victim.labels_only:
        raise InputError("Surrogates help only against a model that gives scores. Leave them out.")
    with ExitStack() as stack:
        for number, model in enumerate(models, 1):
            probe, bill = examiner.probe(), Bill.empty(len(examiner.images), victim.device)
            try:
                classifier = stack.enter_context(borrow(model, probe.origin[:1], victim.classes, victim.device))
                if classifier.classes != victim.classes:
                    raise InputError(f"It has {classifier.classes} classes, and the model has {victim.classes}.")
                oracles.append(prepare(classifier, probe, bill, random=classifier.drew))
                oracles[-1].evaluate(probe, probe.origin, hinge, gradient=True)
                if bill.blind()[probe.line].all():
                    raise InputError("It gives no gradient. Give a differentiable model.")
            except InputError as error:
                raise InputError(f"Surrogate {number} cannot be used. {error}") from error
            names.append(digest(classifier.weights()) + classifier.operations)
        yield Surrogates(tuple(oracles), {"surrogates": names} if names else {})
