"""Weights and whole models in PyTorch's own files. Nothing is unpickled without the user's trust."""

import argparse
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from a3d.core.classifier import reply_of
from a3d.core.errors import InputError, blaming

State = dict[str, Tensor]
SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pt2")
_USUAL = ("state_dict", "model_state_dict", "model", "net")
_TRUST = "If you trust its source, add trust=True (--trust)."


def _read(path: Path, trust: bool) -> Any:
    with blaming(
        f"Cannot read {path}", "Give a whole file from torch.save or safetensors; a download may have failed."
    ):
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
            if scripted and not trust:
                raise InputError(f"{path} is TorchScript, which can run any code. {_TRUST}")
            if scripted:
                return torch.jit.load(path, "cpu")
        try:
            with torch.serialization.safe_globals([argparse.Namespace]):
                return torch.load(path, "cpu", weights_only=not trust)
        except pickle.UnpicklingError as error:
            if "GLOBAL" not in str(error):
                raise ValueError("it is no checkpoint") from None
            raise InputError(f"{path} holds Python objects, and to load those can run any code. {_TRUST}") from None


def _states(content: Any, name: str = "") -> Iterator[tuple[str, State]]:
    if isinstance(content, nn.Module):
        yield name, content.state_dict()
    elif isinstance(content, Mapping) and content and all(isinstance(value, Tensor) for value in content.values()):
        yield name, {str(key): value for key, value in content.items()}
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _states(value, str(key))


def _renamed(state: State, own: State) -> State:
    """Under the model's own keys, where the two differ only by wrappers such as `module.`."""

    def bare(keys: State) -> dict[str, str]:
        parts = {key: [part for part in key.split(".") if part not in ("module", "_orig_mod")] for key in keys}
        while all(len(path) > 1 for path in parts.values()) and len({path[0] for path in parts.values()}) == 1:
            parts = {key: path[1:] for key, path in parts.items()}
        return {key: ".".join(path) for key, path in parts.items()}

    wanted = {plain: key for key, plain in bare(own).items()}
    if state.keys() == own.keys() or len(wanted) < len(own):
        return state
    return {wanted.get(plain, key): state[key] for key, plain in bare(state).items()}


def fitted(build: Callable[[int | None], Any], path: Path, trust: bool) -> nn.Module:
    """The module that `build(classes)` makes, with the file's weights. The classes are the file's too."""
    found, model = list(_states(_read(path, trust))), build(None)
    if not isinstance(model, nn.Module):
        raise InputError("A checkpoint needs a model that is an nn.Module. Leave it out, or give the module.")
    own = model.state_dict()
    states = {name: _renamed(state, own) for name, state in found}
    if not (states := {name: state for name, state in states.items() if state.keys() & own.keys()}):
        raise InputError(f"{path} holds no weights of this architecture, such as {next(iter(own), '')}. Give its own.")
    if len(chosen := [name for name in _USUAL if name in states][:1] or list(states)) > 1:
        raise InputError(f"{path} holds several models: {', '.join(chosen)}. Save the one that you mean by itself.")
    state = states[chosen[0]]
    classes = {len(state[key]) for key in own.keys() & state if own[key].shape[:1] != state[key].shape[:1]}
    if len(classes) == 1:
        model = build(classes.pop())
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).partition("\n")[2].split())
        raise InputError(f"{path} does not fit the architecture. {cause:.300} Give the one that it is from.") from None
    return model


def in_batches(call: Callable[[Tensor], Tensor], images: Tensor, size: int) -> Tensor:
    """For a model that takes exactly `size` images. The last batch is filled with repeats."""
    rows = torch.arange(-(-len(images) // size) * size, device=images.device) % len(images)
    return torch.cat([call(images[part]) for part in rows.split(size)])[: len(images)]


class Exported(nn.Module):
    """A .pt2 file, which is in eval mode for good, and may take only one size of batch."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        with blaming(f"Cannot read {path}", "Give a whole file from torch.export.save."):
            self.path, self.program = path, torch.export.load(path).module()
        nodes = list(self.program.graph.nodes)
        if any(map(_trains, nodes)):
            raise InputError(f"{path} was exported in training mode. Call model.eval(), and export it again.")
        self.shape = next(node for node in nodes if node.op == "placeholder").meta["val"].shape
        self.train(False)

    def train(self, mode: bool = True) -> "Exported":
        for module in self.modules():
            module.training = False
        return self

    def forward(self, images: Tensor) -> Any:
        if not isinstance(self.shape[0], int):
            return self.program(images)
        return in_batches(lambda batch: reply_of(self.program(batch)), images, self.shape[0])


def _trains(node: Any) -> bool:
    names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
    given = dict(zip(names, node.args, strict=False))
    return bool((given.get("training") and given.get("running_mean")) or (given.get("train") and given.get("p")))


def whole(path: Path, trust: bool) -> nn.Module:
    """A file that holds the architecture too."""
    if path.suffix.lower() == ".pt2":
        if not trust:
            raise InputError(f"To load {path} unpickles it, which can run any code. {_TRUST}")
        return Exported(path)
    if not isinstance(model := _read(path, trust), nn.Module):
        raise only_weights(path)
    return model


def only_weights(path: Path) -> InputError:
    return InputError(
        f"{path} holds no architecture. Give it as checkpoint, and as the model file.py:function or timm:NAME."
    )
