"""CUDA or MPS gives the CPU's answers."""

import pytest
import torch
from helpers import exactly_robust, linear

import a3d
from a3d.attacks.attack import CATALOGUE, PRESETS, resolve
from a3d.core import devices, seeding
from a3d.training.replay import Replays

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


@pytest.mark.parametrize("method", ["darts", "pc-darts", "fair-darts", "nasp", "weight-sharing", "predictor"])
def test_searches_agree_with_the_cpu(method, data):
    options = {"method": method, "eps": 0.05, "epochs": 2, "channels": 4, "layers": 3, "batch_size": 16, "trials": 2}
    expected, result = (
        a3d.search_architecture(data, objective="fgsm+fog", precision="full", steps=1, device=device, **options)
        for device in ("cpu", DEVICE)
    )
    for ours, theirs in zip(result.history, expected.history, strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=0.05)
    assert [trial.cost for trial in result.trials] == pytest.approx([trial.cost for trial in expected.trials], abs=0.2)


def test_a_replayed_graph_follows_its_inputs_and_weights():
    layer, replays = torch.nn.Conv2d(2, 2, 3).to(DEVICE), Replays()

    def work(images):
        return torch.autograd.grad(layer(images).square().sum(), layer.weight)

    for images in torch.rand(3, 4, 2, 6, 6, device=DEVICE):
        assert torch.allclose(replays("work", work, images)[0], work(images)[0], rtol=1e-2, atol=1e-2)
        layer.weight.data += 0.1
    assert work not in replays.captured.values()


@pytest.mark.parametrize("recipe", ["pgd", "fast", "trades", "mart"])
def test_training_in_low_precision_learns(recipe, data):
    options = {"epochs": 3, "channels": 16, "layers": 3, "lr": 0.1, "steps": 2, "awp": 0.005, "average": 0.9}
    model = a3d.train("darts-v2", "sample", recipe=recipe, eps=0.05, auxiliary=0.4, device=DEVICE, **options).model
    assert a3d.evaluate(model, data, eps=0.05, attack="pgd:steps=10").robust_accuracy > 0.4


def test_the_loop_runs():
    tiny = {"eps": 0.1, "n": 64, "epochs": 2, "channels": 4, "layers": 3, "device": DEVICE}
    attack = a3d.search_attack("sample", "sample", eps=0.1, n=40, trials=4, steps=2, device=DEVICE).best
    genotype = a3d.search_architecture("sample", objective=attack, out="cell", **tiny).genotype
    model = a3d.train(genotype, "sample", steps=2, out="model", **tiny).model
    results = [a3d.evaluate(source, "sample", eps=0, n=50) for source in (model, "model")]
    assert torch.equal(results[0].predictions, results[1].predictions)
