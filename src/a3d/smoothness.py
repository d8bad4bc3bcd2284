"""Squared Frobenius norms of a classifier's input Jacobian and of its loss's Hessian (Sun et al., Eq. 10 and 11).

Each is one value per image, in the units of the images. They can be differentiated, unless gradients are off.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from a3d.core import seeding
from a3d.core.rows import dot

Network = Callable[[Tensor], Tensor]
PASSES = 16
"""The backward passes that a Jacobian gets by default. With no more classes than this, it is exact."""
RIVALS = 10


def jacobian(model: Network, images: Tensor, draws: int = PASSES, key: Tensor | None = None) -> Tensor:
    """Of the scores. Exact if there are no more classes than `draws`, and else an unbiased estimate."""
    with _tracing(images) as (leaf, graph):
        scores = model(leaf)
        if scores.shape[1] <= draws:
            directions = torch.eye(scores.shape[1]).to(scores).expand(len(scores), -1, -1)
        else:
            directions = seeding.signs(_keys(key, images), (draws, scores.shape[1])).to(scores) / draws**0.5
        slopes = (_slope(scores, leaf, direction, graph) for direction in directions.unbind(1))
        return torch.stack([dot(slope, slope) for slope in slopes]).sum(0)


def hessian(model: Network, images: Tensor, labels: Tensor, draws: int = 8, key: Tensor | None = None) -> Tensor:
    """Of the cross-entropy. Exact for a piecewise linear model with up to ten classes, and else an unbiased estimate.

    The softmax's own curvature is computed outright for the likeliest classes. Random products with the whole Hessian
    estimate only what that leaves out.
    """
    with _tracing(images) as (leaf, graph):
        with _SpelledOut():
            scores, key = model(leaf), _keys(key, images)
        chances = scores.cpu().double().softmax(1)  # In single precision, a sure image's curvature is lost.
        rivals = F.one_hot(chances.topk(min(RIVALS, scores.shape[1])).indices, scores.shape[1]).unbind(1)
        pulls = [(rival - chances) * (rival * chances).sum(1, True).add(1e-30).sqrt() for rival in rivals]
        roots = torch.stack([_slope(scores, leaf, pull.to(scores), graph).flatten(1) for pull in pulls], 1)
        gradient = _slope(scores, leaf, (chances - F.one_hot(labels.cpu(), scores.shape[1])).to(scores), True)
        rest = []
        for draw in range(draws):
            probe = seeding.signs(seeding.fold(key, draw), leaf.shape[1:]).to(leaf)
            whole = _slope(gradient, leaf, probe, graph).flatten(1)
            known = (roots.mT @ (roots @ probe.flatten(1)[..., None]))[..., 0]
            rest.append(((whole - known) * (whole + known)).sum(1))
            if not draw and ((whole - known).norm(dim=1) <= 1e-3 * whole.norm(dim=1) + 1e-6).all():
                break
        return (roots @ roots.mT).square().sum((1, 2)) + torch.stack(rest).mean(0)


def curvature(model: Network, images: Tensor, labels: Tensor, step: float = 0.01, key: Tensor | None = None) -> Tensor:
    """A cheap estimate of `hessian` for training: how far the loss's gradient moves over one random step.

    It needs no third derivative, and it also feels the ReLUs' corners within the step.
    """

    def gradient(points: Tensor) -> Tensor:
        with _tracing(points) as (leaf, graph):
            loss = F.cross_entropy(model(leaf), labels, reduction="sum")
            return _slope(loss, leaf, torch.ones_like(loss), graph)

    probe = seeding.signs(_keys(key, images), images.shape[1:]).to(images)
    with torch.random.fork_rng([] if images.is_cpu else [images.device], device_type=images.device.type):
        moved = gradient(images + step * probe)  # Both passes get the same dropout.
    change = moved - gradient(images)
    return dot(change, change) / step**2


@contextmanager
def _tracing(images: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """The images as a leaf, and whether the caller wants a graph. Fused attention has no second derivative."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        yield images.detach().requires_grad_(), graph


class _SpelledOut(TorchFunctionMode):
    """PyTorch's hard sigmoid, which MobileNetV3 uses, has no second derivative either."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.hardsigmoid:
            return func(*args, **(kwargs or {}))
        result = F.relu6(args[0] + 3) / 6
        return args[0].copy_(result) if (kwargs or {}).get("inplace") else result


def _slope(outputs: Tensor, leaf: Tensor, direction: Tensor, graph: bool) -> Tensor:
    return torch.autograd.grad(outputs, leaf, direction, retain_graph=True, create_graph=graph)[0]


def _keys(key: Tensor | None, images: Tensor) -> Tensor:
    """Without keys, the draws come from torch's generator, as dropout's do."""
    return torch.randint(2**62, (len(images),), device=images.device) if key is None else key
