"""A run folder as one HTML file that needs nothing else, and its other exports. No model is run."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from a3d.attacks.attack import resolve
from a3d.core.errors import InputError
from a3d.core.metrics import metric
from a3d.core.threat import Threat
from a3d.evaluation.comparison import Comparison, Regression
from a3d.evaluation.result import Evaluation
from a3d.loop.outcomes import Experiment
from a3d.nas.result import ArchitectureSearch
from a3d.report import cells, figures, profiles, steps
from a3d.report.junit import junit
from a3d.report.summary import summary
from a3d.report.tables import by_class, tables, write_tables
from a3d.report.wording import difference, percent, span, stated
from a3d.runtime.files import Record, as_csv, read_json, write
from a3d.runtime.folder import read_result


def write_report(folder: Path) -> Path:
    result = read_result(folder)
    context: Record = {"result": result, "run": read_json(folder / "run.json", "run"), "folder": folder}
    if result["verb"] == "experiment":
        write_tables(folder, context.setdefault("tables", tables(Experiment.load(folder, result))))
    elif result["verb"] == "evaluate":
        context |= _shown(evaluation := Evaluation.load(folder, result))
        evaluation.to_csv(folder / "images.csv")
        write(folder / "junit.xml", junit(evaluation, folder.resolve().name))
        write_tables(folder, {"classes": by_class(evaluation)})
    return _written(folder / "report.html", result["verb"], folder.resolve().name, context)


def write_comparison(comparison: Comparison, folder: Path) -> None:
    if (folder / "run.json").exists():
        raise InputError(f"{folder} holds a run. Choose another folder for the comparison.")
    write(folder / "regressed.csv", as_csv([Regression._fields, *comparison.regressions]))
    _written(folder / "compare.html", "compare", ", ".join(comparison.results), _shown(comparison))


def as_html(result: Any) -> str:
    """For a notebook: the report's body, where that needs no folder, and else the command's summary."""
    if not isinstance(result, Evaluation | Comparison):
        return str(Markup("<pre>{}</pre>").format("\n".join(summary(result))))
    page = _pages().get_template("evaluate.html" if isinstance(result, Evaluation) else "compare.html")
    return page.render(_shown(result))


def _shown(result: Evaluation | Comparison) -> Record:
    if isinstance(result, Evaluation):
        return {"evaluation": result, "result": result.record()}
    return {"comparison": result, "results": {name: run.record() for name, run in result.results.items()}}


def _written(path: Path, verb: str, name: str, context: Record) -> Path:
    page = _pages().get_template(f"{verb}.html").render(context, title=f"a3d {verb}: {name}")
    write(path, page.encode(errors="backslashreplace"))
    return path


@cache
def _pages() -> Environment:
    pages = Environment(loader=PackageLoader("a3d.report"), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {"percent": percent, "span": span, "attack": resolve, "threat": lambda fields: Threat(**fields)}
    pages.globals |= {"figures": figures, "profiles": profiles, "steps": steps, "cells": cells, "metric": metric}
    pages.globals |= {"stated": stated, "difference": difference, "searched": ArchitectureSearch.load}
    return pages
