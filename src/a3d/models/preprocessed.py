"""Normalisation and resizing inside a model, so that eps is in the pixels' own units."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from a3d.core.borrow import home, precision
from a3d.core.classifier import Model
from a3d.core.errors import InputError
from a3d.core.intake import Intake
from a3d.models.blueprint import Normalised
from a3d.models.checkpoints import Exported
from a3d.models.libraries import Preprocessing
from a3d.models.onnx import Onnx


class Preprocessed(nn.Module):
    """Scales images to the size that a library's network was trained at."""

    def __init__(self, network: Model, intake: Intake, reversed: bool) -> None:
        super().__init__()
        self.network, self.intake, self.reversed = network, intake, reversed

    def forward(self, images: Tensor) -> Tensor:
        if self.intake.framing and images.shape[2:] != (size := self.intake.size):
            images = F.interpolate(images.float(), size, mode="bilinear", antialias=True).to(images.dtype)
        return self.network(images.flip(1) if self.reversed else images)


def preprocessed(model: Model, steps: Preprocessing) -> Preprocessed:
    intake = steps.intake
    if steps.mean is not None:
        mean, std = torch.as_tensor(steps.mean), torch.as_tensor(steps.std)
        if len(counts := {mean.numel(), std.numel(), intake.colours or 1} - {1}) > 1:
            raise InputError("mean and std need one number, or one for each of the model's channels.")
        scale = 255 if mean.max() > 1 else 1  # Such a mean is in pixel levels.
        place = home(model), precision(model.modules() if isinstance(model, nn.Module) else ())
        model = Normalised(model, (mean / scale).to(*place), (std / scale).to(*place))
        intake = replace(intake, colours=intake.colours or max(counts, default=None))
    return Preprocessed(model, intake, steps.reversed)


def intake_of(model: object) -> Intake:
    layers = list(model.modules()) if isinstance(model, nn.Module) else []
    outputs = next((layer.out_features for layer in reversed(layers) if isinstance(layer, nn.Linear)), None)
    if isinstance(model, Preprocessed):
        return replace(model.intake, outputs=outputs or model.intake.outputs)
    if isinstance(model, Onnx | Exported):
        colours, height, width = (side if isinstance(side, int) else None for side in model.shape[1:])
        last = model.output.shape[-1] if isinstance(model, Onnx) and model.output.shape else None
        return Intake(
            colours, (height, width) if height and width else None, outputs=last if isinstance(last, int) else None
        )
    first = next((layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)), None)
    return Intake(first if first in (1, 3) else None, outputs=outputs if callable(model) else 0)
