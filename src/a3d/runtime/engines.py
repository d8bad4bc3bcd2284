"""The two ways to run a call in another process: loky on this machine, and Ray on a cluster."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any, Protocol

import torch

from a3d.core.errors import InputError, blaming, library


class Engine(Protocol):
    count: int
    threads: int
    """Each worker's share of the cores."""

    def submit(self, slot: int, function: Callable[..., Any], *arguments: Any) -> Future: ...

    def lost(self, slot: int, error: BaseException) -> bool:
        """Whether the error is a worker's death. The slot can then be used again."""

    def close(self) -> None: ...


class Processes:
    """They start at once, and import torch while the caller prepares. They do not run the caller's script."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self.threads, self.gpus = count, max(1, torch.get_num_threads() // count), list[str]()
        if device.type == "cuda":
            visible, found = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
            self.gpus = visible.split(",")[:found] if visible else list(map(str, range(found)))
        self.slots = [self._started(slot) for slot in range(count)]

    def _started(self, slot: int) -> Any:
        gpu = {"CUDA_VISIBLE_DEVICES": self.gpus[slot % len(self.gpus)]} if self.gpus else {}
        executor = library("loky").ProcessPoolExecutor(
            1, initializer=_settle, initargs=[os.getpid()], env=gpu | {"OMP_WAIT_POLICY": "PASSIVE"}
        )
        executor.submit(int)
        return executor

    def submit(self, slot: int, function: Callable[..., Any], *arguments: Any) -> Future:
        try:
            return self.slots[slot].submit(function, *arguments)
        except BrokenExecutor as error:  # It died while it was idle.
            (future := Future[Any]()).set_exception(error)
            return future

    def lost(self, slot: int, error: BaseException) -> bool:
        if dead := isinstance(error, BrokenExecutor):
            self.slots[slot].shutdown(kill_workers=True)
            self.slots[slot] = self._started(slot)
        return dead

    def close(self) -> None:
        for executor in self.slots:
            executor.shutdown(kill_workers=True)


def _settle(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        while library("psutil").Process().ppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    library("loky.process_executor")._USE_PSUTIL = False  # It would take a model's memory for a leak, and restart.
    threading.Thread(target=watch, daemon=True).start()


class Cluster:
    """Each call is a Ray task, which takes one GPU or a share of the cores."""

    def __init__(self, address: str, count: int, device: torch.device) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        self.count, self.gpus = count, int(device.type == "cuda")
        with blaming(
            f"Cannot reach Ray at {address}", "Start it with `ray start --head`, and give its address and token."
        ):
            host, colon, port = address.rpartition("//")[2].rpartition(":")
            if colon:  # Ray itself would try for many minutes.
                socket.create_connection((host.strip("[]"), int(port)), 10).close()
            elif address != "auto":
                raise ValueError("write auto or HOST:PORT")
            self.ray = library("ray")
            self.joined = not self.ray.is_initialized()
            if self.joined:
                self.ray.init(address, logging_level="error", log_to_driver=False)
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        if not (cores := [int(node["CPU"]) for node in nodes if node.get("CPU") and node.get("GPU", 0) >= self.gpus]):
            self.close()
            raise InputError(f"The cluster at {address} has no node for {device.type}. Add one, or set device.")
        self.threads = max(1, min(*cores, sum(cores) // count))

    def submit(self, slot: int, function: Callable[..., Any], *arguments: Any) -> Future:
        task = self.ray.remote(num_cpus=self.threads, num_gpus=self.gpus, max_retries=0, max_calls=0)(function)
        return task.remote(*arguments).future()

    def lost(self, slot: int, error: BaseException) -> bool:
        errors = self.ray.exceptions
        return isinstance(error, errors.RayError) and not isinstance(error, errors.RayTaskError)

    def close(self) -> None:
        if self.joined:
            self.ray.shutdown()
