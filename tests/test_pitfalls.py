"""Ordinary cases in which other tools crash, or are silently wrong. A linear model's exact answer is the oracle."""

import re
from importlib.metadata import requires
from urllib.error import URLError

import numpy as np
import pytest
import torch
from helpers import convnet, exactly_robust, linear
from torch import nn

import a3d

EPS = 0.02


def exact(model, data):
    truth = exactly_robust(model, data, EPS, "linf")
    assert 0 < truth.sum() < len(truth)
    return truth


@pytest.mark.parametrize(
    ("classes", "shape"), [(2, (3, 6, 6)), (3, (1, 9, 9)), (5, (3, 4, 12)), (8, (3, 7, 5)), (9, (3, 6, 6))]
)
def test_any_classes_and_shape(classes, shape):
    model, data = linear(classes, shape)
    assert a3d.evaluate(model, data, eps=EPS).robust.equal(exact(model, data))


def gap(model, images):
    return model(images).diff(dim=1)


ONE_OUTPUT = {
    "logit": gap,
    "squeezed logit": lambda f, x: gap(f, x).squeeze(),
    "small logit": lambda f, x: gap(f, x) / 100,
    "probability": lambda f, x: gap(f, x).sigmoid(),
    "saturated probability": lambda f, x: (50 * gap(f, x)).sigmoid()[:, 0],
}


@pytest.mark.parametrize("name", ONE_OUTPUT)
def test_one_output(name):
    model, data = linear(2)
    result = a3d.evaluate(lambda images: ONE_OUTPUT[name](model, images), data, eps=EPS)
    assert result.clean.all() and result.robust.equal(exact(model, data)) and result.conclusive
    assert f"read as a {name.split()[-1]}" in result.findings[-1]


OUTPUTS = {
    "softmax": lambda f, x: f(x).softmax(1),
    "log-softmax": lambda f, x: f(x).log_softmax(1),
    "times 1000": lambda f, x: 1000 * f(x),
    "all negative": lambda f, x: f(x) - 100,
    "saturated softmax": lambda f, x: (100 * f(x)).softmax(1),
    "nan gradient on black": lambda f, x: f(x.sqrt().square()),
    "numpy step": lambda f, x: f(torch.from_numpy(x.detach().numpy().copy())),
    "in place": lambda f, x: f(x.relu_()),
    "squeezed": lambda f, x: f(x).squeeze(),
    "convolutional head": lambda f, x: f(x)[..., None, None],
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_any_output(name):
    model, data = linear()
    result = a3d.evaluate(lambda images: OUTPUTS[name](model, images), data, eps=EPS)
    assert result.robust.equal(exact(model, data)) and result.conclusive


def test_rounding_to_eight_bits_inside_the_model():
    model, (images, _) = linear(n=30)
    data = (images := (255 * images).round() / 255), model(images).argmax(1)
    result = a3d.evaluate(lambda x: model((255 * x).round() / 255), data, eps="5/255")
    assert result.robust.equal(exactly_robust(model, data, 5 / 255, "linf"))


@pytest.mark.parametrize("shift", [lambda z: z - 100, lambda z: z.log_softmax(1)])
def test_cw_minds_no_shift(shift):
    model, data = linear(n=20)
    options = {"eps": 0.2, "norm": "l2", "attack": "cw:steps=50,searches=2"}
    plain, shifted = (a3d.evaluate(f, data, **options).robust for f in (model, lambda x: shift(model(x))))
    assert shifted.equal(plain) and plain.sum() < 15


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_to_the_ball(dtype):
    model, data = linear()
    truth, result = exact(model, data), a3d.evaluate(model.to(dtype), data, eps=EPS)
    assert (result.examples - data[0]).abs().max() <= EPS + 2e-7 and (result.robust != truth).sum() <= 2
    assert (model(result.examples.to(dtype)).argmax(1) == data[1]).equal(result.robust)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y.int()),
        lambda x, y: (x.contiguous(memory_format=torch.channels_last), y.numpy().astype(np.uint8)),
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
        lambda x, y: [{"pixel_values": image, "label": label} for image, label in zip(x.numpy(), y, strict=True)],
    ],
)
def test_any_input(form):
    model, data = linear()
    assert a3d.evaluate(model, form(*data), eps=EPS).robust.equal(exact(model, data))


