"""`experiment`: a grid of searches, trained and measured alike (Sun et al., Tables VIII to XII)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product, starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from a3d.attacks.attack import resolve
from a3d.core import events
from a3d.core.circuit_options import CircuitOptions
from a3d.core.errors import InputError
from a3d.core.experiment_options import ExperimentOptions
from a3d.core.fit_options import SearchArchitectureOptions
from a3d.core.metrics import metric
from a3d.core.threat import Threat
from a3d.data.images import Images, checked
from a3d.loop.archive import affordable
from a3d.loop.outcomes import Arm, Experiment, Replicate
from a3d.models import sources
from a3d.nas.relaxations import RELAXATIONS
from a3d.nas.space import random_cells
from a3d.noise import names
from a3d.runtime.files import write
from a3d.runtime.folder import open_run
from a3d.runtime.workers import Workers
from a3d.training.estimate import Estimate
from a3d.training.objectives import goals

RANDOM, SEARCHED, CIRCUIT = "random-cells", "searched", "circuit"
Key = tuple[str, str | None]
"""An arm's baseline or method, and its objective."""
Files = dict[Path, bytes]
PROBE = 4
"""The batch of a dry run on a CPU. A grid has too many stages, and some too large, to try at their own."""


def arms(options: ExperimentOptions, images: Images) -> list[Key]:
    """What can be refused without running is refused here."""
    for check in options.checks:
        if check.startswith(names.KINDS) and not (check.startswith("system") and options.stand_in and options.dry_run):
            names.parts([check], images.store)
    for attack in options.attacks:
        resolve(attack).check(Threat(options.norm, options.eps))
    for objective in set(options.objectives) - {SEARCHED}:
        goals(objective)
    for baseline in set(options.baselines) - {RANDOM}:
        sources.architecture(baseline)
    fixed = [*options.baselines, *[CIRCUIT] * (options.circuit is not None)]
    return list(dict.fromkeys([*((name, None) for name in fixed), *product(options.methods, options.objectives)]))


class _Job(NamedTuple):
    seed: int
    arms: list[Key]
    files: Files | None
    """What its folders hold so far, for a worker that cannot see them."""


def _files(root: Path, folders: Iterable[Path]) -> Files:
    paths = (path for folder in folders for path in (root / folder).rglob("[!.]*") if path.is_file())
    return {
        path.relative_to(root): path.read_bytes() for path in sorted(paths, key=lambda path: path.name != "run.json")
    }


def _restore(root: Path, files: Files) -> None:
    for path, content in files.items():
        write(root / path, content)


@dataclass(frozen=True)
class _Bench:
    verbs: Any
    options: ExperimentOptions
    plan: list[Key]
    training: Images
    test: Images
    seed: int
    models: dict[Key, nn.Module]
    """Those of this seed under the first objective."""

    def folder(self, arm: Key) -> Path:
        name = re.sub(r"\W", "-", f"{self.plan.index(arm):02} {arm[0]} {arm[1] or ''}".strip())[:80]
        return Path(name, f"seed-{self.seed}")

    def at(self, arm: Key, stage: str) -> dict[str, Any]:
        """A stage's seed and folder."""
        return {"seed": self.seed, "out": self.options.out and self.options.out / self.folder(arm) / stage}

    def __call__(self, job: _Job) -> tuple[list[Replicate], Files]:
        """Given files, it works in a folder of its own, and gives back what is there in the end."""
        with TemporaryDirectory(prefix="a3d-") as scratch:
            options = self.options if job.files is None else self.options.model_copy(update={"out": Path(scratch)})
            bench = replace(self, options=options, seed=job.seed, models={})
            _restore(Path(scratch), job.files or {})
            return [bench.replicate(arm) for arm in job.arms], _files(Path(scratch), [Path()])

    def architecture(self, arm: Key) -> tuple[Any, float]:
        """With the seconds of its search."""
        (name, goal), options = arm, self.options
        if name == CIRCUIT:
            found = self.verbs.circuit(self.training, **options.stage("circuit") | self.at(arm, "circuit"))
            return found.genotype, sum(entry.seconds for entry in found.rounds)
        if goal is None:
            return random_cells(self.seed) if name == RANDOM else name, 0.0
        objective = self.attack(arm) if goal == SEARCHED else goal
        given = options.stage("search") | self.at(arm, "search") | {"method": name, "objective": objective}
        found = self.verbs.search_architecture(self.training, **given)
        return found.genotype, found.seconds

    def attack(self, arm: Key) -> Any:
        """As a round of the circuit would find it."""
        circuit = CircuitOptions(**self.options.stage("circuit"))
        model = self.models[arm[0], self.options.objectives[0]]
        given = {"n": min(500, len(self.training))} | circuit.stage("attack") | self.at(arm, "attack")
        search = self.verbs.search_attack(model, self.training, **given)
        if not (attack := affordable(search, circuit.attack_passes, int(self.training.labels.max()) + 1)):
            raise InputError("No searched attack kept to attack_passes. Raise it in the table circuit.")
        return attack

    def replicate(self, arm: Key) -> Replicate:
        events.note(f"Seed {self.seed}: {' under '.join(filter(None, arm))}")
        options, (architecture, seconds) = self.options, self.architecture(arm)
        trained = self.verbs.train(architecture, self.training, **options.stage("train") | self.at(arm, "train"))
        if arm[1] == options.objectives[0]:
            self.models[arm] = trained.model
        shared = options.model_dump(include={"eps", "norm", "device"}) | {"expected_accuracy": 0}
        values = dict[str, Tensor]()
        reasons = []
        for number, attack in enumerate(options.attacks):
            result = self.verbs.evaluate(
                trained.model, self.test, attack=attack, **shared, **self.at(arm, f"attack-{number}")
            )
            values |= {"clean": result.clean_share, f"adversarial/{attack}": result.values["adversarial"]}
            reasons += result.reasons
        if options.checks:
            result = self.verbs.evaluate(
                trained.model, self.test, checks=options.checks, **shared, **self.at(arm, "checks")
            )
            shown = [
                name for name in result.values if name.count("/") < 2 or name.rpartition("/")[0] not in result.values
            ]
            values |= {
                name: result.values[name] for name in shown if metric(name).kind == "accuracy" or "/" not in name
            }
        return Replicate(trained.parameters, seconds, values, reasons)


