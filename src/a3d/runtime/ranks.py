"""Data parallelism under `torchrun`: each rank takes a part of every batch, and the first one keeps the run folder."""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from a3d.core import devices, events

Value = TypeVar("Value")
_together = ContextVar("together", default=False)


def launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def count() -> int:
    return dist.get_world_size() if _together.get() else 1


def own() -> int:
    return dist.get_rank() if _together.get() else 0


def follower() -> bool:
    """Whether another process speaks for this one."""
    return launched() and os.environ["RANK"] != "0"


@contextmanager
def joined(name: str | None) -> Iterator[torch.device]:
    """Work with the other ranks, if there are any. Gives this one's device."""
    device = devices.resolve(name)
    if not launched():
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        apart = device.type == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
        dist.init_process_group("nccl" if apart else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    token = _together.set(True)
    try:
        with events.listening(None) if follower() else nullcontext():
            yield device
    finally:
        _together.reset(token)


def average(tensors: Iterable[Tensor | None]) -> None:
    """Overwrite each with its mean over the ranks, in one exchange."""
    if count() > 1 and (floats := [one.data for one in tensors if one is not None and one.is_floating_point()]):
        dist.all_reduce(flat := torch.cat([one.flatten() for one in floats]))
        parts = flat.div_(count()).split([one.numel() for one in floats])
        torch._foreach_copy_(floats, [part.view(one.shape) for part, one in zip(parts, floats, strict=True)])


def from_first(value: Value) -> Value:
    if count() > 1:
        dist.broadcast_object_list(box := [value])
        return box[0]
    return value
