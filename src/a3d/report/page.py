"""A run folder as one HTML file that needs nothing else. No model is run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from a3d.attacks.attack import resolve
from a3d.core.errors import InputError
from a3d.core.threat import Threat
from a3d.evaluation.metrics import metric
from a3d.loop.outcomes import Experiment
from a3d.nas.result import ArchitectureSearch
from a3d.report import cells, figures, profiles
from a3d.report.tables import tables, write_tables
from a3d.runtime.files import Record, read_json, write
from a3d.runtime.folder import read_result


def write_report(folder: Path) -> Path:
    result = read_result(folder)
    context: Record = {"result": result, "run": read_json(folder / "run.json", "run"), "folder": folder}
    if result["verb"] == "experiment":
        write_tables(folder, experiment := Experiment.load(folder, result))
        context["tables"] = tables(experiment)
    return _rendered(folder / "report.html", result["verb"], folder.resolve().name, **context)


def write_comparison(folders: Sequence[Path], path: Path) -> tuple[dict[str, Record], list[str]]:
    """One page with the profiles of several evaluations. Returns their results by name, and how they are unlike."""
    short = len({folder.resolve().name for folder in folders}) == len(folders)
    results = {folder.resolve().name if short else str(folder): read_result(folder) for folder in folders}
    if others := [name for name, result in results.items() if result["verb"] != "evaluate"]:
        raise InputError(f"{others[0]} is not a run of evaluate. Only those can be compared.")
    conditions = {"images": [read_json(folder / "run.json", "run")["settings"]["data"] for folder in folders]}
    for result in results.values():
        attack = (
            {"threat or attack": [result[key] for key in ("threat", "attack", "targeted")]} if result["attack"] else {}
        )
        noise = {
            f"{check} source": text
            for check, text in result.get("sources", {}).items()
            if metric(check).kind != "number"
        }
        for name, value in (attack | noise).items():
            conditions.setdefault(name, []).append(str(value))
    unlike = [f"These runs differ in their {name}." for name, values in conditions.items() if len(set(values)) > 1]
    _rendered(path, "compare", ", ".join(results), results=results, unlike=unlike)
    return results, unlike


def _rendered(path: Path, verb: str, name: str, **context: Any) -> Path:
    pages = Environment(loader=PackageLoader("a3d.report"), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {"percent": percent, "span": span, "attack": resolve, "threat": lambda fields: Threat(**fields)}
    pages.globals |= {"figures": figures, "profiles": profiles, "metric": metric, "stated": stated}
    pages.globals |= {"cells": cells, "searched": ArchitectureSearch.load}
    write(path, pages.get_template(f"{verb}.html").render(context, title=f"a3d {verb}: {name}").encode())
    return path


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
