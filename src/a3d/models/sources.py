"""From whatever the user calls their model to something that can be called."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from a3d.core.classifier import Model
from a3d.core.errors import InputError, blaming, unknown
from a3d.core.spec import fold_case
from a3d.models import baselines
from a3d.models.blueprint import ARCHITECTURES, Normalised, load_model
from a3d.models.genotype import PUBLISHED, Genotype
from a3d.models.graph import Graph
from a3d.models.onnx import load_onnx

SAMPLE = Path(__file__).parent / "sample.safetensors"
FORMS = "Give a module, file.py:function, package.module:function, timm:NAME, file.onnx, a `train` run, or sample."


def load(source: Any) -> Model:
    if callable(source):
        return source
    if not isinstance(source, str | Path):
        raise InputError(f"A {type(source).__name__} is not a model. {FORMS}")
    text, path = str(source), Path(source).expanduser()
    if fold_case(text) == "sample":
        return load_model(SAMPLE)
    if path.is_dir() and not (path / "model.safetensors").exists():
        raise InputError(f"{path} holds no model.safetensors, which a finished `train` run writes. {FORMS}")
    if path.is_dir() or path.suffix.lower() == ".safetensors":
        return load_model(path / "model.safetensors" if path.is_dir() else path)
    if path.suffix.lower() == ".onnx":
        return load_onnx(path)
    if text.lower().startswith("timm:"):
        return _timm(text[5:].strip())
    where, _, name = text.rpartition(":")
    if not where or not name.replace(".", "").isidentifier():
        hint = f"Name the function that returns the model, as in {text}:build." if text.endswith(".py") else FORMS
        raise InputError(f"Unknown model {text!r}. {hint}")
    return _made(where, name)


def architecture(source: Any) -> Genotype | str | nn.Module:
    """What `train` takes: a genotype in any form, a baseline's name, or a module or the source of one."""
    if isinstance(source, Genotype | nn.Module):
        return source
    if not isinstance(source, str | Path):
        raise InputError(f"A {type(source).__name__} is not an architecture. Give a genotype, a name or a module.")
    text, name = str(source), fold_case(str(source))
    if name in PUBLISHED or baselines.known(name):
        return PUBLISHED.get(name, name)
    if "Genotype(" in text:
        return Genotype.from_darts(text)
    path, (where, _, given) = Path(text).expanduser(), text.rpartition(":")
    if (path / "genotype.json").is_file() or path.suffix.lower() == ".json":
        return Genotype.load(path / "genotype.json" if path.is_dir() else path)
    for file, named in ((path, None), (Path(where).expanduser(), given)):
        if file.is_file() and file.suffix.lower() in (".py", ".txt", ".log"):
            with blaming(f"Cannot read {file}", "Save it in UTF-8."):
                written = file.read_text("utf-8-sig")
            if named is None or (
                "Genotype(" in written and not re.search(rf"(def|class) {re.escape(named)}\b", written)
            ):
                return Genotype.from_darts(written, named)
    if not (where or path.exists()):
        raise unknown("architecture", source, ARCHITECTURES)
    if not isinstance(model := load(source), nn.Module) or isinstance(model, Graph):
        raise InputError(f"{source} has no training mode. Give the nn.Module, or the function that builds it.")
    return model


def _made(where: str, name: str) -> Model:
    path = Path(where).expanduser().resolve()
    is_file = path.suffix.lower() == ".py"
    fix = f"{name} must be a module, or a function without arguments that returns the model."
    with _importing_from(path.parent if is_file else Path.cwd()):
        with blaming(f"Cannot import {where}", "Check its path, and that it runs by itself."):
            module = _file(path) if is_file else importlib.import_module(where)
        with blaming(f"Cannot get {name} from {where}", fix):
            maker = attrgetter(name)(module)
            model = maker if isinstance(maker, nn.Module) else maker()
    if not callable(model):
        raise InputError(f"{where}:{name} returned a {type(model).__name__}. {fix}")
    return model


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let the user's code import its neighbours, as it could if run as a script."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_a3d_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Resized(nn.Module):
    """Scales images to the size that a network was trained at."""

    def __init__(self, network: nn.Module, size: tuple[int, int]) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = F.interpolate(images.float(), self.size, mode="bilinear", antialias=True).to(images.dtype)
        return self.network(images)


def _timm(name: str) -> nn.Module:
    import timm  # It takes a second to import.

    with blaming(f"Cannot load timm:{name}", "Check the name with timm.list_pretrained(), and the network."):
        network = timm.create_model(name, pretrained=True)
    config = timm.data.resolve_model_data_config(network)
    return _Resized(Normalised(network, config["mean"], config["std"]), tuple(config["input_size"][1:])).eval()
