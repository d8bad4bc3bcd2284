"""From the user's classifier to the best oracle for it, judged on a few of its images."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from a3d.attacks.access import rewrite
from a3d.attacks.access.mend import Mender, mended
from a3d.attacks.access.oracle import Bill, Oracle, View, charge
from a3d.attacks.access.soften import softened
from a3d.attacks.access.unwrap import Trail, Unwrapper
from a3d.attacks.goal import Batch
from a3d.attacks.losses import hinge
from a3d.core import devices, rows
from a3d.core.classifier import Classifier, spread, unmasked
from a3d.core.threat import length

GRADIENT_DRAWS = 20
"""Passes averaged per gradient of a random model, as in AutoAttack."""


def sealed(classifier: Classifier, replies: Tensor, bill: Bill, *, random: bool) -> Oracle:
    """An oracle that only calls the model and reads its output. It is fitted to the clean `replies`, at no cost."""
    unwrap = Unwrapper(classifier.classes) if classifier.labels_only else Unwrapper.fit(replies, None)
    view = partial(unwrap, partial(classifier, layout=classifier.fastest))
    return Oracle(
        view,
        classifier.batcher,
        bill,
        _rounding(unmasked(unwrap.finish(replies))),
        draws=GRADIENT_DRAWS if random else 1,
        random=random,
        discrete=classifier.labels_only,
        findings=tuple(unwrap.findings()),
        sealed=unwrap.finish,
    )


def prepare(classifier: Classifier, probe: Batch, bill: Bill, *, random: bool, drafts: bool = True) -> Oracle:
    """An oracle that reads true logits, as cheaply as this model allows: with `drafts`, also in low precision."""
    probe = rows.take(probe, slice(min(4, classifier.batcher.size)))

    def run(images: Tensor) -> Tensor:
        charge(bill.forwards, probe.line)
        return classifier(images)

    mender, trail = Mender(probe.origin.detach().requires_grad_()), Trail(len(probe.origin), classifier.classes)
    with devices.full_precision(classifier.device):
        with torch.enable_grad(), trail:
            output = mender.run(run)
        stage = trail.logit_stage(output, partial(run, probe.origin))
    scores = (output if stage is None else trail.stages[stage]).detach()
    unwrap = Unwrapper.fit(scores, stage)
    logits = unmasked(unwrap.finish(scores))
    oracle = Oracle(partial(unwrap, classifier), classifier.batcher, bill, _rounding(logits))
    discrete = (bool(mender.joins) or not output.requires_grad) and scores.equal(scores.round())
    saturating = unwrap.logarithm or bool(((scores >= 0) & (scores <= 1)).all())
    oracle = replace(
        oracle, cut=bool(mender.joins), saturating=saturating, discrete=discrete, findings=tuple(unwrap.findings())
    )
    if random:
        oracle = replace(oracle, random=True, draws=GRADIENT_DRAWS)
    else:
        oracle = _accelerated(oracle, classifier, probe, logits, unwrap, low_precision=drafts and not mender.joins)
    bypassed = partial(mended, oracle.view, bypass=True)
    return replace(oracle, rescues=(bypassed, partial(softened, bypassed, 0.3)))


def _rounding(logits: Tensor) -> float:
    return 2e-5 * float(logits.abs().amax(1).median())


def _accelerated(
    oracle: Oracle, classifier: Classifier, probe: Batch, logits: Tensor, unwrap: Unwrapper, *, low_precision: bool
) -> Oracle:
    """Switch to the first rewritten copy that still gives the model's `logits`."""

    def checked(make: Callable[[], View], allowed: float) -> tuple[View, float] | None:
        # A model may refuse a rewrite in any way at all; it then simply goes without.
        with suppress(Exception):
            view = partial(unwrap, make())
            seen = replace(oracle, view=view).evaluate(probe, probe.origin, hinge, gradient=True)
            error = float((unmasked(seen.logits) - logits).abs().max())
            if error <= allowed * spread(logits) and (length(seen.gradient) > 0).any():
                return view, oracle.tolerance + 4 * error
        return None

    model, heavy = classifier.model, classifier.activations >= devices.HEAVY
    has_norms = any(map(rewrite.is_norm, classifier.modules))
    if not (isinstance(model, nn.Module) and classifier.dtype == torch.float32 and (heavy or has_norms)):
        # An accelerator's default precision is below the verifier's.
        plain = classifier.device.type != "cpu" and checked(lambda: classifier, 1)
        return replace(oracle, tolerance=plain[1]) if plain else oracle
    with suppress(Exception):
        model = rewrite.folded(model, probe.origin[:1])
        charge(oracle.bill.forwards, probe.line[:1])
    for layout in [torch.channels_last] * heavy + [torch.contiguous_format]:
        if precise := checked(partial(rewrite.cast, model, torch.float32, layout), 0.02):
            wanted = heavy and low_precision and devices.has_fast_bfloat16(classifier.device)
            cheap = checked(partial(rewrite.cast, model, torch.bfloat16, layout), 0.2) if wanted else None
            return replace(
                oracle,
                view=precise[0],
                tolerance=precise[1],
                cheap=cheap and (*cheap, classifier.batcher.for_half_precision()),
            )
    return oracle
