"""Other libraries' models by name, each with that library's own preprocessing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from a3d.core.errors import InputError, library, unknown
from a3d.core.intake import Framing, Intake
from a3d.runtime.files import cache_folder


class Preprocessing(NamedTuple):
    intake: Intake
    mean: Any = None
    std: Any = None
    reversed: bool = False
    """Whether the network wants blue first."""


class Library(NamedTuple):
    network: Callable[..., nn.Module]
    """From (name, trust, pretrained, classes)."""
    preprocessing: Callable[[str, bool, Any], Preprocessing]
    """From (name, trust, the network if it has been built)."""
    fix: str


def _intake(name: str, steps: Callable[[Image.Image], Tensor], classes: Any = ()) -> Intake:
    colours, height, width = steps(Image.new("RGB", (320, 300))).shape
    return Intake(colours, (height, width), Framing(name, steps), tuple(classes))


def _timm(name: str, trust: bool, pretrained: bool, classes: int | None) -> nn.Module:
    return library("timm").create_model(name, pretrained=pretrained, **{"num_classes": classes} if classes else {})


def _timm_steps(name: str, trust: bool, network: Any) -> Preprocessing:
    timm = library("timm")
    if not (known := network.pretrained_cfg if network else timm.get_pretrained_cfg(name)):
        raise unknown("timm model", name, timm.list_models(f"*{name[:4]}*")[:20])
    known = known if network else known.to_dict()
    config, classes = timm.data.resolve_data_config(known), known.get("label_names") or ()
    if not classes and (subset := timm.data.infer_imagenet_subset(known)):
        info = timm.data.ImageNetInfo(subset)
        classes = [f"{info.label_name_to_description(wordnet)}, {wordnet}" for wordnet in info.label_names()]
    steps = timm.data.create_transform(**config, normalize=False)
    return Preprocessing(_intake(f"timm:{name}", steps, classes), config["mean"], config["std"])


def _weights(name: str) -> Any:
    architecture, _, tag = name.partition(".")
    return library("torchvision.models").get_model_weights(architecture.lower())[tag.upper() or "DEFAULT"]


def _torchvision(name: str, trust: bool, pretrained: bool, classes: int | None) -> nn.Module:
    architecture = name.partition(".")[0].lower()
    options: dict[str, Any] = {"weights": _weights(name)} if pretrained else {"num_classes": classes or 1000}
    if architecture in ("inception_v3", "googlenet"):  # With their own weights they turn this on by themselves.
        options |= {"transform_input": True, "init_weights": False}
    return library("torchvision.models").get_model(architecture, **options)


def _torchvision_steps(name: str, trust: bool, network: Any) -> Preprocessing:
    weights, tools = _weights(name), library("torchvision.transforms")
    own = weights.transforms()
    steps = [tools.Resize(own.resize_size, own.interpolation), tools.CenterCrop(own.crop_size * 2), tools.PILToTensor()]
    return Preprocessing(
        _intake(f"torchvision:{name}", tools.Compose(steps), weights.meta["categories"]), own.mean, own.std
    )


def _hf(name: str, trust: bool, pretrained: bool, classes: int | None) -> nn.Module:
    hub = library("transformers")
    maker, options = hub.AutoModelForImageClassification, {"trust_remote_code": trust}
    if not pretrained:
        config = hub.AutoConfig.from_pretrained(name, **options, **{"num_labels": classes} if classes else {})
        return maker.from_config(config, **options).float()
    network, notes = maker.from_pretrained(name, output_loading_info=True, **options)
    if missing := notes["missing_keys"]:
        raise InputError(f"hf:{name} has no weights for {min(missing)}. Give a model with a trained classifier.")
    return network.float()


def _processed(processor: Any, picture: Image.Image) -> Tensor:
    return processor(picture, return_tensors="pt")["pixel_values"][0]


def _restored(processor: Any, mean: Tensor, std: Tensor, reversed: bool, picture: Image.Image) -> Tensor:
    pixels = torch.addcmul(mean.view(-1, 1, 1), _processed(processor, picture), std.view(-1, 1, 1)).clamp_(0, 1)
    return pixels.flip(0) if reversed else pixels


def _hf_steps(name: str, trust: bool, network: Any) -> Preprocessing:
    """Processors differ too much to read their settings. What one does to three plain colours tells all."""
    processor = library("transformers").AutoImageProcessor.from_pretrained(name, trust_remote_code=trust)
    shown = (_processed(processor, Image.new("RGB", (256, 256), colour)) for colour in ("black", "white", "red"))
    black, white, red = (pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2] for pixels in shown)
    std, reversed = 1 / (white - black), bool((red - black).argmax() == 2)
    classes = [label for _, label in sorted(network.config.id2label.items())] if network else ()
    steps = partial(_restored, processor, -black * std, std, reversed)
    return Preprocessing(_intake(f"hf:{name}", steps, classes), -black * std, std, reversed)


def _listed(name: str) -> tuple[Any, Any, str]:
    """The data set, the threat model and the name, from NAME, DATA/NAME or DATA/THREAT/NAME."""
    zoo, (*place, name) = library("robustbench.model_zoo", "robustbench").model_dicts, name.split("/")
    found = []
    for kind, given in zip(
        ("data set", "threat model"), [*place, "linf"] if place else ["cifar10", "linf"], strict=False
    ):
        if not (key := (keys := {key.value.lower(): key for key in zoo}).get(given.lower())):
            raise unknown(kind, given, keys)
        zoo = zoo[key]
        found.append(key)
    if not (own := {key.lower(): key for key in zoo}.get(name.lower())):
        raise unknown("RobustBench model", name, zoo)
    return found[0], found[1], own


def _robustbench(name: str, trust: bool, pretrained: bool, classes: int | None) -> nn.Module:
    dataset, threat, name = _listed(name)
    return library("robustbench").load_model(name, cache_folder() / "robustbench", dataset, threat)


def _robustbench_steps(name: str, trust: bool, network: Any) -> Preprocessing:
    """Its models normalise by themselves, and only ImageNet's resize."""
    dataset, threat, own = _listed(name)
    if dataset.value != "imagenet":
        return Preprocessing(Intake(3, (32, 32)))
    steps = library("robustbench.data").get_preprocessing(dataset, threat, own, None)
    return Preprocessing(_intake(f"robustbench:{name}", steps))


LIBRARIES = {
    "timm": Library(_timm, _timm_steps, "Check the name with timm.list_pretrained(), and the network."),
    "torchvision": Library(
        _torchvision, _torchvision_steps, "Write it like resnet50 or resnet50.IMAGENET1K_V1, and check the network."
    ),
    "hf": Library(_hf, _hf_steps, "Check the name, and the network. A model with code of its own needs trust."),
    "robustbench": Library(
        _robustbench,
        _robustbench_steps,
        "Check the network, and delete a broken download from a3d's cache. A pickled checkpoint needs trust.",
    ),
}


@contextmanager
def weights_only(enforced: bool) -> Iterator[None]:
    """Overrule a library that asks `torch.load` to unpickle."""
    switch = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
    ours = enforced and switch not in os.environ
    if ours:
        os.environ[switch] = "1"
    try:
        yield
    finally:
        if ours:
            del os.environ[switch]
