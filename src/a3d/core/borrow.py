"""The user's model, borrowed for one job and given back as it was found."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from a3d.core import devices, seeding
from a3d.core.classifier import Classifier, Model, TwoClasses, reply_of, scores_of, votes
from a3d.core.devices import Batcher
from a3d.core.errors import InputError, blaming, described


def home(model: Model) -> torch.device:
    """Where a module's weights are. A bare function is taken to be on the CPU."""
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    return tensors[0].device if tensors else torch.device("cpu")


def precision(modules: Iterable[nn.Module]) -> torch.dtype:
    floats = (weight.dtype for module in modules for weight in module.parameters(False) if weight.is_floating_point())
    return next(floats, torch.float32)


@contextmanager
def borrow(
    model: Model, image: Tensor, labels: int, device: torch.device, batch_size: int | None = None
) -> Iterator[Classifier]:
    """Use `model` in eval mode. Afterwards its modes and buffers are as before, also after an error.

    This costs one pass over `image`, a batch of one. The data has `labels` classes. A module on another device is
    copied, never moved.
    """
    if isinstance(model, nn.Module) and (home(model) != device or any(w.is_inference() for w in model.parameters())):
        model = copy.deepcopy(model).to(device)
    with ExitStack() as restore:
        met: dict[nn.Module, None] = {}

        def meet(root: nn.Module, *_: object) -> None:
            if root not in met:
                met.update(dict.fromkeys(root.modules()))
                restore.enter_context(in_eval_mode(root))

        if isinstance(model, nn.Module):
            meet(model)
        dtype, state = precision(met), seeding.state(device)
        # The hook finds the modules that a plain function calls.
        with nn.modules.module.register_module_forward_pre_hook(meet), torch.no_grad(), devices.full_precision(device):
            model, reply, meter = _first_pass(model, image, device, dtype)
        labels_only = reply.numel() == 1 and not reply.is_floating_point()
        if reply.numel() == 1 and not labels_only:
            reply = (model := TwoClasses(model)).scores(reply)
        scores = (votes(reply, labels + 1) if labels_only else scores_of(reply)).to(device, copy=True)
        if scores.ndim != 2 or len(scores) != 1 or scores.shape[1] < 2:
            raise InputError(
                f"The model gave an output of shape {tuple(scores.shape)} for one image. It must give one row per "
                "image and one score per class, or integer labels."
            )
        activations = max(meter.values or 64 * image.numel(), image.numel())
        any_layout = meter.values >= devices.HEAVY and not meter.strided
        yield Classifier(
            model,
            tuple(met),
            device,
            dtype,
            scores.shape[1],
            activations,
            meter.operations.hexdigest(),
            Batcher(batch_size or devices.batch_size(device, activations), automatic=not batch_size),
            first=scores,
            drew=seeding.state(device) != state,
            labels_only=labels_only,
            fastest=torch.channels_last if any_layout else torch.contiguous_format,
        )


def _first_pass(
    model: Model, image: Tensor, device: torch.device, dtype: torch.dtype
) -> tuple[Model, Tensor, "_Meter"]:
    """The model as a function of tensors, and its reply. A function that refuses a tensor is offered an array."""

    def on_arrays(images: Tensor) -> Any:
        return model(images.detach().cpu().numpy())

    def detached(images: Tensor) -> Any:
        return model(images.detach())

    errors = []
    for function in [model] if isinstance(model, nn.Module) else [model, on_arrays]:
        try:
            with _Meter() as meter:
                output = function(image.to(device, dtype, copy=True))
                with blaming("The model's output is not an array of numbers", "Give scores, or class numbers."):
                    reply_of(output).float()
            outside = isinstance(output, np.ndarray) and not meter.values and function is model
            return detached if outside else function, reply_of(output), meter
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
    causes = "; as a NumPy array, ".join(dict.fromkeys(map(described, errors)))
    raise InputError(
        f"The model failed on a batch of shape {tuple(image.shape)} ({causes}). "
        "It must take NCHW float images of the data's size and give class scores."
    ) from errors[0]


@contextmanager
def in_eval_mode(root: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give every submodule its own mode back, and every buffer its values."""
    modes = {module: module.training for module in root.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers("", False)
        if buffer.layout == torch.strided
    ]
    if any(modes.values()):
        with suppress(NotImplementedError):  # An exported program's mode is fixed.
            root.eval()
    try:
        yield
    finally:
        if modes[root]:
            with suppress(NotImplementedError):
                root.train()
        for module, training in modes.items():
            module.training = training
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            if not torch.equal(buffer, values):
                buffer.detach().copy_(values)


class _Meter(TorchFunctionMode):
    """Counts the values that a pass's convolutions and matrix products put out, and hashes what it does."""

    def __init__(self) -> None:
        super().__init__()
        self.values, self.operations = 0, hashlib.sha256()
        self.strided = False
        """Whether it relies on how an image or a feature map lies in memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        plain = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, int | float)]
        self.operations.update(repr((getattr(func, "__name__", ""), plain)).encode())
        if func in (F.conv2d, F.linear, torch.matmul, Tensor.matmul, torch.einsum, torch.ops.aten.conv2d.default):
            self.values += result.numel()
        elif func in (Tensor.view, Tensor.view_as, Tensor.as_strided, Tensor.numpy, torch.ops.aten.view.default):
            self.strided |= args[0].ndim > 2 and args[0].numel() > max(args[0].shape)
        return result
