"""From whatever the user calls their model to something that can be called."""

import copy
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from a3d.core.classifier import Model
from a3d.core.errors import SPEC_MB, InputError, blaming, bounded, unknown
from a3d.core.options import ModelOptions
from a3d.core.spec import fold_case
from a3d.models import baselines, checkpoints
from a3d.models.blueprint import ARCHITECTURES, Normalised, load_model
from a3d.models.genotype import PUBLISHED, Genotype
from a3d.models.graph import Graph
from a3d.models.libraries import LIBRARIES, Preprocessing, weights_only
from a3d.models.onnx import Onnx
from a3d.models.preprocessed import intake_of, preprocessed
from a3d.runtime.files import is_ours

SAMPLE = Path(__file__).parent / "sample.safetensors"
FORMS = (
    "Give a module, file.py:function, package.module:function, timm:NAME, torchvision:NAME, hf:NAME, robustbench:NAME, "
    "file.onnx, file.pt2, a `train` run, or sample."
)


def load(source: Any, options: ModelOptions | None = None) -> Model:
    options = options or ModelOptions()
    named = _library(source)
    build = partial(_pretrained, *named, options) if named else partial(_plain, source, options)
    model = checkpoints.fitted(build, options.checkpoint, options.trust) if options.checkpoint else build(None)
    steps = _preprocessing(*named, options, model) if named else Preprocessing(intake_of(model))
    classes, outputs = steps.intake.classes, intake_of(model).outputs
    if options.preprocessing:
        if not (like := _library(options.preprocessing)):
            raise InputError(f"preprocessing cannot be {options.preprocessing!r}. Name a model, as in timm:resnet18.")
        steps = _preprocessing(*like, options, None)
        classes = classes or (steps.intake.classes if len(steps.intake.classes) == outputs else ())
    if not (named or options.preprocessing or options.mean or options.std):
        return model
    if isinstance(model, nn.Module) and any(isinstance(part, Normalised) for part in model.modules()):
        raise InputError("This model normalises its images itself. Leave out mean, std and preprocessing.")
    given = {name: value for name in ("mean", "std") if (value := getattr(options, name))}
    intake = replace(steps.intake, classes=() if options.checkpoint else classes, outputs=outputs)
    prepared = preprocessed(model, steps._replace(intake=intake, **given))
    return prepared.eval() if named else prepared


def _library(source: Any) -> tuple[str, str] | None:
    library, colon, name = source.partition(":") if isinstance(source, str) else ("", "", "")
    return (library.strip().lower(), name.strip()) if colon and library.strip().lower() in LIBRARIES else None


def _pretrained(library: str, name: str, options: ModelOptions, classes: int | None) -> nn.Module:
    with blaming(f"Cannot load {library}:{name}", LIBRARIES[library].fix), weights_only(not options.trust):
        return LIBRARIES[library].network(name, options.trust, not options.checkpoint, classes)


def _preprocessing(library: str, name: str, options: ModelOptions, network: Any) -> Preprocessing:
    with blaming(f"Cannot get the preprocessing of {library}:{name}", LIBRARIES[library].fix):
        return LIBRARIES[library].preprocessing(name, options.trust, network)


def _plain(source: Any, options: ModelOptions, classes: int | None) -> Model:
    if callable(source):
        return copy.deepcopy(source) if options.checkpoint else source
    if not isinstance(source, str | Path):
        raise InputError(f"A {type(source).__name__} is not a model. {FORMS}")
    text, path = str(source), Path(source).expanduser()
    if fold_case(text) == "sample":
        return load_model(SAMPLE)
    if path.is_dir():
        if not (path / "model.safetensors").exists():
            hint = f"For a model of transformers, write hf:{text}." if (path / "config.json").exists() else FORMS
            raise InputError(f"{path} holds no model.safetensors, which a finished `train` run writes. {hint}")
        path /= "model.safetensors"
    if (suffix := path.suffix.lower()) == ".safetensors":
        if not is_ours(path):
            raise checkpoints.only_weights(path)
        return load_model(path)
    if suffix == ".onnx":
        return Onnx(path)
    if suffix in checkpoints.SUFFIXES:
        return checkpoints.whole(path, options.trust)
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
                written = bounded(file, 100 * SPEC_MB).read_text("utf-8-sig")
            if named is None or (
                "Genotype(" in written and not re.search(rf"(def|class) {re.escape(named)}\b", written)
            ):
                return Genotype.from_darts(written, named)
    if not (where or path.exists()):
        raise unknown("architecture", source, ARCHITECTURES)
    if not isinstance(model := load(source), nn.Module) or isinstance(model, Graph | checkpoints.Exported):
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
