"""The user's model, borrowed for one job and given back as it was found."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from a3d.core import devices
from a3d.core.devices import Batcher
from a3d.core.errors import InputError, blaming

Model = Callable[[Tensor], Any]


def scores_of(output: Any) -> Tensor:
    """A model's output as float32 scores, whether bare or in a tuple, a dict or an object."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else next(iter(output.values()))
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and isinstance(output[0], Tensor) and output[0].ndim:
        output = output[0]
    return torch.as_tensor(output).float()


def unmasked(scores: Tensor) -> Tensor:
    """Scores fit for statistics: a class that is switched off, by -1e9 or -inf, gets the lowest of the others."""
    top = scores.topk(2).values
    live = scores > top[:, 1:] - 1e5 * (1 + top[:, :1].abs())
    return scores.maximum(torch.where(live, scores, torch.inf).amin(1, keepdim=True))


def spread(scores: Tensor) -> float:
    """The usual standard deviation of an image's scores."""
    return float(unmasked(scores.detach()).std(1).median())


@dataclass(frozen=True)
class Classifier:
    """A model from [0, 1] NCHW images to scores, with what one pass over one image showed of it."""

    model: Model
    modules: tuple[nn.Module, ...]
    device: torch.device
    dtype: torch.dtype
    classes: int
    activations: int
    operations: str
    """A hash of the pass's operations and their plain arguments."""
    batcher: Batcher

    def __call__(self, images: Tensor) -> Tensor:
        # The copy shields the images from models that work in place.
        images = images.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return scores_of(self.model(images)).to(self.device)

    def scores(self, images: Tensor) -> Tensor:
        """The unmodified model's scores in full precision."""
        with torch.no_grad(), devices.full_precision(self.device):
            return self.batcher.map(lambda part: self(images[part]), len(images))

    def exact(self, images: Tensor) -> Tensor:
        """The same, and they are predictions, or this raises."""
        scores = self.scores(images)
        if scores.shape != (len(images), self.classes):
            raise InputError(
                f"The model gave scores of shape {tuple(scores.shape)} for {len(images)} images. "
                "It must give one row of class scores per image."
            )
        # Minus infinity is a fair log-probability, as long as some class has a score.
        if not scores.amax(1).isfinite().all():
            raise InputError(
                "The model's output holds NaN or infinity, which is no prediction. "
                "Check its weights, and that it takes pixels in [0, 1] and normalises them itself."
            )
        return scores

    def weights(self) -> Iterator[Tensor]:
        for module in self.modules:
            yield from module.parameters(recurse=False)
            yield from module.buffers(recurse=False)


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of the tensors' shapes and values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(str(tuple(tensor.shape)).encode())
        state.update(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def home(model: Model) -> torch.device:
    """Where a module's weights are. A bare function is taken to be on the CPU."""
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    return tensors[0].device if tensors else torch.device("cpu")


@contextmanager
def borrow(model: Model, image: Tensor, device: torch.device, batch_size: int | None = None) -> Iterator[Classifier]:
    """Use `model` in eval mode. Afterwards its modes and buffers are as before, also after an error.

    This costs one pass over `image`, a batch of one. A module on another device is copied, never moved.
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
        floats = [weight.dtype for module in met for weight in module.parameters(False) if weight.is_floating_point()]
        dtype = floats[0] if floats else torch.float32
        # The hook finds the modules that a plain function calls.
        with (
            nn.modules.module.register_module_forward_pre_hook(meet),
            blaming(
                f"The model failed on a batch of shape {tuple(image.shape)}",
                "It must take NCHW float images of the data's size and give class scores.",
            ),
            torch.no_grad(),
            _Meter() as meter,
        ):
            scores = scores_of(model(image.to(device, dtype, copy=True)))
        if scores.ndim != 2 or len(scores) != 1 or scores.shape[1] < 2:
            raise InputError(
                f"The model gave an output of shape {tuple(scores.shape)} for one image. It must give one row per "
                "image and one score per class. Do not squeeze it; for a single logit z, "
                "return torch.cat([0 * z, z], dim=1)."
            )
        activations = max(meter.values or 64 * image.numel(), image.numel())
        batcher = Batcher(batch_size or devices.batch_size(device, activations), automatic=not batch_size)
        yield Classifier(
            model, tuple(met), device, dtype, scores.shape[1], activations, meter.operations.hexdigest(), batcher
        )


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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        plain = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, int | float)]
        self.operations.update(repr((getattr(func, "__name__", ""), plain)).encode())
        if func in (F.conv2d, F.linear, torch.matmul, Tensor.matmul, torch.einsum, torch.ops.aten.conv2d.default):
            self.values += result.numel()
        return result
