"""A run folder as one HTML file that needs nothing else. No model is run."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from a3d.attacks.attack import resolve
from a3d.core.threat import Threat
from a3d.report import figures
from a3d.runtime.files import read_json, write
from a3d.runtime.folder import read_result


def write_report(folder: Path) -> Path:
    result = read_result(folder)
    pages = Environment(loader=PackageLoader("a3d.report"), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {"percent": percent, "span": span, "attack": resolve, "threat": lambda fields: Threat(**fields)}
    context = {"result": result, "run": read_json(folder / "run.json", "run"), "folder": folder, "figures": figures}
    write(path := folder / "report.html", pages.get_template(f"{result['verb']}.html").render(context).encode())
    return path


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def span(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:.1f} to {percent(interval[1])}"
