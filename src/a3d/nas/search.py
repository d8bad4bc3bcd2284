"""`search_architecture`: one of the methods, on one half of the images, judged on the other."""

import time
from collections.abc import Iterator

import torch

from a3d.core import seeding
from a3d.core.errors import InputError
from a3d.core.fit_options import SearchArchitectureOptions
from a3d.data.images import Images
from a3d.models.genotype import Genotype
from a3d.nas.bilevel import Bilevel
from a3d.nas.candidates import Retraining, Sharing
from a3d.nas.relaxations import RELAXATIONS
from a3d.nas.result import ArchitectureSearch, Trial
from a3d.nas.space import BARE, CellSpace, price_list
from a3d.nas.supernet import derive
from a3d.nas.task import Task
from a3d.runtime import ranks
from a3d.runtime.files import write
from a3d.runtime.folder import Run, open_run
from a3d.runtime.workers import Workers
from a3d.search import driver, methods
from a3d.search.predictor import Predictor
from a3d.training.estimate import Estimate, announce, estimated
from a3d.training.feed import Feed
from a3d.training.fit import fit
from a3d.training.objectives import Objective, goals, recorded, written
from a3d.training.train import blueprint_of, chosen


def search_architecture(
    data: Images, options: SearchArchitectureOptions, device: torch.device, workers: Workers
) -> ArchitectureSearch | Estimate:
    images, mix = chosen(data, options, 4), goals(options.objective, options.steps)
    objective, blueprint = Objective.of(mix, options, images), blueprint_of(BARE, data, images, options)
    halves = seeding.permutation(len(images), options.seed).tensor_split([len(images) // 2])
    feed = Feed(images if objective.decodes else images.held(device), halves, options, device, blueprint.mean)
    task = Task(feed, objective, blueprint, options)
    limits = options.model_dump(include={"max_parameters", "max_latency"})
    space = CellSpace(price_list(blueprint, images[:1].floats(device), timed=bool(options.max_latency)), limits)
    space.trimmed(BARE)

    def method() -> Bilevel | Sharing | Retraining:
        if options.method in RELAXATIONS:
            return Bilevel(task)
        return (Sharing if options.method == "weight-sharing" else Retraining)(task, space)

    if options.dry_run:
        return estimated(lambda: method().stages(), options, device)
    settings = {"verb": "search-architecture", "data": images.fingerprint(), "objective": recorded(mix)}
    with (
        open_run(options.out, settings | options.settings(), options.assumed()) as run,
        seeding.seeded(options.seed, device),
    ):
        if stored := run.load("prices.safetensors", "prices"):  # Measured again, they would decode other cells.
            space = CellSpace(stored[0], limits)
        elif options.max_latency:
            run.save("prices.safetensors", "prices", space.prices, {})
        space = CellSpace(ranks.from_first(space.prices), limits)
        announce(lambda: method().stages(), options, device, run)
        if isinstance(learner := method(), Bilevel):
            history = fit(learner, run, "Searching for a cell")
            strengths = learner.model.strengths().detach().cpu()
            result = ArchitectureSearch(space.trimmed(derive(strengths)), strengths, history)
        else:
            result = _sampled(learner, space, options, run, workers)
        if run.folder:
            result.genotype.save(run.folder / "genotype.json")
            write(run.folder / "genotype.txt", f"{result.genotype.to_darts()}\n".encode())
        about = {"n": len(images), "objective": written(mix), "parameters": int(space.price(result.genotype)[0])}
        run.finish("search-architecture", about | {"judged": len(task.judged)} | result.record())
    return result


def _sampled(
    scorer: Sharing | Retraining, space: CellSpace, options: SearchArchitectureOptions, run: Run, workers: Workers
) -> ArchitectureSearch:
    history = scorer.prepare(run)
    known = {(trial := Trial(**entry)).genotype: trial for entry in run.journal() if "genotype" in entry}

    own, checkpoints = workers.run(run), dict[Genotype, str]()

    def score(job: tuple[Genotype, str]) -> Trial:
        started, (genotype, checkpoint) = time.perf_counter(), job
        cost, (parameters, latency) = scorer.cost(genotype, own, checkpoint), space.price(genotype)
        return Trial(
            genotype=genotype,
            cost=cost,
            parameters=int(parameters),
            latency=options.max_latency and float(latency),
            seconds=time.perf_counter() - started,
        )

    scored = workers.mapper(score, trains=True)

    def measure(genotypes: list[Genotype]) -> Iterator[driver.Objectives]:
        for genotype in genotypes:
            checkpoints[genotype] = f"trial-{len(checkpoints)}.safetensors"
        arriving = scored([(genotype, checkpoints[genotype]) for genotype in genotypes if genotype not in known])
        for genotype in genotypes:
            while genotype not in known:
                _, trial = next(arriving)
                known[trial.genotype] = trial
                run.log(trial.model_dump(mode="json"))
                run.discard(checkpoints[trial.genotype])
            yield known[genotype].objectives

    def begin(attempt: int) -> driver.Searcher:
        seed = (options.seed + attempt) % 2**32
        if options.method == "predictor":
            return Predictor(space.sizes, space.describe, seed)
        population = options.population or methods.usual_population(options.trials)
        return methods.searcher("de" if options.method == "de" else "random", space.sizes, population, seed)

    trials = [known[genotype] for genotype in driver.search(space, begin, measure, options.trials)]
    if (best := min(trials, key=lambda trial: trial.objectives)).cost is None:
        raise InputError("The training of every candidate diverged. Lower lr, in a new run folder.")
    return ArchitectureSearch(best.genotype, None, history, trials)
