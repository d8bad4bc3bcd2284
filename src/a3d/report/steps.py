"""An evaluation's curves. They are plain SVG, since matplotlib takes longer to import than a small run takes."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from a3d.report.figures import BLUE, GREY

LEFT, RIGHT, TOP, BOTTOM = 55, 580, 25, 235


def chart(
    points: Sequence[Sequence[float]], titles: tuple[str, str], mark: tuple[str, float] | None = None, log: bool = False
) -> Markup:
    """A share that is constant from each point to the next. `mark` names a place on the axis."""
    end = max(points[-1][0], mark[1] if mark else 0) or 1
    if log:
        ticks = [10.0**power for power in range(max(1, math.ceil(math.log10(end))) + 1)]
    else:
        unit = 10 ** math.floor(math.log10(end / 5))
        unit *= next(factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= end)
        ticks = [unit * number for number in range(math.ceil(end / unit) + 1)]

    def across(value: float) -> int:
        share = math.log(max(value, 1), ticks[-1]) if log else value / ticks[-1]
        return round(LEFT + share * (RIGHT - LEFT))

    def up(share: float) -> int:
        return round(BOTTOM + share * (TOP - BOTTOM))

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return Markup('<text x="{}" y="{}" text-anchor="{}">{}</text>').format(x, y, anchor, words)

    levels = {across(value): up(share) for value, share in points}
    line = f"M{across(points[0][0])} {up(points[0][1])}" + "".join(f"H{x}V{y}" for x, y in levels.items())
    parts = [
        *(f'<path d="M{LEFT} {up(fifth / 5)}H{RIGHT}" stroke="#e2e6ea"/>' for fifth in range(6)),
        *(text(LEFT - 8, up(fifth / 5) + 5, f"{20 * fifth}", "end") for fifth in range(6)),
        *(text(across(tick), BOTTOM + 20, f"{tick:,g}") for tick in ticks),
        text((LEFT + RIGHT) / 2, BOTTOM + 42, titles[0]),
        text(0, 12, titles[1], "start"),
        f'<path d="{line}H{across(end)}" fill="none" stroke="{BLUE}" stroke-width="2"/>',
    ]
    if mark:
        dashes = f'<path d="M{across(mark[1])} {TOP}V{BOTTOM}" stroke="{GREY}" stroke-dasharray="5 4"/>'
        parts += [dashes, text(across(mark[1]) - 5, TOP + 16, mark[0], "end")]
    return Markup(f'<svg viewBox="0 0 610 285" width="610" role="img" font-size="14">{"".join(parts)}</svg>')
