"""Tables, as rows of text and as Markdown, CSV and LaTeX."""

import re
from pathlib import Path

from a3d.core.metrics import metric
from a3d.evaluation.result import Evaluation
from a3d.loop.outcomes import Arm, Experiment
from a3d.runtime.files import as_csv, write

Rows = list[list[str]]
"""The first is the header."""
_FAMILIES = {"attacks": ("adversarial",), "corruptions": ("corruption",), "system": ("system", "system_worst")}


def tables(result: Experiment) -> dict[str, Rows]:
    """Tables VIII, IX, X and XI of Sun et al., as far as they were measured; and any other scores."""
    left, found = [name for name in result.arms[0].scores if name != "clean"], {}
    for title, families in [*_FAMILIES.items(), ("other", ())]:
        if names := [name for name in left if not families or name.partition("/")[0] in families]:
            header = ["Architecture", "Parameters (M)", *(name.split("/", 1)[-1] for name in ("clean", *names))]
            rows = [
                [_title(arm), f"{arm.parameters / 1e6:.3g}", *(_cell(arm, name) for name in ("clean", *names))]
                for arm in result.arms
            ]
            found[title], left = [header, *rows], [name for name in left if name not in names]
    hours = {(arm.name, arm.objective): f"{arm.seconds / 3600:.3g}" for arm in result.arms if arm.objective}
    methods, objectives = (list(dict.fromkeys(key[side] for key in hours)) for side in (0, 1))
    rows = [[method, *(hours[method, objective] for objective in objectives)] for method in methods]
    return found | ({"search-hours": [["Method", *objectives], *rows]} if hours else {})


def by_class(result: Evaluation) -> Rows:
    classes = result.classes
    scores = [name for name in classes[0] if name not in ("label", "n")]
    rows = [
        [
            result.index.names.get(row["label"], str(row["label"])),
            str(row["n"]),
            *(f"{100 * row[name]:.1f}" for name in scores),
        ]
        for row in classes
    ]
    return [["Class", "Images", *scores], *rows]


def _title(arm: Arm) -> str:
    return arm.name + f" under {arm.objective}" * bool(arm.objective) + " (inconclusive)" * bool(arm.reasons)


def _cell(arm: Arm, name: str) -> str:
    scale, form = (1, ".4g") if metric(name).kind == "number" else (100, ".1f")
    score, *interval = (format(scale * value, form) for value in (arm.scores[name], *(arm.intervals[name] or ())))
    return f"{score} ({' to '.join(interval)})" if interval else score


def markdown(rows: Rows) -> str:
    lines = [[re.sub(r"([\\|*_<`\[&$~])", r"\\\1", " ".join(cell.split())) for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in [lines[0], ["---"] * len(rows[0]), *lines[1:]])


def _latex(rows: Rows) -> str:
    named = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    named |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "\n": " "}
    escapes = str.maketrans(named | {mark: f"\\{mark}" for mark in "&%$#_{}"})
    header, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in rows)
    return "\n".join(
        [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", header, r"\hline", *body, "\\end{tabular}\n"]
    )


def write_tables(folder: Path, named: dict[str, Rows]) -> None:
    for name, rows in named.items():
        write(folder / "tables" / f"{name}.csv", as_csv(rows))
        for suffix, form in {"md": markdown, "tex": _latex}.items():
            write(folder / "tables" / f"{name}.{suffix}", form(rows).encode(errors="backslashreplace"))
