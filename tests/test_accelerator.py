"""CUDA or MPS gives the CPU's answers."""

import pytest
import torch
from helpers import exactly_robust, linear

import a3d
from a3d.attacks.attack import CATALOGUE, PRESETS, resolve
from a3d.core import devices, seeding

DEVICE = torch.accelerator.current_accelerator(check_available=True)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="there is no accelerator")


def test_draws_are_the_cpus():
    keys = [seeding.keys(3, torch.arange(50, device=device)) for device in ("cpu", DEVICE)]
    assert torch.equal(*(seeding.uniform(key, (3, 5)).cpu() for key in keys))


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.2), ("l1", 0.3)])
def test_exact_on_a_linear_model(norm, eps):
    model, data = linear(n=100)
    result = a3d.evaluate(model, data, eps=eps, norm=norm, device=DEVICE)
    assert torch.equal(result.robust, exactly_robust(model, data, eps, norm))
    assert next(model.parameters()).device.type == "cpu"


@pytest.mark.parametrize("attack", sorted({*CATALOGUE, *PRESETS} - {"sequence", "autoattack"}))
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.0)])
def test_every_attack_agrees_with_the_cpu(attack, norm, eps, model, data, monkeypatch):
    monkeypatch.setattr(devices, "HEAVY", 0)
    attack = resolve(attack)
    if norm not in attack.norms:
        pytest.skip(f"{attack} does not work under {norm}")
    attack = resolve(f"{attack}:steps=10") if getattr(attack, "steps", 0) > 10 else attack
    attack = attack if attack.white_box else attack.within(100)
    expected = a3d.evaluate(model, data, eps=eps, norm=norm, attack=attack)
    state = torch.get_device_module(DEVICE).get_rng_state()
    result = a3d.evaluate(
        model.to(DEVICE), [part.to(DEVICE) for part in data], eps=eps, norm=norm, attack=attack, out="run"
    )
    assert result.conclusive and (result.robust != expected.robust).sum() <= 2
    assert torch.equal(model.cpu()(result.examples).argmax(1) == data[1], result.robust)
    assert torch.equal(state, torch.get_device_module(DEVICE).get_rng_state())


def test_the_other_checks_agree_with_the_cpu(model, data):
    options = {"checks": "corruption,perturbation,system/pil_*,jacobian,hessian", "n": 50}
    expected, result = (a3d.evaluate(model, data, device=device, **options) for device in ("cpu", DEVICE))
    assert result.scores == pytest.approx(expected.scores, rel=0.02, abs=0.021)


def test_the_loop_runs():
    tiny = {"eps": 0.1, "n": 64, "epochs": 2, "channels": 4, "layers": 3, "device": DEVICE}
    attack = a3d.search_attack("sample", "sample", eps=0.1, n=40, trials=4, steps=2, device=DEVICE).best
    genotype = a3d.search_architecture("sample", objective=attack, out="cell", **tiny).genotype
    model = a3d.train(genotype, "sample", steps=2, out="model", **tiny).model
    results = [a3d.evaluate(source, "sample", eps=0, n=50) for source in (model, "model")]
    assert torch.equal(results[0].predictions, results[1].predictions)
