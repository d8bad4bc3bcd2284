"""What each command does and prints."""

import sys
import textwrap
from pathlib import Path
from typing import Any

from a3d import api
from a3d.attack_search.space import OPERATIONS
from a3d.attacks.attack import CATALOGUE, PRESETS, resolve
from a3d.attacks.losses import LOSSES
from a3d.core.options import CHECKS
from a3d.data.sources import NAMES
from a3d.models.blueprint import ARCHITECTURES
from a3d.noise.corruptions import CORRUPTIONS
from a3d.noise.sequences import PERTURBATIONS
from a3d.noise.system import PIPELINES, RESIZERS
from a3d.report.page import write_report
from a3d.report.progress import show_progress
from a3d.report.summary import summary
from a3d.runtime import ranks
from a3d.training.objectives import KINDS

FAILED, INCONCLUSIVE = 1, 3


def verb(name: str, arguments: dict[str, Any]) -> int:
    out = arguments.get("out") and Path(arguments["out"]).expanduser()
    try:
        with show_progress():
            result = getattr(api, name.replace("-", "_"))(**arguments)
    except KeyboardInterrupt:
        if out:
            print(f"The run is in {out}.", file=sys.stderr)
        raise
    if ranks.follower():
        return 0
    if isinstance(result, api.Estimate):
        print(result)
        return 0
    print(*summary(result), *[f"Report: {out / 'report.html'}"] if out else [], sep="\n")
    if not getattr(result, "conclusive", True):
        return INCONCLUSIVE
    return 0 if getattr(result, "passed", True) else FAILED


def report(runs: list[Path]) -> None:
    for folder in runs:
        print(write_report(folder))


def compare(runs: list[Path], out: Path) -> None:
    print(*summary(api.compare(*runs, out=out)), f"Report: {out / 'compare.html'}", sep="\n")


def _spelled(name: str, **settings: Any) -> str:
    if "cells" in settings:
        return str(resolve({"name": name} | settings))
    return f"{name}:{','.join(f'{key}={value}' for key, value in settings.items())}"


def names(kind: str | None) -> None:
    about = {name: (attack.__doc__ or "").splitlines()[0] for name, attack in CATALOGUE.items()}
    about |= {name: "Short for " + _spelled(**preset) for name, preset in PRESETS.items()}
    attacks = [f"{name:21} {text}" for name, text in about.items()]
    lists = {
        "attacks": sorted(attacks),
        "losses": LOSSES,
        "checks": [
            "all",
            *CHECKS,
            *(f"corruption/{name}" for name in CORRUPTIONS),
            *(f"perturbation/{name}" for name in PERTURBATIONS),
            *(f"system/{name}" for name in (*RESIZERS, *PIPELINES)),
        ],
        "objectives": [*KINDS, "any attack, or any part of a check", "a weighted sum, such as pgd+0.5*corruption/snow"],
        "operations": OPERATIONS,
        "architectures": ARCHITECTURES,
        "data": NAMES,
    }
    for title, lines in lists.items():
        if kind == title:
            print(*lines, sep="\n")
        elif kind is None:
            print(f"{title}:", textwrap.indent("\n".join(lines), "  "), sep="\n")
