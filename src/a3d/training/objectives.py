"""What training minimises: a weighted sum of terms, and how users write one."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from a3d.attacks.attack import CATALOGUE, PRESETS, Attack, resolve
from a3d.core.errors import InputError, blaming, unknown
from a3d.core.fit_options import FitOptions
from a3d.core.spec import fold_case
from a3d.core.threat import Threat
from a3d.data.images import Images
from a3d.noise import corruptions, frost, names, system
from a3d.runtime import ranks
from a3d.training.feed import Lesson
from a3d.training.recipes import training_attack
from a3d.training.subject import Network, Subject
from a3d.training.terms import Adversarial, Hessian, Jacobian, Loss, Noisy, Term

KINDS = ("clean", "corruption", "perturbation", "system", "jacobian", "hessian")
Goal = Attack | str
Losses = list[tuple[str, float, Loss]]


def goals(source: Any, steps: int = 7) -> list[tuple[Goal, float]]:
    """From one objective, a sum such as `pgd+0.5*snow`, a list of them, or a dict of them with their weights.

    A bare `pgd` takes so many `steps`.
    """
    if isinstance(source, str) and not (source.lower().endswith(".json") and Path(source).expanduser().exists()):
        parts = [
            re.fullmatch(r"(?:\s*([\d.eE+-]+)\s*\*)?(.*)", part, re.DOTALL)
            for part in re.split(r"(?<!\d[eE])\+", source)
        ]
        return [(_goal(part[2].strip(), steps), _weight(part[1] or 1)) for part in parts if part]
    if isinstance(source, list | tuple) and source:
        return [pair for item in source for pair in goals(item, steps)]
    if isinstance(source, Mapping) and source and "name" not in source:
        return [
            (goal, _weight(weight) * inner) for item, weight in source.items() for goal, inner in goals(item, steps)
        ]
    return [(resolve(source), 1.0)]


def _goal(text: str, steps: int) -> Goal:
    if (name := fold_case(text)) == "pgd":
        return training_attack(steps)
    if name.partition("/")[0].replace("-", "_") in corruptions.CORRUPTIONS and not name.endswith(".json"):
        return f"corruption/{name}"
    if name.partition("/")[0] in KINDS and not name.endswith(".json"):
        return name
    if not name.endswith(".json") and name.partition(":")[0] not in CATALOGUE | PRESETS:
        raise unknown("objective", text, [*KINDS, *corruptions.CORRUPTIONS, *CATALOGUE])
    return resolve(text)


def _weight(value: Any) -> float:
    with blaming(f"An objective's weight cannot be {value!r}", "Give a positive number."):
        if not 0 < (weight := float(value)) < float("inf"):
            raise ValueError("it is out of range")
    return weight


def written(mix: Sequence[tuple[Goal, float]]) -> str:
    return " + ".join(f"{weight:g}*{goal}" if weight != 1 else str(goal) for goal, weight in mix)


def recorded(mix: Sequence[tuple[Goal, float]]) -> Any:
    pairs = [[goal if isinstance(goal, str) else goal.model_dump(mode="json"), weight] for goal, weight in mix]
    return pairs[0][0] if len(pairs) == 1 and pairs[0][1] == 1 else pairs


def threat_of(options: FitOptions, shape: tuple[int, ...], attack: Attack) -> Threat:
    if options.eps is None:
        raise InputError(f"eps is required to train against {attack.name}. Give the ball's radius, such as 8/255.")
    threat = Threat(options.norm, options.eps)
    threat.check(shape)
    attack.check(threat)
    return threat


@dataclass(frozen=True)
class Objective:
    terms: Mapping[Term, float]
    """Their weights in the loss."""
    judges: Mapping[Term, float]
    """Their weights in the cost."""

    @classmethod
    def only(cls, term: Term) -> "Objective":
        return cls({term: 1.0}, {term: 1.0})

    @classmethod
    def of(cls, mix: Iterable[tuple[Goal, float]], options: FitOptions, images: Images) -> "Objective":
        """Each goal adds its whole loss of Eq. 12, 13 or 14 in Sun et al., times its weight."""
        total = cls({}, {})
        for goal, weight in mix:
            term = _term(goal, options, images)
            gamma = 1.0 if options.gamma is None else options.gamma
            total += cls(
                {Term(): weight, term: weight * gamma} if isinstance(goal, Attack) else {term: weight}, {term: weight}
            )
        return total

    def __add__(self, other: "Objective") -> "Objective":
        pairs = (self.terms, other.terms), (self.judges, other.judges)
        return Objective(*({term: a.get(term, 0) + b.get(term, 0) for term in {**a, **b}} for a, b in pairs))

    @property
    def attacks(self) -> bool:
        return any(isinstance(term, Adversarial) for term in self.terms)

    @property
    def delicate(self) -> bool:
        """Whether it takes derivatives of derivatives, which low precision spoils."""
        return any(isinstance(term, Jacobian) for term in self.terms)

    @property
    def decodes(self) -> bool:
        """Whether it needs the image files themselves."""
        return any(isinstance(term, Noisy) and "-" in term.variants[0] for term in self.terms)

    def losses(self, subject: Subject, lesson: Lesson, strength: float = 1) -> Losses:
        return [
            (term.name, weight * lesson.weight, term.loss(subject, lesson, strength))
            for term, weight in self.terms.items()
        ]

    def cost(self, subject: Subject, lessons: Iterable[Lesson]) -> float:
        """The weighted mean of the judges' costs. For attacks and noise that is an error rate."""
        costs = [sum(weight * term.cost(subject, lesson) for term, weight in self.judges.items()) for lesson in lessons]
        return float(torch.cat(costs).mean()) / sum(self.judges.values())  # type: ignore[arg-type]


def _term(goal: Goal, options: FitOptions, images: Images) -> Term:
    if isinstance(goal, Attack):
        return Adversarial(goal, threat_of(options, images.shape, goal))
    if goal == "corruption":
        variants = names.corruption_names([f"corruption/{kind}" for kind in corruptions.STANDARD], images.shape)
    elif goal.startswith("corruption"):
        variants = names.corruption_names([goal], images.shape)
    elif goal.startswith("perturbation"):
        variants = names.perturbation_names([goal])
    elif goal.startswith("system"):
        variants = names.system_names([goal], images.shape, photographs=system.is_photographs(images.store))
    else:
        kind: Any = {"clean": Term, "jacobian": Jacobian, "hessian": Hessian}[names.selected([goal], KINDS)[0]]
        return kind() if kind is Term or options.gamma is None else kind(options.gamma)
    return Noisy(tuple(variants), options.noise_share, frost.photographs(None))


def backward(losses: Losses, network: Network, weights: Sequence[nn.Parameter]) -> dict[str, Tensor]:
    """Add the gradient to the weights', one term's graph at a time. Returns the weighted losses by name."""
    values: dict[str, Tensor] = {}
    for name, weight, loss in losses:
        (value := weight * loss(network)).backward(inputs=weights)
        values[name] = values.get(name, 0) + value.detach()
    ranks.average([*(weight.grad for weight in weights), *values.values()])
    return values
