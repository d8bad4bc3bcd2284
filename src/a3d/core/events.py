"""Progress. The library only announces it; whoever calls `listening` decides how to show it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, float, float], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def progress(task: str, done: float, total: float) -> None:
    if listener := _listener.get():
        listener(task, done, total)


def note(text: str) -> None:
    """A listener gets it as a task whose total is zero."""
    progress(text, 0, 0)


def heard() -> bool:
    return _listener.get() is not None


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Call `listener(task, done, total)` as work advances; None silences an inner job."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
