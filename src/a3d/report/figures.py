"""The report's pictures, as inline SVG and data URLs."""

import base64
import io
from collections.abc import Callable, Mapping
from itertools import cycle, groupby
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from a3d.core.geometry import TINY
from a3d.runtime.files import Record

BLUE, GREY, ORANGE = "#2563a8", "#9aa3ad", "#c2570c"
COLOURS = (BLUE, ORANGE, "#2f7d4f", "#7a4fb0", "#566170", "#b0306a")


def gallery(shown: Mapping[str, Tensor]) -> list[Record]:
    """Some broken images, each with its perturbation stretched to full contrast, and its example."""
    entries = []
    for at, (image, example) in enumerate(zip(shown["images"], shown["examples"], strict=True)):
        offset = example - image
        pictures = [png(pixels) for pixels in (image, 0.5 + offset / (2 * offset.abs().max() + TINY), example)]
        entries.append({name: int(shown[name][at]) for name in ("ids", "labels", "predictions")} | {"png": pictures})
    return entries


def png(pixels: Tensor) -> str:
    pixels = pixels if len(pixels) == 3 else pixels.mean(0, keepdim=True).expand(3, -1, -1)
    picture, file = Image.fromarray((pixels * 255).round().byte().permute(1, 2, 0).numpy()), io.BytesIO()
    picture.thumbnail((224, 224))
    picture.save(file, "png", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def shots(entries: list[Record]) -> Markup:
    def draw(axes: Any) -> None:
        for eps, group in groupby(entries, lambda shot: shot["eps"]):
            points = [(shot["tiles"], shot["success_rate"], *shot["interval"]) for shot in group]
            tiles, *shares = zip(*points, strict=True)
            rate, low, high = 100 * np.array(shares)
            (line,) = axes.plot(tiles, rate, ".-", label=f"eps {eps:.3g}")
            axes.fill_between(tiles, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xscale="log", ylim=0)
        axes.xaxis.set_major_formatter("{x:,g}")

    return chart(draw, "Tiles per side", "Misclassified (%)")


def front(best: list[Record], baselines: list[Record]) -> Markup:
    def draw(axes: Any) -> None:
        for group, style, colour, label in (
            (best, "o-", BLUE, "Pareto front"),
            (baselines, "s", ORANGE, "Hand-designed"),
        ):
            passes, shares = ([trial[name] for trial in group] for name in ("passes", "robust_accuracy"))
            axes.plot(passes, 100 * np.array(shares), style, color=colour, label=label)
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.get_major_locator().set_params(subs=[1, 2, 5])
        axes.xaxis.set_major_formatter("{x:,g}")

    return chart(draw, "Passes per image", "Robust accuracy (%)")


def progress(trials: list[Record]) -> Markup:
    def draw(axes: Any) -> None:
        numbers, shares = range(1, len(trials) + 1), [100 * trial["robust_accuracy"] for trial in trials]
        axes.scatter(numbers, shares, color=GREY, s=14, label="Trial")
        axes.step(numbers, np.minimum.accumulate(shares), where="post", color=BLUE, label="Best so far")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

    return chart(draw, "Trial", "Robust accuracy (%)")


def rounds(entries: list[Record], baseline: Record | None) -> Markup:
    def draw(axes: Any) -> None:
        robust, low, high = 100 * np.array([(entry["robust_accuracy"], *entry["interval"]) for entry in entries]).T
        axes.errorbar(
            range(1, len(entries) + 1), robust, (robust - low, high - robust), fmt="o-", color=BLUE, label="Circuit"
        )
        if baseline:
            axes.axhline(100 * baseline["robust_accuracy"], color=GREY, linestyle="--", label="Random cells")
            axes.axhspan(*100 * np.array(baseline["interval"]), color=GREY, alpha=0.15, linewidth=0)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

    return chart(draw, "Round", "Robust accuracy (%)")


def losses(history: list[Record]) -> Markup:
    def draw(axes: Any) -> None:
        for name, colour in zip(reversed(history[-1]["losses"]), cycle(COLOURS)):
            points = [(entry["epoch"], entry["losses"][name]) for entry in history if name in entry["losses"]]
            axes.plot(*zip(*points, strict=True), ".-", color=colour, label=name.capitalize())
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

    return chart(draw, "Epoch", "Loss")


def costs(history: list[Record]) -> Markup:
    def draw(axes: Any) -> None:
        axes.plot(
            *([entry[name] for entry in history] for name in ("epoch", "cost")), ".-", color=BLUE, label="Held out"
        )
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

    return chart(draw, "Epoch", "Cost")


def chart(draw: Callable[[Any], None], across: str, up: str) -> Markup:
    axes = canvas(3.2).subplots(subplot_kw={"xlabel": across, "ylabel": up})
    draw(axes)
    axes.figure.legend(loc="outside upper right", ncols=4, frameon=False)
    return svg(axes.figure)


def canvas(height: float) -> Any:
    from matplotlib.figure import Figure  # It takes half a second to import, and most reports have no chart.

    return Figure((6, height), layout="constrained")


def svg(figure: Any) -> Markup:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup("<svg" + file.getvalue().partition("<svg")[2])
