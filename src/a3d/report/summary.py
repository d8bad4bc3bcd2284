"""A result in a few lines of text."""

from typing import Any

from a3d.attack_search.result import AttackSearch
from a3d.core.metrics import headlines, metric
from a3d.evaluation.comparison import Change, Comparison
from a3d.evaluation.queries import QueryStatistics
from a3d.evaluation.replay import Replay
from a3d.evaluation.result import Evaluation
from a3d.evaluation.sweep import TileSweep
from a3d.evaluation.tabulate import Table
from a3d.loop.outcomes import Experiment
from a3d.loop.result import Circuit
from a3d.nas.result import ArchitectureSearch
from a3d.report.tables import markdown, tables
from a3d.report.wording import difference, percent, span, stated

LISTED = 10


def summary(result: Any) -> list[str]:
    match result:
        case Evaluation():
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
                *_gates(result),
                *_doubts(result.reasons),
            ]
        case Comparison():
            lines = []
            for name, run in result.results.items():
                record = run.record()
                lines += [f"{name}, on {run.n} images:"]
                lines += [f"  {metric(score).title}: {stated(score, record)}" for score in headlines(run.scores)]
            return [*lines, *(line for change in result.changes for line in _change(change, result)), *result.warnings]
        case Replay():
            held = result.examples - len(result.failed)
            line = f"{held} of {result.examples} examples hold, read from the {result.source}."
            ids = ", ".join(map(str, result.failed[:LISTED])) + ", ..." * (len(result.failed) > LISTED)
            return [line, f"These are not allowed, or do not fool this model: {ids}"] if ids else [line]
        case Table():
            rows = [f"{percent(e.robust_accuracy):>8} {e.passes:8.1f}  {e.attack} on {e.model}" for e in result.entries]
            doubts = [f"Inconclusive, {e.attack} on {e.model}: {why}" for e in result.entries for why in e.reasons]
            return [f"On {result.n} images:", "  Robust   Passes  Attack and model", *rows, *doubts]
        case TileSweep():
            rows = [f"{shot.eps:8.4g} {shot.tiles:6} {percent(shot.success_rate):>8}" for shot in result.shots]
            return [
                f"Of {result.attacked} images that were classified right:",
                "     eps  Tiles   Fooled",
                *rows,
                *_doubts(result.reasons),
            ]
        case AttackSearch():
            rows, usual = (
                [f"{percent(t.robust_accuracy):>8} {t.passes:8.1f}  {t.attack}" for t in trials]
                for trials in (result.front, result.baselines)
            )
            title = f"The Pareto front on {result.front[0].n} unseen images:"
            return [
                title,
                "  Robust   Passes  Attack",
                *rows,
                "Hand-designed attacks on the same:",
                *usual,
                *_doubts(result.reasons),
            ]
        case Experiment():
            return [f"{name}:\n{markdown(rows)}" for name, rows in tables(result).items()]
        case Circuit():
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
        case ArchitectureSearch():
            cells = result.genotype.model_dump().items()
            lines = [f"{kind}: {' '.join(f'{name}:{source}' for name, source in edges)}" for kind, edges in cells]
            return [*lines, *result.warnings]
    best = result.history[result.best_epoch - 1]
    cost = f", and a cost of {best['cost']:.3f} on the held-out images" if "cost" in best else ""
    loss = f"a loss of {best['losses']['training']:.3f}{cost}"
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


def _gates(result: Evaluation) -> list[str]:
    """Those that failed come first."""
    lines = [f"{'Passed' if gate.passed else 'FAILED'} {gate}" for gate in sorted(result.gates, key=lambda g: g.passed)]
    failed = sum(not gate.passed for gate in result.gates)
    return lines if len(lines) <= LISTED else [*lines[:LISTED], f"In all, {failed} of {len(lines)} gates failed."]


def _change(change: Change, result: Comparison) -> list[str]:
    rows = [row for row in result.regressions if (row.run, row.score) == change[:2]]
    shown = ", ".join(row.file or str(row.id) for row in rows[:LISTED]) + ", ..." * (len(rows) > LISTED)
    counts = f"{len(change.regressed)} images regressed, {len(change.improved)} improved"
    line = f"{change.run}, {metric(change.score).title}: {difference(change)}; {counts}"
    return [line, f"  Regressed: {shown}"] if rows else [line]


def _doubts(reasons: list[str]) -> list[str]:
    return [f"Inconclusive: {reason}" for reason in reasons]
