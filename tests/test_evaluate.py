"""What `evaluate` accepts, refuses and survives."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Counted, convnet, linear
from scipy.stats import binomtest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import a3d
from a3d.attacks.access import rewrite
from a3d.attacks.attack import Attack
from a3d.attacks.goal import Found
from a3d.core import devices


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.numpy(), y.numpy()),
        lambda x, y: ((x * 255).round().byte().permute(0, 2, 3, 1).numpy(), y.tolist()),
        lambda x, y: (x[:, 0].double(), y[:, None].float()),
        lambda x, y: (x + 1e-7, nn.functional.one_hot(y)),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=7),
        lambda x, y: np.savez("data.npz", Images=x.numpy(), labels=y.numpy()) or "data.npz",
        lambda x, y: "Sample",
    ],
)
def test_every_form_of_data_gives_one_result(form, model, data, baseline):
    assert torch.equal(a3d.evaluate(model, form(*data), eps="1/10", norm="Linf", n=40).robust, baseline.robust[:40])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: f(x),
        lambda f: lambda x: (f(x), x),
        lambda f: lambda x: {"features": x, "logits": f(x)},
        lambda f: lambda x: SimpleNamespace(logits=f(x)),
        lambda f: lambda x: f(x.mul_(2).div_(2)),
        lambda f: f.double(),
        lambda f: f.train(),
        lambda f: f.requires_grad_(False),
        lambda f: nn.DataParallel(f) if not torch.cuda.is_available() else f,
    ],
)
def test_every_form_of_model_gives_one_result(wrap, model, data, baseline):
    result = a3d.evaluate(wrap(model), data, eps=0.1, n=40)
    assert torch.equal(result.robust, baseline.robust[:40]) and result.conclusive


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(mode, model, data, baseline):
    with mode():
        result = a3d.evaluate(model, (data[0].clone(), data[1].clone()), eps=0.1, n=40)
    assert torch.equal(result.robust, baseline.robust[:40])


def test_a_model_from_a_file_may_import_its_neighbours(data, baseline):
    Path("nets").mkdir()
    Path("nets/neighbour_of_zoo.py").write_text("from a3d.models.sources import load")
    Path("nets/zoo.py").write_text("import neighbour_of_zoo\ndef build(): return neighbour_of_zoo.load('sample')")
    for source in ("nets/zoo.py:build", "nets.by_name:build"):
        Path("nets/by_name.py").write_text("from a3d.models.sources import load\nbuild = lambda: load('sample')")
        assert torch.equal(a3d.evaluate(source, data, eps=0.1, n=20).robust, baseline.robust[:20])


def test_a_timm_model_gets_its_own_preprocessing(monkeypatch):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet").eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: network)
    config = network.pretrained_cfg
    images = torch.rand(2, *config["input_size"])
    mean, std = (torch.tensor(config[name]).view(3, 1, 1) for name in ("mean", "std"))
    assert torch.allclose(a3d.models.sources.load("timm:test_resnet")(images), network((images - mean) / std))


def test_a_named_data_set_is_read_through_torchvision(monkeypatch, data, baseline):
    raw = Path("FashionMNIST/raw")
    raw.mkdir(parents=True)
    for prefix in ("train", "t10k"):
        for kind, values in (("images-idx3", (data[0][:, 0] * 255).round()), ("labels-idx1", data[1])):
            header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
            (raw / f"{prefix}-{kind}-ubyte").write_bytes(header + values.byte().numpy().tobytes())
    monkeypatch.setenv("A3D_DATA", ".")
    assert torch.equal(a3d.evaluate("sample", "Fashion_MNIST", eps=0.1, n=20).robust, baseline.robust[:20])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, y: {"data": (x * 255, y)}, "Divide by 255"),
        (lambda x, y: {"data": (x - 0.5, y)}, "normalis"),
        (lambda x, y: {"data": (x / 0, y)}, "NaN"),
        (lambda x, y: {"data": (x, y + 1)}, "10 classes"),
        (lambda x, y: {"data": (x, y - 1)}, "count from 0"),
        (lambda x, y: {"data": (x, y[1:])}, "one label per image"),
        (lambda x, y: {"data": (x[:0], y[:0])}, "no images"),
        (lambda x, y: {"data": (x.expand(-1, 2, -1, -1), y)}, "failed on a batch"),
        (lambda x, y: {"data": "missing.npz"}, "Cannot read"),
        (lambda x, y: {"data": (x * 0.999, y), "bits": 8}, "1/255"),
        (lambda x, y: {"eps": 8}, "8/255"),
        (lambda x, y: {"eps": 1}, "1/255"),
        (lambda x, y: {"eps": -0.1}, "eps"),
        (lambda x, y: {"eps": "eight"}, "fraction"),
        (lambda x, y: {"n": 101}, "only 100"),
        (lambda x, y: {"norm": "l3"}, "linf"),
        (lambda x, y: {"attack": "pdg"}, "Did you mean 'pgd'"),
        (lambda x, y: {"attack": "pgd:step=3"}, "steps"),
        (lambda x, y: {"attack": "pgd", "norm": "l1"}, "Use auto"),
        (lambda x, y: {"attack": "pgd", "budget": 5}, "query attack"),
        (lambda x, y: {"targets": y}, "own label"),
        (lambda x, y: {"epsilon": 0.1}, "no option 'epsilon'"),
        (lambda x, y: {"device": "abacus"}, "device"),
        (lambda x, y: {"model": lambda x: x.flatten(1)[:, :10] * torch.nan}, "NaN"),
        (lambda x, y: {"model": lambda x: x}, "one score per class"),
        (lambda x, y: {"model": "missing.py:build"}, "Cannot import"),
        (lambda x, y: {"model": "zoo.py"}, "zoo.py:build"),
    ],
)
def test_bad_input_is_refused_before_any_work(change, words, model, data):
    counted = Counted(model)
    with pytest.raises(a3d.InputError, match=words):
        a3d.evaluate(**{"model": counted, "data": data, "eps": 0.1, "out": "run"} | change(*data))
    assert not counted.counts()["backwards"] and not Path("run").exists()


def test_eps_has_no_default(model, data):
    with pytest.raises(a3d.InputError, match="eps is required"):
        a3d.evaluate(model, data)


def test_eps_zero_gives_the_clean_accuracy(model, data):
    result = a3d.evaluate(model, data, eps=0)
    assert result.robust_accuracy == result.clean_accuracy == (model(data[0]).argmax(1) == data[1]).double().mean()


def test_a_model_that_is_always_wrong(model, data):
    result = a3d.evaluate(model, (data[0], model(data[0]).argmin(1)), eps=0.1, out="run")
    assert result.robust_accuracy == 0 and torch.equal(result.examples, data[0])


def test_n_does_not_take_one_class_from_sorted_data(model, data):
    order = data[1].argsort()
    assert len(a3d.evaluate(model, (data[0][order], data[1][order]), eps=0.1, n=10).labels.unique()) > 3


def test_the_interval_is_wilsons(baseline):
    assert baseline.interval == pytest.approx(binomtest(int(baseline.robust.sum()), 100).proportion_ci(method="wilson"))


@pytest.mark.parametrize("cheat", [lambda x: 1 - x, lambda x: x - 0.1, lambda x: x * torch.nan, lambda x: x])
def test_the_verifier_believes_no_attack(cheat, model, data):
    class Cheat(Attack):
        def run(self, job):
            found = Found.nothing(job.batch)
            return found._replace(point=cheat(found.point), broken=~found.broken)

        def evaluations(self, classes):
            return 1

    Cheat.name = "cheat"
    result = a3d.evaluate(model, data, eps=0.1, attack=Cheat())
    assert torch.equal(result.examples, data[0]) and torch.equal(result.robust, result.clean)
    assert not result.conclusive


@pytest.mark.parametrize(
    "habit", [lambda f, x: f(x.view(1, 1, 28, 28)), lambda f, x: f(x) + f(x.mean(0, keepdim=True)) - f(x.roll(1, 0))]
)
def test_a_model_that_cannot_take_company_gets_each_image_alone(habit, model, data):
    result = a3d.evaluate(lambda images: habit(model, images), data, eps=0.1, n=8, attack="pgd:steps=5")
    assert torch.equal(result.robust, a3d.evaluate(model, data, eps=0.1, n=8, attack="pgd:steps=5").robust)
    assert "alone" in result.findings[0]


def test_exported_and_inference_mode_models(model, data, baseline):
    exported = torch.export.export(model, (data[0][:3],), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
    with torch.inference_mode():
        frozen = a3d.models.sources.load("sample")
    for variant in (exported, frozen):
        assert torch.equal(a3d.evaluate(variant, data, eps=0.1, n=20).robust, baseline.robust[:20])


def test_the_batch_shrinks_when_memory_runs_out(model, data, baseline):
    def cramped(images):
        if len(images) > 9:
            raise torch.OutOfMemoryError
        return model(images)

    assert torch.equal(a3d.evaluate(cramped, data, eps=0.1, n=30).robust, baseline.robust[:30])


class Forked(nn.Module):
    """The convolution's output is read twice, so its batch norm must not be folded into it."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        features = self.network[0](images)
        return self.network[2:](self.network[1](features) + features)


