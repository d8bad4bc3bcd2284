"""`auto` against truths that are known without it."""

import json

import numpy as np
import pytest
import torch
from conftest import TESTBED
from helpers import exactly_robust, linear
from pyautoattack import AutoAttack
from scipy.optimize import linprog

import a3d

RECORDS = json.loads((TESTBED / "autoattack.json").read_text()) if TESTBED.is_dir() else [{"model": "none"}]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.015), ("linf", 0.04), ("l2", 0.1), ("l2", 0.3), ("l1", 0.3)])
@pytest.mark.parametrize("classes", [2, 3, 10, 60])
def test_exact_on_a_linear_model(norm, eps, classes):
    model, data = linear(classes, n=30 if norm == "l1" else 100)
    truth = exactly_robust(model, data, eps, norm)
    assert 0 < truth.sum() < len(truth)
    assert torch.equal(a3d.evaluate(model, data, eps=eps, norm=norm).robust, truth)


def test_finds_a_distant_class_with_a_steep_slope():
    model, (images, _) = linear(40, n=100)
    with torch.no_grad():
        model[1].weight[-1] *= 30
        model[1].bias[-1] = -model[1].weight[-1].sum() / 2 - 100
    data = images, model(images).argmax(1)
    assert torch.equal(a3d.evaluate(model, data, eps=0.02).robust, exactly_robust(model, data, 0.02, "linf"))


def test_targeted_matches_a_linear_program():
    model, (images, labels) = linear(n=100)
    targets, eps = (labels + 1) % 10, 0.08
    weight, bias = (tensor.detach().double().numpy() for tensor in model[1].parameters())
    leads = []
    for image, target in zip(images.flatten(1).double().numpy(), targets.tolist(), strict=True):
        rest = np.arange(10) != target
        bounds = [*zip((image - eps).clip(0), (image + eps).clip(max=1), strict=True), (None, None)]
        rows = np.c_[weight[rest] - weight[target], np.ones(9)]
        leads.append(-linprog(np.r_[0 * image, -1], rows, bias[target] - bias[rest], bounds=bounds).fun)
    leads = torch.tensor(leads)
    robust = a3d.evaluate(model, (images, labels), eps=eps, targets=targets).robust
    assert 10 < robust.sum() < 90
    assert torch.equal(robust[leads.abs() > 0.02], leads[leads.abs() > 0.02] < 0)


def test_the_peers_gradient_attacks_break_nothing_more(model, data, baseline):
    images, labels = (tensor[baseline.robust][:40] for tensor in data)
    peer = AutoAttack(model, eps=0.1, seed=0, version="custom", attacks=["apgd-ce", "apgd-t"], device="cpu")
    peer.apgd.n_restarts = 1
    examples = peer.run_standard_evaluation(images, labels)[0]
    assert torch.equal(model(examples).argmax(1), labels)


def test_a_smooth_model_is_cheap_and_raises_no_flag(model, data):
    result = a3d.evaluate(model, data, eps=0.03)
    assert (result.forwards + result.backwards).float().mean() < 50
    assert not result.findings and result.conclusive


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["model"])
def test_no_weaker_than_autoattacks_records(testbed, record):
    zoo, data = testbed
    model, images = getattr(zoo, record["model"])(), data.tensors(record["data"], record["n"])
    result = a3d.evaluate(model, images, eps=record["eps"], norm=record["norm"])
    assert result.conclusive and result.clean.sum() == record["clean"]
    assert result.robust.sum() <= record["robust"]
    saving = 5 if record["model"].startswith("mnist") else 50
    assert saving * (result.forwards + result.backwards).sum() <= record["forwards"] + record["backwards"]


def test_an_image_whose_loss_rises_late_under_l2_is_broken(testbed):
    zoo, data = testbed
    images, labels = data.tensors("cifar10_test", 125)
    kept = [*range(20), 124]  # The first images decide what the survey sees.
    result = a3d.evaluate(zoo.cifar10_resnet20_pgd(), (images[kept], labels[kept]), eps=0.5, norm="l2")
    assert result.clean[-1] and not result.robust[-1]
