"""What each score is called, and how it reads."""

from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Literal, NamedTuple


class Metric(NamedTuple):
    title: str
    kind: Literal["accuracy", "share", "ratio", "number"]
    """Only an accuracy is better when it is higher. An accuracy and a share lie between 0 and 1."""
    check: str | None
    """The one that measures it."""


METRICS = {
    "clean": Metric("Clean accuracy", "accuracy", None),
    "adversarial": Metric("Robust accuracy", "accuracy", "adversarial"),
    "corruption": Metric("Accuracy under corruptions", "accuracy", "corruption"),
    "mce": Metric("mCE", "ratio", "corruption"),
    "relative_mce": Metric("Relative mCE", "ratio", "corruption"),
    "perturbation": Metric("Flip probability", "share", "perturbation"),
    "top5_distance": Metric("Top-5 distance", "number", "perturbation"),
    "system": Metric("Accuracy under system noise", "accuracy", "system"),
    "system_worst": Metric("Right under every system", "accuracy", "system"),
    "jacobian": Metric("Squared Jacobian norm", "number", "jacobian"),
    "hessian": Metric("Squared Hessian norm", "number", "hessian"),
}


def metric(score: str) -> Metric:
    family, _, part = score.partition("/")
    return METRICS[family]._replace(title=METRICS[family].title + f": {part}" * bool(part))


def headlines(names: Collection[str]) -> list[str]:
    """The scores that are not part of another. The four extra corruptions count as part of `corruption`."""
    tops = [name for name in names if not any(str(whole) in names for whole in PurePosixPath(name).parents)]
    return ordered(tops)


def ordered(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: list(METRICS).index(name.partition("/")[0]))
