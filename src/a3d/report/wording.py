"""Figures as they are written, on a page and in a terminal."""

from a3d.core.metrics import metric
from a3d.evaluation.comparison import Change
from a3d.runtime.files import Record


def stated(name: str, result: Record) -> str:
    """A score of an evaluation's record, with its 95 % interval."""
    score, interval = result["scores"][name], result["intervals"][name]
    if metric(name).kind != "number":
        return percent(score) + (f" ({span(interval)})" if interval else "")
    return f"{score:.4g}" + (" ({:.4g} to {:.4g})".format(*interval) if interval else "")


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def span(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:.1f} to {percent(interval[1])}"


def difference(change: Change) -> str:
    scale, form, unit = (1, "+.4g", "") if metric(change.score).kind == "number" else (100, "+.1f", " points")
    value, *ends = (format(scale * figure, form) for figure in (change.difference, *(change.interval or ())))
    return value + unit + f" ({' to '.join(ends)})" * bool(ends)
