"""The command's grammar. Every flag is a field of a verb's options, so none is declared twice."""

import argparse
import tomllib
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from a3d import __version__
from a3d.core.circuit_options import CircuitOptions
from a3d.core.errors import SPEC_MB, InputError, blaming, bounded
from a3d.core.experiment_options import ExperimentOptions
from a3d.core.fit_options import SearchArchitectureOptions, TrainOptions
from a3d.core.options import (
    EvaluateOptions,
    ReplayOptions,
    SearchAttackOptions,
    SweepTilesOptions,
    TabulateOptions,
)
from a3d.core.spec import Spec, fold_case

SOURCES = {
    "model": "file.py:function, timm:NAME, torchvision:NAME, hf:NAME, robustbench:NAME, a .onnx, .pt2 or `train` run.",
    "architecture": "A name from `a3d list architectures`, a genotype's file, a search's folder, or file.py:function.",
    "data": "A folder of classes, a CSV of path,label, a .npz, parquet files, or a name from `a3d list data`.",
    "run": "The run folder of `evaluate`.",
}
VERBS: dict[str, tuple[type[Spec], tuple[str, ...]]] = {
    "evaluate": (EvaluateOptions, ("model", "data")),
    "tabulate": (TabulateOptions, ("model", "data")),
    "sweep-tiles": (SweepTilesOptions, ("model", "data")),
    "search-attack": (SearchAttackOptions, ("model", "data")),
    "search-architecture": (SearchArchitectureOptions, ("data",)),
    "train": (TrainOptions, ("architecture", "data")),
    "circuit": (CircuitOptions, ("data",)),
    "experiment": (ExperimentOptions, ("data",)),
    "replay": (ReplayOptions, ("run", "model", "data")),
}
REPEATED = {
    "evaluate": ("require",),
    "search-attack": ("model",),
    "tabulate": ("model", "attack"),
    "experiment": ("objectives", "attacks"),
}
"""The flags that may be given several times."""
_QUOTES = "Put a path with backslashes in single quotes."
KINDS = ("attacks", "losses", "checks", "objectives", "operations", "architectures", "data")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="a3d", description="Measure, attack and improve the robustness of image classifiers.")
    top.epilog = "Exit codes: 0 done, 1 a gate failed, 2 bad input, 3 inconclusive. To begin, try `a3d demo`."
    top.add_argument("--version", action="version", version=f"a3d {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str | None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, (options, sources) in VERBS.items():
        verb = command(name, options.__doc__)
        actions = dict.fromkeys(REPEATED.get(name, ()), "append")
        for source in sources:
            more = " Give it once for each." if source in actions else ""
            how: Any = {"nargs": "?"} if source == "run" else {"action": actions.get(source, "store")}
            verb.add_argument(source if source == "run" else f"--{source}", help=SOURCES[source] + more, **how)
        for option, field in options.model_fields.items():
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            shown = not field.is_required() and field.default is not None and not isinstance(field.default, tuple)
            note = f"{field.description} Default: {field.default}." if shown else field.description
            verb.add_argument(
                f"--{option.replace('_', '-')}",
                action=actions.get(option, "store"),
                metavar="|".join(choices) or ("true|false" if field.annotation is bool else None),
                **({"nargs": "?", "const": True} if field.annotation is bool else {}),  # type: ignore[arg-type]
                help=str(note).replace("%", "%%"),
            )
        verb.add_argument("--config", type=Path, help="A TOML file that holds any of these. Flags override it.")
    command("demo", "Run the whole loop on the embedded sample.").add_argument("--out", type=Path, help="Its folder.")
    command("report", "Write the reports of finished runs again.").add_argument("runs", nargs="+", type=Path)
    compare = command("compare", "Pair later runs of evaluate with the first, image by image, and list what regressed.")
    compare.add_argument("runs", nargs="+", type=Path)
    compare.add_argument("--out", type=Path, help="The folder for its page and its list.")
    command("list", "List the names that options take.").add_argument("kind", nargs="?", type=fold_case, choices=KINDS)
    return top


def _texts(value: Any) -> list[str]:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value] if isinstance(value, str) else [text for item in inner for text in _texts(item)]


def settings(verb: str, flags: dict[str, Any]) -> dict[str, Any]:
    """A verb's arguments: those of its config file, and over them the flags that were given."""
    merged = {}
    if config := flags.pop("config"):
        with blaming(f"Cannot read {config}", f'Write TOML in UTF-8, with lines such as eps = "8/255". {_QUOTES}'):
            table = tomllib.loads(bounded(config.expanduser(), SPEC_MB).read_text("utf-8-sig"))
        if escaped := [text for text in _texts(table) if not text.strip(" ").isprintable()]:
            raise InputError(f"In {config}, {escaped[0]!r:.80} holds an escape. {_QUOTES}")
        merged = {fold_case(name).replace("-", "_"): value for name, value in table.items()}
    merged |= {name: value for name, value in flags.items() if value is not None}
    options, sources = VERBS[verb]
    for source in sources:
        if source not in merged:
            raise InputError(f"{'--' * (source != 'run')}{source} is required: {SOURCES[source]}")
    options(**{name: value for name, value in merged.items() if name not in sources})  # Fail before torch loads.
    return merged