def experiment(data: Images, test: Images, options: ExperimentOptions, verbs: Any, workers: Workers) -> Experiment:
    plan, training = arms(options, data), data.first(options.n, options.seed)
    test = test.first(options.test_n, options.seed).apart_from(training)
    settings = {"verb": "experiment", "data": training.fingerprint(), "test": test.fingerprint()}
    with open_run(
        options.out,
        settings | options.model_dump(mode="json", exclude={"out", "device", "dry_run", "seeds", "test", "stand_in"}),
    ) as run:
        bench = _Bench(verbs, options, plan, training, test, options.seed, {})
        seeds, found = range(options.seed, options.seed + options.seeds), dict[tuple[Key, int], Replicate]()
        pairs, apart = list(product(seeds, _chains(plan, options))), not workers.run(run).folder

        def job(seed: int, chain: list[Key]) -> _Job:
            folders = map(replace(bench, seed=seed).folder, chain)
            return _Job(seed, chain, _files(run.folder, folders) if run.folder and apart else None)

        for at, (replicates, files) in workers.mapper(bench, trains=True)(starmap(job, pairs)):
            _restore(run.folder or Path(), files)
            found |= {(arm, pairs[at][0]): one for arm, one in zip(pairs[at][1], replicates, strict=True)}
            events.progress("Experiment", len(found), len(plan) * len(seeds))
        result = Experiment([Arm.of(*arm, [found[arm, seed] for seed in seeds]) for arm in plan], len(test), len(seeds))
        run.finish("experiment", result.record() | {"threat": vars(Threat(options.norm, options.eps))})
    return result


def _chains(plan: list[Key], options: ExperimentOptions) -> list[list[Key]]:
    """The arms that one worker takes together: a searched attack needs the model of its method's first objective."""
    chains: dict[Key, list[Key]] = {}
    for arm in plan:
        chains.setdefault((arm[0], options.objectives[0]) if arm[1] == SEARCHED else arm, []).append(arm)
    return list(chains.values())


def stand_in(images: int, side: int, classes: int) -> Images:
    """One random colour image, so many times."""
    return checked(
        torch.randint(256, (1, 3, side, side), dtype=torch.uint8).expand(images, -1, -1, -1),
        torch.arange(images) % classes,
    )


def estimated(data: Images, options: ExperimentOptions, device: torch.device, verbs: Any) -> Estimate:
    """Of searching and training. An objective is taken to slow every differentiable method as it does the first."""
    plan, training = arms(options, data), data.first(options.n, options.seed)
    probe, memory = {"dry_run": True} | ({"batch_size": PROBE} if device.type == "cpu" else {}), [0]

    @cache
    def seconds(stage: str, name: str, objective: str | None = None) -> float:
        events.note(f"Trying {stage}: {name} {objective or ''}")
        given = options.stage(stage) | probe
        if stage == "train":
            estimate = verbs.train(name, training, **given)
        else:
            estimate = verbs.search_architecture(training, **given | {"method": name, "objective": objective})
        memory.append(estimate.memory)
        return estimate.seconds

    def searching(method: str, objective: str) -> float:
        usual, objective = options.objectives[0], "pgd:steps=3" if objective == SEARCHED else objective
        if method not in RELAXATIONS:
            return seconds("search", method, usual)
        first = next(name for name in (*options.methods, method) if name in RELAXATIONS)
        return seconds("search", method, usual) * seconds("search", first, objective) / seconds("search", first, usual)

    stages = {"searches": sum(searching(name, objective) for name, objective in plan if objective)}
    trained = ["darts-v2" if objective or name in (RANDOM, CIRCUIT) else name for name, objective in plan]
    stages["training"] = sum(seconds("train", name) for name in trained)
    if options.circuit is not None:
        circuit = CircuitOptions(**options.stage("circuit"))
        method = SearchArchitectureOptions(**circuit.stage("search")).method
        stages["circuit"] = circuit.rounds * (searching(method, SEARCHED) + seconds("train", "darts-v2"))
    return Estimate(
        {name: options.seeds * time for name, time in stages.items()}, 0 if device.type == "cpu" else max(memory)
    )
