import pytest
import torch
from helpers import Counted, convnet, linear
from torch import nn
from torch.nn import functional as F

import a3d
from a3d import smoothness


def closed_forms(model, images):
    weight = model[1].weight.detach().double()
    chances = model(images).detach().double().softmax(1)
    hessians = weight.T @ (chances.diag_embed() - chances[:, :, None] * chances[:, None]) @ weight
    return weight.square().sum().expand(len(images)), hessians.square().sum((1, 2))


@pytest.mark.parametrize("classes", [2, 10])
def test_with_few_classes_both_norms_are_the_closed_forms(classes):
    model, data = linear(classes)
    result = a3d.evaluate(model, data, checks=["jacobian", "hessian"])
    for name, exact in zip(("jacobian", "hessian"), closed_forms(model, data[0]), strict=True):
        assert torch.allclose(result.values[name].double(), exact, rtol=2e-3, atol=1e-6)
        assert result.standard_errors[name] == pytest.approx(float(exact.std()) / 60**0.5, rel=1e-3, abs=1e-3)


def test_with_many_classes_the_estimates_cover_the_closed_forms():
    model, data = linear(100, n=300)
    model[1].weight.data /= 10
    model[1].bias.data /= 10
    result = a3d.evaluate(model, data, checks="jacobian,hessian")
    for name, exact in zip(("jacobian", "hessian"), closed_forms(model, data[0]), strict=True):
        assert abs(result.scores[name] - exact.mean()) < 3 * result.standard_errors[name] < 0.05 * exact.mean()


def test_a_curved_model_has_autograds_whole_hessian():
    model, (images, labels) = convnet(shape=(1, 4, 4), n=3, activation=nn.Tanh)
    labels = (labels + 1) % 10
    whole = torch.autograd.functional.hessian(lambda x: F.cross_entropy(model(x), labels, reduction="sum"), images)
    exact = whole.flatten(1).square().sum(1)
    with torch.no_grad():
        assert torch.allclose(smoothness.hessian(model, images, labels, 500), exact, rtol=0.1)
        many = smoothness.curvature(model, images.repeat(1000, 1, 1, 1), labels.repeat(1000), 1e-3)
    assert torch.allclose(many.view(-1, 3).mean(0), exact, rtol=0.1)


def test_the_norms_have_the_gradients_of_the_closed_forms():
    model, (images, labels) = linear(4, (1, 3, 3), 5)
    weight, chances = model[1].weight, model(images).softmax(1)
    exact = (weight.T @ (chances.diag_embed() - chances[:, :, None] * chances[:, None]) @ weight).square().sum()
    for ours, truth in [
        (smoothness.jacobian(model, images).mean(), weight.square().sum()),
        (smoothness.hessian(model, images, labels).sum(), exact),
    ]:
        assert torch.allclose(*(torch.autograd.grad(value, weight)[0] for value in (ours, truth)), rtol=1e-3, atol=1e-3)


def test_a_softmax_does_not_pass_for_smoothness_and_every_pass_is_counted():
    model, data = convnet()
    counted = Counted(model)
    plain, squashed = (
        a3d.evaluate(m, data, checks="jacobian,hessian") for m in (counted, nn.Sequential(model, nn.Softmax(1)))
    )
    assert squashed.scores == pytest.approx(plain.scores, rel=1e-4)
    assert {"forwards": plain.forwards.sum(), "backwards": plain.backwards.sum()} == counted.counts()


@pytest.mark.parametrize("ending", [torch.softmax, torch.log_softmax])
def test_a_scale_before_the_softmax_counts(ending):
    model, data = convnet()
    plain, ended = (
        a3d.evaluate(m, data, checks="jacobian") for m in (lambda x: 9 * model(x), lambda x: ending(9 * model(x), 1))
    )
    assert ended.scores == pytest.approx(plain.scores, rel=1e-4)


def test_a_sure_model_has_a_hessian_of_zero():
    model, data = linear(n=4)
    assert a3d.evaluate(lambda images: 1e4 * model(images), data, checks="hessian").scores["hessian"] < 1e-30


@pytest.mark.parametrize("inplace", [False, True])
def test_a_hard_sigmoid_has_its_exact_hessian(inplace):
    first, last, images = nn.Linear(12, 6), nn.Linear(6, 3), 20 * torch.rand(1, 3, 2, 2)
    model = nn.Sequential(nn.Flatten(), first, nn.Hardsigmoid(inplace), last)

    def loss(point):
        return F.cross_entropy(last((first(point.flatten(1)) / 6 + 0.5).clamp(0, 1)), torch.tensor([1]))

    expected = torch.autograd.functional.hessian(loss, images).square().sum()
    assert torch.allclose(smoothness.hessian(model, images, torch.tensor([1])), expected, rtol=1e-2, atol=0)


def test_attention_has_a_hessian():
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0, batch_first=True)
    model = nn.Sequential(nn.Flatten(2), layer, nn.Flatten(), nn.Linear(48, 3))
    assert a3d.evaluate(model, (torch.rand(3, 3, 4, 4), [0, 1, 2]), checks="hessian").scores["hessian"] > 0


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: (x * 255).round() / 255,
        torch.Tensor.detach,
        lambda x: 0.9 * x.detach() + 0.1 * x,
        lambda x: torch.tensor(x.numpy()),
    ],
)
def test_a_model_without_gradients_gets_no_norm(hide):
    model, data = convnet(n=3)
    with pytest.raises(a3d.InputError, match="Leave it out of checks"):
        a3d.evaluate(lambda images: model(hide(images)), data, checks="jacobian")
    result = a3d.evaluate(lambda images: model(hide(images)), data, checks="all", eps=0)
    assert "corruption" in result.scores and not {"jacobian", "hessian"} & result.scores.keys()
    assert sum("left out" in finding for finding in result.findings) == 2
