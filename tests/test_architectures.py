"""Cells, the supernet, and training."""

import pytest
import torch
from torch import nn

import a3d
from a3d.models.blueprint import Blueprint
from a3d.models.genotype import PUBLISHED, Genotype
from a3d.models.operations import OPERATIONS
from a3d.nas.supernet import MIX, SOURCES, derive, supernet


def size(model):
    return sum(weight.numel() for weight in model.parameters())


def network(name, channels, layers, classes=10, colours=3):
    moments = {"mean": (0.5,) * colours, "std": (0.25,) * colours}
    return Blueprint(architecture=PUBLISHED[name], channels=channels, layers=layers, classes=classes, **moments).build()


@pytest.mark.parametrize(
    ("arguments", "count"),
    [(("darts-v2", 16, 8), 246_106), (("darts-v2", 36, 20), 3_349_342), (("advrush", 36, 20, 100), 4_209_976)],
)
def test_networks_have_the_published_sizes(arguments, count):
    assert size(network(*arguments)) == count


@pytest.mark.parametrize(("channels", "layers", "count"), [(16, 8, 1_930_618), (8, 5, 394_210), (4, 3, 72_854)])
def test_the_supernet_has_the_size_of_darts(channels, layers, count):
    assert size(supernet(3, 10, channels, layers)) == count


@pytest.mark.parametrize("shape", [(1, 7, 9), (3, 10, 6)])
@pytest.mark.parametrize("layers", [1, 2, 4])
def test_any_image_size_fits(shape, layers):
    images = torch.rand(2, *shape)
    assert network("advrush", 2, layers, 3, shape[0])(images).shape == (2, 3)
    assert supernet(shape[0], 3, 2, layers)(images, torch.rand(MIX)).shape == (2, 3)


def test_the_genotype_ignores_none_and_keeps_the_strongest_edges():
    mix, genotype = torch.zeros(MIX), PUBLISHED["darts-v2"]
    mix[..., 0] = 9
    for kind, edges in enumerate((genotype.normal, genotype.reduce)):
        for at, (name, source) in enumerate(edges):
            first = [edge for edge, origin in enumerate(SOURCES) if origin == 0][at // 2]
            mix[kind, first + source, 1 + list(OPERATIONS).index(name)] = 2 - at % 2
    assert derive(mix) == genotype


def test_a_genotype_is_checked():
    edges = PUBLISHED["darts-v2"].normal
    with pytest.raises(a3d.InputError, match="not 3"):
        Genotype(normal=[("skip_connect", 3), *edges[1:]], reduce=edges)
    with pytest.raises(a3d.InputError, match="sep_conv_3x3"):
        Genotype(normal=[("sep_conv_3", 0), *edges[1:]], reduce=edges)


def test_the_attack_reaches_the_architecture_weights():
    options = {"n": 32, "epochs": 2, "warmup": 1, "channels": 2, "layers": 3, "batch_size": 8}
    clean = a3d.search_architecture("sample", objective="clean", **options)
    robust = a3d.search_architecture("sample", objective="fgsm", eps=0.2, **options)
    assert clean.history[0]["losses"] == pytest.approx(robust.history[0]["losses"], rel=1e-3)
    assert set(robust.history[1]["losses"]) == {"training", "validation", "adversarial"}
    assert not torch.allclose(clean.mix, robust.mix, atol=1e-5)


def test_pgd_training_buys_robustness_and_reloads(data):
    options = {"epochs": 2, "channels": 8, "n": 2000, "lr": 0.05, "device": "cpu"}
    plain = a3d.train("small-cnn", "sample", recipe="standard", **options)
    robust = a3d.train("small-cnn", "sample", eps=0.1, steps=2, out="run", **options)
    before, after = (a3d.evaluate(model, data, eps=0.1, attack="pgd:steps=10") for model in (plain.model, "run"))
    assert before.clean_accuracy > 0.7 and after.robust_accuracy > before.robust_accuracy + 0.15
    assert isinstance(robust.model, nn.Module) and not robust.model.training
    assert torch.allclose(a3d.load("run").model(data[0]), robust.model(data[0]), atol=1e-5)


def test_divergence_is_reported():
    with pytest.raises(a3d.InputError, match="diverged"):
        a3d.train("small-cnn", "sample", recipe="standard", n=256, epochs=3, lr=1e30)