def as_in_timm(network):
    from timm.layers import BatchNormAct2d

    (fused := BatchNormAct2d(network[1].num_features).eval()).load_state_dict(network[1].state_dict())
    return nn.Sequential(network[0], fused, *network[3:])


@pytest.mark.parametrize(
    "wrap", [lambda network: network, Forked, as_in_timm, lambda network: Forked(as_in_timm(network))]
)
def test_folding_keeps_the_outputs(wrap):
    network, (images, _) = convnet()
    folded = rewrite.folded(wrap(network), images[:1])
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    assert torch.allclose(folded(images), wrap(network)(images), atol=1e-4)


@pytest.mark.parametrize("obstacle", ["view", "copy", "float32"])
def test_a_model_that_refuses_a_speed_up_goes_without(obstacle, monkeypatch):
    network, data = convnet(n=30)
    expected = a3d.evaluate(network, data, eps=0.01).robust

    class Fussy(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network
            self.uncopyable = (image for image in ()) if obstacle == "copy" else None

        def forward(self, images):
            features = self.network[:3](images.float() if obstacle == "float32" else images)
            return self.network[4](features.view(len(features), -1) if obstacle == "view" else features.flatten(1))

    monkeypatch.setattr(devices, "HEAVY", 0)
    assert torch.equal(a3d.evaluate(Fussy(), data, eps=0.01).robust, expected)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_minimum_norm_attack_gives_the_whole_curve(norm):
    model, (images, _) = linear(2)
    images = 0.5 + (images - 0.5) / 10
    weight, scores = model[1].weight[0] - model[1].weight[1], model(images)
    truth = (scores[:, 0] - scores[:, 1]).abs() / weight.norm({"linf": 1, "l2": 2, "l1": torch.inf}[norm])
    result = a3d.evaluate(model, (images, scores.argmax(1)), eps=0.001, norm=norm, attack="fab", out="run")
    assert torch.allclose(result.distances, truth.detach(), rtol=0.06, atol=1e-4)
    for radius, accuracy in json.loads(Path("run/result.json").read_text())["curve"]:
        assert accuracy == pytest.approx((result.distances > radius).double().mean())
    assert "<svg" in Path("run/report.html").read_text()


def test_a_query_attack_keeps_its_budget(model, data):
    result = a3d.evaluate(model, data, eps=0.1, attack="square", budget=37, n=20)
    assert result.queries.max() == 37 and (result.queries[result.robust] == 37).all()
