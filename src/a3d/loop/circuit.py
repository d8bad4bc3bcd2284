"""`circuit` (Sun et al., section 4.4). Each stage is a verb with a run folder of its own, which is how it resumes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from a3d.attack_search.space import OPERATIONS, SequenceSpace
from a3d.attacks.attack import Attack, resolve
from a3d.core import events, seeding
from a3d.core.circuit_options import CircuitOptions
from a3d.core.errors import InputError
from a3d.core.fit_options import SearchArchitectureOptions
from a3d.core.options import SearchAttackOptions
from a3d.core.threat import Threat
from a3d.data.images import Images
from a3d.loop.archive import Archive, affordable
from a3d.loop.result import Circuit, Round, best_of
from a3d.models import sources
from a3d.models.genotype import Genotype
from a3d.nas.space import random_cells
from a3d.runtime.files import write
from a3d.runtime.folder import open_run
from a3d.training.objectives import goals


@dataclass(frozen=True)
class _Stages:
    verbs: Any
    """The public ones."""
    options: CircuitOptions
    training: Images
    attacked: Images
    validation: Images
    test: Images

    def folder(self, *names: str) -> Path | None:
        return self.options.out and self.options.out.joinpath(*(name.replace(" ", "-") for name in names))

    def seed(self, number: int) -> int:
        return (self.options.seed + number) % 2**32

    def measuring(self, *names: str) -> dict[str, Any]:
        return self.options.given("eps", "norm", "seed") | {"out": self.folder(*names), "expected_accuracy": 0}

    def search(self, name: str, number: int, objective: Attack) -> Any:
        events.note(f"{name.capitalize()}: searching for cells under {objective}")
        options = self.options.stage("search") | {"seed": self.seed(number), "out": self.folder(name, "search")}
        return self.verbs.search_architecture(self.training, objective=objective, **options)

    def train(self, name: str, architecture: Any, number: int = 0) -> tuple[nn.Module, Round]:
        """Train a model, and judge it."""
        events.note(f"{name.capitalize()}: training and judging")
        options = self.options.stage("train") | {"seed": self.seed(number), "out": self.folder(name, "train")}
        trained = self.verbs.train(architecture, self.training, **options)
        chosen, reported = (
            self.verbs.evaluate(trained.model, images, attack=self.options.judge, **self.measuring(name, split))
            for split, images in (("validation", self.validation), ("test", self.test))
        )
        return trained.model, Round(
            name=name,
            genotype=architecture if isinstance(architecture, Genotype) else None,
            parameters=trained.parameters,
            validation=chosen.robust_accuracy,
            clean_accuracy=reported.clean_accuracy,
            robust_accuracy=reported.robust_accuracy,
            interval=reported.interval,
            reasons=(*chosen.reasons, *reported.reasons),
            seconds=sum(entry["seconds"] for entry in trained.history) + chosen.seconds + reported.seconds,
        )

    def attack(self, name: str, number: int, models: Sequence[nn.Module]) -> Any:
        events.note(f"{name.capitalize()}: searching for an attack on {len(models)} model(s)")
        options = self.options.stage("attack") | {"seed": self.seed(number), "out": self.folder(name, "attack")}
        return self.verbs.search_attack(list(models), self.attacked, **options)


def circuit(data: Images, test: Images | None, options: CircuitOptions, verbs: Any) -> Circuit:
    images, (first, judge) = data.first(options.count(len(data)), options.seed), _attacks(options)
    given = options.architecture is not None and sources.architecture(options.architecture)
    threat = Threat(options.norm, options.eps)
    if isinstance(given, nn.Module) and test is None:
        raise InputError("This module's weights may have seen the data. Give other images as test, for the report.")
    stages, classes = _Stages(verbs, options, *_split(images, test, options)), int(images.labels.max()) + 1
    settings = {"verb": "circuit", "data": images.fingerprint(), "objective": str(first), "judge": str(judge)}
    with open_run(options.out, settings | options.settings()) as run:
        rounds, models, archive, logged = list[Round](), dict[str, nn.Module](), [first], run.journal()
        while not (stopped := _reason(rounds, options, len(logged))):
            started, number, name = time.perf_counter(), len(rounds), f"round {len(rounds) + 1}"
            objective = Archive(attacks=tuple(archive)) if len(archive) > 1 else first
            search = None if given else stages.search(name, number, objective)
            architecture = search.genotype if search else given
            models[name], entry = stages.train(name, architecture, number if given else 0)
            found = None if options.direction == "architecture" else stages.attack(name, number, list(models.values()))
            if found and (cheap := affordable(found, options.attack_passes, classes)) and cheap not in archive:
                archive.append(cheap)
            if number == len(logged):
                stored = entry.seconds + (search.seconds if search else 0)  # An earlier call may have done most of it.
                logged.append({"round": number + 1, "seconds": max(time.perf_counter() - started, stored)})
                run.log(logged[-1])
            more = {
                "objective": None if given else str(objective),
                "attack": found and found.best,
                "seconds": logged[number]["seconds"],
            }
            rounds.append(entry.model_copy(update=more))
        baseline = None
        if options.baseline and not given:
            models["random cells"], baseline = stages.train("random cells", random_cells(options.seed))
        attacks = list(dict.fromkeys([first, *(entry.attack for entry in rounds if entry.attack)]))
        matrix = verbs.tabulate(models, stages.test, attack=attacks, **stages.measuring(f"matrix-{len(rounds)}"))
        result = Circuit(models[best_of(rounds).name], rounds, baseline, matrix, stopped)
        if run.folder and (trained := stages.folder(result.best.name, "train")):
            for file in {*trained.glob("model.safetensors"), *trained.glob("weights.safetensors")}:
                write(run.folder / file.name, file.read_bytes())
            for file_name, found in (("genotype.json", result.genotype), ("attack.json", result.attack)):
                if found:
                    found.save(run.folder / file_name)
        run.finish("circuit", {"n": len(images), "threat": vars(threat)} | result.record())
    return result


def _attacks(options: CircuitOptions) -> tuple[Attack, Attack]:
    """The first objective, and a judge that has no attack in common with the searches."""

    def parts(attack: Attack) -> set[str]:
        return set().union(*(parts(cell.attack) for cell in getattr(attack, "cells", ()))) or {attack.name}

    (first, _), *more = goals(options.objective, SearchArchitectureOptions(**options.stage("search")).steps)
    if more or not isinstance(first, Attack):
        raise InputError("The circuit's objective must be one attack. For noise or a mix, use search-architecture.")
    (judge := resolve(options.judge)).check(Threat(options.norm, options.eps))
    used = set() if options.direction == "attack" else parts(first)
    if options.direction != "architecture":
        used |= {
            OPERATIONS[name]["name"]
            for name in SequenceSpace.of(SearchAttackOptions(**options.stage("attack"))).operations
        }
    if shared := sorted(used & parts(judge)):
        raise InputError(
            f"The searches may use {shared[0]}, so it cannot judge them. Choose another judge, or other operations."
        )
    return first, judge


def _split(images: Images, test: Images | None, options: CircuitOptions) -> list[Images]:
    """For training, for attack search, for choosing, and for the report."""
    size = options.holdout or max(2, min(1000, len(images) // 12))
    if len(images) < 3 * size + 4:
        raise InputError(f"The circuit holds out 3 x {size} images, which leaves too few of {len(images)}. Give more.")
    order = seeding.permutation(len(images), options.seed)
    order = order[(order == images.labels.argmax()).argsort(stable=True)]  # Training must see the last class.
    *held, training = order.tensor_split([size, 2 * size, 3 * size])
    parts = [images[positions.sort().values] for positions in (training, *held)]
    return parts if test is None else [*parts[:3], test.first(min(size, len(test)), options.seed).apart_from(images)]


def _reason(rounds: Sequence[Round], options: CircuitOptions, finished: int) -> str | None:
    """Why to stop now, if at all. Rounds that an earlier call finished are never dropped."""
    if not rounds or len(rounds) < finished:
        return None
    if len(rounds) >= options.rounds:
        return "the last round was reached"
    if len(rounds) - 1 - rounds.index(best_of(rounds)) >= options.patience:
        return f"{options.patience} round(s) brought no better model"
    seconds = sum(entry.seconds for entry in rounds) + rounds[-1].seconds
    return "another round would pass the time limit" if options.minutes and seconds > 60 * options.minutes else None
