"""Measure how robust an image classifier is, search for attacks, and search for architectures that resist them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from a3d.core.errors import InputError

if TYPE_CHECKING:
    from a3d import attacks, noise, smoothness
    from a3d.api import (
        Evaluation,
        Genotype,
        circuit,
        compare,
        evaluate,
        experiment,
        load,
        load_model,
        replay,
        search_architecture,
        search_attack,
        show_progress,
        sweep_tiles,
        tabulate,
        train,
    )

__version__ = "0.1.0"
__all__ = [
    "Evaluation",
    "Genotype",
    "InputError",
    "attacks",
    "circuit",
    "compare",
    "evaluate",
    "experiment",
    "load",
    "load_model",
    "noise",
    "replay",
    "search_architecture",
    "search_attack",
    "show_progress",
    "smoothness",
    "sweep_tiles",
    "tabulate",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import torch on first use, so that `a3d --help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'a3d' has no attribute {name!r}")
    if name in ("attacks", "noise", "smoothness"):
        return import_module(f"a3d.{name}")
    return getattr(import_module("a3d.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
