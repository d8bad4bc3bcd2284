"""The one training loop: seeded batches, a learning-rate schedule, and checkpoints."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from a3d.core import events, seeding
from a3d.core.errors import Diverged
from a3d.core.fit_options import FitOptions
from a3d.runtime import ranks
from a3d.runtime.files import Record
from a3d.runtime.folder import Run
from a3d.training.estimate import Stage
from a3d.training.feed import Feed, Lesson

CHECKPOINT, SAVE_PERIOD = "checkpoint.safetensors", 60.0
MOMENTUM = 0.9


class Descent:
    """SGD with momentum and clipping, at a rate that rises for a twentieth of the run and then falls as a cosine."""

    def __init__(self, weights: Iterable[nn.Parameter], options: FitOptions) -> None:
        self.weights, self.options = [weight for weight in weights if weight.requires_grad], options
        self.optimiser = SGD(self.weights, options.lr, MOMENTUM, weight_decay=options.weight_decay, fused=True)
        for weight in self.weights:  # The fused step cannot begin some weights' momentum later than others'.
            self.optimiser.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    def rate(self, epochs_done: float) -> float:
        share = epochs_done / self.options.epochs
        return self.options.lr * min(0.1 + 18 * share, (1 + math.cos(math.pi * share)) / 2)

    def step(self, epochs_done: float) -> None:
        """A weight without a gradient stays as it is."""
        self.optimiser.param_groups[0]["lr"] = self.rate(epochs_done)
        if not nn.utils.clip_grad_norm_(self.weights, 5, foreach=True).isfinite():
            raise Diverged
        self.optimiser.step()
        self.optimiser.zero_grad()


class Learner:
    """What `fit` trains."""

    feed: Feed
    modules: dict[str, nn.Module]
    """All that a checkpoint holds, beside the optimisers."""
    optimisers: Sequence[Optimizer]

    def step(self, lessons: Sequence[Lesson], epochs_done: float) -> Mapping[str, Tensor]:
        """Learn from one batch of each of the feed's sets. Returns the losses."""
        raise NotImplementedError

    def review(self, history: list[Record]) -> Record:
        """What else to record of the epoch that has just ended, given those before it."""
        return {}

    def stages(self) -> list[Stage]:
        return [self.stage("training", 0, self.feed.options.epochs)]

    def stage(self, name: str, first: int, last: int) -> Stage:
        """The steps from one epoch up to another."""
        middle = (first + last) / 2
        return Stage(
            name,
            lambda: [self.step(one, middle) for one in islice(self.feed.epoch(0), 1)],
            (last - first) * len(self.feed),
        )


def fit(learner: Learner, run: Run, task: str | None, name: str = CHECKPOINT) -> list[Record]:
    """Train from the checkpoint of that name on. Returns each epoch's record. Without a `task`, it is not announced."""
    feed, (history, epoch_so_far) = learner.feed, restore(learner, run, name)
    epochs, saved = feed.options.epochs, time.perf_counter()
    logged = sum("epoch" in entry for entry in run.journal()) if task else epochs
    buffers = [buffer for module in learner.modules.values() for buffer in module.buffers()]
    for entry in history[logged:]:
        run.log(entry)
    for epoch in range(len(history), epochs):
        done, seconds, means = epoch_so_far or (0, 0.0, {})
        started, epoch_so_far = time.perf_counter() - seconds, None
        for number, lessons in enumerate(feed.epoch(epoch, done), done):
            if time.perf_counter() - saved > SAVE_PERIOD:
                so_far = number, time.perf_counter() - started, means
                run.save(name, "checkpoint", _state(learner), {"history": history, "epoch": so_far})
                saved = time.perf_counter()
            if task:
                events.progress(task, epoch + number / len(feed), epochs)
            try:
                with seeding.seeded(feed.options.seed, feed.device, 1, epoch, number):
                    for term, loss in learner.step(lessons, epoch + number / len(feed)).items():
                        means[term] = means.get(term, 0) + float(loss) / len(feed)
                ranks.average(buffers)
                if not math.isfinite(sum(means.values())):
                    raise Diverged
            except Diverged:
                kept = (
                    f" The last good checkpoint is {run.folder / name}."
                    if run.folder and (run.folder / name).exists()
                    else ""
                )
                raise Diverged(
                    f"Training diverged in epoch {epoch + 1}.{kept} Lower lr, in a new run folder."
                ) from None
        with seeding.seeded(feed.options.seed, feed.device, 2, epoch):
            entry = {"epoch": epoch + 1, "losses": means} | learner.review(history)
        history.append(entry | {"seconds": time.perf_counter() - started})
        run.save(name, "checkpoint", _state(learner), {"history": history})
        saved = time.perf_counter()
        if epoch >= logged:
            run.log(history[-1])
        if task:
            events.progress(task, epoch + 1, epochs)
    return history


def _state(learner: Learner) -> dict[str, Tensor]:
    tensors = {
        f"{role}/{name}": value
        for role, module in learner.modules.items()
        for name, value in module.state_dict().items()
    }
    for number, optimiser in enumerate(learner.optimisers):
        for weight, slots in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{weight}/{slot}": tensor for slot, tensor in slots.items()}
    return tensors


def restore(
    learner: Learner, run: Run, name: str = CHECKPOINT
) -> tuple[list[Record], tuple[int, float, Record] | None]:
    """Go back to the checkpoint. Returns the finished epochs, and the steps, seconds and losses of the next so far."""
    if not (stored := ranks.from_first(run.load(name, "checkpoint"))):
        return [], None
    tensors, record = stored
    for role, module in learner.modules.items():
        role = role if any(key.startswith(f"{role}/") for key in tensors) else "model"
        module.load_state_dict({key: tensors[f"{role}/{key}"] for key in module.state_dict()})
    for number, optimiser in enumerate(learner.optimisers):
        state, weights = optimiser.state_dict(), optimiser.param_groups[0]["params"]
        for key in (key for key in tensors if key.startswith(f"{number}/")):
            at, slot, tensor = int(key.split("/")[1]), key.split("/")[2], tensors[key]
            # A fused step takes each slot to lie in memory as its weight does.
            alike = torch.empty_like(weights[at]).copy_(tensor) if tensor.shape == weights[at].shape else tensor
            state["state"].setdefault(at, {})[slot] = alike
        optimiser.load_state_dict(state)
    return record["history"], record.get("epoch")
