"""The report's view of an architecture search."""

from typing import Any

import numpy as np
from markupsafe import Markup

from a3d.models.operations import OPERATIONS
from a3d.nas.result import ArchitectureSearch
from a3d.report.figures import BLUE, GREY, canvas, chart, svg
from a3d.runtime.files import Record


def strengths(history: list[Record]) -> Markup:
    """Each operation's mean strength over the edges, by epoch."""
    epochs, figure = [entry["epoch"] for entry in history], canvas(3.2)
    means = np.array([entry["mix"] for entry in history]).mean(2)
    for kind, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        lines = axes.plot(epochs, means[:, kind], ".-")
        axes.set(xlabel="Epoch", title=("Normal cell", "Reduction cell")[kind])
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    figure.legend(lines, ["none", *OPERATIONS], loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    return svg(figure)


def counts(search: ArchitectureSearch) -> dict[str, list[int]]:
    return {name: [sum(used == name for used, _ in edges) for _, edges in search.genotype] for name in OPERATIONS}


def front(search: ArchitectureSearch) -> Markup:
    def draw(axes: Any) -> None:
        for trials, style, colour, label in ((search.trials, ".", GREY, "Trial"), (search.front, "o-", BLUE, "Front")):
            axes.plot([t.parameters for t in trials], [t.cost for t in trials], style, color=colour, label=label)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.locator_params(axis="x", nbins=5)

    return chart(draw, "Parameters", "Cost (lower is better)")
