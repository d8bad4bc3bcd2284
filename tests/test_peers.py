"""APGD and FAB visit the points that pyautoattack's do, from the same start."""

from dataclasses import replace

import pytest
import torch
from helpers import convnet, job
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from torch import nn

from a3d.attacks import APGD, FAB
from a3d.attacks.gradient.apgd import Sparse
from a3d.attacks.loop import Keep
from a3d.attacks.losses import LOSSES

EPS = {"linf": 0.3, "l2": 0.4, "l1": 6.0}


class Path(nn.Module):
    """Notes every point that a model is shown."""

    def __init__(self, model):
        super().__init__()
        self.model, self.points = model, []

    def forward(self, images):
        self.points.append(images.detach().clone())
        return self.model(images)


class Wave(nn.Module):
    """Smooth, so that rounding cannot flip a unit; wavy, so that APGD has to halve its steps."""

    def forward(self, features):
        return features.sin()


@pytest.fixture
def precise(norm):
    """Rounding grows from step to step. pyautoattack's L1 projection takes only float32."""
    torch.set_default_dtype(torch.float32 if norm == "l1" else torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("loss", ["ce", "dlr", "dlr-targeted"])
def test_apgd(norm, loss, precise, monkeypatch):
    # Its L1 projection leaves rounding errors on unchanged pixels, and it then counts those as changed.
    monkeypatch.setattr("pyautoattack.autopgd_base.L0_norm", lambda offset: (offset.abs() > 1e-6).sum((1, 2, 3)))
    model, (images, labels) = convnet(activation=Wave)
    model[-1].weight.data /= 5
    ours, theirs, steps = Path(model), Path(model), 25
    task = job(ours, (images, labels), norm, EPS[norm], keep=Keep.STRONGEST)
    task = replace(task, start=task.begin(random=True, reach=0.01))
    peer = (APGDAttack_targeted if loss == "dlr-targeted" else APGDAttack)(
        theirs, steps, norm.capitalize(), eps=EPS[norm]
    )
    peer.loss, peer.y_target = loss, (labels + 1) % 10
    peer.init_hyperparam(images)
    peer.attack_single_run(images, labels, x_init=task.start)

    if loss == "dlr-targeted":
        task, loss = replace(task, batch=task.batch.against(peer.y_target)), "dlr"
    if norm == "l1":
        task.drive(task.start, Sparse(task.threat, steps), loss)
    else:
        APGD(loss=loss, steps=steps).once(task, False)
    assert len(ours.points) == len(theirs.points) == steps + 1
    gaps = (torch.stack(ours.points) - torch.stack(theirs.points)).abs().amax((2, 3, 4))
    if (norm, peer.loss) == ("l2", "dlr"):
        # Where the label comes third, DLR is constant, and the step follows mere rounding.
        third = torch.stack([model(point).argsort(1)[:, -3] == labels for point in ours.points])
        gaps[1:] *= third.cumsum(0)[:-1] == 0
    gaps = gaps.amax(0)
    assert (gaps > 1e-4).sum() <= (norm == "l1")  # In float32, one image of twelve may meet a tie.


@pytest.mark.parametrize("norm", EPS)
def test_fab(norm):
    model, data = convnet(activation=nn.Tanh, n=4)
    for image, label in zip(*(tensor.split(1) for tensor in data), strict=True):
        ours, theirs = Path(model), Path(model)
        peer = FABAttack_PT(theirs, norm.capitalize(), n_iter=10, targeted=True)
        peer.target_class = 2
        nearest = peer.attack_single_run(image, label, is_targeted=True)
        found = FAB(steps=10, rivals=1).run(job(ours, (image, label), norm, 1.0, keep=Keep.SMALLEST))

        # pyautoattack shows the model most points twice.
        visited = [torch.cat(path.points).flatten(1) for path in (ours, theirs)]
        gaps = torch.cdist(*visited, p=torch.inf)
        assert gaps.amin(0).max() < 1e-3 and gaps.amin(1).max() < 1e-3
        assert torch.allclose(found.point, nearest, atol=1e-3) and not torch.equal(nearest, image)


def test_the_losses_on_a_worked_example():
    logits, label = torch.tensor([[2.0, 5.0, 1.0, -1.0]]), torch.tensor([1])
    batch, p = job(None, (logits, label), "linf", 0).batch, logits.softmax(1)[0]
    expected = {
        "hinge": -3,
        "l1": -5,
        "dlr": -3 / 4,
        "hinge-p": p[0] - p[1],
        "l1-p": -p[1],
        "dlr-p": (p[0] - p[1]) / (p[1] - p[2]),
        "probability-margin": p[0] - p[1],
    }
    for name, value in expected.items():
        assert LOSSES[name](logits, batch) == pytest.approx(float(value))
    assert torch.isclose(
        nn.functional.softplus(LOSSES["ce"](logits, batch)), nn.functional.cross_entropy(logits, label)
    )
