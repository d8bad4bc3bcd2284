"""Gradients that see past a ReLU's corner.

A unit that is off passes no gradient, however little it would take to switch it on, and adversarial training on
MNIST-like data learns to hide behind that. Here the values stay exact, while the backward pass treats each ReLU as
a softplus. Narrowing the softplus over an attack's steps leads it from the coarse shape of the loss to the fine.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_IN_PLACE = (torch.relu_, Tensor.relu_, torch.ops.aten.relu_.default)
_RELUS = (F.relu, torch.relu, Tensor.relu, torch.ops.aten.relu.default, F.relu6, F.leaky_relu, F.hardtanh, *_IN_PLACE)


def softened(view: Callable[[Tensor], Tensor], width: float, images: Tensor) -> Tensor:
    """Run `view` with corners as wide as `width` times the root mean square of each layer's input."""
    with _Softener(width):
        return view(images)


class _Softener(TorchFunctionMode):
    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _RELUS or not args or not args[0].requires_grad or args[0].ndim < 2:
            return func(*args, **kwargs)
        tracked, value = args[0], args[0].detach()
        size = torch.linalg.vector_norm(value, dim=tuple(range(1, value.ndim)), keepdim=True)
        sharpness = value.shape[1:].numel() ** 0.5 / self.width / size.add_(1e-10)
        if func in (F.hardtanh, F.relu6):
            low, high = (0.0, 6.0) if func is F.relu6 else (kwargs["min_val"], kwargs["max_val"])
            gate = ((value - low) * sharpness).sigmoid_() - ((value - high) * sharpness).sigmoid_()
        else:
            gate = (value * sharpness).sigmoid_()
        if leak := kwargs.get("negative_slope"):
            gate = gate * (1 - leak) + leak
        in_place = func in _IN_PLACE or kwargs.get("inplace")
        result = Gated.apply(tracked, gate, lambda: func(value.clone() if in_place else value, *args[1:], **kwargs))
        return tracked.copy_(result) if in_place else result


class Gated(torch.autograd.Function):
    """A given value, with `gate` as its derivative."""

    @staticmethod
    def forward(context: Any, tracked: Tensor, gate: Tensor, value: Callable[[], Tensor]) -> Tensor:
        context.save_for_backward(gate)
        return value()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None
