"""`search_attack`: find the sequences that are best in strength and cost, then measure them on unseen images."""

from collections.abc import Sequence as Several
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from a3d.attack_search.cover import Cover
from a3d.attack_search.ledger import Ledger
from a3d.attack_search.result import AttackSearch, Trial, affordable
from a3d.attack_search.space import SequenceSpace
from a3d.attacks import Cell, Sequence
from a3d.attacks.attack import resolve
from a3d.core import events, seeding
from a3d.core.classifier import Model
from a3d.core.errors import InputError
from a3d.core.options import SearchAttackOptions
from a3d.core.threat import Threat
from a3d.data.images import Images
from a3d.evaluation import doubts
from a3d.evaluation.examiner import examining
from a3d.runtime.workers import Workers
from a3d.search.driver import Objectives, Searcher, front, search
from a3d.search.methods import searcher, usual_population

BASELINES = ("fgsm", "pgd:steps=7", "cw:steps=50,searches=1", "apgd:steps=50")
"""The paper's FGSM, PGD-7, CW-50 and MI-50."""


def search_attack(
    models: Several[tuple[Model, torch.device]], data: Images, options: SearchAttackOptions, workers: Workers
) -> AttackSearch:
    space, threat = SequenceSpace.of(options), Threat(options.norm, options.eps)
    images = data.first(options.n, options.seed).held()
    if len(images) < 2:
        raise InputError("A search needs at least two images: it searches on one half and reports on the other.")
    if not threat.eps:
        raise InputError("With an eps of 0 every attack is alike. Give the ball's radius, such as 8/255.")
    halves = seeding.permutation(len(images), options.seed).tensor_split(2)
    with ExitStack() as stack:
        first, *others = examiners = [
            stack.enter_context(
                examining(model, images, threat, device=device, seed=options.seed, batch_size=options.batch_size)
            )
            for model, device in models
        ]
        reasons = [reason for examiner in examiners for reason in doubts.of_model(examiner, options.expected_accuracy)]
        settings = {"verb": "search-attack", "other_models": [other.fingerprint() for other in others]}
        run = stack.enter_context(first.run(options.out, settings | options.settings()))
        ledger = Ledger([replace(examiner, surveyed=halves[0].sort().values) for examiner in examiners], run, workers)
        seen, unseen = map(ledger.cases, halves)
        trials = _trials(space, ledger, seen, options)
        allowed = affordable(trials, options.max_passes or torch.inf)
        best = front({trial.attack: (trial.robust_accuracy, trial.passes) for trial in allowed})
        usual = [
            Sequence(cells=(Cell(attack=attack),)) for attack in map(resolve, BASELINES) if threat.norm in attack.norms
        ]
        measured = []
        for attack in [*best, *usual]:
            measured.append(_measure(ledger, attack, unseen))
            events.progress("Measuring the front", len(measured), len(best) + len(usual))
        result = AttackSearch(trials, measured[: len(best)], measured[len(best) :], reasons)
        if run.folder:
            result.best.save(run.folder / "attack.json")
            for number, attack in enumerate(best):
                attack.save(run.folder / "front" / f"{number:02}.json")
        record = result.record()
        run.finish("search-attack", {"n": len(images), "threat": vars(threat), "seconds": ledger.seconds} | record)
    return result


def _trials(space: SequenceSpace, ledger: Ledger, cases: Tensor, options: SearchAttackOptions) -> list[Trial]:
    trials: list[Trial] = []
    cover = Cover(space, ledger, cases, options.max_passes, options.seed) if options.method == "cover" else None
    population = options.population or usual_population(options.trials)

    def begin(attempt: int) -> Searcher:
        return cover or searcher(options.method, space.sizes, population, options.seed + 2**32 * attempt)

    def objectives(attack: Sequence) -> Objectives:
        """An attack that costs too much counts as weaker than any other, the more so the more it costs."""
        trials.append(trial := _measure(ledger, attack, cases))
        excess = trial.passes / (options.max_passes or torch.inf)
        return (trial.robust_accuracy if excess <= 1 else excess, trial.passes)

    search(space, begin, partial(map, objectives), options.trials)
    return trials


def _measure(ledger: Ledger, attack: Sequence, cases: Tensor) -> Trial:
    effect, models = ledger.measure(attack, cases), len(ledger.examiners)
    robust = (ledger.clean & ~effect.broken)[cases].double()
    passes, clean, seconds = (
        float(values[cases].double().mean()) for values in (effect.passes, ledger.clean, effect.seconds)
    )
    by_model = robust.view(models, -1).mean(1).tolist()
    return Trial(attack, float(robust.mean()), passes, clean, len(robust) // models, by_model, seconds, ledger.passes)
