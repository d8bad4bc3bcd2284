"""A score's interval, and the requirements that are judged on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from a3d.core.errors import InputError, unknown
from a3d.core.metrics import metric
from a3d.core.requirement import Requirement
from a3d.core.spec import fold_case
from a3d.core.statistics import around_mean, wilson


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


def classes(requirement: Requirement, labels: Tensor, names: Mapping[int, str]) -> list[int]:
    """Those that it speaks of, one by one."""
    present, among = labels.unique().tolist(), requirement.among
    if among in (None, "*"):
        return present if among else []
    named = [label for label in present if fold_case(names.get(label)) == fold_case(among)]
    if not (found := named or [label for label in present if str(label) == among]):
        raise unknown("class", among, [names.get(label, str(label)) for label in present][:30])
    return found


def judged(
    requirements: Sequence[Requirement], values: Mapping[str, Tensor], labels: Tensor, names: Mapping[int, str]
) -> Iterator[Gate]:
    scores = {fold_case(name): name for name in values}
    for requirement in requirements:
        if not (score := scores.get(fold_case(requirement.score))):
            raise InputError(f"{requirement} names a score that was not measured whole. Add all its parts to checks.")
        groups = [(names.get(label, str(label)), labels == label) for label in classes(requirement, labels, names)]
        for among, mask in groups or [("", labels >= 0)]:
            span, level = interval(score, part := values[score][mask]), requirement.level
            bound = span and span[not requirement.floor]
            passed = bound is not None and (bound >= level if requirement.floor else bound <= level)
            yield Gate(str(requirement._replace(among=among)), float(part.double().mean()), bound, len(part), passed)
