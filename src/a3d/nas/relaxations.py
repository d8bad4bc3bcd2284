"""The differentiable methods. Each is a supernet with a mix, and so an ordinary classifier that any attack accepts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from a3d.nas.supernet import FAN_IN, MIX, derive, path
from a3d.runtime import ranks


class Darts(nn.Module):
    """Liu, Simonyan and Yang (2019): a softmax over each edge's operations."""

    parts = 1
    """The fraction of the channels that is mixed."""
    betas = (0.5, 0.999)
    sparse = False
    """Whether the weights train on only the operations whose weight is not zero."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.alpha = network, nn.Parameter(1e-3 * torch.randn(MIX))
        self.fixed: Tensor | None = None
        """A mix to use in place of its own."""

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images, self.mix()) if self.fixed is None else self.network(images, self.fixed, self.sparse)

    def mix(self) -> Tensor:
        """For the architecture step."""
        return self.alpha.softmax(-1)

    def strengths(self) -> Tensor:
        """What the cells are read from."""
        return self.mix()

    def training_mix(self, share: float, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """For the weight step, given the share of the run that is done, and the batch's loss as a function of a mix."""
        return self.mix().detach()

    def penalty(self) -> Tensor | None:
        return None

    def constrain(self) -> None:
        """After each architecture step."""


class PcDarts(Darts):
    """Xu et al. (2020): a quarter of the channels, and a second softmax over the edges that enter each node."""

    parts = 4

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.beta = nn.Parameter(1e-3 * torch.randn(MIX[:2]))

    def mix(self) -> Tensor:
        return super().mix() * torch.cat([node.softmax(1) for node in self.beta.split(FAN_IN, 1)], 1)[..., None]

    def strengths(self) -> Tensor:
        """Scaled so that a node with more edges does not look weaker."""
        return self.mix() * self.alpha.new_tensor([count for count in FAN_IN for _ in range(count)])[:, None]


class FairDarts(Darts):
    """Chu et al. (2020): a sigmoid gate for each operation, pushed towards 0 or 1."""

    betas = (0.9, 0.999)

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        nn.init.zeros_(self.alpha)

    def mix(self) -> Tensor:
        return self.alpha.sigmoid()

    def penalty(self) -> Tensor:
        return -10 * (self.mix()[..., 1:] - 0.5).square().mean()


class SmoothDarts(Darts):
    """Chen and Hsieh (2020): the weights train under a randomly perturbed mix."""

    def radius(self, share: float) -> float:
        return 0.03 + 0.27 * share

    def training_mix(self, share: float, loss: Callable[[Tensor], Tensor]) -> Tensor:
        mix = self.mix().detach()
        return _projected(mix + self.radius(share) * (2 * torch.rand_like(mix) - 1))


class AdversarialSmoothDarts(SmoothDarts):
    """The same under the worst mix that seven steps find."""

    def training_mix(self, share: float, loss: Callable[[Tensor], Tensor]) -> Tensor:
        own, mix, radius = self.mix().detach(), super().training_mix(share, loss), self.radius(share)
        for _ in range(7):
            (slope,) = torch.autograd.grad(loss(mix.requires_grad_()), mix)
            ranks.average([slope])
            mix = _projected((mix.detach() + 2 * radius / 7 * slope.sign()).clamp(own - radius, own + radius))
        ranks.average([gain := loss(mix) - loss(own)])
        return mix if gain >= 0 else own


def _projected(mix: Tensor) -> Tensor:
    """Rows that lie in [0, 1] and sum to 1. A row with nothing left keeps its largest entry."""
    kept = mix.clamp(0, 1)
    kept = torch.where(kept.any(-1, keepdim=True), kept, mix == mix.amax(-1, keepdim=True))
    return kept / kept.sum(-1, keepdim=True)


class Nasp(Darts):
    """Yao et al. (2020): only the best cells run, and the gradient at them moves a table in [0, 1]."""

    sparse = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.alpha.data += 0.5

    def mix(self) -> Tensor:
        return path(derive(self.alpha.detach().cpu())).to(self.alpha) + (self.alpha - self.alpha.detach())

    def strengths(self) -> Tensor:
        return self.alpha

    def constrain(self) -> None:
        self.alpha.data.clamp_(0, 1)


RELAXATIONS = {"darts": Darts, "pc-darts": PcDarts, "fair-darts": FairDarts, "smooth-darts": SmoothDarts, "nasp": Nasp}
