"""The signs that a figure is not what it seems."""

import torch

from a3d.attacks.attack import Attack
from a3d.core.errors import InputError
from a3d.core.statistics import wilson
from a3d.core.threat import Threat
from a3d.data.labels import Sorted
from a3d.evaluation.examiner import Examiner, Outcome
from a3d.evaluation.verifier import commonest

ENOUGH = 20
"""Images from which no better than chance is a doubt, even where chance itself is high."""


def of_model(examiner: Examiner, expected: float | None) -> list[str]:
    """Whether the model is near chance on these images. If it falls short of an `expected` accuracy, this raises."""
    labels, given, accuracy = examiner.images.labels, commonest(examiner.classes), float(examiner.clean.mean())
    low, high = wilson(accuracy, len(labels))
    if expected is not None:
        if high < expected:
            raise InputError(
                f"The clean accuracy is {accuracy:.1%}, and {expected:.1%} is expected. {_cause(examiner)}"
            )
        return []
    classes = int(max(labels.max(), given.max())) + 1
    agreement = float(labels.bincount(minlength=classes) @ given.bincount(minlength=classes)) / len(labels) ** 2
    chance = max(1 / examiner.classifier.classes, agreement * (len(labels.unique()) > 1))
    poor, near = high < (1 + chance) / 2, accuracy <= chance + 0.1 * (1 - chance)
    if (poor and low <= chance) or (near and (poor or len(labels) >= ENOUGH)):
        return [f"The clean accuracy is {accuracy:.1%}, and chance gives {chance:.1%}. {_cause(examiner)}"]
    names, outputs = examiner.images.names, examiner.classifier.classes
    if isinstance(names, Sorted) and len(names) < outputs and not examiner.classifier.labels_only:
        return [
            f"The data's {len(names)} class names were numbered in sorted order, but the model has {outputs} classes, "
            "so the numbers may be shifted. Name the model's classes with the option classes."
        ]
    return []


def _cause(examiner: Examiner) -> str:
    labels, given, classifier = examiner.images.labels, commonest(examiner.classes), examiner.classifier
    shifts, counts = (given - labels).unique(return_counts=True)
    if len(labels.unique()) > 1 and counts.max() > len(labels) / 2 and (shift := int(shifts[counts.argmax()])):
        return f"The model's class is mostly the label {shift:+}. Number the labels as the model does."
    favourite, usual = given.mode().values, torch.zeros_like(given)
    if len(labels.unique()) > 1 and (given == favourite).float().mean() > 0.6:
        return (
            f"The model gives most images class {int(favourite)}. It may lack its normalisation (mean and std, "
            "or preprocessing) or its weights (checkpoint)."
        )
    for label in labels.unique():
        usual[labels == label] = given[labels == label].mode().values
    others = (usual == given) & (given != labels)
    if others.sum() - len(labels.unique()) > 0.4 * (len(labels) - len(labels.unique())) > 0:
        label, class_ = int(labels[others][0]), int(given[others][0])
        return f"The label {label} mostly gets class {class_}: they seem numbered otherwise. Name the model's classes."
    spare = f"The model has {classifier.classes} classes, and the labels end at {int(labels.max())}. "
    return spare * (classifier.classes > 2 * int(labels.max() + 1) and not classifier.labels_only) + (
        "Check the order of the classes (classes), the normalisation (mean and std) and the weights (checkpoint)."
    )


def of_attack(attack: Attack, threat: Threat, outcome: Outcome) -> list[str]:
    """Why the robust accuracy may be too high."""
    bill, robust, reasons = outcome.bill, outcome.robust_share > 0.5, []
    flat = int((robust & (bill.queries >= 10) & (bill.blanks == bill.queries - 1)).sum())
    room = not threat.bits or threat.eps * 255 > 0.999
    if flat and room and not attack.white_box:
        reasons.append(
            f"The model's scores never changed on {flat} of the images that count as robust. "
            "Give unrounded scores, or give labels and use auto-query or rays."
        )
    if attack.white_box and (blind := int((robust & bill.blind()).sum())):
        reasons.append(
            f"The model gave no usable gradient on {blind} of the images that count as robust. "
            "Evaluate a differentiable version of it, or use auto-query."
        )
    if faulty := int((robust & (bill.faults > 0)).sum()):
        reasons.append(
            f"The model's output was NaN near {faulty} of the images that count as robust. "
            "Make it defined for all pixels in [0, 1]."
        )
    late = int(((bill.query_breaks > 0) & (bill.gradients > 0)).sum())
    if robust.any() and late >= max(3, 0.05 * int((outcome.clean_share > 0.5).sum())):
        reasons.append(
            f"Queries broke {late} images that gradients could not, so the gradients hide what a stronger attack "
            "would find. Evaluate the model without the step that hides them."
        )
    if disputed := int(outcome.disputed.sum()):
        reasons.append(
            f"The model changed its answer on {disputed} examples between two passes. "
            "Check whether it is random or keeps state; if it depends on its batch, set batch_size to 1."
        )
    return reasons
