"""The public verbs: each checks its options, opens its sources, runs, and writes the report."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from a3d.attack_search import search as attack_search
from a3d.attack_search.result import AttackSearch
from a3d.core import devices, events, seeding
from a3d.core.borrow import home
from a3d.core.circuit_options import CircuitOptions
from a3d.core.classifier import Model
from a3d.core.errors import InputError
from a3d.core.experiment_options import ExperimentOptions
from a3d.core.fit_options import SearchArchitectureOptions, TrainOptions
from a3d.core.options import (
    DataOptions,
    EvaluateOptions,
    ModelOptions,
    Options,
    ProbeOptions,
    ReplayOptions,
    SearchAttackOptions,
    SweepTilesOptions,
    TabulateOptions,
)
from a3d.core.spec import Spec
from a3d.data import labels
from a3d.data import sources as data_sources
from a3d.data.images import Images
from a3d.data.reading import Reading
from a3d.evaluation import comparison, sweep
from a3d.evaluation import evaluate as evaluation
from a3d.evaluation import replay as replays
from a3d.evaluation import tabulate as tables
from a3d.evaluation.comparison import Comparison
from a3d.evaluation.replay import Replay
from a3d.evaluation.result import Evaluation
from a3d.evaluation.sweep import TileSweep
from a3d.evaluation.tabulate import Table
from a3d.loop import circuit as loop
from a3d.loop import experiment as grid
from a3d.loop.outcomes import Experiment
from a3d.loop.result import Circuit
from a3d.models import sources as model_sources
from a3d.models.genotype import Genotype as Genotype
from a3d.models.preprocessed import intake_of
from a3d.nas import search as nas
from a3d.nas.relaxations import RELAXATIONS
from a3d.nas.result import ArchitectureSearch
from a3d.noise import released
from a3d.report.page import as_html, write_comparison, write_report
from a3d.report.progress import show_progress as show_progress
from a3d.runtime import ranks
from a3d.runtime.folder import read_result, settings_of
from a3d.runtime.workers import Workers, hire
from a3d.training import train as training
from a3d.training.estimate import Estimate as Estimate
from a3d.training.train import Training

Verb = TypeVar("Verb", bound=Callable[..., Any])
Fitting = TypeVar("Fitting", SearchArchitectureOptions, TrainOptions)
_RESULTS: dict[str, Any] = {
    "evaluate": Evaluation,
    "sweep-tiles": TileSweep,
    "tabulate": Table,
    "search-attack": AttackSearch,
    "search-architecture": ArchitectureSearch,
    "train": Training,
    "circuit": Circuit,
    "experiment": Experiment,
}


def _taking(spec: type[Spec]) -> Callable[[Verb], Verb]:
    """Show the fields of `spec` as the keyword arguments that they are, to `help` and to editors."""

    def document(verb: Any) -> Any:
        signature, fields = inspect.signature(verb), spec.model_fields.items()
        *parameters, _ = signature.parameters.values()
        for name, field in fields:
            default = inspect.Parameter.empty if field.is_required() else field.default
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        verb.__signature__ = signature.replace(parameters=parameters)
        verb.__doc__ = "\n".join([f"{verb.__doc__}\n", *(f"{name}: {field.description}" for name, field in fields)])
        return verb

    return document


@_taking(EvaluateOptions)
def evaluate(model: Any, data: Any, **options: Any) -> Evaluation:
    """Measure the robust accuracy of `model` on `data`."""
    with _running(spec := EvaluateOptions(**options)):
        model, device = _placed(model, spec)
        surrogates = [model_sources.load(source, ModelOptions(trust=spec.trust)) for source in spec.surrogates or ()]
        with hire(spec, device) as workers:
            whole = spec.targets is not None or any(requirement.among for requirement in spec.require)
            images = _images(data, "test", spec, model, None if whole else spec.n)
            return evaluation.evaluate(model, images, spec, device, surrogates, workers)


@_taking(SweepTilesOptions)
def sweep_tiles(model: Any, data: Any, **options: Any) -> TileSweep:
    """Measure how often one draw of tiled noise fools `model`, by tile count and radius."""
    with _running(spec := SweepTilesOptions(**options)):
        model, device = _placed(model, spec)
        with hire(spec, device) as workers:
            return sweep.sweep_tiles(model, _images(data, "test", spec, model, spec.n), spec, device, workers)


@_taking(SearchAttackOptions)
def search_attack(model: Any, data: Any, **options: Any) -> AttackSearch:
    """Search for the attack sequences that break `model`, or a list of models, most and most cheaply."""
    with _running(spec := SearchAttackOptions(**options)):
        models = [_placed(source, spec) for source in _named(model).values()]
        with hire(spec, models[0][1]) as workers:
            return attack_search.search_attack(models, _images(data, "test", spec, models[0][0], spec.n), spec, workers)


@_taking(TabulateOptions)
def tabulate(model: Any, data: Any, **options: Any) -> Table:
    """Measure a list of attacks on a list of models, or on a dict of them by name."""
    with _running(spec := TabulateOptions(**options)):
        models = {name: _placed(source, spec) for name, source in _named(model).items()}
        first, device = next(iter(models.values()))
        once = None if isinstance(data, str | Path) else _images(data, "test", spec, first, spec.n)

        def entry(name: str, **settings: Any) -> Evaluation:
            settings = {key: value for key, value in settings.items() if key not in ModelOptions.model_fields}
            return evaluate(models[name][0], once or data, **settings | {"device": models[name][1]})

        with hire(spec, device):
            return tables.tabulate(list(models), spec, entry)


@_taking(SearchArchitectureOptions)
def search_architecture(data: Any, **options: Any) -> Any:
    """Search for a cell that does well on `data` under an attack or noise. Gives an `ArchitectureSearch`."""
    spec = SearchArchitectureOptions(**options)
    if spec.method in RELAXATIONS:
        with _in_ranks(spec) as (spec, device):
            return nas.search_architecture(_images(data, "train", spec), spec, device, Workers())
    with _in_workers(spec) as (workers, device), devices.keeping_memory():
        return nas.search_architecture(_images(data, "train", spec), spec, device, workers)


@_taking(TrainOptions)
def train(architecture: Any, data: Any, **options: Any) -> Any:
    """Train `architecture` on `data`, adversarially by default. Gives a `Training`."""
    with _in_ranks(TrainOptions(**options)) as (spec, device):
        architecture = model_sources.architecture(architecture)
        return training.train(architecture, _images(data, "train", spec, architecture), spec, device)


@_taking(CircuitOptions)
def circuit(data: Any, **options: Any) -> Circuit:
    """Search for cells under the strongest attacks so far, train them, and search for a new attack; round by round."""
    with _in_workers(spec := CircuitOptions(**options)):
        test = None if spec.test is None else _images(spec.test, "test", spec)
        return loop.circuit(_images(data, "train", spec), test, spec, sys.modules[__name__])


@_taking(ExperimentOptions)
def experiment(data: Any, **options: Any) -> Any:
    """Search with every method, objective and seed, then train and measure all alike. Gives an `Experiment`."""
    with _in_workers(spec := ExperimentOptions(**options)) as (workers, device):
        images = grid.stand_in(*spec.stand_in) if spec.dry_run and spec.stand_in else _images(data, "train", spec)
        if spec.dry_run:
            return grid.estimated(images, spec, device, sys.modules[__name__])
        test = _images(data if spec.test is None else spec.test, "test", spec)
        return grid.experiment(images, test, spec, sys.modules[__name__], workers)


@_taking(ReplayOptions)
def replay(run: str | Path, model: Any, data: Any, **options: Any) -> Replay:
    """Read the examples that a run of `evaluate` saved, and verify them again on `model`."""
    spec, folder = ReplayOptions(**options), Path(run).expanduser()
    if not isinstance(result := load(folder), Evaluation):
        raise InputError(f"{folder} is not a run of evaluate. Only those save examples.")
    with _isolated(settings_of(folder)["seed"]):
        model, device = _placed(model, spec)
        return replays.replay(result, folder, model, _images(data, "test", spec, model), device)


def compare(*runs: str | Path, out: str | Path | None = None) -> Comparison:
    """Pair each later run of `evaluate` with the first, image by image. `out` is the folder for a page and a CSV."""
    if not all(isinstance(run, str | Path) for run in runs):
        raise InputError("compare takes run folders, one by one. Give each evaluation an out, and pass those.")
    result = comparison.compare([Path(run).expanduser() for run in runs])
    if out:
        write_comparison(result, Path(out).expanduser())
    return result


@_taking(ModelOptions)
def load_model(source: Any, **options: Any) -> Model:
    """A model from anything that `evaluate` takes, such as the file or the run folder that `train` wrote."""
    return model_sources.load(source, ModelOptions(**options))


def load(folder: str | Path) -> Any:
    """The result of a finished run, as its verb returned it."""
    record = read_result(folder := Path(folder).expanduser())
    return _RESULTS[record["verb"]].load(folder, record)


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Gradients work whatever mode the caller is in, and the caller's random state is left alone."""
    with torch.inference_mode(False), torch.enable_grad(), seeding.seeded(seed, torch.device("cpu")):
        yield


