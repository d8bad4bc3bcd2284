"""All that it takes to rebuild a trained model, and the one file that holds it with the weights."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from a3d.core.errors import blaming, described, unknown
from a3d.core.spec import Count, Spec
from a3d.models import baselines
from a3d.models.cells import CellNetwork, FixedCell, Stem
from a3d.models.genotype import PUBLISHED, Genotype
from a3d.models.graph import Graph, exported
from a3d.runtime.files import read_tensors, write_tensors

ARCHITECTURES = (*PUBLISHED, *baselines.NAMES)


class Normalised(nn.Module):
    """Puts normalisation inside a model, so that eps is in pixel units."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, mean: Any, std: Any) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.as_tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.as_tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor, *context: Any) -> Tensor:
        return self.network((images - self.mean) / self.std, *context)


class Blueprint(Spec):
    architecture: Genotype | str
    channels: Count
    layers: Count
    classes: Count
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stem: Stem = "cifar"

    def build(self) -> Normalised:
        sizes = len(self.mean), self.classes, self.channels
        if isinstance(self.architecture, Genotype):
            wire = partial(FixedCell, self.architecture)
            network: nn.Module = CellNetwork(wire, *sizes, self.layers, self.stem, affine=True)
        elif baselines.known(self.architecture):
            network = baselines.baseline(self.architecture, *sizes, self.stem)
        else:
            raise unknown("architecture", self.architecture, ARCHITECTURES)
        return Normalised(network, self.mean, self.std)


def save_model(path: Path, blueprint: Blueprint, model: nn.Module) -> None:
    write_tensors(path, "model", model.state_dict(), {"blueprint": blueprint.model_dump(mode="json")})


def save_module(path: Path, module: nn.Module, shape: tuple[int, ...]) -> str | None:
    """A user's own module, and its state dict. Returns what keeps it from being stored whole, if anything."""
    write_tensors(path.with_name("weights.safetensors"), "weights", module.state_dict(), {})
    try:
        tensors, steps = exported(module, shape)
    except Exception as error:
        return f"The module cannot be exported ({described(error)}). Load weights.safetensors into it yourself."
    write_tensors(path, "model", tensors, {"graph": steps})
    return None


def load_model(path: Path) -> nn.Module:
    weights, record = read_tensors(path, "model")
    with blaming(f"The weights in {path} do not fit its architecture", "Give a file that `a3d train` wrote."):
        if "graph" in record:
            return Graph(weights, record["graph"]).eval()
        with torch.random.fork_rng([]):
            model = Blueprint(**record["blueprint"]).build()
        model.load_state_dict(weights)
    return model.eval()
