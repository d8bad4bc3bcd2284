"""Private copies of a module that make each pass cheaper. The caller checks them against the original."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from a3d.core.classifier import scores_of


class Affine(nn.Module):
    """What batch norm is in eval mode, with a far cheaper backward pass."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight.detach() if norm.affine else 1)
        shift = (0 if norm.bias is None else norm.bias.detach()) - norm.running_mean * scale
        self.register_buffer("scale", scale.view(-1, 1, 1))
        self.register_buffer("shift", shift.view(-1, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift, features, self.scale)


def folded(model: nn.Module, image: Tensor) -> nn.Module:
    """A frozen copy with batch norms folded into the convolutions before them. This costs one pass over `image`."""
    model = copy.deepcopy(model)
    sources = _sole_sources(model.requires_grad_(), image)
    for parent in list(model.requires_grad_(False).modules()):
        for name, norm in parent.named_children():
            if type(norm) is nn.BatchNorm2d and norm.running_var is not None and not norm._forward_hooks:
                affine = Affine(norm)
                if conv := sources.get(norm):
                    bias = 0 if conv.bias is None else conv.bias * affine.scale.flatten()
                    conv.weight = nn.Parameter(conv.weight * affine.scale[..., None], requires_grad=False)
                    conv.bias = nn.Parameter(bias + affine.shift.flatten(), requires_grad=False)
                setattr(parent, name, nn.Identity() if conv else affine)
    return model


def cast(model: nn.Module, dtype: torch.dtype, layout: torch.memory_format) -> Callable[[Tensor], Tensor]:
    """A view of a copy of `model` in another precision and memory layout."""
    model = copy.deepcopy(model).to(dtype=dtype, memory_format=layout)  # type: ignore[call-overload]
    return lambda images: scores_of(model(images.to(dtype, copy=True, memory_format=layout)))


def _sole_sources(model: nn.Module, image: Tensor) -> dict[nn.Module, nn.Conv2d]:
    """Each batch norm whose input is the output of a convolution that nothing else reads.

    The autograd graph of a real pass shows this for any model, with no need for it to be traceable.
    """
    makers: dict[Any, nn.Conv2d] = {}
    inputs: dict[nn.Module, Any] = {}
    calls: Counter[nn.Module] = Counter()

    def note(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            makers[output.grad_fn] = module
        else:
            inputs[module] = arguments[0].grad_fn

    with ExitStack() as hooks, torch.enable_grad():
        for module in model.modules():
            if type(module) in (nn.Conv2d, nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_hook(note))
        pending: list[Any] = [scores_of(model(image.clone())).grad_fn]
    readers: Counter[Any] = Counter()
    while pending:
        for node, _ in getattr(pending.pop(), "next_functions", ()):
            readers[node] += 1
            if readers[node] == 1:
                pending.append(node)
    pairs = {norm: makers[node] for norm, node in inputs.items() if node in makers and readers[node] == 1}
    return {norm: conv for norm, conv in pairs.items() if calls[norm] == calls[conv] == 1}
