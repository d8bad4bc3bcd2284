"""All that differs between CPU, CUDA and MPS."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from a3d.core import rows
from a3d.core.errors import blaming
from a3d.core.rows import Rows

Item = TypeVar("Item")
Result = TypeVar("Result")

_GLIBC, _keeping = platform.libc_ver()[0] == "glibc", ContextVar("keeping", default=False)
HEAVY = 100_000
"""Values per image from which a model gains by channels-last and by bfloat16."""


def resolve(name: str | torch.device | None) -> torch.device:
    """The named device, or the best one here."""
    with blaming(f"The device {name!r} cannot be used", "Choose cpu, or a device that this PyTorch supports."):
        best = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        trial = torch.ones(1, device=name.lower() if isinstance(name, str) else name or best)
        trial.item()
        return trial.device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def batch_size(device: torch.device, activations: int) -> int:
    """Images per pass, for a model that computes so many values per image.

    A CPU is fastest while a batch stays near its cache; an accelerator wants all that fits.
    """
    if device.type == "cuda":
        return max(8, min(4096, torch.cuda.get_device_properties(device).total_memory // (128 * activations)))
    scale = 1 if device.type == "cpu" else 4
    return max(8, scale * min(192, 6 * 2**20 // activations))


def shard_size(device: torch.device, pixels: int, activations: int) -> int:
    """Images that are attacked together. An attack holds some tens of copies of them."""
    return max(1, min(32 * batch_size(device, activations), (2**24 if device.type == "cuda" else 3 * 2**19) // pixels))


def cached(images: Tensor) -> int:
    """How many of these images simple arithmetic should take at a time: on a CPU, what stays in the cores' caches."""
    return max(1, 2**19 * torch.get_num_threads() // images[0].numel()) if images.is_cpu else len(images)


def threaded(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map` on as many threads as torch uses, for libraries that release the interpreter while they work."""
    if min(torch.get_num_threads(), len(items)) < 2:
        return list(map(function, items))
    return list(_pool(os.getpid(), torch.get_num_threads()).map(function, items))


@cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked process needs its own."""
    return ThreadPoolExecutor(threads)


@contextmanager
def keeping_memory() -> Iterator[None]:
    """Have glibc keep what is freed for the next step. To get it from the system again can double a step's time."""
    if not _GLIBC or _keeping.get():
        yield
        return
    libc, trim_threshold, map_threshold = ctypes.CDLL(None), -1, -3
    token = _keeping.set(True)
    libc.mallopt(map_threshold, 2**25)
    libc.mallopt(trim_threshold, 2**31 - 1)
    try:
        yield
    finally:
        _keeping.reset(token)
        libc.mallopt(trim_threshold, 2**26)  # These two values are where glibc's own adjustment ends.


def search_memory(device: torch.device) -> int:
    """The bytes that the optimisers of the images under attack may hold together."""
    return torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else 2**31


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, with which CUDA otherwise runs float32 convolutions."""
    backends = [torch.backends.cuda.matmul, torch.backends.cudnn.conv] if device.type == "cuda" else []  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@dataclass
class Batcher:
    """Runs a function over rows in even batches, and halves them for good when memory runs out."""

    size: int
    automatic: bool = False
    """Whether the size is ours to choose."""

    def for_half_precision(self) -> "Batcher":
        return Batcher(2 * self.size) if self.automatic and self.size > 1 else self

    def map(self, function: Callable[[slice], Rows], count: int) -> Rows:
        return rows.collected(self._parts(function, count), count)

    def _parts(self, function: Callable[[slice], Rows], count: int) -> Iterator[Rows]:
        done = 0
        while done < count:
            batches = -(-(count - done) // self.size)
            size = -(-(count - done) // batches)
            try:
                yield function(slice(done, done + size))
                done += size
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not out_of_memory(error):
                    raise
                self.size = size // 2


def out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it; the CPU's and MPS's allocators say it in words."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)
