"""Gradients across the steps of a model that cut or spoil them (BPDA; Athalye, Carlini and Wagner 2018).

Nothing is known about the model beforehand. Its operations are watched as they run: a tensor that has lost its
gradient, but looks like an earlier one that had it, is joined to that one as if by a straight line. This covers
rounding, casts, detach, no_grad, and trips through NumPy, Pillow or a JPEG codec. Values never change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from a3d.attacks.access.soften import Gated

_STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"}
_EXITS = {"numpy", "__array__"}
_HARMLESS = {"__get__", "__len__", "size", "dim", "numel", "detach"}
_MUTATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__set__"}
_LIKENESS = 0.5


def mended(view: Callable[[Tensor], Tensor], images: Tensor, *, bypass: bool = False) -> Tensor:
    """Run `view` with its cuts joined. With `bypass`, all preprocessing is taken for a straight line, cut or not."""
    return Mender(images, bypass=bypass).run(view) if images.requires_grad else view(images)


class Mender(TorchFunctionMode):
    """One watched pass. Afterwards `joins` says how many cuts it found."""

    def __init__(self, images: Tensor, *, bypass: bool = False) -> None:
        super().__init__()
        self.joins = 0
        self._images, self._bypass = images, bypass
        self._tracked = WeakIdKeyDictionary({images: None})
        self._latest = {images.shape: [images]}

    def run(self, view: Callable[[Tensor], Tensor]) -> Tensor:
        with self:
            result = view(self._images)
        return self._join(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _HARMLESS or "out" in kwargs:
            return func(*args, **kwargs)
        if name in _EXITS:
            return func(args[0].detach(), *args[1:], **kwargs)
        in_place = name in _MUTATORS or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        self.joins += name == "_set_grad_enabled" and not args[0]  # What no_grad calls; it is undone below.
        with torch.inference_mode(False), torch.enable_grad():
            args = [argument if in_place and not at else self._join(argument) for at, argument in enumerate(args)]
            inputs = [tensor for argument in args for tensor in _tensors(argument) if tensor in self._tracked]
            if inputs and (name.rstrip("_") in _STEPS or kwargs.get("rounding_mode")):
                return self._step(func, args, kwargs, in_place=bool(in_place))
            result = func(*args, **kwargs)
        for tensor in _tensors(result) if inputs else ():
            self._track(tensor)
        return result

    def _step(self, func: Any, args: list[Any], kwargs: Any, *, in_place: bool) -> Tensor:
        self.joins += 1
        line = args[0] / args[1] if kwargs.get("rounding_mode") else args[0]
        result = func(args[0].detach().clone(), *args[1:], **kwargs).detach() + (line - line.detach())
        return self._track(args[0].copy_(result) if in_place else result)

    def _track(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            self._tracked[tensor] = None
            self._latest[tensor.shape] = [tensor, *self._latest.get(tensor.shape, [])[:1]]
            tensor.grad_fn.register_hook(_without_nans)
        return tensor

    def _join(self, tensor: Any) -> Any:
        if type(tensor) in (list, tuple):
            return type(tensor)(self._join(item) for item in tensor)
        if not isinstance(tensor, Tensor) or tensor.ndim < 2 or not tensor.is_floating_point():
            return tensor
        if self._bypass and tensor.shape == self._images.shape and tensor is not self._images:
            anchors = [self._images]
        elif tensor not in self._tracked or _has_custom_backward(tensor):
            anchors = [anchor for anchor in self._latest.get(tensor.shape, ()) if anchor is not tensor]
        else:
            return tensor
        if not anchors or (slope := _slope(anchors[0].detach(), tensor.detach())) is None:
            return tensor
        self.joins += 1
        line = (anchors[0] - anchors[0].detach()).to(tensor.device)
        return self._track(tensor.detach() + (line * slope).to(tensor.dtype))


def _has_custom_backward(tensor: Tensor) -> bool:
    """Such a backward pass may say anything, unless it is our own."""
    return isinstance(tensor.grad_fn, BackwardCFunction) and tensor.grad_fn.name() != f"{Gated.__name__}Backward"


def _slope(before: Tensor, after: Tensor) -> Tensor | None:
    """Each row's least-squares slope of `after` on `before`, or None if the two are not alike."""
    axes = tuple(range(1, after.ndim))
    before, after = before.to(after.device).float(), after.float()
    before, after = before - before.mean(axes, keepdim=True), after - after.mean(axes, keepdim=True)
    shared, variance = (before * after).sum(axes, keepdim=True), before.square().sum(axes, keepdim=True)
    if not shared.sum().abs() > _LIKENESS * (variance.sum() * after.square().sum()).sqrt():
        return None
    return torch.where(shared != 0, shared / variance, 1)


def _tensors(value: Any) -> list[Tensor]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Tensor)]


def _without_nans(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients)
