"""Rows: tensors, or nested named tuples of them, with one image per index of axis 0.

All state of a running attack is rows, so that dropping finished images is one `take` in the loop and no algorithm
holds masking code.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Rows = TypeVar("Rows")


def apply(function: Callable[..., Tensor], rows: Rows, *others: Rows) -> Rows:
    """Call `function` on the matching tensors of equally built rows. Anything else is kept as it is in `rows`."""
    if isinstance(rows, Tensor):
        return function(rows, *others)  # type: ignore[return-value]
    if isinstance(rows, tuple):
        parts = [apply(function, *fields) for fields in zip(rows, *others, strict=True)]
        return getattr(type(rows), "_make", tuple)(parts)  # type: ignore[return-value]
    return rows


def leaves(rows: Any) -> list[Tensor]:
    """The tensors, in the order in which `apply` visits them."""
    if isinstance(rows, tuple):
        return [leaf for field in rows for leaf in leaves(field)]
    return [rows] if isinstance(rows, Tensor) else []


def take(rows: Rows, index: Tensor | slice) -> Rows:
    """The rows at some positions, or where a mask holds."""
    if isinstance(index, slice):
        return apply(lambda tensor: tensor[index], rows)
    positions = index.nonzero()[:, 0] if index.dtype == torch.bool else index
    return apply(lambda tensor: tensor.index_select(0, positions), rows)


def put(rows: Rows, positions: Tensor, values: Rows) -> None:
    """Overwrite the rows at distinct `positions`, in place."""
    apply(lambda tensor, value: tensor.index_copy_(0, positions, value), rows, values)


def where(mask: Tensor, chosen: Rows, other: Rows) -> Rows:
    """Each row from `chosen` where `mask` holds, else from `other`."""
    return apply(lambda a, b: torch.where(mask.view(-1, *[1] * (a.ndim - 1)), a, b), chosen, other)


def concat(parts: Sequence[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else apply(lambda *tensors: torch.cat(tensors), *parts)


def collected(parts: Iterable[Rows], count: int) -> Rows:
    """`concat` of `count` rows in all, copied as they come. Kept, the parts would double the memory and fragment it."""
    whole: Any = None
    done = 0
    for part in parts:
        if (size := len(leaves(part)[0])) == count:
            return part
        if not done:
            whole = apply(lambda tensor: tensor.new_empty(count, *tensor.shape[1:]), part)
        apply(Tensor.copy_, take(whole, slice(done, done := done + size)), part)
        del part
    return whole


def fitting(shape: Sequence[int]) -> int:
    """How many rows of this shape to handle at a time, where all may not fit in memory."""
    return max(1, 2**22 // max(1, math.prod(shape)))


def wide(values: Tensor) -> Tensor:
    """One value per row, shaped to broadcast over NCHW images."""
    return values.view(-1, 1, 1, 1)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each pair of images."""
    return (a * b).sum((1, 2, 3))
