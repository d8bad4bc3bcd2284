"""Progress on standard error: bars in a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, Task

from a3d.core import events

LOG_PERIOD = 15.0


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the progress of the verbs that are called inside, with the time that is left."""
    console, tasks, logged = Console(stderr=True), dict[str, Task](), time.monotonic()
    bars = Progress(console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=600)

    def update(name: str, done: float, total: float) -> None:
        nonlocal logged
        if not total:
            return console.print(name, markup=False, highlight=False, soft_wrap=True)
        if name in tasks and (done < (task := tasks[name]).completed or total != task.total):  # It begins anew.
            bars.remove_task(tasks.pop(name).id)
        if name not in tasks:
            bars.add_task(name, total=total, completed=done)  # type: ignore[arg-type]
            tasks[name] = bars.tasks[-1]
        bars.update(tasks[name].id, completed=done)
        left = tasks[name].time_remaining
        if bars.disable and left and done >= total / 100 and time.monotonic() - logged > LOG_PERIOD:
            console.print(f"{name}: {done / total:.0%}, about {timedelta(seconds=left)} left")
            logged = time.monotonic()

    with bars, events.listening(update):
        yield
