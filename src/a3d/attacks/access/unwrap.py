"""The logits behind a model's output.

A softmax, a temperature or any other squashing of the scores keeps a model's decisions, and can flatten its
gradients to nothing. The last operations of a pass are watched, and attacks are given the scores from before them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_USUAL_SPREAD = (0.1, 30.0)


@dataclass(frozen=True)
class Unwrapper:
    """How to read logits from one model: from which stage of its trail, by a logarithm or not, at what scale."""

    classes: int
    stage: int | None = None
    logarithm: bool = False
    scale: float = 1.0

    @classmethod
    def fit(cls, stages: list[Tensor], output: Tensor) -> "Unwrapper":
        """Decide from a few images' output and the `Trail` that led to it."""
        stage = next((number for number, scores in enumerate(stages) if _ranks_alike(scores, output)), None)
        if stage is not None and output.requires_grad and _proportional(stages[stage], output):
            stage = None
        scores = (output if stage is None else stages[stage]).detach()
        logarithm = bool(
            (scores >= 0).all() and any(((scores.sum(1) / whole - 1).abs() < 0.01).all() for whole in (1, 100))
        )
        spread = float(cls(0, logarithm=logarithm).finish(scores).std(1).median())
        unusual = 0 < spread < _USUAL_SPREAD[0] or _USUAL_SPREAD[1] < spread < torch.inf
        return cls(output.shape[1], stage, logarithm, 3 / spread if unusual else 1.0)

    def __call__(self, view: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        if self.stage is None:
            return self.finish(view(images))
        with Trail(len(images), self.classes) as trail:
            view(images)
        return self.finish(trail.stages[self.stage])

    def finish(self, scores: Tensor) -> Tensor:
        scores = (scores + 1e-37).log() if self.logarithm else scores
        return scores if self.scale == 1 else scores * self.scale

    def findings(self) -> list[str]:
        notes = {
            "The output is a softmax or another squashing of the logits: attacks read the logits behind it.": (
                self.stage is not None
            ),
            "The scores are probabilities: attacks used their logarithm.": self.logarithm,
            f"The scores have an unusual scale: attacks multiplied them by {self.scale:.3g}.": self.scale != 1,
        }
        return [note for note, applies in notes.items() if applies]


class Trail(TorchFunctionMode):
    """One watched pass. `stages` are the last tensors of the output's shape, each made of the earlier ones alone."""

    def __init__(self, rows: int, classes: int) -> None:
        super().__init__()
        self.stages: list[Tensor] = []
        self._shape, self._members = (rows, classes), list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.shape == self._shape and result.is_floating_point():
            inputs = [
                item for argument in args for item in (argument if type(argument) in (list, tuple) else [argument])
            ]
            if any(self._brings_news(item) for item in inputs):
                self.stages, self._members = [], []
            self._members.append(result)
            self.stages.append(result.float().clone())
        return result

    def _brings_news(self, item: object) -> bool:
        """Whether an input can tell classes apart and is not from the trail: features, weights, another head."""
        if not isinstance(item, Tensor) or not item.is_floating_point() or item.shape[-1:] in ((), (1,)):
            return False
        # What comes back from NumPy has the output's shape and no history.
        return (item.requires_grad or item.shape != self._shape) and all(item is not known for known in self._members)


def _ranks_alike(scores: Tensor, output: Tensor) -> bool:
    """Whether every strict order among the outputs holds among the scores."""
    order = scores.argsort(1)
    ranked = output.gather(1, order)
    return bool((ranked[:, 1:] >= ranked[:, :-1]).all())


def _proportional(a: Tensor, b: Tensor) -> bool:
    a, b = ((scores - scores.mean(1, keepdim=True)) / scores.std(1).mean() for scores in (a, b))
    return torch.allclose(a, b, atol=1e-4)
