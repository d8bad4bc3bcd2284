"""`evaluate`: the attack, the other checks, and the gates."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a3d.attacks.attack import Attack, resolve
from a3d.attacks.query.auto import AutoQuery
from a3d.core import rows
from a3d.core.classifier import Model, TwoClasses
from a3d.core.errors import InputError, blaming
from a3d.core.options import EvaluateOptions
from a3d.core.threat import Threat
from a3d.data.images import Images, class_numbers
from a3d.data.photos import Photos
from a3d.evaluation import doubts, gates, shards
from a3d.evaluation.examiner import Examiner, Outcome, examining
from a3d.evaluation.profile import Profile, planned, profile, samples
from a3d.evaluation.replay import save_pictures
from a3d.evaluation.result import GALLERY, INDEX, Assault, Evaluation, Index
from a3d.evaluation.surrogates import consulting
from a3d.runtime.folder import Run
from a3d.runtime.workers import Workers

SHOWN = 8


def evaluate(
    model: Model,
    data: Images,
    options: EvaluateOptions,
    device: torch.device,
    surrogates: Sequence[Model],
    workers: Workers,
) -> Evaluation:
    started = time.perf_counter()
    threat, attack = _adversary(options, bool(surrogates))
    images = data.first(options.n, options.seed)
    images = replace(images, store=images.store.kept()) if isinstance(images.store, Photos) else images
    targets = _targets(options.targets, data, images) if attack and options.targets is not None else None
    for requirement in options.require:
        gates.check(requirement, options, data)
    given: dict[str, Any] = {"device": device, "seed": options.seed, "batch_size": options.batch_size}
    with (
        examining(model, images, threat, attack, targets=targets, **given) as examiner,
        consulting(surrogates, examiner) as helpers,
    ):
        doubted = tuple(doubts.of_model(examiner, options.expected_accuracy))
        (checks, notes), plan = planned(examiner, options), shards.planned(examiner, options)
        settings = {"verb": "evaluate", "seed": options.seed} | helpers.settings
        if attack:
            settings |= {"attack": attack.model_dump(), "shards": len(plan)} | vars(threat)
        settings |= {kind: {"checks": options.patterns(kind)} | check.settings for kind, check in checks.items()}
        with examiner.run(options.out, settings) as run:
            earlier, assault = sum(entry["seconds"] for entry in run.journal()), None
            clean, bill, seen = examiner.clean, rows.apply(Tensor.cpu, examiner.bill), examiner.habits.findings()
            if attack:
                oracle, end = helpers.beside(examiner.oracle(attack)), started + 60 * (options.minutes or math.inf)
                outcome, examples = shards.attacked(examiner, attack, oracle, plan, run, workers, end)
                gallery = _gallery(outcome, examples, images)
                assault = Assault(attack, threat, outcome, examples, gallery, len(surrogates), targets is not None)
                clean, bill, seen = outcome.clean_share, outcome.bill, list(oracle.findings)
                if left := int(outcome.distances.isnan().sum()):
                    seen.insert(0, f"Time ran out before {left} images, so the robust accuracy is understated.")
            measured = profile(examiner, checks, run, workers) if checks else Profile()
            files = images.store.names() if isinstance(images.store, Photos) else []
            index = Index(images.ids, files, images.names, images.marks() if run.folder else None)
            findings, seconds = (*seen, *notes, *_read(examiner)), earlier + time.perf_counter() - started
            random = examiner.habits.random
            result = Evaluation(
                images.labels, clean, assault, measured, bill, random, findings, seconds, index, doubted
            )
            judged = gates.judged(options.require, result.values, images.labels, data)
            result = replace(result, gates=tuple(judged))
            if run.folder and (shown := samples(examiner, checks)):
                run.save("samples.safetensors", "samples", shown, {"order": list(shown)})
            _store(result, run)
    return result


def _store(result: Evaluation, run: Run) -> None:
    if run.folder and result.index.marks is not None:
        run.save(INDEX, "index", {"marks": result.index.marks}, {"files": result.index.files})
        if result.assault:
            run.save(GALLERY, "gallery", result.assault.gallery, {})
            save_pictures(result, run.folder)
        run.finish("evaluate", result.record())


def _read(examiner: Examiner) -> list[str]:
    """How the files and the model's output were read."""
    store, model = examiner.images.store, examiner.classifier.model
    notes = [f"The files were {store}."] if isinstance(store, Photos) else []
    if isinstance(model, TwoClasses):
        kind, level = ("probability", 0.5) if model.probability else ("logit", 0)
        notes.append(f"The model's one output was read as a {kind}: above {level}, the class is 1.")
    return notes


def _adversary(options: EvaluateOptions, surrogates: bool) -> tuple[Threat, Attack | None]:
    if options.eps is None or not options.patterns("adversarial"):
        return Threat("linf", 0.0), None
    threat, attack = Threat(options.norm, options.eps, options.bits), resolve(options.attack)
    attack = attack if options.budget is None else attack.within(options.budget)
    attack.check(threat)
    if surrogates and not isinstance(attack, AutoQuery):
        raise InputError(f"{attack.name} cannot use surrogates. Leave them out, or set the attack to auto-query.")
    return threat, attack


def _targets(source: Any, data: Images, images: Images) -> Tensor:
    """One target per image of the whole data, or per image that `n` selects."""
    if isinstance(source, str | Path):
        with blaming(f"Cannot read the targets {source}", "Save them with numpy.save."):
            source = np.load(source)
    targets = class_numbers(source, "targets")
    if len(targets) not in (len(data), len(images)):
        raise InputError(f"There are {len(targets)} targets for {len(images)} images. Give one class per image.")
    return targets if len(targets) == len(images) else targets[images.ids]


def _gallery(outcome: Outcome, examples: shards.Examples, images: Images) -> dict[str, Tensor]:
    """The first few broken images, for the report."""
    broken = (outcome.clean_share > 0.5) & (outcome.robust_share <= 0.5) & ~outcome.distances.isnan()
    shown = (wanted := broken & (broken.cumsum(0) <= SHOWN)).nonzero()[:, 0]
    return {
        "ids": images.ids[shown],
        "labels": images.labels[shown],
        "predictions": outcome.predictions[shown],
        "images": images[shown].floats(),
        "examples": torch.cat([torch.empty(0, *images.shape), *(part for _, part in examples.parts(wanted))]),
    }
