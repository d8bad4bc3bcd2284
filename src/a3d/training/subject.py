"""A network in training, and the frozen form in which attacks meet it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from a3d.attacks.access import rewrite
from a3d.attacks.access.oracle import Bill, Oracle
from a3d.core.borrow import home, in_eval_mode
from a3d.core.classifier import scores_of, spread
from a3d.core.devices import Batcher

Network = Callable[[Tensor], Tensor]


@contextmanager
def frozen(weights: Iterable[nn.Parameter]) -> Iterator[None]:
    """No pass inside spends anything on these weights' gradients."""
    learning = [weight.requires_grad_(False) for weight in weights if weight.requires_grad]
    try:
        yield
    finally:
        for weight in learning:
            weight.requires_grad_()


@dataclass
class Subject:
    module: nn.Module
    half: bool = False
    """Whether its passes use bfloat16."""
    layout: torch.memory_format = torch.channels_last
    chunk: int | None = None
    """Images per pass of an attack, if not the whole batch."""
    twin: nn.Module | None = None
    """A copy with its batch norms folded away, which is brought up to date for each attack."""

    def __post_init__(self) -> None:
        norms = [norm for norm in self.module.modules() if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)]
        self._frozen = [norm for norm in norms if norm.affine and not norm.training and not norm.weight.requires_grad]
        self._norms = norms

    def awake(self) -> None:
        """Training mode, except for the batch norms that the module's owner froze."""
        self.module.train()
        for norm in self._frozen:
            norm.eval()

    def calibrate(self, batches: Iterable[Tensor]) -> None:
        """Estimate the batch norms' statistics anew. The first batch overwrites all that are used."""
        momenta = [norm.momentum for norm in self._norms]
        for number, images in enumerate(batches, 1):
            for norm in self._norms:
                norm.momentum = 1 / number
            with torch.no_grad():
                self(images)
        for norm, momentum in zip(self._norms, momenta, strict=True):
            norm.momentum = momentum

    def __call__(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, self.half):
            return scores_of(self.module(images.contiguous(memory_format=self.layout)))

    def find_twin(self, image: Tensor, *, half: bool) -> None:
        """A module may refuse this in any way at all; attacks then meet the module itself."""
        with suppress(Exception), in_eval_mode(self.module):
            twin, expected = rewrite.folded(self.module, image), scores_of(self.module(image))
            if (scores_of(twin(image)) - expected).abs().max() <= 1e-2 * spread(expected):
                twin.to(torch.bfloat16 if half else torch.float32)
                self._through(twin)(image.clone().requires_grad_()).sum().backward()
                self.twin = twin

    def _through(self, twin: nn.Module) -> Network:
        dtype = next(twin.parameters()).dtype
        return lambda images: scores_of(twin(images.to(dtype, memory_format=self.layout)))

    @contextmanager
    def resting(self) -> Iterator[None]:
        """In eval mode, so that batch norm learns nothing from what it is shown."""
        self.module.eval()
        try:
            with frozen(self.module.parameters()):
                yield
        finally:
            self.awake()

    @contextmanager
    def oracle(self, images: int) -> Iterator[Oracle]:
        rest = Batcher(self.chunk or images), Bill.empty(images, home(self.module))
        if self.twin:
            rewrite.refold(self.twin, self.module)
            yield Oracle(self._through(self.twin), *rest)
        else:
            with self.resting():
                yield Oracle(self, *rest)

    def exact(self, *images: Tensor) -> list[Tensor]:
        """Scores in eval mode and full precision."""
        with self.resting():
            return [scores_of(self.module(part)) for part in images]
