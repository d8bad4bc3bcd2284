"""The one training loop: seeded batches, a learning-rate schedule, and a checkpoint after every epoch."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from a3d.attacks.goal import Batch
from a3d.core import events, seeding
from a3d.core.errors import InputError
from a3d.core.options import FitOptions
from a3d.data.augment import shift
from a3d.data.images import Images
from a3d.runtime.files import Record
from a3d.runtime.folder import Run

CHECKPOINT = "checkpoint.safetensors"
Step = Callable[[Sequence[Batch], float], dict[str, float]]
"""Learns from one batch of each set of images, given the epochs done so far. Returns the losses."""


@dataclass(frozen=True)
class Feed:
    """Sets of images of one size, served side by side in even batches."""

    sets: Sequence[Images]
    options: FitOptions
    device: torch.device
    augment: str | None = None

    def __len__(self) -> int:
        return max(1, min(math.ceil(len(self.sets[0]) / self.options.batch_size), len(self.sets[0]) // 2))

    def epoch(self, number: int) -> Iterator[list[Batch]]:
        seed = self.options.seed + (number + 1) * 2**32
        for positions in seeding.permutation(len(self.sets[0]), seed).tensor_split(len(self)):
            yield [self._batch(images[positions], seed) for images in self.sets]

    def _batch(self, images: Images, seed: int) -> Batch:
        key, pixels = seeding.keys(seed, images.ids).to(self.device), images.floats(self.device)
        augment = self.augment or ("crop-flip" if images.shape[0] == 3 else "none")
        if augment != "none":
            pixels = shift(pixels, seeding.fold(key, -1), flip=augment == "crop-flip").contiguous()
        return Batch(pixels, images.labels.to(self.device), torch.arange(len(images), device=self.device), key)


def check_trainable(images: Images, least: int) -> None:
    if len(images) < least or len(images.labels.unique()) < 2:
        raise InputError(f"Training needs at least {least} images, of at least two classes. Give more, or raise n.")


class Descent:
    """SGD with momentum and clipping, at a rate that rises for a twentieth of the run and then falls as a cosine."""

    def __init__(self, weights: Sequence[nn.Parameter], options: FitOptions) -> None:
        self.weights, self.options = weights, options
        self.optimiser = SGD(weights, options.lr, momentum=0.9, weight_decay=3e-4, fused=True)

    def step(self, loss: Tensor, epochs_done: float) -> float:
        share = epochs_done / self.options.epochs
        rate = self.options.lr * min(0.1 + 18 * share, (1 + math.cos(math.pi * share)) / 2)
        self.optimiser.param_groups[0]["lr"] = rate
        loss.backward(inputs=self.weights)
        nn.utils.clip_grad_norm_(self.weights, 5)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.item()


def fit(model: nn.Module, optimisers: Sequence[Optimizer], step: Step, feed: Feed, run: Run, task: str) -> list[Record]:
    """Train from the run's last checkpoint on. Returns each epoch's mean losses."""
    history, epochs = _resume(model.train(), optimisers, run), feed.options.epochs
    for epoch in range(len(history), epochs):
        started, means = time.perf_counter(), dict[str, float]()
        events.progress(task, epoch, epochs)
        with seeding.seeded(feed.options.seed, feed.device, 1, epoch):
            for number, batches in enumerate(feed.epoch(epoch)):
                for name, loss in step(batches, epoch + number / len(feed)).items():
                    if not math.isfinite(loss):
                        raise InputError(f"Training diverged in epoch {epoch + 1}. Lower lr, in a new run folder.")
                    means[name] = means.get(name, 0) + loss / len(feed)
                events.progress(task, epoch + (number + 1) / len(feed), epochs)
        history.append({"epoch": epoch + 1, "losses": means, "seconds": time.perf_counter() - started})
        run.save(CHECKPOINT, "checkpoint", _state(model, optimisers), {"history": history})
        run.log(history[-1])
    model.eval()
    return history


def _state(model: nn.Module, optimisers: Sequence[Optimizer]) -> dict[str, Tensor]:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for number, optimiser in enumerate(optimisers):
        for weight, slots in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{weight}/{slot}": tensor for slot, tensor in slots.items()}
    return tensors


def _resume(model: nn.Module, optimisers: Sequence[Optimizer], run: Run) -> list[Record]:
    if not (stored := run.load(CHECKPOINT, "checkpoint")):
        return []
    tensors, record = stored
    model.load_state_dict({name: tensors.pop(f"model/{name}") for name in model.state_dict()})
    states = [optimiser.state_dict() for optimiser in optimisers]
    for name, tensor in tensors.items():
        number, weight, slot = name.split("/")
        states[int(number)]["state"].setdefault(int(weight), {})[slot] = tensor
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)
    for entry in record["history"][len(run.journal()) :]:
        run.log(entry)
    return record["history"]
