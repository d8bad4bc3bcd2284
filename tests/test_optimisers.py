"""The batched optimisers, step by step beside the libraries that the tiling paper used."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from a3d.attacks.query.optimisers.cma import CMA, DiagonalCMA
from a3d.attacks.query.optimisers.covariance import Covariance, Update
from a3d.attacks.query.optimisers.powell import Powell
from a3d.attacks.query.optimisers.simple import CauchyOnePlusOne, DifferentialEvolution, OnePlusOne
from a3d.attacks.query.tiles import OPTIMISERS
from a3d.core import seeding

cma = pytest.importorskip("cma")
ng = pytest.importorskip("nevergrad")


def started(kind, dimension, count=2, budget=10**6):
    return kind(seeding.keys(0, torch.arange(count)), torch.zeros(count, dimension), budget)


def valley(points):
    """A cost whose axes are coupled, and of different scales."""
    points = np.asarray(points, float)
    return (np.linspace(1, 5, points.shape[-1]) * (points + 0.5 * np.roll(points, 1, -1) - 3) ** 2).sum(-1)


def advance(optimiser, steps, cost=valley):
    """The candidates of the last row, and their costs."""
    candidates, costs = [], []
    for _ in range(steps):
        points = optimiser.ask()
        loss = -torch.tensor(cost(points.numpy())).float()
        optimiser.tell(loss)
        candidates.append(points[-1].double().numpy())
        costs.append(-float(loss[-1]))
    return candidates, costs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [CMA, DiagonalCMA])
@pytest.mark.parametrize(("dimension", "generations"), [(12, 40), (100, 40), (330, 30)])
def test_cma_follows_the_library_given_the_same_samples(kind, dimension, generations):
    ours = started(kind, dimension)
    # The library has since doubled its damping of two-point adaptation.
    options = {"CMA_diagonal": kind.diagonal, "verbose": -9, "vv": {"TPA_damp": 0.7 + math.log(dimension)}, "seed": 1}
    if kind is CMA or dimension < 300:  # It has also come to choose that rule more often.
        options["AdaptSigma"] = cma.sigma_adaptation.CMAAdaptSigmaCSA
    theirs = cma.CMAEvolutionStrategy(np.zeros(dimension), 1, options)
    if kind is CMA:
        theirs.sm.C = np.eye(dimension)  # It starts a hair away from the identity.
    for generation in range(generations):
        asked = theirs.ask()
        if kind is CMA:
            ours.ask()
            root = theirs.sm.B * theirs.sm.D @ theirs.sm.B.T
            assert ours.steps()[-1].numpy() == pytest.approx(ours.draws[-1].numpy() @ root, abs=2e-3)
        candidates, costs = advance(ours, theirs.popsize)
        if generation and kind.diagonal and dimension >= 300:
            for at in (0, 1):  # The pair's length is a random draw, so only its direction can be compared.
                assert np.corrcoef(candidates[at] - theirs.mean, asked[at] - theirs.mean)[0, 1] > 0.9999
        theirs.tell(candidates, costs, check_points=False)
        assert ours.centre[-1].numpy() == pytest.approx(theirs.mean, abs=1e-4)
        assert float(ours.sigma[-1]) == pytest.approx(theirs.sigma, rel=2e-3)
        assert ours.pc[-1].numpy() == pytest.approx(theirs.pc, abs=5e-3)
        if kind.diagonal:
            assert ours.scales[-1].numpy() == pytest.approx(theirs.sigma_vec.scaling, rel=2e-3)
    if kind is CMA:
        matrix = ours.covariance.after(ours.updates).times(torch.eye(dimension).expand(2, -1, -1))[-1].numpy()
        learnt = np.abs(theirs.sm.C - np.eye(dimension)).max()
        assert matrix == pytest.approx(theirs.sm.C, abs=0.003 * learnt)


@pytest.mark.parametrize("rank", [5, 60])
@pytest.mark.parametrize("weight", [1e-5, 0.01, 100])
def test_the_root_of_a_covariance_is_exact_in_either_form(rank, weight):
    vectors, points = torch.randn(2, rank, 40), torch.randn(2, 7, 40)
    update = Update(torch.tensor([0.1, 0.2]), vectors, torch.full((2, rank), weight))
    covariance = Covariance.identity(points[:, 0]).after([update])
    matrix = (1 - update.shrink).view(2, 1, 1) * torch.eye(40) + weight * vectors.mT @ vectors
    values, axes = torch.linalg.eigh(matrix.double())
    expected = points.double() @ (axes * values.sqrt()[:, None]) @ axes.mT
    assert bool(covariance.dense.numel()) == (rank >= 40)
    assert (covariance.root_times(points) - expected).norm() < 2e-4 * expected.norm()


@pytest.mark.parametrize(("kind", "name"), [(OnePlusOne, "OnePlusOne"), (CauchyOnePlusOne, "CauchyOnePlusOne")])
def test_one_plus_one_follows_nevergrad(kind, name):
    ours, theirs = started(kind, 20), ng.optimizers.registry[name](20, budget=200)
    for step in range(100):
        (point,), (cost,) = advance(ours, 1)
        assert step or not point.any()
        theirs.tell(theirs.parametrization.spawn_child(new_value=point), cost)
        assert float(ours.sigma[-1]) == pytest.approx(theirs._sigma, rel=1e-4)
    assert ours.centre[-1].numpy() == pytest.approx(theirs.current_bests["pessimistic"].parameter.value)


def test_differential_evolution_does_as_well_as_nevergrad():
    ours = started(DifferentialEvolution, 20, count=8)
    advance(ours, 600)
    theirs = []
    for seed in range(8):
        peer = ng.optimizers.DE(20, budget=600)
        peer.parametrization.random_state.seed(seed)
        theirs.append(valley(peer.minimize(valley).value))
    assert -float(ours.losses.amax(1).mean()) == pytest.approx(np.mean(theirs), rel=0.25)


def test_powell_asks_for_the_points_that_scipy_does():
    def bumpy(points):
        return np.float32(valley(points) + 4 * np.sin(3 * np.asarray(points, float)).sum(-1))

    def cost(point):
        asked.append(point.copy())
        return float(bumpy(np.float32(point)))

    asked = []
    minimize(cost, np.zeros(3), method="Powell", tol=0, options={"maxfev": 600})
    assert len(asked) > 500
    assert np.array(advance(started(Powell, 3), len(asked), bumpy)[0]) == pytest.approx(np.array(asked), abs=1e-5)


@pytest.mark.parametrize("kind", OPTIMISERS.values())
@pytest.mark.parametrize("cost", [lambda points: 0 * points[:, 0], lambda points: -np.tanh(points).sum(1)])
def test_an_optimum_at_infinity_or_a_flat_loss_overflows_nothing(kind, cost):
    assert np.isfinite(advance(started(kind, 6), 3000, cost)[0]).all()