@contextmanager
def _running(options: Options) -> Iterator[None]:
    with _isolated(options.seed):
        yield
    if options.out and not getattr(options, "dry_run", False):
        write_report(options.out)


@contextmanager
def _in_ranks(options: Fitting) -> Iterator[tuple[Fitting, torch.device]]:
    """For one network's training, which only torchrun spreads."""
    options = options.model_copy(update={"out": None}) if ranks.follower() else options
    with _running(options), ranks.joined(options.device) as device, devices.keeping_memory():
        if options.workers > 1 or options.address:
            events.note("One network trains in one process, whatever workers is. torchrun spreads it over several.")
        yield options, device


@contextmanager
def _in_workers(options: Options) -> Iterator[tuple[Workers, torch.device]]:
    if ranks.launched():
        raise InputError("torchrun serves train and differentiable search. Start this by itself, and set workers.")
    with _running(options), hire(options, device := devices.resolve(options.device)) as workers:
        yield workers, device


def _images(
    source: Any, split: data_sources.Split, options: DataOptions, model: Any = None, n: int | None = None
) -> Images:
    """As the model wants them. Given `n`, the source may hold only those."""
    advice = {
        "train": "Learning from it would leak the test set: give the training images.",
        "test": "Give the clean test images as data, and this set as corruption_folder.",
    }
    intake = intake_of(model)
    intake = replace(intake, classes=labels.listed(options.classes), strict=True) if options.classes else intake
    released.refuse(source, advice[split])
    images = data_sources.load(source, split, Reading(options.size, intake, n, getattr(options, "seed", 0)))
    released.refuse(images, advice[split])
    return images


def _named(models: Any) -> dict[str, Any]:
    """One model or several, each under its key, its source's text, or its number."""
    if not isinstance(models, dict):
        listed = enumerate(models if isinstance(models, list | tuple) else [models], 1)
        models = {str(model) if isinstance(model, str | Path) else f"model {at}": model for at, model in listed}
    if not models:
        raise InputError("The list of models is empty. Give at least one.")
    return {str(name): model for name, model in models.items()}


def _placed(source: Any, options: ProbeOptions | ReplayOptions) -> tuple[Model, torch.device]:
    """The caller's own model is used where it is. One that is loaded here goes to the best device."""
    model = model_sources.load(source, options)
    stays = callable(source) or not isinstance(model, nn.Module)
    return model, devices.resolve(options.device or (home(model) if stays else None))


for _kind in (*_RESULTS.values(), Comparison, Replay):
    _kind._repr_html_ = as_html  # type: ignore[union-attr]
