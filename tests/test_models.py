"""Other people's models, in the forms in which they have them."""

import argparse
import sys
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import convnet, exactly_robust, linear
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

import a3d
from a3d.data import labels
from a3d.models.libraries import LIBRARIES

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


@pytest.fixture
def photographs():
    paths = [Path(f"photos/0/{number}.jpg") for number in range(3)]
    paths[0].parent.mkdir(parents=True)
    for path, size in zip(paths, [(301, 212), (90, 133), (224, 224)], strict=True):
        Image.fromarray(np.random.randint(256, size=(9, 9, 3), dtype=np.uint8)).resize(size).save(path)
    return [Image.open(path) for path in paths]


def seen(source, **options):
    """The model's scores on the folder of photographs, as a3d reads that."""
    images = a3d.evaluate(source, "photos", eps=0, attack="square", **options).examples
    return torch.as_tensor(a3d.core.classifier.scores_of(a3d.load_model(source, **options)(images)))


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_timm_gets_its_own_pipeline_and_a_checkpoints_classes(name, photographs):
    network = timm.create_model(name, num_classes=7).eval()
    save_file(network.state_dict(), "tuned.safetensors")
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack(list(map(steps, photographs))))
    assert torch.allclose(seen(f"timm:{name}", checkpoint="tuned.safetensors"), expected, atol=1e-5)


def test_torchvision_gets_its_own_pipeline(photographs, monkeypatch):
    network, weights = torchvision.models.squeezenet1_1().eval(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), Path("hub/checkpoints", Path(weights.url).name))
    monkeypatch.setenv("TORCH_HOME", ".")
    expected = network(torch.stack(list(map(weights.transforms(), photographs))))
    assert torch.allclose(seen("torchvision:SqueezeNet1_1.imagenet1k_v1"), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "MobileViT"])
