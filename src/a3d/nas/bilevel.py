"""The one step of every differentiable method: the architecture on one half of the data, the weights on the other."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from a3d.nas.relaxations import RELAXATIONS, AdversarialSmoothDarts
from a3d.nas.supernet import MIX, derive, path
from a3d.nas.task import Task
from a3d.runtime import ranks
from a3d.runtime.files import Record
from a3d.training.estimate import Stage
from a3d.training.feed import Lesson
from a3d.training.fit import MOMENTUM, Descent, Learner
from a3d.training.objectives import Losses, Objective, backward
from a3d.training.replay import Replays
from a3d.training.subject import frozen
from a3d.training.terms import CrossEntropy, Term
from a3d.training.trainer import RAMP


class Bilevel(Learner):
    def __init__(self, task: Task) -> None:
        options = self.options = task.options
        worst = options.method == "smooth-darts" and options.smoothing == "adversarial"
        self.model, self.subject = task.supernet(AdversarialSmoothDarts if worst else RELAXATIONS[options.method])
        self.feed, self.objective = task.feed, task.objective
        self.training = task.objective if options.robust_weights else Objective.only(Term())
        self.tables = list(self.model.parameters(recurse=False))
        self.descent = Descent(self.model.network.parameters(), options)
        self.adam = torch.optim.Adam(self.tables, options.architecture_lr, self.model.betas, weight_decay=1e-3)
        self.replays = Replays()
        self.modules, self.optimisers = {"model": self.model}, [self.descent.optimiser, self.adam]

    def step(self, lessons: Sequence[Lesson], epochs_done: float) -> Mapping[str, Tensor]:
        share, values = epochs_done / self.options.epochs, dict[str, Tensor]()
        strength, losses = min(1, share / RAMP), None
        if epochs_done >= self.options.warmup:
            judging = self._prepared(self.objective, lessons[1], 1)
            if self.options.order == 2:
                losses = self._prepared(self.training, lessons[0], strength)
                values = self._look_ahead(losses, judging, self.descent.rate(epochs_done))
            else:
                with frozen(self.descent.weights):
                    values = self._backward(judging, self.tables)
            if (penalty := self.model.penalty()) is not None:
                penalty.backward()
            self.adam.step()
            self.adam.zero_grad()
            self.model.constrain()
        self.model.fixed = self.model.training_mix(share, lambda mix: self._loss_under(mix, lessons[0]))
        if self.model.sparse and epochs_done < self.options.warmup:  # Every operation should be warm.
            self.model.fixed = path(derive(torch.rand(MIX))).to(self.feed.device)
        trained = self._backward(losses or self._prepared(self.training, lessons[0], strength), self.descent.weights)
        self.model.fixed = None
        self.descent.step(epochs_done)
        values = {"validation" if name == "clean" else name: value for name, value in values.items()}
        return values | {"training": torch.stack(list(trained.values())).sum()}

    def _prepared(self, objective: Objective, lesson: Lesson, strength: float) -> Losses:
        """A sparse mix changes its cells, and the statistics of others would blunt an attack on them."""
        before = self.model.fixed
        self.model.fixed = self.model.mix().detach() if before is None else before
        if self.model.sparse and objective.attacks:
            self.subject.calibrate([lesson.batch.origin])
        losses, self.model.fixed = objective.losses(self.subject, lesson, strength), before
        return losses

    def _backward(self, losses: Losses, weights: list[nn.Parameter]) -> dict[str, Tensor]:
        """As `backward`. A dense supernet's cross-entropy is the same work in every step, which CUDA can replay."""
        plain = [(name, weight, loss) for name, weight, loss in losses if isinstance(loss, CrossEntropy)]
        if self.model.sparse or len(plain) < len(losses):
            return backward(losses, self.subject, weights)

        def work(images: Tensor, labels: Tensor, *mix: Tensor) -> list[Tensor]:
            self.model.fixed = mix[0] if mix else None
            value = CrossEntropy(images, labels)(self.subject)
            return [value.detach(), *torch.autograd.grad(value, weights)]

        mix, values = [] if self.model.fixed is None else [self.model.fixed], dict[str, Tensor]()
        totals = [torch.zeros_like(weight) for weight in weights]
        for name, weight, loss in plain:
            value, *slopes = self.replays("weights" if mix else "tables", work, loss.images, loss.labels, *mix)
            torch._foreach_add_(totals, slopes, alpha=weight)
            values[name] = values.get(name, 0) + weight * value
        ranks.average([*totals, *values.values()])
        for parameter, total in zip(weights, totals, strict=True):
            parameter.grad = total
        return values

    def _loss_under(self, mix: Tensor, lesson: Lesson) -> Tensor:
        self.model.fixed = mix
        with self.subject.resting():
            return lesson.weight * CrossEntropy(lesson.batch.origin, lesson.batch.label)(self.subject)

    def _look_ahead(self, training: Losses, judging: Losses, rate: float) -> dict[str, Tensor]:
        """DARTS's second order: the tables' gradient after one step of the weights, by a finite difference."""
        weights, optimiser = self.descent.weights, self.descent.optimiser
        start = [weight.detach().clone() for weight in weights]

        def move(direction: list[Tensor], length: float) -> None:
            for weight, origin, part in zip(weights, start, direction, strict=True):
                torch.add(origin, part, alpha=length, out=weight.data)

        def slopes() -> list[Tensor]:
            found = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
            optimiser.zero_grad()
            return found

        backward(training, self.subject, weights)
        pulls = (MOMENTUM * optimiser.state[w]["momentum_buffer"] + self.options.weight_decay * w.data for w in weights)
        move([slope + pull for slope, pull in zip(slopes(), pulls, strict=True)], -rate)
        values = backward(judging, self.subject, [*weights, *self.tables])
        direction = slopes()
        length = 0.01 / (float(torch.nn.utils.get_total_norm(direction)) + 1e-12)
        with frozen(weights):
            for sign in (1, -1):
                move(direction, sign * length)
                factor = -sign * rate / (2 * length)
                backward([(name, factor * weight, loss) for name, weight, loss in training], self.subject, self.tables)
        move(direction, 0)
        return values

    def review(self, history: list[Record]) -> Record:
        return {"mix": self.model.strengths().detach().double().round(decimals=5).tolist()}

    def stages(self) -> list[Stage]:
        warmup = self.options.warmup
        return [self.stage("warm-up", 0, warmup), self.stage("search", warmup, self.options.epochs)]