def test_one_image():
    model, data = linear()
    for at in (int(exact(model, data).long().argmax()), int(exact(model, data).long().argmin())):
        result = a3d.evaluate(model, [part[at : at + 1] for part in data], eps=EPS, out=f"run{at}")
        assert result.robust[0] == exact(model, data)[at] and result.conclusive


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f, x, y: (lambda images: f(images)[:, [9, *range(9)]] + torch.eye(10)[0] * -1e4, (x, y)), "label \\+1"),
        (lambda f, x, y: (f, (x, 9 - y)), "numbered otherwise"),
        (lambda f, x, y: (lambda images: f(images / 255), (x, y)), "normalisation"),
        (lambda f, x, y: (nn.Sequential(nn.Flatten(), nn.Linear(784, 1000)), (x, y)), "weights"),
    ],
)
def test_a_model_near_chance_is_inconclusive_and_the_cause_is_named(change, cause, model, data):
    arguments = change(model, *data)
    result = a3d.evaluate(*arguments, eps=0.01, attack="fgsm", out="run")
    assert not result.conclusive and a3d.load("run").reasons == result.reasons
    with pytest.raises(a3d.InputError, match=f"80.0% is expected.*{cause}"):
        a3d.evaluate(*arguments, eps=0.01, expected_accuracy=0.8)
    assert a3d.evaluate(*arguments, checks="corruption/fog/1", expected_accuracy=0).conclusive
    assert not a3d.search_attack(*arguments, eps=0.01, trials=1, steps=1, operations="fgsm").conclusive


@pytest.mark.parametrize("n", [20, 400])
def test_a_model_that_always_says_the_commonest_class_is_not_robust(n):
    images, labels = torch.rand(n, 1, 4, 4), (torch.arange(n) % 10 == 0).long()
    result = a3d.evaluate(lambda x: x.flatten(1)[:, :2] + torch.tensor([9, 0]), (images, labels), eps=0.1)
    assert result.robust_accuracy == 0.9 and "most images class 0" in result.reasons[0]


def test_the_shipped_model_has_its_accuracy():
    assert a3d.evaluate("sample", "sample", eps=0).clean_accuracy == pytest.approx(0.857, abs=0.002)


def test_a_relu_may_work_in_place():
    model, data = convnet(n=40)
    expected = a3d.evaluate(model, data, eps=0.02).robust
    model[2].inplace = True
    assert a3d.evaluate(model, data, eps=0.02).robust.equal(expected) and 0 < expected.sum() < 40


def test_queries_that_beat_gradients_are_a_doubt_with_a_next_step():
    model, data = linear()
    mirrored = lambda x: 2 * model(x).detach() - model(x)  # noqa: E731
    cells = [{"attack": "pgd:steps=2"}, {"attack": "square:budget=300"}]
    result = a3d.evaluate(mirrored, data, eps=EPS, attack={"name": "sequence", "cells": cells})
    assert re.match("Queries broke .* Evaluate the model without", result.reasons[0])


def test_a_failed_download_names_the_way_out(monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setenv("A3D_DATA", "cache")
    monkeypatch.setattr("torchvision.datasets.cifar.download_and_extract_archive", offline)
    with pytest.raises(a3d.InputError, match="Without a network"):
        a3d.evaluate("sample", "cifar10", eps=0.1)


def test_held_out_images_keep_no_graph_of_the_weights():
    model, data = convnet(n=40)
    graphs = []
    model[-1].register_forward_hook(
        lambda layer, *_: graphs.append((layer.training, layer.weight.requires_grad and torch.is_grad_enabled()))
    )
    a3d.train(model, data, recipe="standard", epochs=1, holdout=10)
    assert graphs[-1] == (False, False)


def test_no_dependency_has_an_upper_bound():
    assert not [line for line in requires("a3d") if re.search("<|==|~=", line.partition(";")[0])]
