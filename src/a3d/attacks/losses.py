"""The losses that attacks raise (Sun et al., Table IV). Each maps (logits, batch) to one value per row.

Every loss has three forms. Untargeted, it pushes away from the label; targeted, it is the negative of the same
formula at the target; with a rival, it pushes towards that class.
"""

from collections.abc import Callable
from typing import Annotated, Literal

from torch import Tensor

from a3d.attacks.goal import Batch, others, pick
from a3d.core.spec import Name

Loss = Callable[[Tensor, Batch], Tensor]
LossName = Annotated[Literal["ce", "hinge", "l1", "dlr", "hinge-p", "l1-p", "dlr-p", "probability-margin", "cw"], Name]


def cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    """The log-odds against the class, log((1 - p) / p).

    Cross-entropy is the softplus of this, so the two rank points alike and their gradients are parallel; but this
    one does not underflow to zero on a confident model.
    """
    classes = batch.label if batch.rival is None else batch.rival
    odds = others(logits, classes).logsumexp(1) - pick(logits, classes)
    return -odds if batch.targeted or batch.rival is not None else odds


def hinge(scores: Tensor, batch: Batch) -> Tensor:
    """Carlini and Wagner's margin."""
    return batch.margin(scores) if batch.rival is None else pick(scores, batch.rival) - pick(scores, batch.label)


def l1(scores: Tensor, batch: Batch) -> Tensor:
    """The one class's own score."""
    if batch.rival is not None:
        return pick(scores, batch.rival)
    return pick(scores, batch.label) * (1 if batch.targeted else -1)


def dlr(scores: Tensor, batch: Batch) -> Tensor:
    """The margin over the spread of the top scores (Croce and Hein 2020); with too few classes, the bare margin."""
    needed = 4 if batch.targeted or batch.rival is not None else 3
    if scores.shape[1] < needed:
        return hinge(scores, batch)
    top = scores.topk(needed).values
    return hinge(scores, batch) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def probability_gap(logits: Tensor, batch: Batch) -> Tensor:
    """log(1 + `hinge` of the probabilities). It ranks points alike, and does not saturate on a confident model."""
    other = others(logits, batch.label).argmax(1) if batch.rival is None else batch.rival
    up, down = (batch.label, other) if batch.targeted else (other, batch.label)
    return others(logits, down).logsumexp(1).logaddexp(pick(logits, up)) - logits.logsumexp(1)


def on_probabilities(loss: Loss) -> Loss:
    return lambda logits, batch: loss(logits.softmax(1), batch)


LOSSES: dict[str, Loss] = {
    "ce": cross_entropy,
    "hinge": hinge,
    "l1": l1,
    "dlr": dlr,
    "hinge-p": on_probabilities(hinge),
    "l1-p": on_probabilities(l1),
    "dlr-p": on_probabilities(dlr),
    "probability-margin": on_probabilities(hinge),
    "cw": probability_gap,
}
