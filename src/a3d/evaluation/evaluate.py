"""`evaluate`: attack the images shard by shard, and keep each shard as soon as it is done; then the other checks."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a3d.attacks.access.oracle import Oracle
from a3d.attacks.access.tape import Recorder, Snapshot, Watcher
from a3d.attacks.attack import Attack, resolve
from a3d.attacks.query.auto import AutoQuery
from a3d.core import events, rows, seeding
from a3d.core.classifier import Model
from a3d.core.errors import InputError, ModelError, blaming
from a3d.core.options import EvaluateOptions
from a3d.core.threat import Threat
from a3d.data.images import Images, class_numbers
from a3d.evaluation.examiner import Examiner, Outcome, examining
from a3d.evaluation.profile import Profile, planned, profile, samples
from a3d.evaluation.result import Assault, Evaluation, packed, unpacked
from a3d.evaluation.surrogates import consulting
from a3d.runtime.folder import Run

TAPE = "tape.safetensors"
GALLERY = 8


def evaluate(
    model: Model, data: Images, options: EvaluateOptions, device: torch.device, surrogates: Sequence[Model] = ()
) -> Evaluation:
    started = time.perf_counter()
    threat, attack = _adversary(options, bool(surrogates))
    images = data.first(options.n, options.seed)
    targets = _targets(options.targets, data, images) if attack and options.targets is not None else None
    given: dict[str, Any] = {
        "device": device,
        "seed": options.seed,
        "targets": targets,
        "batch_size": options.batch_size,
    }
    with examining(model, images, threat, attack, **given) as examiner, consulting(surrogates, examiner) as helpers:
        checks, findings = planned(examiner, options)
        shards, settings = examiner.shards(), {"verb": "evaluate", "seed": options.seed} | helpers.settings
        if attack:
            settings |= {"attack": attack.model_dump(), "shards": len(shards)} | vars(threat)
        settings |= {kind: {"checks": options.patterns(kind)} | check.settings for kind, check in checks.items()}
        with examiner.run(options.out, settings) as run:
            earlier, assault = sum(entry["seconds"] for entry in run.journal()), None
            bill, seen = rows.apply(Tensor.cpu, examiner.bill), examiner.habits.findings()
            if attack:
                oracle = helpers.beside(examiner.oracle(attack))
                outcomes = (_shard(examiner, attack, oracle, number, run) for number in range(len(shards)))
                outcome = rows.collected(outcomes, len(images))
                assault, bill, seen = (
                    Assault(attack, threat, outcome, len(surrogates)),
                    outcome.bill,
                    list(oracle.findings),
                )
            measured = profile(examiner, checks, run) if checks else Profile()
            clean, seconds = outcome.clean_share if attack else examiner.clean, earlier + time.perf_counter() - started
            random = examiner.habits.random
            result = Evaluation(images.labels, clean, assault, measured, bill, random, (*seen, *findings), seconds)
            if run.folder:
                if attack:
                    run.save("gallery.safetensors", "gallery", _gallery(result, images), {})
                if shown := samples(examiner, checks):
                    run.save("samples.safetensors", "samples", shown, {"order": list(shown)})
                run.finish("evaluate", result.record() | {"targeted": targets is not None})
    return result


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


def _shard(examiner: Examiner, attack: Attack, oracle: Oracle, number: int, run: Run) -> Outcome:
    """One shard's outcome: from its file, or else by attacking from where the tape left off."""
    name, positions, started = f"shards/{number:06}.safetensors", examiner.shards()[number], time.perf_counter()
    first, last, total = int(positions[0]), int(positions[-1]) + 1, len(examiner.images)
    expected = attack.evaluations(examiner.classifier.classes) * oracle.draws * (20 if oracle.survey.jagged else 1)

    def tick() -> None:
        share = min(float(oracle.bill.forwards[first:last].max()) / expected, 0.95)
        events.progress("Attacking", first + share * len(positions), total)

    def save(snapshot: Snapshot) -> None:
        run.save(TAPE, "tape", snapshot, {})

    if stored := run.load(name, "shard"):
        outcome = unpacked(stored[0])
    else:
        snapshot, _ = run.load(TAPE, "tape") or ({}, {})
        tape = Recorder(tick, oracle.bill, save, snapshot) if run.folder else Watcher(tick)
        try:
            with seeding.seeded(examiner.seed, examiner.classifier.device, 1, number):
                outcome = examiner.examine(attack, replace(oracle, tape=tape), positions)
        except ModelError as error:
            tape.flush()
            kept = f"The progress is saved: the same call on {run.folder} goes on from here."
            advice = kept if run.folder else "Give `out`, and a run can be resumed."
            raise ModelError(f"{error} {advice}") from error.__cause__
        images = examiner.images[positions]
        run.save(name, "shard", packed(outcome) | {"labels": images.labels, "ids": images.ids}, {})
        run.log({"shard": number, "images": len(positions), "seconds": time.perf_counter() - started})
        run.discard(TAPE)
    events.progress("Attacking", last, total)
    return outcome


def _gallery(result: Evaluation, images: Images) -> dict[str, Tensor]:
    """The first few broken images, for the report."""
    shown = (result.clean & ~result.robust).nonzero()[:GALLERY, 0]
    return {
        "ids": images.ids[shown],
        "labels": images.labels[shown],
        "predictions": result.predictions[shown],
        "images": images[shown].floats(),
        "examples": result.examples[shown],
    }
