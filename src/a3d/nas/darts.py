"""`search_architecture`: first-order DARTS (Liu, Simonyan and Yang 2019) under an attack (Sun et al., Eq. 12)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from a3d.attacks.attack import resolve
from a3d.attacks.goal import Batch
from a3d.core import seeding
from a3d.core.errors import InputError
from a3d.core.options import SearchArchitectureOptions
from a3d.core.spec import fold_case
from a3d.data.images import Images
from a3d.models.blueprint import Normalised
from a3d.models.genotype import Genotype
from a3d.nas.supernet import MIX, derive, supernet
from a3d.runtime.files import Record
from a3d.runtime.folder import open_run
from a3d.training.fit import Descent, Feed, check_trainable, fit
from a3d.training.objectives import Adversarial, Objective, clean


@dataclass(frozen=True)
class ArchitectureSearch:
    genotype: Genotype
    mix: Tensor
    """The final weight of every operation, of shape (kind of cell, edge, operation)."""
    history: list[Record]
    """Each epoch's mean losses."""

    def __repr__(self) -> str:
        return f"ArchitectureSearch({self.genotype!r})"

    @classmethod
    def load(cls, folder: Path, record: Record) -> "ArchitectureSearch":
        return cls(Genotype(**record["genotype"]), torch.tensor(record["mix"]), record["history"])


class Relaxed(nn.Module):
    """A supernet with a softmax over each edge's operations: an ordinary classifier, which any attack accepts."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.alpha = network, nn.Parameter(1e-3 * torch.randn(MIX))

    def mix(self) -> Tensor:
        return self.alpha.softmax(-1)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images, self.mix())


def search_architecture(data: Images, options: SearchArchitectureOptions, device: torch.device) -> ArchitectureSearch:
    if options.warmup >= options.epochs:
        raise InputError(f"epochs ({options.epochs}) includes warmup ({options.warmup}), so it must be larger.")
    images, classes = data.first(options.n, options.seed), int(data.labels.max()) + 1
    check_trainable(images, 4)
    attack = None if fold_case(options.objective) == "clean" else resolve(options.objective)
    terms: dict[str, Objective] = {"validation": clean}
    if attack:
        terms["adversarial"] = Adversarial.checked(attack, options.norm, options.eps, images.shape)
    objective = attack.model_dump(mode="json") if attack else "clean"
    settings = {"verb": "search-architecture", "data": images.fingerprint(), "objective": objective}
    with open_run(options.out, settings | options.settings()) as run, seeding.seeded(options.seed, device):
        network = Normalised(supernet(images.shape[0], classes, options.channels, options.layers), *images.moments())
        model = Relaxed(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        descent = Descent(list(network.parameters()), options)
        adam = torch.optim.Adam([model.alpha], options.architecture_lr, betas=(0.5, 0.999), weight_decay=1e-3)

        def step(batches: Sequence[Batch], done: float) -> dict[str, float]:
            losses = {}
            if done >= options.warmup:
                for name, term in terms.items():  # One graph at a time, which halves the memory.
                    loss = term(model, batches[1])
                    loss.backward(inputs=[model.alpha])
                    losses[name] = loss.item()
                adam.step()
                adam.zero_grad()
            return losses | {"training": descent.step(clean(model, batches[0]), done)}

        feed = Feed(images.split(len(images) // 2, options.seed), options, device)
        history = fit(model, [descent.optimiser, adam], step, feed, run, "Searching for a cell")
        mix = model.mix().detach().cpu()
        result = ArchitectureSearch(derive(mix), mix, history)
        if run.folder:
            result.genotype.save(run.folder / "genotype.json")
        record = {"n": len(images), "genotype": result.genotype.model_dump(), "mix": mix.tolist(), "history": history}
        run.finish("search-architecture", record | {"decisiveness": float((mix.amax(2) / mix.amin(2)).median())})
    return result
