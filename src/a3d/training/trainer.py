"""One network's training: an objective, and the options around it."""

import copy
from collections.abc import Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from a3d.core import devices
from a3d.core.borrow import borrow
from a3d.core.classifier import TwoClasses
from a3d.core.errors import InputError
from a3d.core.fit_options import TrainOptions
from a3d.evaluation.preflight import check_classes
from a3d.models.blueprint import Normalised
from a3d.models.cells import CellNetwork, FixedCell
from a3d.runtime.files import Record
from a3d.training.estimate import Stage
from a3d.training.feed import Feed, Lesson
from a3d.training.fit import Descent, Learner
from a3d.training.objectives import Losses, Objective, backward
from a3d.training.subject import Network, Subject
from a3d.training.terms import Loss

RAMP = 0.15
"""eps grows from zero over this share of the run. At full strength from the start, a small network learns nothing."""


class Trainer(Learner):
    """`modules["best"]` is the result: the weights, or their average, at the epoch that did best on `held` images."""

    def __init__(self, model: nn.Module, objective: Objective, feed: Feed, held: Tensor, options: TrainOptions) -> None:
        self.objective, self.feed, self.held, self.options = objective, feed, held, options
        self.modules = {"model": model, "best": copy.deepcopy(model).to(feed.device).eval()}
        average = self._subject(copy.deepcopy(model)) if options.average else None
        self.subject = self._subject(model)
        self.judged = average or self.subject
        self.cells = [module for module in model.modules() if isinstance(module, FixedCell)]
        if (options.drop_path or options.auxiliary) and not self.cells:
            raise InputError("drop_path and auxiliary are for networks of cells. Leave them out, or give a genotype.")
        weights = list(model.parameters())
        if options.average:
            self.modules["average"] = self.judged.module
        if options.auxiliary:
            self.modules["head"] = self.head = Auxiliary(model).to(feed.device)
            weights += self.head.parameters()
        self.descent = Descent(weights, options)
        self.optimisers = [self.descent.optimiser]

    def _subject(self, model: nn.Module) -> Subject:
        images, device = self.feed.images, self.feed.device
        image = images[:1].floats(device)
        with borrow(model.to(device), image, 2, device) as classifier:
            check_classes(classifier.classes, images.labels, None)
        if isinstance(classifier.model, TwoClasses):
            raise InputError("The module has one output. To train it, give it one for each of the two classes.")
        layout = torch.channels_last if isinstance(model, Normalised) else classifier.fastest
        heavy = classifier.activations >= devices.HEAVY
        half = heavy and self.options.precision == "auto" and devices.has_fast_bfloat16(device)
        model.to(memory_format=layout)
        subject = Subject(model, half and not self.objective.delicate, layout, classifier.batcher.size * (1 + half))
        if self.objective.attacks:
            subject.find_twin(image, half=half)
        subject.awake()
        return subject

    def step(self, lessons: Sequence[Lesson], epochs_done: float) -> Mapping[str, Tensor]:
        share, (lesson,) = epochs_done / self.options.epochs, lessons
        for cell in self.cells:
            cell.drop_path = self.options.drop_path * share
        losses = self.objective.losses(self.subject, lesson, min(1, share / RAMP))
        if self.options.auxiliary:
            losses = [(name, weight, self._assisted(loss, lesson)) for name, weight, loss in losses]
        shifts = self._perturb(losses) if self.options.awp and share > 0.05 else {}
        values = backward(losses, self.subject, self.descent.weights)
        self.descent.step(epochs_done)
        for weight, shift in shifts.items():
            weight.data -= shift
        if self.options.average:
            self._follow(len(self.feed) * (epochs_done - 0.025 * self.options.epochs))
        return {"training": torch.stack(list(values.values())).sum()}

    def _assisted(self, loss: Loss, lesson: Lesson) -> Loss:
        def total(network: Network) -> Tensor:
            features: list[Tensor] = []
            with self.cells[2 * len(self.cells) // 3].register_forward_hook(lambda *call: features.append(call[2])):
                value = loss(network)
            return value + self.options.auxiliary * F.cross_entropy(self.head(features[-1].float()), lesson.batch.label)

        return total

    def _perturb(self, losses: Losses) -> dict[nn.Parameter, Tensor]:
        """AWP (Wu, Xia and Wang 2020): move each layer uphill by a share of its own norm. Returns the moves."""
        backward(losses, self.subject, self.descent.weights)
        layers = {weight: weight.grad for weight in self.descent.weights if weight.ndim > 1 and weight.grad is not None}
        shifts = {w: slope * (self.options.awp * w.data.norm() / (slope.norm() + 1e-20)) for w, slope in layers.items()}
        self.descent.optimiser.zero_grad()
        for weight, shift in shifts.items():
            weight.data += shift
        return shifts

    def _follow(self, steps: float) -> None:
        """The average moves towards the weights, and takes over their batch norms' statistics."""
        decay = min(self.options.average, (1 + steps) / (10 + steps)) if steps > 0 else 0
        average, model = self.judged.module, self.subject.module
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 1 - decay)
            for mine, theirs in zip(average.buffers(), model.buffers(), strict=True):
                mine.copy_(theirs)

    def review(self, history: list[Record]) -> Record:
        cost = self.objective.cost(self.judged, self.feed.plain(self.held)) if len(self.held) else None
        if cost is None or all(cost <= entry["cost"] for entry in history if "cost" in entry):
            self.modules["best"].load_state_dict(self.judged.module.state_dict())
        return {} if cost is None else {"cost": cost}

    def stages(self) -> list[Stage]:
        batches = self.options.epochs * len(self.held) / min(max(1, len(self.held)), self.options.batch_size)
        return [
            *super().stages(),
            Stage(
                "validation", lambda: self.objective.cost(self.judged, islice(self.feed.plain(self.held), 1)), batches
            ),
        ]


class Auxiliary(nn.Sequential):
    """DARTS's second head, which has one batch norm fewer on ImageNet. It pools any size to 2x2."""

    def __init__(self, model: nn.Module) -> None:
        network = next(module for module in model.modules() if isinstance(module, CellNetwork))
        head, norm = network.head, nn.BatchNorm2d(768) if isinstance(network.deeper, nn.Identity) else nn.Identity()
        first = nn.Conv2d(head.in_features, 128, 1, bias=False), nn.BatchNorm2d(128), nn.ReLU()
        second = nn.Conv2d(128, 768, 2, bias=False), norm, nn.ReLU()
        super().__init__(
            nn.ReLU(), nn.AdaptiveAvgPool2d(2), *first, *second, nn.Flatten(), nn.Linear(768, head.out_features)
        )