def test_transformers_gets_its_own_pipeline_and_class_names(kind, photographs):
    hub = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = hub.ViTConfig(image_size=32, id2label={0: "tabby, cat", 1: "ant", 2: "Golden retriever"}, **sizes)
    network = hub.ViTForImageClassification(config).eval()
    frames = {
        "ViT": {"size": {"height": 32, "width": 32}},
        "ConvNext": {"size": {"shortest_edge": 32}},
        "MobileViT": {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
    }
    processor = getattr(hub, f"{kind}ImageProcessor")(**frames[kind])
    for part in (network, processor):
        part.save_pretrained("saved")
    expected = network(**processor(photographs, return_tensors="pt")).logits
    assert torch.allclose(seen("hf:saved"), expected, atol=1e-5)
    Path("photos/0").rename("photos/golden_retriever")
    assert a3d.evaluate("hf:saved", "photos", eps=0).labels.tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_export_takes_the_preprocessing_of_its_origin(photographs):
    network = timm.create_model("test_resnet").eval()
    torch.onnx.export(network, torch.rand(2, 3, 160, 160), "net.onnx", dynamo=False)
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack(list(map(steps, photographs))))
    assert torch.allclose(seen("net.onnx", preprocessing="timm:test_resnet"), expected, atol=1e-4)
    steps = transforms.Compose([transforms.Resize(182), transforms.CenterCrop(160), transforms.ToTensor()])
    expected = network((torch.stack(list(map(steps, photographs))) - MEAN) / STD)
    assert torch.allclose(seen("net.onnx", mean="imagenet", std="ImageNet"), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_a_folder_refuses_another_onnx_file_with_the_same_answers():
    model, data = convnet()
    options = {"eps": 0.01, "attack": "square", "budget": 5, "out": "run"}
    torch.onnx.export(model, data[0], "net.onnx", dynamo=False)
    assert a3d.evaluate("net.onnx", data, **options).robust.equal(a3d.evaluate("net.onnx", data, **options).robust)
    model[0].bias.data += 1e-6
    torch.onnx.export(model, data[0], "net.onnx", dynamo=False)
    with pytest.raises(a3d.InputError, match="differs in: model"):
        a3d.evaluate("net.onnx", data, **options)


def test_a_prefix_before_a_top_level_weight():
    trained, blank = (timm.create_model("test_vit") for _ in range(2))
    torch.save({"state_dict": prefixed("model.", trained)}, "last.ckpt")
    assert a3d.load_model(blank, checkpoint="last.ckpt").cls_token.equal(trained.cls_token)


def test_robustbench_is_asked_by_name_and_may_not_unpickle(monkeypatch):
    model, data = linear(shape=(3, 32, 32), n=4)
    sets, threats = Enum("Sets", {"ten": "cifar10", "more": "cifar100"}), Enum("Threats", {"a": "Linf", "b": "L2"})
    zoo = {sets.ten: {threats.a: {"Wong2020Fast": {}}}, sets.more: {threats.b: {"Pickled": {}}}}
    torch.save(model, "pickled.pt")

    def load_model(name, folder, dataset, threat):
        assert name in zoo[dataset][threat]
        return torch.load("pickled.pt", weights_only=False) if name == "Pickled" else model

    monkeypatch.setitem(sys.modules, "robustbench", SimpleNamespace(load_model=load_model))
    monkeypatch.setitem(sys.modules, "robustbench.model_zoo", SimpleNamespace(model_dicts=zoo))
    assert a3d.evaluate("robustbench:wong2020fast", data, eps=0).clean.all()
    assert a3d.evaluate("robustbench:cifar100/L2/Pickled", data, eps=0, trust=True).clean.all()
    for name, words in {"cifar100/l2/Pickled": "needs trust", "Wong2020Fest": "Did you mean 'Wong2020Fast'"}.items():
        with pytest.raises(a3d.InputError, match=words):
            a3d.load_model(f"robustbench:{name}")


def prefixed(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.state_dict(),
        lambda model: {"epoch": 3, "args": argparse.Namespace(lr=0.1), "state_dict": prefixed("module.", model)},
        lambda model: {"model": prefixed("_orig_mod.module.", model), "ema": convnet()[0].state_dict()},
        lambda model: {"weights": prefixed("backbone.", model), "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    ],
)
def test_a_checkpoint_in_its_usual_wrappers(wrap):
    (trained, (images, _)), (blank, _) = convnet(), convnet()
    torch.save(wrap(trained), "best.pth.tar")
    assert a3d.load_model(blank, checkpoint="best.pth.tar")(images).equal(trained(images))
    assert not blank(images).equal(trained(images))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.filterwarnings("ignore")
def test_nothing_is_unpickled_without_trust():
    model, data = convnet()
    torch.save({"state_dict": model.state_dict(), "extra": Trap()}, "trapped.pt")
    torch.save(model, "whole.pt")
    torch.jit.script(model).save("script.pt")
    torch.export.save(torch.export.export(model, (data[0][:5],)), "fixed.pt2")
    torch.export.save(torch.export.export(model, (data[0],), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), "free.pt2")
    forms = [{"model": name} for name in ("whole.pt", "script.pt", "fixed.pt2", "free.pt2")]
    expected = a3d.evaluate(model, data, eps=0.004).robust
    for form in [*forms, {"model": model, "checkpoint": "trapped.pt"}]:
        with pytest.raises(a3d.InputError, match="trust"):
            a3d.evaluate(data=data, eps=0.004, **form)
        assert not Path("sprung").exists()
        assert a3d.evaluate(data=data, eps=0.004, trust=True, **form).robust.equal(expected)
    torch.export.save(torch.export.export(model.train(), (data[0],)), "training.pt2")
    with pytest.raises(a3d.InputError, match="training mode"):
        a3d.load_model("training.pt2", trust=True)


def test_a_wrong_checkpoint_is_named():
    model, _ = convnet()
    torch.save(convnet(width=4)[0].state_dict(), "narrow.pt")
    torch.save({key: value for key, value in model.state_dict().items() if key != "0.bias"}, "partial.pt")
    torch.save({"best": model.state_dict(), "last": model.state_dict()}, "two.pt")
    Path("page.pt").write_text("<html>Too many downloads</html>")
    Path("cut.pt").write_bytes(Path("narrow.pt").read_bytes()[:-99])
    causes = {
        "narrow": "size mismatch",
        "partial": "0.bias",
        "two": "best, last",
        "page": "download",
        "cut": "download",
    }
    for name, words in causes.items():
        with pytest.raises(a3d.InputError, match=words):
            a3d.load_model(model, checkpoint=f"{name}.pt")
    with pytest.raises(a3d.InputError, match="Give it as checkpoint"):
        a3d.load_model("narrow.pt")


@pytest.mark.parametrize(
    "moments",
    [
        {"mean": "imagenet", "std": "imagenet"},
        {"mean": MEAN.flatten(), "std": "(0.229, 0.224, 0.225)"},
        {"mean": "123.675,116.28,103.53", "std": [58.395, 57.12, 57.375]},
    ],
)
def test_mean_and_std_go_inside_the_model(moments):
    whole, data = linear()
    bare = nn.Sequential(nn.Flatten(), nn.Linear(108, 10))
    weight = whole[1].weight.data.view(10, 3, 6, 6)
    bare[1].weight.data = (weight * STD).flatten(1)
    bare[1].bias.data = whole[1].bias.data + (weight * MEAN).sum((1, 2, 3))
    assert a3d.evaluate(bare, data, eps=0.02, **moments).robust.equal(exactly_robust(whole, data, 0.02, "linf"))
    with pytest.raises(a3d.InputError, match="normalises its images itself"):
        a3d.load_model("sample", **moments)


def test_grey_files_reach_a_colour_model():
    Path("scans/0").mkdir(parents=True)
    Image.new("L", (8, 8), 51).save("scans/0/a.png")
    assert a3d.evaluate(convnet()[0], "scans", eps=0).examples.equal(torch.full((1, 3, 8, 8), 0.2))


def test_timm_knows_imagenets_names():
    intake = LIBRARIES["timm"].preprocessing("resnet18.a1_in1k", False, None).intake
    assert labels.numbered(["jay", "Bald_Eagle", "n01440764"], intake)[0] == [17, 22, 0]
