"""Full CMA's covariance matrices, which are never factorised and are dense only when that is smaller."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.core.geometry import TINY

TOLERANCE = 3e-5
"""The relative error allowed in a sample."""


class Update(NamedTuple):
    """C becomes (1 - shrink) C + the sum of weight * vector vector^T."""

    shrink: Tensor
    vectors: Tensor
    weights: Tensor


class Covariance(NamedTuple):
    """Per row, exactly scale * I + dense + the sum of weight * vector vector^T. One of the last two is empty."""

    scale: Tensor
    dense: Tensor
    vectors: Tensor
    weights: Tensor

    @classmethod
    def identity(cls, like: Tensor) -> "Covariance":
        """For points of the shape (rows, dimension)."""
        count, dimension = like.shape
        return cls(*(like.new_ones(count, *shape) for shape in ((), (0, 0), (0, dimension), (0,))))

    def after(self, updates: Sequence[Update]) -> "Covariance":
        # One update's decay is near float32's rounding, so they are summed as logarithms.
        logs = torch.stack([update.shrink for update in updates], 1).neg().log1p()
        later = logs.sum(1, keepdim=True) - logs.cumsum(1)
        decay = logs.sum(1).exp()
        fresh = [update.weights * share[:, None] for update, share in zip(updates, later.exp().T, strict=True)]
        weights = torch.cat([self.weights * decay[:, None], *fresh], 1)
        vectors = torch.cat([self.vectors, *(update.vectors for update in updates)], 1)
        count, rank, dimension = vectors.shape
        if rank < dimension and not self.dense.numel():
            return Covariance(self.scale * decay, self.dense, vectors, weights)
        dense = self.dense if self.dense.numel() else vectors.new_zeros(count, dimension, dimension)
        for matrix, factor, columns, weight in zip(dense, decay.tolist(), vectors, weights, strict=True):
            matrix.addmm_(columns.T * weight, columns, beta=factor)
        return self.identity(vectors[:, 0])._replace(scale=self.scale * decay, dense=dense)

    def times(self, points: Tensor) -> Tensor:
        """C applied to each of `points`, of shape (rows, any, dimension)."""
        scaled = points * self.scale[:, None, None]
        if self.dense.numel():
            return scaled.baddbmm_(points, self.dense)
        return scaled.baddbmm_((self.vectors @ points.mT).mT * self.weights[:, None], self.vectors)

    def root_times(self, points: Tensor) -> Tensor:
        """The same for the symmetric square root of C, by Lanczos' method.

        In thousands of dimensions C stays near the identity, and one product with it is then enough.
        """
        size = points.norm(dim=2, keepdim=True)
        basis, diagonal, beside = [points / size], [], []
        residual, ratio, gap = torch.ones_like(size), torch.zeros_like(size), torch.zeros_like(size)
        while len(basis) <= points.shape[2]:
            following = self.times(basis[-1])
            for vector in reversed(basis):
                overlap = torch.linalg.vecdot(following, vector)[..., None]
                following.addcmul_(vector, overlap, value=-1)
                if vector is basis[-1]:
                    diagonal.append(overlap)
            pivot = (diagonal[-1] - ratio * gap).clamp(min=TINY)
            beside.append(gap := following.norm(dim=2, keepdim=True))
            basis.append(following.div_(gap.clamp(min=TINY)))
            ratio = gap / pivot
            residual = residual * ratio  # That of conjugate gradients, which converge no faster than the root does.
            if (residual * ratio).max() < TOLERANCE:
                break
        diagonal.append(pivot + ratio * gap)  # A guess, which spares one more product.
        small = torch.cat(diagonal, 2).diag_embed() + torch.cat(beside, 2).diag_embed(-1)
        values, axes = torch.linalg.eigh(small.cpu().nan_to_num())
        mix = (axes * (values.clamp(min=0).sqrt() * axes[..., 0, :])[..., None, :]).sum(3).to(size) * size
        result = basis[0].mul_(mix[..., :1])
        for number, vector in enumerate(basis[1:], 1):
            result.addcmul_(vector, mix[..., number, None])
        return result
