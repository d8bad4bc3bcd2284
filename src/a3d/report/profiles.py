"""The report's view of the checks beyond the attack."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from markupsafe import Markup

from a3d.core.metrics import headlines, metric, ordered
from a3d.noise.corruptions import CORRUPTIONS
from a3d.report.figures import COLOURS, canvas, png, svg
from a3d.runtime.files import Record, read_tensors


def rows(results: Iterable[Record]) -> list[str]:
    return ordered(dict.fromkeys(name for result in results for name in headlines(result["scores"])))


def chart(results: Mapping[str, Record]) -> Markup:
    """Each model's headline scores with their intervals, in one panel per kind of score."""
    panels = {
        "Accuracy (%): higher is better": ("accuracy",),
        "Error and instability (%): lower is better": ("share", "ratio"),
        "Lower is better": ("number",),
    }
    groups = {
        title: [row for row in rows(results.values()) if metric(row).kind in kinds] for title, kinds in panels.items()
    }
    groups = {title: names for title, names in groups.items() if names}
    heights = [len(names) * (0.2 + 0.08 * len(results)) for names in groups.values()]
    figure, marks = canvas(sum(heights) + 0.55 * len(groups) + 0.4), {}
    for axes, (title, names) in zip(
        figure.subplots(len(groups), squeeze=False, height_ratios=heights).flat, groups.items(), strict=True
    ):
        scale = 100 if "%" in title else 1
        for number, (model, result) in enumerate(results.items()):
            for at, name in enumerate(names):
                if name in result["scores"]:
                    height, colour = at + 0.7 * ((number + 0.5) / len(results) - 0.5), COLOURS[number % len(COLOURS)]
                    span = [scale * end for end in result["intervals"][name] or ()]
                    axes.plot(span, [height] * len(span), color=colour)
                    (marks[model],) = axes.plot(
                        scale * result["scores"][name],
                        height,
                        "osD^v"[number % 5],
                        color=colour,
                        markersize=5,
                        clip_on=False,
                    )
        axes.set_yticks(range(len(names)), [metric(name).title for name in names])
        axes.set(xlabel=title, ylim=(len(names) - 0.5, -0.5), xscale="linear" if scale == 100 else "symlog")
        axes.set_xlim(min(0, axes.dataLim.x0), 100 if "Accuracy" in title else None)
        axes.grid(axis="x", color="#e2e6ea")
    if len(results) > 1:
        figure.legend(
            marks.values(),
            [name.replace("$", r"\$") for name in marks],
            loc="outside upper right",
            ncols=3,
            frameon=False,
        )
    return svg(figure)


def corruptions(scores: Mapping[str, float]) -> list[str]:
    return [kind for kind in CORRUPTIONS if any(name.startswith(f"corruption/{kind}/") for name in scores)]


def samples(folder: Path) -> dict[str, str]:
    images, record = read_tensors(folder / "samples.safetensors", "samples")
    return {name.removeprefix("corruption/"): png(images[name] / 255) for name in record["order"]}
