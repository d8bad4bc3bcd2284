"""What each command does and prints."""

import sys
import textwrap
from pathlib import Path
from typing import Any

from a3d import api
from a3d.attack_search.space import OPERATIONS
from a3d.attacks.attack import CATALOGUE, PRESETS, resolve
from a3d.attacks.losses import LOSSES
from a3d.core.errors import InputError
from a3d.core.options import CHECKS
from a3d.data.sources import NAMES
from a3d.evaluation.metrics import headlines, metric
from a3d.evaluation.queries import QueryStatistics
from a3d.models.blueprint import ARCHITECTURES
from a3d.noise.corruptions import CORRUPTIONS
from a3d.noise.sequences import PERTURBATIONS
from a3d.noise.system import PIPELINES, RESIZERS
from a3d.report.page import percent, span, stated, write_comparison, write_report
from a3d.report.progress import show_progress
from a3d.report.tables import markdown, tables
from a3d.training.objectives import KINDS

INCONCLUSIVE = 3


def verb(name: str, arguments: dict[str, Any]) -> int:
    out = Path(arguments["out"]).expanduser()
    try:
        with show_progress():
            result = getattr(api, name.replace("-", "_"))(**arguments)
    except KeyboardInterrupt:
        print(f"The run is in {out}.", file=sys.stderr)
        raise
    if isinstance(result, api.Estimate):
        print(result)
        return 0
    print(*summary(result), f"Report: {out / 'report.html'}", sep="\n")
    return 0 if getattr(result, "conclusive", True) else INCONCLUSIVE


def summary(result: Any) -> list[str]:
    match result:
        case api.Evaluation():
            record, attacked = result.record(), f"{result.threat}, attack {result.attack}, " if result.assault else ""
            robust = result.assault and f"{percent(result.robust_accuracy)} (95 % interval {span(result.interval)})"
            return [
                *([f"Robust accuracy: {robust}"] if robust else []),
                f"Clean accuracy:  {percent(result.clean_accuracy)}",
                *(f"{metric(name).title}: {stated(name, record)}" for name in headlines(result.profile.values)),
                f"{result.n} images, {attacked}{result.seconds:.1f} s",
                *(f"{check.capitalize()}: {source}." for check, source in result.sources.items()),
                *_queries(result.query_statistics),
                *result.findings,
                *(f"Inconclusive: {reason}" for reason in result.reasons),
            ]
        case api.Table():
            rows = [f"{percent(e.robust_accuracy):>8} {e.passes:8.1f}  {e.attack} on {e.model}" for e in result.entries]
            doubts = [f"Inconclusive, {e.attack} on {e.model}: {why}" for e in result.entries for why in e.reasons]
            return [f"On {result.n} images:", "  Robust   Passes  Attack and model", *rows, *doubts]
        case api.TileSweep():
            rows = [f"{shot.eps:8.4g} {shot.tiles:6} {percent(shot.success_rate):>8}" for shot in result.shots]
            return [f"Of {result.attacked} images that were classified right:", "     eps  Tiles   Fooled", *rows]
        case api.AttackSearch():
            rows, usual = (
                [f"{percent(t.robust_accuracy):>8} {t.passes:8.1f}  {t.attack}" for t in trials]
                for trials in (result.front, result.baselines)
            )
            title = f"The Pareto front on {result.front[0].n} unseen images:"
            return [title, "  Robust   Passes  Attack", *rows, "Hand-designed attacks on the same:", *usual]
        case api.Experiment():
            return [f"{name}:\n{markdown(rows)}" for name, rows in tables(result).items()]
        case api.Circuit():
            entries = [*result.rounds, *filter(None, [result.baseline])]
            rows = [
                f"{percent(e.clean_accuracy):>8} {percent(e.robust_accuracy):>8}  {span(e.interval):16} {e.name}"
                for e in entries
            ]
            doubts = [f"Inconclusive, {entry.name}: {why}" for entry in entries for why in entry.reasons]
            verdict = f"The model is from {result.best.name}. The circuit stopped because {result.stopped}."
            attack = [f"The last attack: {result.attack}"] if result.attack else []
            return [
                f"On {result.matrix.n} unseen images:",
                "   Clean   Robust  95 % interval    Model",
                *rows,
                verdict,
                *attack,
                *doubts,
            ]
        case api.ArchitectureSearch():
            cells = result.genotype.model_dump().items()
            lines = [f"{kind}: {' '.join(f'{name}:{source}' for name, source in edges)}" for kind, edges in cells]
            return [*lines, *result.warnings]
    best = result.history[result.best_epoch - 1]
    held = f", and a cost of {best['cost']:.3f} on the held-out images" if "cost" in best else ""
    loss = f"a loss of {best['losses']['training']:.3f}{held}"
    return [f"Trained {result.parameters:,} parameters. The model is from epoch {best['epoch']}, with {loss}."]


def _queries(spent: QueryStatistics | None) -> list[str]:
    if spent is None or spent.success_rate is None:
        return []
    successes = (
        f", in a median of {spent.median:,.0f} and a mean of {spent.mean:,.1f} queries" if spent.success_rate else ""
    )
    return [
        f"Broke {percent(spent.success_rate)} of {spent.attacked} images on a budget of {spent.budget:,}{successes}",
        f"Charged mean: {spent.charged_mean:,.1f} queries. Outside the budget the model saw {spent.outside:,} images",
    ]


def report(runs: list[Path]) -> None:
    for folder in runs:
        print(write_report(folder))


def compare(runs: list[Path], out: Path) -> None:
    if (out / "run.json").exists():
        raise InputError(f"{out} holds a run. Choose another folder for the comparison.")
    results, unlike = write_comparison(runs, out / "compare.html")
    for name, result in results.items():
        print(f"{name}, on {result['n']} images{'' if result['conclusive'] else ' (inconclusive)'}:")
        print(*(f"  {metric(score).title}: {stated(score, result)}" for score in headlines(result["scores"])), sep="\n")
    print(*unlike, f"Report: {out / 'compare.html'}", sep="\n")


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
