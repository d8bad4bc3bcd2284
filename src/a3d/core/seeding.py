"""Randomness that belongs to an image, not to the process.

A key is one int64 per row, derived from (seed, image id). Draws are a hash of the key (SplitMix64; Steele, Lea and
Flood 2014), so they are the same at any batch size, in any order and on any device.
"""

import math
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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


def uniform(key: Tensor, shape: Sequence[int]) -> Tensor:
    """Draws in the open interval (0, 1), of shape (len(key), *shape)."""
    size = math.prod(shape)
    counters = torch.arange(1, (size + 1) // 2 + 1, device=key.device) * _GOLDEN
    draws = torch.empty(len(key), size, dtype=torch.float32, device=key.device)
    count = max(1, _CACHED // size if key.is_cpu else len(key))
    for first in range(0, len(key), count):
        halves = _scramble(key[first : first + count, None] + counters).view(torch.int32)[:, :size]
        draws[first : first + count] = halves.bitwise_and_(0x7FFFFF)
    return draws.add_(0.5).mul_(2**-23).view(len(key), *shape)


def normal(key: Tensor, shape: Sequence[int]) -> Tensor:
    return uniform(key, shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def signs(key: Tensor, shape: Sequence[int]) -> Tensor:
    return uniform(key, shape).sub_(0.5).sign_()


def permutation(size: int, seed: int) -> Tensor:
    return keys(seed, torch.arange(size)).argsort()


def _scramble(bits: Tensor) -> Tensor:
    """Works in place. torch has no unsigned shift: the masks clear the copies of the sign bit."""
    bits.bitwise_xor_((bits >> 30).bitwise_and_(2**34 - 1)).mul_(_FIRST)
    bits.bitwise_xor_((bits >> 27).bitwise_and_(2**37 - 1)).mul_(_SECOND)
    return bits.bitwise_xor_((bits >> 31).bitwise_and_(2**33 - 1))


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
