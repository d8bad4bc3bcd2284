"""All that it takes to rebuild a trained model, and the one file that holds it with the weights."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from a3d.core.errors import InputError, blaming, unknown
from a3d.core.spec import Count, Spec, fold_case
from a3d.models.cells import CellNetwork, FixedCell
from a3d.models.genotype import PUBLISHED, Genotype
from a3d.runtime.files import read_tensors, write_tensors

Architecture = Genotype | Literal["small-cnn"]
ARCHITECTURES: dict[str, Architecture] = {**PUBLISHED, "small-cnn": "small-cnn"}


class Normalised(nn.Module):
    """Puts normalisation inside a model, so that eps is in pixel units."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Any, std: Any) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.as_tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.as_tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor, *context: Any) -> Tensor:
        return self.network((images - self.mean) / self.std, *context)


class Blueprint(Spec):
    architecture: Architecture
    channels: Count
    layers: Count
    classes: Count
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def build(self) -> nn.Module:
        colours = len(self.mean)
        if isinstance(self.architecture, Genotype):
            wire = partial(FixedCell, self.architecture)
            network: nn.Module = CellNetwork(wire, colours, self.classes, self.channels, self.layers, affine=True)
        else:
            network = _small_cnn(colours, self.classes, self.channels)
        return Normalised(network, self.mean, self.std)


def _small_cnn(colours: int, classes: int, channels: int) -> nn.Module:
    layers, inputs = list[nn.Module](), colours
    for outputs, stride in ((channels, 2), (2 * channels, 1), (2 * channels, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        inputs = outputs
    head = [nn.Flatten(), nn.Linear(49 * inputs, 4 * channels), nn.ReLU(), nn.Linear(4 * channels, classes)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(7), *head)


def resolve_architecture(source: Any) -> Architecture:
    """From a genotype, a name, a genotype's JSON file, or the run folder of a search."""
    if isinstance(source, Genotype):
        return source
    if not isinstance(source, str | Path):
        raise InputError(f"A {type(source).__name__} is not an architecture. Give a genotype, its file, or a name.")
    if (name := fold_case(source)) in ARCHITECTURES:
        return ARCHITECTURES[name]
    path = Path(source).expanduser()
    if path.exists() or path.suffix.lower() == ".json":
        return Genotype.load(path / "genotype.json" if path.is_dir() else path)
    raise unknown("architecture", source, ARCHITECTURES)


def save_model(path: Path, blueprint: Blueprint, model: nn.Module) -> None:
    write_tensors(path, "model", model.state_dict(), {"blueprint": blueprint.model_dump(mode="json")})


def load_model(path: Path) -> nn.Module:
    weights, record = read_tensors(path, "model")
    with blaming(f"The weights in {path} do not fit its architecture", "Give a file that `a3d train` wrote."):
        with torch.random.fork_rng([]):
            model = Blueprint(**record["blueprint"]).build()
        model.load_state_dict(weights)
    return model.eval()
