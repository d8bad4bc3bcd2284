"""What each score is called, and how it reads."""

from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Literal, NamedTuple


class Metric(NamedTuple):
    title: str
    kind: Literal["accuracy", "share", "ratio", "number"]
    """Only an accuracy is better when it is higher. An accuracy and a share lie between 0 and 1."""


METRICS = {
    "clean": Metric("Clean accuracy", "accuracy"),
    "adversarial": Metric("Robust accuracy", "accuracy"),
    "corruption": Metric("Accuracy under corruptions", "accuracy"),
    "mce": Metric("mCE", "ratio"),
    "relative_mce": Metric("Relative mCE", "ratio"),
    "perturbation": Metric("Flip probability", "share"),
    "top5_distance": Metric("Top-5 distance", "number"),
    "system": Metric("Accuracy under system noise", "accuracy"),
    "system_worst": Metric("Right under every system", "accuracy"),
    "jacobian": Metric("Squared Jacobian norm", "number"),
    "hessian": Metric("Squared Hessian norm", "number"),
}


def metric(score: str) -> Metric:
    family, _, part = score.partition("/")
    return Metric(METRICS[family].title + f": {part}" * bool(part), METRICS[family].kind)


def headlines(names: Collection[str]) -> list[str]:
    """The scores that are not part of another. The four extra corruptions count as part of `corruption`."""
    tops = [name for name in names if not any(str(whole) in names for whole in PurePosixPath(name).parents)]
    return ordered(tops)


def ordered(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: list(METRICS).index(name.partition("/")[0]))
