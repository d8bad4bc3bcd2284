"""`train`: from an architecture and images to a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from a3d.attacks.goal import Batch
from a3d.attacks.gradient.recipes import PGD
from a3d.core import seeding
from a3d.core.options import TrainOptions
from a3d.data.images import Images
from a3d.models.blueprint import Architecture, Blueprint, load_model, save_model
from a3d.runtime.files import Record
from a3d.runtime.folder import open_run
from a3d.training.fit import Descent, Feed, check_trainable, fit
from a3d.training.objectives import Adversarial, Objective, clean

RAMP = 0.15
"""eps grows from zero over this share of the run. At full strength from the start, a small network learns nothing."""


@dataclass(frozen=True, repr=False)
class Training:
    model: nn.Module
    """In eval mode. It takes pixels in [0, 1]."""
    history: list[Record]
    """Each epoch's mean losses."""

    @property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters())

    def __repr__(self) -> str:
        loss = self.history[-1]["losses"]["training"]
        return f"Training({self.parameters:,} parameters, {len(self.history)} epochs, last loss {loss:.3f})"

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Training":
        return cls(load_model(folder / "model.safetensors"), record["history"])


def train(architecture: Architecture, data: Images, options: TrainOptions, device: torch.device) -> Training:
    images, classes = data.first(options.n, options.seed), int(data.labels.max()) + 1
    check_trainable(images, 2)
    attack = PGD(steps=options.steps, step_size=max(0.25, min(1.25, 2 / options.steps)))
    robust = Adversarial.checked(attack, options.norm, options.eps, images.shape) if options.recipe == "pgd" else None
    mean, std = images.moments()
    blueprint = Blueprint(
        architecture=architecture, channels=options.channels, layers=options.layers, classes=classes, mean=mean, std=std
    )
    settings = {"verb": "train", "data": images.fingerprint(), "architecture": blueprint.model_dump()["architecture"]}
    with open_run(options.out, settings | options.settings()) as run, seeding.seeded(options.seed, device):
        model = blueprint.build().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        descent = Descent(list(model.parameters()), options)

        def step(batches: Sequence[Batch], done: float) -> dict[str, float]:
            strength = min(1, done / options.epochs / RAMP)
            objective: Objective = replace(robust, threat=robust.threat.scaled(strength)) if robust else clean
            return {"training": descent.step(objective(model, batches[0]), done)}

        feed = Feed([images], options, device, options.augment)
        result = Training(model, fit(model, [descent.optimiser], step, feed, run, "Training"))
        if run.folder:
            save_model(run.folder / "model.safetensors", blueprint, model)
        record = {"n": len(images), "parameters": result.parameters, "history": result.history}
        run.finish("train", record | {"architecture": settings["architecture"]})
    return result
