"""An evaluation and the circuit, at a size that two cores finish in about a minute."""

from pathlib import Path

from a3d import api
from a3d.report.progress import show_progress
from a3d.report.summary import summary

EPS = 0.1


def demo(out: Path) -> None:
    print("Evaluating the sample model on Fashion-MNIST")
    with show_progress():
        given = api.evaluate("sample", "sample", eps=EPS, n=500, out=out / "evaluate")
    print(*summary(given), f"Report: {out / 'evaluate' / 'report.html'}", "\nTwo small rounds of the circuit", sep="\n")
    stages = {
        "search": {"n": 64, "channels": 4, "architecture_lr": 0.03, "robust_weights": False},
        "train": {"n": 2400, "channels": 8, "steps": 1, "lr": 0.1},
        "attack": {"trials": 8},
    }
    sizes = {"rounds": 2, "epochs": 1, "layers": 3, "batch_size": 32, "holdout": 50, "baseline": False}
    with show_progress():
        found = api.circuit("sample", eps=EPS, out=out / "circuit", **sizes, **stages)
    print(*summary(found), f"Report: {out / 'circuit' / 'report.html'}", sep="\n")
