"""The user's model as a function from images to scores, whatever form its replies take."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from a3d.core import devices, rows
from a3d.core.devices import Batcher
from a3d.core.errors import InputError, ModelError, described

Model = Callable[[Any], Any]


def reply_of(output: Any) -> Tensor:
    """A model's output as a tensor, whether bare or in a tuple, a dict or an object."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and getattr(output[0], "ndim", 0) > 1:
        output = output[0]
    if isinstance(output, tuple | list) and isinstance(output[0], Tensor):
        return torch.stack(list(output))
    return torch.as_tensor(output if isinstance(output, Tensor) else np.array(output))


def scores_of(output: Any) -> Tensor:
    """In float32, with one row per image, though the model may squeeze a batch of one or end in a convolution."""
    scores = reply_of(output).float()
    if scores.ndim > 2 and scores.shape[2:].numel() == 1:
        return scores.flatten(1)
    return scores[None] if scores.ndim == 1 else scores


class TwoClasses(nn.Module):
    """A model with one output, which speaks for class 1."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.probability, self.training = model, False, False

    def forward(self, images: Tensor) -> Tensor:
        return self.scores(reply_of(self.model(images)))

    def scores(self, reply: Tensor) -> Tensor:
        one = reply.float().reshape(-1, 1)
        if self.probability and ((one < 0) | (one > 1)).any():
            raise ValueError("its one output seemed a probability, but left [0, 1]; return two columns")
        return torch.cat([1 - one if self.probability else torch.zeros_like(one), one], 1)


def votes(labels: Tensor, classes: int) -> Tensor:
    """Labels as scores: one more than the label in its own column, and zero elsewhere.

    The last column stands for all the classes that the data does not have.
    """
    labels = labels.reshape(-1, 1).long()
    if labels.min() < 0:
        raise InputError(f"The model gave the label {int(labels.min())}. Number its answers from 0, a refusal too.")
    return labels.new_zeros(len(labels), classes).scatter_(1, labels.clamp(max=classes - 1), labels + 1).float()


def finite(scores: Tensor) -> Tensor:
    # Minus infinity is a fair log-probability, as long as some class has a score.
    if not scores.amax(1).isfinite().all():
        raise InputError(
            "The model's output holds NaN or infinity, which is no prediction. "
            "Check its weights, and that it takes pixels in [0, 1] and normalises them itself."
        )
    return scores


def unmasked(scores: Tensor) -> Tensor:
    """Scores fit for statistics: a class that is switched off, by -1e9 or -inf, gets the lowest of the others."""
    top = scores.topk(2).values
    live = scores > top[:, 1:] - 1e5 * (1 + top[:, :1].abs())
    return scores.maximum(torch.where(live, scores, torch.inf).amin(1, keepdim=True))


def spread(scores: Tensor) -> float:
    """The usual standard deviation of an image's scores."""
    return float(unmasked(scores.detach()).std(1).median())


@dataclass(frozen=True)
class Classifier:
    """A model from [0, 1] NCHW images to scores, with what one pass over one image showed of it."""

    model: Model
    modules: tuple[nn.Module, ...]
    device: torch.device
    dtype: torch.dtype
    classes: int
    activations: int
    operations: str
    """A hash of the pass's operations and their plain arguments."""
    batcher: Batcher
    first: Tensor
    """The scores of that pass."""
    drew: bool
    """Whether it drew from a global random generator."""
    labels_only: bool
    """Whether the model gives no scores, so that ours are `votes`."""
    fastest: torch.memory_format
    """The layout of images in which it should run fastest."""

    def __call__(self, images: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
        # The copies shield images and scores from models that work in place, or reuse a buffer.
        images = images.to(self.dtype, copy=True, memory_format=layout)
        try:
            reply = reply_of(self.model(images)).to(self.device)
        except Exception as error:
            if devices.out_of_memory(error):
                raise
            raise ModelError(f"The model failed on {len(images)} images ({described(error)}).") from error
        scores = votes(reply, self.classes) if self.labels_only else scores_of(reply).clone()
        if scores.shape != (len(images), self.classes):
            raise ModelError(
                f"The model gave an output of shape {tuple(reply.shape)} for {len(images)} images. "
                "It must give one row of class scores, or one label, per image."
            )
        return scores

    def decide(self, scores: Tensor) -> Tensor:
        return scores.amax(1).long() - 1 if self.labels_only else scores.argmax(1)

    def scores(self, images: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
        """The unmodified model's scores in full precision."""
        with torch.no_grad(), devices.full_precision(self.device):
            return self.batcher.map(lambda part: self(images[part], layout), len(images))

    def exact(self, images: Tensor, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
        """The same, and they are predictions, or this raises."""
        return finite(self.scores(images, layout))

    def weights(self) -> Iterator[Tensor]:
        for module in self.modules:
            yield from module.parameters(recurse=False)
            yield from module.buffers(recurse=False)


def digest(tensors: Iterable[Any]) -> str:
    """A hash of the shapes and values of tensors, or of what splits into them."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(str(tuple(tensor.shape)).encode())
        whole = torch.atleast_1d(tensor.detach().to_dense()) if isinstance(tensor, Tensor) else tensor
        for part in whole.split(rows.fitting(whole.shape[1:])):  # It may be larger than memory.
            state.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
