"""A pass and its gradients as one captured CUDA graph. A supernet's thousands of small kernels then cost one launch."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

Work = Callable[..., Sequence[Tensor]]


class Replays:
    """The work must never wait for the device, and may read only its arguments and tensors that never move."""

    def __init__(self) -> None:
        self.captured: dict[Hashable, Work] = {}
        self.pool: Any = None

    def __call__(self, name: str, work: Work, *tensors: Tensor) -> Sequence[Tensor]:
        """`work(*tensors)`, which `name` tells from other work. The next call overwrites the results."""
        if not tensors[0].is_cuda:
            return work(*tensors)
        with torch.cuda.device(tensors[0].device):
            if (key := (name, *(tensor.shape for tensor in tensors))) not in self.captured:
                self.captured[key] = work
                with suppress(RuntimeError):  # What cannot be captured runs as it is.
                    self.captured[key] = self._captured(work, [tensor.clone() for tensor in tensors])
            return self.captured[key](*tensors)

    def _captured(self, work: Work, inputs: list[Tensor]) -> Work:
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        self.pool = self.pool or torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # This one is left even if the capture fails.
            expected = _flat(work(*inputs))
            with torch.cuda.graph(graph, self.pool, stream):
                outputs = work(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

        def replay(*tensors: Tensor) -> Sequence[Tensor]:
            torch._foreach_copy_(inputs, list(tensors))
            graph.replay()
            return outputs

        graph.replay()
        alike = all((a - b).norm() <= 0.05 * b.norm() for a, b in zip(_flat(outputs), expected, strict=True))
        return replay if alike else work


def _flat(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The first and the rest, apart: a loss would drown its gradients."""
    return [torch.cat([tensor.flatten().float() for tensor in part]) for part in (tensors[:1], tensors[1:]) if part]
