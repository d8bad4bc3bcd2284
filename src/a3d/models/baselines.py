"""Hand-designed networks, for any number of colours and classes."""

import re
from typing import Any

from torch import Tensor, nn

from a3d.models.cells import Stem

NAMES = ("small-cnn", "resnet18", "resnet50", "mobilenet-v2", "densenet121", "wrn-28-10", "wrn-34-10")
_WIDE = re.compile(r"wrn-(\d{2,3})-([1-9]\d?)")


def known(name: str) -> bool:
    """Any WideResNet of depth 6n + 4 is."""
    return name in NAMES or bool((wide := _WIDE.fullmatch(name)) and int(wide[1]) % 6 == 4 and int(wide[1]) > 4)


def baseline(name: str, colours: int, classes: int, channels: int, stem: Stem) -> nn.Module:
    if name == "small-cnn":
        return _small_cnn(colours, classes, channels)
    if wide := _WIDE.fullmatch(name):
        return _wide_resnet(colours, classes, int(wide[1]) // 6, int(wide[2]), stem)
    from torchvision import models  # It takes a second to import.

    network: Any = models.get_model(name.replace("-", "_"), num_classes=classes)
    owner, first = next(
        (owner, at) for owner in network.modules() for at, conv in owner.named_children() if isinstance(conv, nn.Conv2d)
    )
    conv, small = getattr(owner, first), stem == "cifar"
    size, stride = (3, 1) if small else (conv.kernel_size[0], 2)
    setattr(owner, first, nn.Conv2d(colours, conv.out_channels, size, stride, size // 2, bias=False))
    if small and name == "mobilenet-v2":
        network.features[2].conv[1][0].stride = (1, 1)
    elif small:
        setattr(owner, "pool0" if name == "densenet121" else "maxpool", nn.Identity())
    return network


def _small_cnn(colours: int, classes: int, channels: int) -> nn.Module:
    layers, inputs = list[nn.Module](), colours
    for outputs, stride in ((channels, 2), (2 * channels, 1), (2 * channels, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        inputs = outputs
    head = [nn.Flatten(), nn.Linear(49 * inputs, 4 * channels), nn.ReLU(), nn.Linear(4 * channels, classes)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(7), *head)


def _activation(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.entry, self.projects = _activation(inputs), inputs != outputs
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            _activation(outputs),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if self.projects else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        active = self.entry(features)
        return self.body(active) + self.shortcut(active if self.projects else features)


def _wide_resnet(colours: int, classes: int, blocks: int, widen: int, stem: Stem) -> nn.Module:
    """Zagoruyko and Komodakis (2016). It has no ImageNet form of its own, so that stem is ResNet's."""
    layers: list[nn.Module] = [nn.Conv2d(colours, 16, 3, 1, 1, bias=False)]
    if stem == "imagenet":
        layers = [nn.Conv2d(colours, 16, 7, 2, 3, bias=False), nn.MaxPool2d(3, 2, 1)]
    width = 16
    for stage in range(3):
        for block in range(blocks):
            inputs, width = width, 16 * widen * 2**stage
            layers.append(_WideBlock(inputs, width, 2 if stage and not block else 1))
    return nn.Sequential(*layers, _activation(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))
