"""An ONNX file as a function of images. It has no gradients."""

import glob
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from a3d.core.errors import InputError, blaming, library
from a3d.models.checkpoints import in_batches

_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}


def _seal(path: Path) -> nn.Module:
    """A module whose one weight is the hash of the file and of its external data, which a run folder then records."""
    content, seal = path.read_bytes(), nn.Identity()
    state = hashlib.sha256(content)
    for other in sorted(path.parent.glob(f"{glob.escape(path.stem)}*")):
        if other != path and other.is_file() and other.name.encode() in content:
            with other.open("rb") as file:
                state.update(hashlib.file_digest(file, "sha256").digest())
    seal.register_buffer("digest", torch.tensor(list(state.digest())))
    return seal


class Onnx:
    def __init__(self, path: Path) -> None:
        onnxruntime, self.path = library("onnxruntime"), path.absolute()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle threads would starve torch's.
        options.intra_op_num_threads = torch.get_num_threads()
        local = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
        with blaming(f"Cannot read {path}", "Give a whole ONNX file, with any external weights beside it."):
            self.session = onnxruntime.InferenceSession(path, options, local)
        self.input, *more = given = self.session.get_inputs()
        if more or len(shape := self.input.shape) != 4 or self.input.type not in _TYPES:
            inputs = ", ".join(f"{entry.type} {entry.shape}" for entry in given)
            raise InputError(f"{path} takes {inputs}. It must take one batch of float images.")
        self.output = max(self.session.get_outputs(), key=lambda entry: entry.type in _TYPES and len(entry.shape) == 2)
        self.channels_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        self.seal = _seal(path)
        self.shape = [shape[axis] for axis in ((0, 3, 1, 2) if self.channels_last else range(4))]

    def __reduce__(self) -> tuple[Any, ...]:
        return Onnx, (self.path,)

    def __call__(self, images: Tensor) -> Any:
        images = self.seal(images)
        pixels = (images.permute(0, 2, 3, 1) if self.channels_last else images).detach().cpu()
        fixed = isinstance(self.shape[0], int)
        return (in_batches(self._run, pixels, self.shape[0]) if fixed else self._run(pixels)).numpy()

    def _run(self, pixels: Tensor) -> Tensor:
        batch = pixels.to(_TYPES[self.input.type]).contiguous().numpy()
        return torch.from_numpy(self.session.run([self.output.name], {self.input.name: batch})[0])
