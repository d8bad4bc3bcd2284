"""How the methods without gradients score a genotype: by training it, or with the weights of a trained supernet."""

from collections.abc import Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor

from a3d.core import seeding
from a3d.core.errors import Diverged
from a3d.core.fit_options import FitOptions, TrainOptions
from a3d.models.genotype import Genotype
from a3d.nas.relaxations import Darts
from a3d.nas.space import CellSpace, random_cells
from a3d.nas.supernet import path
from a3d.nas.task import Task
from a3d.runtime.files import Record
from a3d.runtime.folder import Run
from a3d.training.estimate import Stage
from a3d.training.feed import Lesson
from a3d.training.fit import Descent, Learner, fit
from a3d.training.objectives import backward
from a3d.training.subject import Subject
from a3d.training.train import recipe_of
from a3d.training.trainer import RAMP, Trainer

CALIBRATION = 512
"""The training images from which a candidate's batch norms are estimated again."""


def _recipe(options: FitOptions) -> TrainOptions:
    """PGD training, as in the paper; or without eps, clean training."""
    shared = options.model_dump(include=FitOptions.model_fields.keys() - {"preset"})
    return TrainOptions(**shared, recipe="pgd" if options.eps else "standard")


def _drawn(space: CellSpace) -> Genotype:
    return space.trimmed(random_cells(int(torch.randint(2**62, ()))))


def _scoring(task: Task, subject: Subject) -> Stage:
    batches = task.options.trials * len(task.judged) / min(len(task.judged), task.options.batch_size)
    return Stage("scoring", lambda: task.objective.cost(subject, islice(task.feed.plain(task.judged), 1)), batches)


class Retraining:
    """Every candidate trains from the same seed, on the same batches (Sun et al., Algorithms 3 and 10)."""

    def __init__(self, task: Task, space: CellSpace) -> None:
        self.task, self.space, self.options = task, space, _recipe(task.options)

    def _trainer(self, genotype: Genotype) -> Trainer:
        feed = self.task.training
        with seeding.seeded(self.options.seed, feed.device):
            model = self.task.blueprint.model_copy(update={"architecture": genotype}).build()
            return Trainer(model, recipe_of(self.options, feed.images), feed, feed.sets[0][:0], self.options)

    def stages(self) -> list[Stage]:
        trainer = self._trainer(_drawn(self.space))
        training = trainer.stages()[0]
        return [
            training._replace(times=training.times * self.task.options.trials),
            _scoring(self.task, trainer.subject),
        ]

    def prepare(self, run: Run) -> list[Record]:
        return []

    def cost(self, genotype: Genotype, run: Run, checkpoint: str) -> float | None:
        """None if its training diverges."""
        try:
            fit(trainer := self._trainer(genotype), run, None, checkpoint)
        except Diverged:
            return None
        if self.options.epochs * len(feed := trainer.feed) < 50:  # The running statistics still hold their start.
            trainer.subject.calibrate(lesson.batch.origin for lesson in feed.plain(feed.sets[0][:CALIBRATION]))
        return self.task.objective.cost(trainer.subject, self.task.feed.plain(self.task.judged))


class Sharing(Learner):
    """Li and Talwalkar (2019): each step trains other random cells of one supernet (Sun et al., Algorithm 4)."""

    def __init__(self, task: Task, space: CellSpace) -> None:
        self.task, self.space, self.feed = task, space, task.training
        self.model, self.subject = task.supernet(Darts)
        self.model.sparse, self.recipe = True, recipe_of(_recipe(task.options), task.feed.images)
        self.descent = Descent(self.model.network.parameters(), task.options)
        self.modules, self.optimisers = {"model": self.model}, [self.descent.optimiser]
        self.calibration: list[Tensor] = []

    def _choose(self, genotype: Genotype) -> None:
        self.model.fixed = path(genotype).to(self.feed.device)

    def _draw(self, lesson: Lesson) -> None:
        """Choose random cells. An attack meets them in eval mode, where other cells' statistics would blunt it."""
        self._choose(_drawn(self.space))
        if self.recipe.attacks:
            self.subject.calibrate([lesson.batch.origin])

    def step(self, lessons: Sequence[Lesson], epochs_done: float) -> Mapping[str, Tensor]:
        self._draw(lessons[0])
        losses = self.recipe.losses(self.subject, lessons[0], min(1, epochs_done / self.task.options.epochs / RAMP))
        (loss,) = backward(losses, self.subject, self.descent.weights).values()
        self.descent.step(epochs_done)
        return {"training": loss}

    def stages(self) -> list[Stage]:
        lesson = next(self.feed.plain(self.feed.sets[0][:CALIBRATION]))
        batches = self.task.options.trials * min(CALIBRATION, len(self.feed.sets[0])) / len(lesson.images)
        calibrating = Stage("calibration", lambda: self.subject.calibrate([lesson.batch.origin]), batches)
        return [*super().stages(), calibrating, _scoring(self.task, self.subject)]

    def prepare(self, run: Run) -> list[Record]:
        """Train the supernet, and fix the images for calibration: ones like those that it trained on."""
        history, (term,) = fit(self, run, "Training the supernet"), self.recipe.terms
        with seeding.seeded(self.task.options.seed, self.feed.device, 3):
            for lesson in self.feed.plain(self.feed.sets[0][:CALIBRATION]):
                self._draw(lesson)
                self.calibration.append(term.shown(self.subject, lesson))
        return history

    def cost(self, genotype: Genotype, run: Run, checkpoint: str) -> float | None:
        self._choose(genotype)
        self.subject.calibrate(self.calibration)
        return self.task.objective.cost(self.subject, self.feed.plain(self.task.judged))
