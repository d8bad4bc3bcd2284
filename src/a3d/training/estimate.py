"""What a run will cost, from a dry run of each of its stages."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch

from a3d.core import events, seeding
from a3d.core.errors import Diverged
from a3d.core.fit_options import FitOptions
from a3d.runtime import ranks
from a3d.runtime.folder import Run


class Stage(NamedTuple):
    name: str
    once: Callable[[], Any]
    times: float


@dataclass(frozen=True)
class Estimate:
    stages: dict[str, float]
    """Their seconds."""
    memory: int
    """The most bytes in use: on a CUDA device, or else by the whole process. Zero if it is unknown."""

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {timedelta(seconds=round(seconds))}" for name, seconds in self.stages.items())
        memory = f" Memory: {self.memory / 1e9:.1f} GB." if self.memory else ""
        return f"Estimated time: {timedelta(seconds=round(self.seconds))} ({parts}).{memory}"


def estimated(stages: Callable[[], Iterable[Stage]], options: FitOptions, device: torch.device) -> Estimate:
    """`stages` builds networks of its own, so that the real run is as it would have been."""
    seconds, peak, over = {}, 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not over.wait(0.01):
            peak = max(peak, psutil.Process().memory_info().rss)

    def timed(stage: Stage) -> float:
        started = time.perf_counter()
        stage.once()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - started

    threading.Thread(target=watch, daemon=True).start()
    try:
        with seeding.seeded(options.seed, device), suppress(Diverged):
            for stage in stages():
                if stage.times:
                    seconds[stage.name] = stage.times * min(timed(stage), timed(stage))  # The first pays for starting.
    finally:
        over.set()
    return Estimate(seconds, torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak)


def announce(stages: Callable[[], Iterable[Stage]], options: FitOptions, device: torch.device, run: Run) -> None:
    """Tell whoever listens, unless the run has finished before."""
    if events.heard() and ranks.count() == 1 and not (run.folder and (run.folder / "result.json").exists()):
        events.note(str(estimated(stages, options, device)))
