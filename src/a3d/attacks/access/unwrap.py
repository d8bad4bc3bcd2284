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

from a3d.core import seeding
from a3d.core.classifier import spread, unmasked

_USUAL_SPREAD = (0.1, 30.0)


@dataclass(frozen=True)
class Unwrapper:
    """How to read logits from one model: from which stage of its trail, by a logarithm or not, at what scale."""

    classes: int
    stage: int | None = None
    logarithm: bool = False
    scale: float = 1.0

    @classmethod
    def fit(cls, scores: Tensor, stage: int | None) -> "Unwrapper":
        """Decide from a few images' scores at that stage, or at the output."""
        normalised = any(((scores.sum(1) / whole - 1).abs() < 0.004).all() for whole in (1, 100))
        logarithm = bool((scores >= 0).all() and (normalised or scores.min() < 1e-4 * scores.max()))
        usual = spread(cls(0, logarithm=logarithm).finish(scores))
        unusual = 0 < usual < _USUAL_SPREAD[0] or usual > _USUAL_SPREAD[1]
        return cls(scores.shape[1], stage, logarithm, 3 / usual if unusual else 1.0)

    def __call__(self, view: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        if self.stage is None:
            return self.finish(view(images))
        with Trail(len(images), self.classes) as trail:
            view(images)
        return self.finish(trail.stages[self.stage])

    def finish(self, scores: Tensor) -> Tensor:
        if self.logarithm:  # The second term keeps the order if a score turns negative after all.
            scores = (scores.clamp(min=0) + 1e-37).log() + scores.clamp(max=0)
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

    def __init__(self, rows: int, classes: int, swap: tuple[int, Tensor] | None = None) -> None:
        """With `swap`, the model goes on with a given tensor in place of the one with that serial number."""
        super().__init__()
        self.stages: list[Tensor] = []
        self._shape, self._members, self._serial, self._swap = (rows, classes), list[Tensor](), 0, swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.shape == self._shape and result.is_floating_point():
            if self._swap and self._swap[0] == self._serial:
                result = self._swap[1].to(result, copy=True)
            inputs = [item for group in args for item in (group if type(group) in (list, tuple) else [group])]
            if any(self._brings_news(item) for item in inputs):
                self.stages, self._members = [], []
            self._members.append(result)
            self.stages.append(result.float().clone())
            self._serial += 1
        return result

    def _brings_news(self, item: object) -> bool:
        """Whether an input can tell classes apart and is not from the trail: features, weights, another head."""
        if not isinstance(item, Tensor) or not item.is_floating_point() or item.shape[-1:] in ((), (1,)):
            return False
        # What comes back from NumPy has the output's shape and no history.
        return (item.requires_grad or item.shape != self._shape) and all(item is not known for known in self._members)

    def logit_stage(self, output: Tensor, rerun: Callable[[], Tensor]) -> int | None:
        """The first stage that makes the model's decisions, or None if the `output` of this pass is as good."""
        for stage, scores in enumerate(self.stages):
            if _ranks_alike(scores, output):
                if (output.requires_grad or not scores.requires_grad) and _proportional(scores, output):
                    return None
                if self._decides(stage, rerun):
                    return stage
        return None

    def _decides(self, stage: int, rerun: Callable[[], Tensor]) -> bool:
        """Whether the rest of the model keeps the winner of near ties, as a threshold or a class's bias does not."""
        scores = self.stages[stage].detach()
        level = unmasked(scores).mean(1, keepdim=True)
        for draw in range(-(-12 // len(scores))):
            key = seeding.keys(draw, torch.arange(len(scores), device=scores.device))
            ties = level + 0.003 * spread(scores) * seeding.normal(key, scores.shape[1:])
            with Trail(*self._shape, swap=(self._serial - len(self.stages) + stage, ties)), torch.no_grad():
                output = rerun()
            if (output.gather(1, ties.argmax(1, keepdim=True))[:, 0] < output.amax(1)).any():
                return False
        return True


def _ranks_alike(scores: Tensor, output: Tensor) -> bool:
    """Whether every strict order among the outputs holds among the scores."""
    ranked = output.gather(1, scores.argsort(1))
    return bool((ranked[:, 1:] >= ranked[:, :-1]).all())


def _proportional(a: Tensor, b: Tensor) -> bool:
    a, b = ((scores - scores.mean(1, keepdim=True)) / scores.std(1).mean() for scores in (unmasked(a), unmasked(b)))
    return torch.allclose(a, b, atol=1e-4)
