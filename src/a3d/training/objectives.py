"""What training minimises. An objective maps a model and a batch to a loss."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

from a3d.attacks.access.oracle import Bill, Oracle
from a3d.attacks.attack import Attack, Job
from a3d.attacks.goal import Batch
from a3d.attacks.loop import Keep
from a3d.core.devices import Batcher
from a3d.core.errors import InputError
from a3d.core.threat import Threat

Objective = Callable[[nn.Module, Batch], Tensor]


def clean(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch.origin), batch.label)


@dataclass(frozen=True)
class Adversarial:
    """The loss on an attack's strongest points. They are found in eval mode, which leaves batch norm alone."""

    attack: Attack
    threat: Threat

    @classmethod
    def checked(cls, attack: Attack, norm: str, eps: float | None, shape: tuple[int, ...]) -> "Adversarial":
        if eps is None:
            raise InputError(f"eps is required to train against {attack.name}. Give the ball's radius, such as 8/255.")
        threat = Threat(norm, eps)
        threat.check(shape)
        attack.check(threat)
        return cls(attack, threat)

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        size = len(batch.origin)
        oracle = Oracle(model.eval(), Batcher(size), Bill.empty(size, batch.origin.device))
        found = self.attack.run(Job(oracle, self.threat, batch, Keep.STRONGEST))
        return clean(model.train(), batch._replace(origin=found.point))
