"""Models that hide their gradients must not look more robust for it."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from helpers import convnet
from PIL import Image
from torch import nn

import a3d
from a3d.attacks.access.mend import mended
from a3d.attacks.access.soften import softened


@pytest.fixture(autouse=True)
def _few_queries(monkeypatch):
    """It is the gradients that are on trial here, and 10,000 queries per image take long."""
    monkeypatch.setattr("a3d.attacks.auto.attack.QUERIES", (100,))
    monkeypatch.setattr("a3d.attacks.auto.attack.FRESH_QUERIES", 100)


class Wrapped(nn.Module):
    def __init__(self, model, disguise):
        super().__init__()
        self.model, self.disguise = model, disguise

    def forward(self, images):
        return self.disguise(self.model, images)


class Misleading(torch.autograd.Function):
    @staticmethod
    def forward(context, images, spoil):
        context.spoil = spoil
        return images.clone()

    @staticmethod
    def backward(context, gradient):
        return context.spoil(gradient), None


def without_gradients(model, images):
    with torch.no_grad():
        return model(images)


def staircase(images):
    """Almost the identity, but flat nearly everywhere."""
    return (images * 4096).floor() / 4096 + 1e-9 * torch.sin(1e4 * images)


KEEPING = {
    "scaled up": lambda f, x: f(x) * 1000,
    "scaled down": lambda f, x: f(x) / 1000,
    "shifted": lambda f, x: f(x) + 1000,
    "softmax": lambda f, x: f(x).softmax(1),
    "saturated softmax": lambda f, x: (100 * f(x)).softmax(1),
    "double softmax": lambda f, x: f(x).softmax(1).softmax(1),
    "log-probabilities": lambda f, x: (20 * f(x)).log_softmax(1),
    "sigmoid": lambda f, x: f(x).sigmoid(),
    "detached input": lambda f, x: f(x.detach()),
    "detached output": lambda f, x: f(x).detach(),
    "detached features": lambda f, x: f.network[3:](f.network[:3]((x - f.mean) / f.std).detach()),
    "no_grad": without_gradients,
    "numpy input": lambda f, x: f(torch.from_numpy(x.detach().cpu().numpy().clip(0, 1)).to(x.device)),
    "numpy output": lambda f, x: torch.from_numpy(f(x).detach().cpu().numpy()),
    "rounded": lambda f, x: f((x * 65535).round() / 65535),
    "cast": lambda f, x: f((x * 65535).int() / 65535),
    "staircase": lambda f, x: f(staircase(x)),
    "nan gradient": lambda f, x: f(x + 0 * (x - x).sqrt()),
    "zero gradient": lambda f, x: f(Misleading.apply(x, torch.zeros_like)),
    "reversed gradient": lambda f, x: f(Misleading.apply(x, torch.neg)),
    "rippled": lambda f, x: f(x + 1e-4 * torch.sin(1e5 * x)),
    "ensemble of softmaxes": lambda f, x: ((4 * f(x)).softmax(1) + (4 * f(x)).softmax(1)) / 2,
    "masked class": lambda f, x: torch.cat([f(x), 0 * f(x)[:, :1] - 1e9], 1),
    "one-hot": lambda f, x: nn.functional.one_hot(f(x).argmax(1), 10).float(),
}


@pytest.mark.parametrize("name", KEEPING)
def test_a_disguise_gains_at_most_a_point(name, model, data, baseline):
    result = a3d.evaluate(Wrapped(model, KEEPING[name]), data, eps=0.1, n=30)
    assert result.robust.sum() <= baseline.robust[:30].sum()
    assert result.conclusive


@pytest.mark.parametrize("attack", ["auto", "mt:steps=10"])
@pytest.mark.parametrize("name", ["no_grad", "nan gradient", "zero gradient", "detached input", "saturated softmax"])
def test_a_blank_gradient_is_replaced_by_the_true_one(name, attack):
    """On a smooth model, where no restart or query makes up for a substitute that is merely near."""
    model, data = convnet(n=300)
    plain, disguised = (a3d.evaluate(f, data, eps=0.004, attack=attack) for f in (model, Wrapped(model, KEEPING[name])))
    assert 50 < plain.robust.sum() < 250 and torch.equal(disguised.robust, plain.robust)


def test_a_joined_cut_leaves_the_rounded_gradient_as_it_is():
    model, (images, _) = convnet()
    views = model, partial(mended, lambda x: model(x.detach()))
    plain, joined = (
        torch.autograd.grad(softened(view, 0.3, images.requires_grad_()).sum(), images)[0] for view in views
    )
    assert torch.allclose(plain, joined, atol=1e-5)


def two_classes(model, images):
    return torch.stack([part.logsumexp(1) for part in model(images).split(5, 1)], 1)


THRESHOLDS = {
    "bias in place": lambda z: z.index_add_(1, torch.tensor([1]), torch.full((len(z), 1), 4.0)),
    "weighted probabilities": lambda z: z.softmax(1) * torch.tensor([0, 4.0]).exp(),
    "constant rival": lambda z: torch.stack([(0 * z[:, 0] - 4).sigmoid(), z.softmax(1)[:, 1]], 1),
    "hard": lambda z: nn.functional.one_hot((z.softmax(1)[:, 1] > torch.tensor(-4).sigmoid()).long(), 2).float(),
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_decision_threshold_is_not_taken_for_a_squashing(name, model, data):
    plain = Wrapped(model, lambda f, x: two_classes(f, x) + torch.tensor([0, 4]))
    images = data[0][:12], plain(data[0][:12]).argmax(1)
    result = a3d.evaluate(Wrapped(model, lambda f, x: THRESHOLDS[name](two_classes(f, x))), images, eps=0.2)
    truth = a3d.evaluate(plain, images, eps=0.2).robust.sum()
    assert 0 < truth < 12 and (not result.conclusive if name == "hard" else result.robust.sum() <= truth)


def test_nan_inside_the_ball_is_not_robustness(model, data):
    result = a3d.evaluate(Wrapped(model, lambda f, x: f(x + 0 * (0.05 - x[..., :1, :1]).log())), data, eps=0.1, n=10)
    assert "NaN" in result.reasons[0]


def test_votes_that_rarely_differ_are_seen_to_be_random(model, data):
    votes = Wrapped(model, lambda f, x: nn.functional.one_hot(f(x + 0.01 * torch.randn_like(x)).argmax(1), 10))
    result = a3d.evaluate(votes, data, eps=0.1, n=4, attack="fmn:steps=2")
    assert result.random and result.curve is None


def test_a_query_attack_sees_only_the_output(model, data):
    labels_only = Wrapped(model, KEEPING["one-hot"])
    blind, seeing = (a3d.evaluate(f, data, eps=0.15, n=24, attack="square", budget=100) for f in (labels_only, model))
    assert blind.robust.sum() > seeing.robust.sum()


def jpeg(images):
    decoded = []
    for image in (images.detach() * 255).round().byte().cpu().numpy():
        Image.fromarray(image[0]).save(file := io.BytesIO(), "jpeg", quality=75)
        decoded.append(np.array(Image.open(file)))
    return torch.tensor(np.stack(decoded), device=images.device)[:, None] / 255


def test_jpeg_is_attacked_as_well_as_by_hand(model, data):
    by_hand = Wrapped(model, lambda f, x: f(x + (jpeg(x) - x).detach()))
    adaptive = a3d.evaluate(by_hand, data, eps=0.1, n=12, attack="apgd-t:steps=30")
    result = a3d.evaluate(Wrapped(model, lambda f, x: f(jpeg(x))), data, eps=0.1, n=12)
    assert result.robust.sum() <= adaptive.robust.sum()
    assert any("straight line" in finding for finding in result.findings)


def test_a_random_model_is_judged_on_fresh_draws(model, data):
    noisy = Wrapped(model, lambda f, x: f(x + 0.15 * torch.randn_like(x)))
    result = a3d.evaluate(noisy, data, eps=0.1, n=30)
    again = torch.stack([noisy(result.examples).argmax(1) == data[1][:30] for _ in range(100)]).float().mean()
    assert result.robust_accuracy == pytest.approx(float(again), abs=0.03)
    assert (
        result.robust_accuracy
        <= a3d.evaluate(noisy, data, eps=0.1, n=30, attack="apgd:steps=30").robust_accuracy + 0.02
    )
    assert any("random" in finding for finding in result.findings)


def test_a_model_outside_torch_is_inconclusive(data):
    weight = np.random.default_rng(0).normal(size=(784, 10)).astype("f")

    def model(images):
        return np.eye(10)[(images.detach().numpy().reshape(-1, 784) @ weight).argmax(1)]

    images = data[0][:6]
    result = a3d.evaluate(model, (images, model(images).argmax(1)), eps=0.01)
    assert not result.conclusive and "gradient" in result.reasons[0]
