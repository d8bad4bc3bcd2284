"""The whole loop, at a size that two cores finish in about a minute."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from a3d import api
from a3d.report.page import percent, span
from a3d.report.progress import show_progress

EPS = 0.1


def demo(out: Path) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    stages: list[str] = []

    def stage(title: str, folder: str, verb: Any, *sources: Any, **options: Any) -> Any:
        stages.append(folder)
        console.print(f"[{len(stages)}/5] {title}")
        with show_progress():
            return verb(*sources, "sample", eps=EPS, out=out / folder, **options)

    given = stage("Evaluating the sample model", "evaluate", api.evaluate, "sample", n=500)
    search = stage(
        "Searching for an attack on it", "attack", api.search_attack, "sample", n=400, trials=16, steps=4, max_passes=12
    )
    small = {"channels": 4, "layers": 3, "batch_size": 32}
    options = {"objective": search.best, "n": 256, "epochs": 1, "architecture_lr": 0.03}
    cell = stage("Searching for a cell under that attack", "cell", api.search_architecture, **small, **options)
    options = {"epochs": 1, "steps": 1, "lr": 0.1}
    trained = stage("Training the cell", "train", api.train, cell.genotype, **small | {"channels": 8}, **options)
    found = stage("Evaluating the cell", "evaluate-cell", api.evaluate, trained.model, n=100)

    table = Table("Model", "Attack", "Images", "Clean", "Robust", "95 % interval", box=box.SIMPLE_HEAD)
    table.title = f"Fashion-MNIST at {given.threat}"
    for model, attack, result in [
        ("sample", "auto", given),
        ("sample", "searched", search.front[0]),
        ("searched cell", "auto", found),
    ]:
        clean, robust = percent(result.clean_accuracy), percent(result.robust_accuracy)
        table.add_row(model, attack, str(result.n), clean, robust, span(result.interval))
    console.print(table)
    console.print(f"The searched attack: {search.best}")
    console.print(f"Report: {out / 'evaluate' / 'report.html'}")
    console.print(f"The other stages have theirs in {', '.join(stages[1:])} beside it.")
