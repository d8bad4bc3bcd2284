"""One `map` for this process, for local ones and for a Ray cluster. The caller stores the results."""

import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.metadata import packages_distributions
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch

from a3d.core import devices, events
from a3d.core.errors import InputError, blaming
from a3d.core.options import Options
from a3d.runtime.engines import Cluster, Engine, Processes
from a3d.runtime.folder import Run

Item = TypeVar("Item")
Result = TypeVar("Result")
Mapper = Callable[[Iterable[Item]], Iterator[tuple[int, Result]]]
"""Gives each item's position and result, as they get done."""
ATTEMPTS, HELD = 3, 8
_hired: ContextVar["Workers | None"] = ContextVar("hired", default=None)
_functions: dict[str, Callable[[Any], Any]] = {}
"""In a worker: the last few that it was sent."""


class _Job(NamedTuple):
    position: int
    item: bytes
    losses: int = 0
    sent: bool = False
    """Whether the function goes with it."""


class Workers:
    def __init__(self, engine: Engine | None = None) -> None:
        self.engine, self.count = engine, engine.count if engine else 1

    def run(self, run: Run) -> Run:
        """Where a job may keep its unfinished work: nowhere, on a cluster."""
        return Run(None) if isinstance(self.engine, Cluster) else run

    def mapper(self, function: Callable[[Item], Result], *, trains: bool = False) -> Mapper[Item, Result]:
        """Training's sums depend on the number of threads, so a worker that `trains` takes as many as this process."""
        if not (engine := self.engine):
            return lambda items: enumerate(map(function, items))
        name = uuid.uuid4().hex
        packed = _packed(function)
        threads = torch.get_num_threads() if trains else engine.threads

        def mapped(items: Iterable[Item]) -> Iterator[tuple[int, Result]]:
            jobs = (_Job(position, _packed(item)) for position, item in enumerate(items))
            running = dict[Future, tuple[int, _Job]]()

            def start(slot: int, job: _Job | None) -> None:
                if job:
                    future = engine.submit(slot, _serve, name, packed if job.sent else None, job.item, threads)
                    running[future] = slot, job

            for slot in range(self.count):
                start(slot, next(jobs, None))
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    slot, job = running.pop(future)
                    if (error := future.exception()) and engine.lost(slot, error):
                        if job.losses + 1 == ATTEMPTS:
                            raise InputError(
                                f"{ATTEMPTS} workers died on one job, maybe for lack of memory. Use fewer."
                            )
                        events.note("A worker was lost. Its work is done again.")
                        start(slot, job._replace(losses=job.losses + 1))
                    elif (reply := future.result()) is None:
                        start(slot, job._replace(sent=True))
                    elif isinstance(reply, InputError):
                        raise reply
                    else:
                        yield job.position, pickle.loads(reply)
                        start(slot, next(jobs, None))

        return mapped


def _serve(name: str, function: bytes | None, item: bytes, threads: int) -> bytes | InputError | None:
    """None asks for the function."""
    torch.set_num_threads(threads)
    try:
        if name not in _functions:
            if function is None:
                return None
            with blaming("A worker cannot rebuild the model", "Install the same packages and files where it runs."):
                _functions[name] = pickle.loads(function)
            for old in list(_functions)[:-HELD]:
                del _functions[old]
        with devices.keeping_memory():
            return cloudpickle.dumps(_functions[name](pickle.loads(item)))
    except InputError as error:
        return error


def _packed(value: Any) -> bytes:
    """Code that is not installed travels with it, since a worker may have no way to import that."""
    known = cloudpickle.list_registry_pickle_by_value() | _installed()
    own = [
        module
        for name, module in list(sys.modules.items())
        if "." not in name and name not in known and type(module) is ModuleType and module.__name__ == name
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        with blaming("The model cannot be sent to a worker", "Give one that can be pickled, or leave out workers."):
            return cloudpickle.dumps(value)
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


@cache
def _installed() -> set[str]:
    return {"a3d", "__main__", *sys.stdlib_module_names, *packages_distributions()}


@contextmanager
def hire(options: Options, device: torch.device) -> Iterator[Workers]:
    """The workers that the options ask for. A verb inside another shares that one's."""
    if options.workers == 1 and not options.address:
        yield Workers()
    elif outer := _hired.get():
        yield outer
    else:
        if device.index:
            raise InputError(f"Workers cannot start from {device}. Choose their GPUs with CUDA_VISIBLE_DEVICES.")
        engine = (
            Cluster(options.address, options.workers, device) if options.address else Processes(options.workers, device)
        )
        token = _hired.set(workers := Workers(engine))
        try:
            yield workers
        finally:
            _hired.reset(token)
            engine.close()
