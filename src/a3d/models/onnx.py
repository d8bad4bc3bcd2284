"""An ONNX file as a function of images. It has no gradients."""

from pathlib import Path

import numpy as np
from torch import Tensor

from a3d.core.classifier import Model
from a3d.core.errors import InputError, blaming

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


def load_onnx(path: Path) -> Model:
    try:
        import onnxruntime
    except ImportError:
        raise InputError("ONNX files need onnxruntime. Run: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle threads would starve torch's.
    local = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
    with blaming(f"Cannot read {path}", "Give a whole ONNX file, with any external weights beside it."):
        session = onnxruntime.InferenceSession(path, options, local)
    given, *more = session.get_inputs()
    if more or len(given.shape) != 4 or given.type not in _TYPES:
        inputs = ", ".join(f"{entry.type} {entry.shape}" for entry in (given, *more))
        raise InputError(f"{path} takes {inputs}. It must take one batch of float images with pixels in [0, 1].")
    output = max(session.get_outputs(), key=lambda entry: entry.type in _TYPES and len(entry.shape) == 2).name
    channels_last = given.shape[3] in (1, 3) and given.shape[1] not in (1, 3)

    def model(images: Tensor) -> np.ndarray:
        pixels = (images.permute(0, 2, 3, 1) if channels_last else images).detach().cpu().contiguous().numpy()
        size = given.shape[0] if isinstance(given.shape[0], int) else len(pixels)
        # A file with a fixed batch size gets its last batch filled with repeats.
        batches = (np.resize(pixels[at : at + size], (size, *pixels.shape[1:])) for at in range(0, len(pixels), size))
        replies = [session.run([output], {given.name: batch.astype(_TYPES[given.type])})[0] for batch in batches]
        return np.concatenate(replies)[: len(pixels)]

    return model
