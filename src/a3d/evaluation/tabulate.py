"""`tabulate`: every attack on every model, with the same images (Sun et al., Tables V and XIII)."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from a3d.attacks.attack import resolve
from a3d.core import events
from a3d.core.options import TabulateOptions
from a3d.core.threat import Threat
from a3d.evaluation.result import Evaluation
from a3d.runtime.files import Record
from a3d.runtime.folder import open_run


@dataclass(frozen=True)
class Entry:
    attack: str
    model: str
    clean_accuracy: float
    robust_accuracy: float
    interval: list[float]
    passes: float
    """Forward and backward passes per image, checks included."""
    seconds: float
    reasons: list[str]
    """Why it is inconclusive, if it is."""


@dataclass(frozen=True)
class Table:
    entries: list[Entry]
    """Attack by attack, and for each model by model."""
    n: int

    @property
    def conclusive(self) -> bool:
        return not any(entry.reasons for entry in self.entries)

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Table":
        return cls([Entry(**entry) for entry in record["entries"]], record["n"])


def tabulate(models: Sequence[str], options: TabulateOptions, evaluate: Callable[..., Evaluation]) -> Table:
    """`evaluate(model's name, **options)` makes one entry, in a run folder of its own."""
    threat, attacks = Threat(options.norm, options.eps), [resolve(source) for source in options.attack]
    for attack in attacks:
        attack.check(threat)
    names = [
        str(given if isinstance(given, str | Path) else attack)
        for given, attack in zip(options.attack, attacks, strict=True)
    ]
    shared: dict[str, Any] = {name: value for name, value in options if name not in ("attack", "out")}
    entries, plan = [], list(product(enumerate(attacks), enumerate(models)))
    with open_run(options.out, {"verb": "tabulate", "attacks": names, "models": models} | vars(threat)) as run:
        for (row, attack), (column, model) in plan:
            with events.listening(None):
                result = evaluate(model, attack=attack, out=run.folder and run.folder / f"{row}-{column}", **shared)
            passes = float((result.forwards + result.backwards).double().mean())
            figures = result.clean_accuracy, result.robust_accuracy, list(result.interval), passes, result.seconds
            entries.append(Entry(names[row], model, *figures, result.reasons))
            events.progress("Evaluating", len(entries), len(plan))
        run.finish("tabulate", asdict(table := Table(entries, result.n)) | {"threat": vars(threat)})
    return table
