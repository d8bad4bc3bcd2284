"""A score's interval, and the requirements that are judged on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from a3d.core.errors import InputError, unknown
from a3d.core.metrics import metric
from a3d.core.options import EvaluateOptions
from a3d.core.requirement import Requirement
from a3d.core.spec import fold_case
from a3d.core.statistics import around_mean, wilson
from a3d.data.images import Images
from a3d.noise import names as noises
from a3d.noise.corruptions import CORRUPTIONS, STANDARD


def interval(score: str, values: Tensor) -> tuple[float, float] | None:
    """Of 95 %, over the choice of images."""
    if score in ("clean", "adversarial"):
        return wilson(float(values.double().mean()), len(values))
    span = around_mean(values.double().numpy(), shares=metric(score).kind in ("accuracy", "share"))
    return span and (span[0] if score == "relative_mce" else max(span[0], 0), span[1])


@dataclass(frozen=True)
class Gate:
    requirement: str
    """With its class in place of a star."""
    score: float
    bound: float | None
    """The end of the 95 % interval that was judged. One image gives a norm none, and the gate then fails."""
    n: int
    passed: bool

    def __str__(self) -> str:
        bound = "no bound" if self.bound is None else f"a 95 % bound of {self.bound:.4g}"
        return f"{self.requirement}: {self.score:.4g} on {self.n} images, with {bound}"


def classes(requirement: Requirement, data: Images) -> list[int]:
    """Those that it speaks of, one by one."""
    present, names, among = data.labels.unique().tolist(), data.names, requirement.among
    if among in (None, "*"):
        return present if among else []
    named = [label for label in present if fold_case(names.get(label)) == fold_case(among)]
    if not (found := named or [label for label in present if str(label) == among]):
        raise unknown("class", among, [names.get(label, str(label)) for label in present][:30])
    return found


def check(requirement: Requirement, options: EvaluateOptions, data: Images) -> None:
    """Refuse, before any work, what could not be judged."""
    classes(requirement, data)
    if (kind := requirement.check) in noises.KINDS:
        _, slash, part = requirement.score.partition("/")
        extras = [f"corruption/{name}/" for name in CORRUPTIONS if name not in STANDARD and not part]
        needed = {
            name for name in noises.parts([kind + slash + part], data.store) if not name.startswith(tuple(extras))
        }
        if missing := needed.difference(noises.parts(options.patterns(kind), data.store)):
            raise InputError(f"{requirement} needs {min(missing)}. Add all its parts to checks.")


def judged(
    requirements: Sequence[Requirement], values: Mapping[str, Tensor], labels: Tensor, data: Images
) -> Iterator[Gate]:
    """A class of the data that is not among the `labels` has no bound, and fails."""
    scores = {fold_case(name): name for name in values}
    for requirement in requirements:
        if not (score := scores.get(fold_case(requirement.score))):
            raise InputError(f"{requirement} names a score that these checks do not give on this model. Leave it out.")
        groups = [(data.names.get(label, str(label)), labels == label) for label in classes(requirement, data)]
        for among, mask in groups or [("", labels >= 0)]:
            part, level = values[score][mask].double(), requirement.level
            span = interval(score, part) if len(part) else None
            bound = span and span[not requirement.floor]
            passed = bound is not None and (bound >= level if requirement.floor else bound <= level)
            yield Gate(
                str(requirement._replace(among=among)), float(part.mean().nan_to_num()), bound, len(part), passed
            )
