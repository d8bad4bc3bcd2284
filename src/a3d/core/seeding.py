"""Randomness that belongs to an image, not to the process.

A key is one int64 per row, derived from (seed, image id). Draws are a hash of the key (SplitMix64; Steele, Lea and
Flood 2014), so they are the same at any batch size, in any order and on any device.
"""

import math
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_GOLDEN, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_CACHED = 2**17
"""Draws that a CPU can work on inside its cache."""


def keys(seed: int, ids: Tensor) -> Tensor:
    return fold(fold(torch.zeros_like(ids), seed), ids)


def fold(key: Tensor, salt: int | Tensor) -> Tensor:
    """An independent key for each value of `salt`."""
    return _scramble((key ^ salt) * _GOLDEN + _FIRST)


def uniform(key: Tensor, shape: Sequence[int], out: Tensor | None = None) -> Tensor:
    """Draws in the open interval (0, 1), of shape (len(key), *shape). They overwrite `out`, if it is given."""
    size = math.prod(shape)
    draws = key.new_empty(len(key), size, dtype=torch.float32) if out is None else out.view(len(key), size)
    count = max(1, _CACHED // size if key.is_cpu else len(key))
    for first in range(0, len(key), count):
        halves = _scramble(key[first : first + count, None] + _counters(size, key.device)).view(torch.int32)[:, :size]
        draws[first : first + count] = halves.bitwise_and_(0x7FFFFF)
    return draws.add_(0.5).mul_(2**-23).view(len(key), *shape)


def normal(key: Tensor, shape: Sequence[int], out: Tensor | None = None) -> Tensor:
    return uniform(key, shape, out).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def signs(key: Tensor, shape: Sequence[int]) -> Tensor:
    return uniform(key, shape).sub_(0.5).sign_()


def coins(key: Tensor, size: int) -> Tensor:
    """Fair draws of 0 or 1, at a quarter of the cost of `uniform`."""
    return _scramble(key[:, None] + _counters(size // 4 + 1, key.device)).view(torch.uint8)[:, :size] & 1


def permutation(size: int, seed: int) -> Tensor:
    return keys(seed, torch.arange(size)).argsort()


def _scramble(bits: Tensor) -> Tensor:
    """Works in place, through NumPy where its smaller cost per call decides."""
    work: Any = bits.numpy() if bits.is_cpu and bits.numel() < 2**13 else bits
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, None)):
        shifted = work >> shift
        shifted &= 2 ** (64 - shift) - 1  # The shift is signed: this clears the copies of the sign bit.
        work ^= shifted
        if factor:
            work *= factor
    return bits


@lru_cache(16)
def _counters(size: int, device: torch.device) -> Tensor:
    return torch.arange(1, (size + 1) // 2 + 1, device=device) * _GOLDEN


def state(device: torch.device) -> bytes:
    """Changes whenever anything draws from a global generator."""
    accelerator = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    torches = [tensor.numpy() for tensor in (torch.get_rng_state(), *accelerator)]
    return pickle.dumps((random.getstate(), np.random.get_state(), torches))


@contextmanager
def numpy_global(generator: np.random.BitGenerator) -> Iterator[None]:
    """Let NumPy's global functions draw from `generator`."""
    before = np.random.mtrand.get_bit_generator()
    np.random.mtrand.set_bit_generator(generator)
    try:
        yield
    finally:
        np.random.mtrand.set_bit_generator(before)


@contextmanager
def seeded(seed: int, device: torch.device, *salts: int) -> Iterator[None]:
    """Seed the global generators, which models draw from, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    seed = int(np.random.SeedSequence([seed, *salts]).generate_state(1)[0])
    accelerated = device.type != "cpu"
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if accelerated:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
