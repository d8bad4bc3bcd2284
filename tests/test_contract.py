"""What every attack promises."""

import random

import numpy as np
import pytest
import torch
from helpers import Counted, convnet, distance, exactly_robust, linear

import a3d
from a3d.attacks.attack import CATALOGUE, resolve
from a3d.attacks.losses import LOSSES

EPS = {"linf": 0.02, "l2": 0.2, "l1": 1.0}
QUICK = {
    "auto": "auto",
    "autoattack": "autoattack",
    "cw": "cw:steps=20,searches=2",
    "ddn": "ddn:steps=50",
    "fgsm": "fgsm",
    "tiled-noise": "tiled-noise",
    "sequence": {
        "name": "sequence",
        "cells": [{"attack": "fgsm", "magnitude": 0.5}, {"attack": "apgd:steps=5", "restart": False}],
    },
}
QUICK |= {name: f"{name}:budget=150" for name in ("square", "auto-query", "bandits", "parsimonious", "rays", "dfo")}
QUICK |= {name: f"{name}:budget=150,tiles=4" for name in ("dfo-c-cauchy", "dfo-d-diagonal-cma")}
ATTACKS = {name: resolve(QUICK.get(name, f"{name}:steps=15,restarts=2")) for name in CATALOGUE | QUICK}
CASES = [
    (name, norm) for name, attack in ATTACKS.items() for norm in attack.norms if (name, norm) != ("sequence", "l1")
]
every_attack = pytest.mark.parametrize(("name", "norm"), CASES)


@pytest.fixture(autouse=True)
def _short_protocol(monkeypatch):
    members = a3d.attacks.AutoAttack._members
    monkeypatch.setattr(
        a3d.attacks.AutoAttack, "_members", lambda self, random: [ATTACKS[a.name] for a in members(self, random=random)]
    )


@every_attack
@pytest.mark.parametrize(("classes", "shape"), [(2, (1, 7, 9)), (3, (3, 8, 5)), (1000, (3, 6, 6))])
def test_examples_are_allowed_and_passes_are_counted(name, norm, classes, shape):
    network, (images, labels) = convnet(classes, shape, n=8)
    model, eps = Counted(network), EPS[norm] * (4 if classes < 10 else 1)
    result = a3d.evaluate(model, (images, labels), eps=eps, norm=norm, attack=ATTACKS[name])

    assert model.counts() == {"forwards": result.forwards.sum(), "backwards": result.backwards.sum()}
    assert result.examples.min() >= 0 and result.examples.max() <= 1
    assert distance(result.examples, images, norm).max() <= eps * (1 + 1e-5) + 2e-7
    assert torch.equal(network(result.examples).argmax(1) == labels, result.robust)
    assert torch.equal(result.examples[result.robust], images[result.robust])
    assert not result.robust.all() or name == "tiled-noise"  # One shot may well miss.
    assert result.conclusive


@every_attack
def test_nothing_is_left_changed(name, norm):
    model, (images, labels) = convnet()
    model.train()[0].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[0].bias.requires_grad_(False)

    def state():
        tensors = [images, labels, torch.get_rng_state(), *model.state_dict().values()]
        weights = [(w.requires_grad, w.stride(), w.grad is None or w.grad.tolist()) for w in model.parameters()]
        modules = [(m.training, type(m), len(m._forward_hooks)) for m in model.modules()]
        return [t.tolist() for t in tensors], weights, modules, random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    a3d.evaluate(model, (images, labels), eps=EPS[norm], norm=norm, attack=ATTACKS[name])
    assert state() == before


@every_attack
def test_an_image_gets_the_same_draws_in_any_company(name, norm):
    model, (images, labels) = linear(n=12)
    options = {"eps": 3 * EPS[norm], "norm": norm, "attack": ATTACKS[name]}
    together = a3d.evaluate(model.double(), (images, labels), **options)
    apart = a3d.evaluate(model, (images, labels), n=7, batch_size=2, **options)
    assert torch.equal(apart.robust, together.robust[:7])
    assert torch.allclose(apart.examples, together.examples[:7], atol=1e-5)
    assert not apart.robust.all()


@every_attack
def test_no_attack_beats_the_closed_form(name, norm):
    model, data = linear(n=25)
    result = a3d.evaluate(model, data, eps=EPS[norm], norm=norm, attack=ATTACKS[name])
    assert (result.robust >= exactly_robust(model, data, EPS[norm], norm)).all()


@every_attack
def test_a_targeted_attack_counts_only_its_target(name, norm):
    model, (images, labels) = convnet(5)
    targets = model(images).argsort(1)[:, -3]
    result = a3d.evaluate(model, (images, labels), eps=6 * EPS[norm], norm=norm, attack=ATTACKS[name], targets=targets)
    assert torch.equal(model(result.examples).argmax(1) == targets, ~result.robust)
    assert not result.robust.all()


@every_attack
def test_eight_bit_examples_survive_saving(name, norm):
    model, (images, labels) = convnet()
    result = a3d.evaluate(model, (images, labels), eps=2 * EPS[norm], norm=norm, attack=ATTACKS[name], bits=8)
    saved = (result.examples * 255).round().byte() / 255
    assert torch.equal(saved, result.examples)
    assert distance(saved, images, norm).max() <= 2 * EPS[norm] + 1e-5
    assert not result.robust.all()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("classes", [2, 10])
def test_every_loss_finds_most_of_what_there_is(loss, classes):
    model, data = linear(classes)
    breakable = ~exactly_robust(model, data, 0.06, "linf")
    broken = ~a3d.evaluate(model, data, eps=0.06, attack=f"apgd:steps=20,loss={loss}").robust
    assert broken.sum() >= 0.5 * breakable.sum() > 0


@pytest.mark.parametrize("name", ATTACKS)
def test_a_saved_attack_loads_equal(name):
    ATTACKS[name].save("attack.json")
    assert resolve("attack.json") == ATTACKS[name]
