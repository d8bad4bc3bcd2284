"""`train`: from an architecture and images to a model."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from a3d.core import seeding
from a3d.core.classifier import digest
from a3d.core.errors import Diverged, InputError, blaming
from a3d.core.fit_options import FitOptions, TrainOptions
from a3d.data.images import Images
from a3d.models.blueprint import Blueprint, load_model, save_model, save_module
from a3d.models.genotype import Genotype
from a3d.runtime import ranks
from a3d.runtime.files import Record
from a3d.runtime.folder import open_run
from a3d.training.estimate import Estimate, announce, estimated
from a3d.training.feed import Feed
from a3d.training.fit import fit, restore
from a3d.training.objectives import Objective, goals, recorded, threat_of, written
from a3d.training.recipes import recipe, training_attack
from a3d.training.terms import Adversarial, Term
from a3d.training.trainer import Trainer

MODEL = "model.safetensors"
JUDGE = training_attack(10)
"""The attack on the held-out images."""


@dataclass(frozen=True, repr=False)
class Training:
    model: nn.Module
    """In eval mode. It takes pixels in [0, 1]."""
    history: list[Record]
    """Each epoch's mean losses, and its `cost` on the held-out images."""

    @property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self.model.parameters())

    @property
    def best_epoch(self) -> int:
        """The one that the model is from."""
        return min(reversed(self.history), key=lambda entry: entry.get("cost", torch.inf))["epoch"]

    def __repr__(self) -> str:
        loss = self.history[-1]["losses"]["training"]
        return f"Training({self.parameters:,} parameters, {len(self.history)} epochs, last loss {loss:.3f})"

    @classmethod
    def load(cls, folder: Path, record: Record) -> "Training":
        if record.get("unsaved"):
            raise InputError(f"{folder}: {record['unsaved']}")
        return cls(load_model(folder / MODEL), record["history"])


def chosen(data: Images, options: FitOptions, least: int) -> Images:
    images = data.first(options.count(len(data)), options.seed)
    if len(images) < least or len(images.labels.unique()) < 2:
        raise InputError(f"Training needs at least {least} images, of at least two classes. Give more, or raise n.")
    return images


def blueprint_of(architecture: Genotype | str, data: Images, images: Images, options: FitOptions) -> Blueprint:
    mean, std = images.moments()
    return Blueprint(
        architecture=architecture,
        channels=options.channels,
        layers=options.layers,
        classes=int(data.labels.max()) + 1,
        mean=mean,
        std=std,
        stem=options.stem or ("imagenet" if min(images.shape[1:]) >= 128 and architecture != "small-cnn" else "cifar"),
    )


def recipe_of(options: TrainOptions, images: Images) -> Objective:
    """It is judged by PGD, whatever attack it learns from."""
    if options.recipe == "standard":
        return Objective.only(Term())
    threat = threat_of(options, images.shape, JUDGE)
    return Objective({recipe(options.recipe, options.steps, threat, options.beta): 1}, {Adversarial(JUDGE, threat): 1})


def _own(module: nn.Module) -> tuple[nn.Module, str]:
    """A float32 copy of a user's module, and a hash of its weights."""
    if not any(weight.requires_grad for weight in module.parameters()):
        raise InputError("The module has no parameter that requires a gradient. Unfreeze those that should learn.")
    with blaming(
        "Cannot copy the module", "Call a lazy module once first, and take norms from nn.utils.parametrizations."
    ):
        copied, weights = copy.deepcopy(module).float(), digest(module.state_dict().values())
    if ranks.count() > 1:  # Each rank may have drawn other weights.
        copied.load_state_dict(ranks.from_first({name: tensor.cpu() for name, tensor in module.state_dict().items()}))
    return copied, weights


def train(
    architecture: Genotype | str | nn.Module, data: Images, options: TrainOptions, device: torch.device
) -> Training | Estimate:
    images, mix = chosen(data, options, 2), [] if options.objective is None else goals(options.objective, options.steps)
    architecture, weights = _own(architecture) if isinstance(architecture, nn.Module) else (architecture, None)
    objective = Objective.of(mix, options, images)
    if not mix or options.recipe != "standard":
        objective += recipe_of(options, images)
    holdout = min(1000, len(images) // 20) * (len(images) >= 200) if options.holdout is None else options.holdout
    if holdout > len(images) - 2:
        raise InputError(f"holdout is {holdout}, which leaves too few of the {len(images)} images. Lower it.")
    order = seeding.permutation(len(images), options.seed)
    blueprint = blueprint_of("" if isinstance(architecture, nn.Module) else architecture, data, images, options)
    stored = images if objective.decodes else images.held(device)
    feed = Feed(stored, [order[holdout:].sort().values], options, device, blueprint.mean)

    def trainer() -> Trainer:
        model = copy.deepcopy(architecture) if isinstance(architecture, nn.Module) else blueprint.build()
        return Trainer(model, objective, feed, order[:holdout], options)

    def save(path: Path, model: nn.Module) -> str | None:
        if isinstance(architecture, nn.Module):
            return save_module(path, model, images.shape)
        save_model(path, blueprint, model)
        return None

    if options.dry_run:
        return estimated(lambda: trainer().stages(), options, device)
    name = blueprint.model_dump()["architecture"] or type(architecture).__name__
    settings = {"verb": "train", "data": images.fingerprint(), "architecture": name, "objective": recorded(mix) or None}
    settings["module"] = weights
    with (
        open_run(options.out, settings | options.settings(), options.assumed()) as run,
        seeding.seeded(options.seed, device),
    ):
        announce(lambda: trainer().stages(), options, device, run)
        learner = trainer()
        try:
            result = Training(learner.modules["best"], fit(learner, run, "Training"))
        except Diverged as error:
            path = run.folder and run.folder / "last-good.safetensors"
            if path and restore(learner, run)[0] and not save(path, learner.modules["best"]):
                raise Diverged(f"{error} The best model so far is {path}.") from None
            raise
        record = {"n": len(images), "parameters": result.parameters, "history": result.history, "architecture": name}
        record |= {"holdout": holdout, "best_epoch": result.best_epoch, "objective": written(mix)}
        run.finish("train", record | {"unsaved": run.folder and save(run.folder / MODEL, result.model)})
    return result
