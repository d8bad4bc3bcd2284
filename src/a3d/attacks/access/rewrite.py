"""Private copies of a module that make each pass cheaper. The caller checks them against the original."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from a3d.core.borrow import home
from a3d.core.classifier import scores_of

_DILATED = (2, 2)
"""It does nothing to a 1x1 kernel. But on one thread, PyTorch gives oneDNN only such a kernel that is dilated."""


def is_norm(layer: nn.Module) -> bool:
    """timm's batch norm ends in its activation, `act`."""
    return isinstance(layer, nn.BatchNorm2d) and type(layer).__name__ in ("BatchNorm2d", "BatchNormAct2d")


class Affine(nn.Module):
    """What batch norm is in eval mode, with a far cheaper backward pass."""

    scale: Tensor
    shift: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        scale, shift = _line(norm)
        self.register_buffer("scale", scale.view(-1, 1, 1))
        self.register_buffer("shift", shift.view(-1, 1, 1))
        self.act = getattr(norm, "act", None)

    def forward(self, features: Tensor) -> Tensor:
        features = torch.addcmul(self.shift, features, self.scale)
        return features if self.act is None else self.act(features)


class Absorbed(nn.Module):
    """Where a batch norm was, which the convolution of this name now holds."""

    def __init__(self, norm: nn.BatchNorm2d, conv: str) -> None:
        super().__init__()
        self.conv, self.act = conv, getattr(norm, "act", None)

    def forward(self, features: Tensor) -> Tensor:
        return features if self.act is None else self.act(features)


class Pointwise(nn.Module):
    """A linear layer as a 1x1 convolution. On a CPU that goes to oneDNN, which can be twice as fast as the BLAS."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, features: Tensor) -> Tensor:
        if features[..., 0].numel() < 128:  # Too few rows to pay for repacking the weights.
            return F.linear(features, self.weight, self.bias)
        column = features.reshape(1, -1, 1, features.shape[-1]).permute(0, 3, 1, 2)
        result = F.conv2d(column, self.weight[..., None, None], self.bias, dilation=_DILATED)
        return result.permute(0, 2, 3, 1).reshape(*features.shape[:-1], -1)


def folded(model: nn.Module, image: Tensor) -> nn.Module:
    """A frozen copy with batch norms folded into the convolutions before them. This costs one pass over `image`."""
    model = copy.deepcopy(model)
    sources = _sole_sources(model.requires_grad_(), image)
    names = {module: name for name, module in model.named_modules()}

    def fold(norm: nn.BatchNorm2d) -> nn.Module:
        if norm.running_var is None:
            return norm
        if not (conv := sources.get(norm)):
            return Affine(norm)
        conv.weight, conv.bias = (nn.Parameter(tensor, requires_grad=False) for tensor in _merged(conv, norm))
        return Absorbed(norm, names[conv])

    _replace(model.requires_grad_(False), is_norm, fold)
    return model


def refold(copied: nn.Module, model: nn.Module) -> None:
    """Bring a `folded` copy up to date with a model that has learnt since."""
    originals, state = dict(model.named_modules()), model.state_dict()
    with torch.no_grad():
        for name, module in copied.named_modules():
            norm: Any = originals.get(name)
            if isinstance(module, Absorbed):
                state[f"{module.conv}.weight"], state[f"{module.conv}.bias"] = _merged(originals[module.conv], norm)
            elif isinstance(module, Affine):
                state[f"{name}.scale"], state[f"{name}.shift"] = (part.view(-1, 1, 1) for part in _line(norm))
        for name, tensor in copied.state_dict().items():
            tensor.copy_(state[name])


def _line(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Each channel's scale and shift."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight.detach() if norm.affine else 1)
    return scale, (0 if norm.bias is None else norm.bias.detach()) - norm.running_mean * scale


def _merged(conv: Any, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    scale, shift = _line(norm)
    return conv.weight * scale.view(-1, 1, 1, 1), shift + (0 if conv.bias is None else conv.bias * scale)


def _replace(model: nn.Module, wanted: Callable[[nn.Module], bool], substitute: Callable[[Any], nn.Module]) -> None:
    """Swap every such layer that has no hook which would be lost."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if wanted(layer) and not layer._forward_hooks and not layer._forward_pre_hooks:
                setattr(parent, name, substitute(layer))


def cast(model: nn.Module, dtype: torch.dtype, layout: torch.memory_format) -> Callable[[Tensor], Tensor]:
    """A view of a copy of `model` in another precision and memory layout."""
    model = copy.deepcopy(model).to(dtype=dtype, memory_format=layout)  # type: ignore[call-overload]
    if dtype == torch.float32 and home(model).type == "cpu":
        _replace(model, lambda layer: type(layer) is nn.Linear, Pointwise)
        for layer in model.modules():
            if type(layer) is nn.Conv2d and layer.kernel_size == (1, 1):
                layer.dilation = _DILATED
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
            if type(module) is nn.Conv2d or is_norm(module):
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
