"""Properties of the geometry and of the random draws."""

import pytest
import torch
from helpers import best_gain, distance
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from a3d.core import seeding
from a3d.core.threat import Threat


@st.composite
def problems(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))
    shape = (3, draw(st.sampled_from([1, 3])), draw(st.integers(1, 32)), draw(st.integers(2, 32)))
    origin = torch.randint(-40, 300, shape, generator=generator).clamp(0, 255) / 255
    direction = torch.randn(shape, generator=generator) * 10 ** draw(st.floats(-6, 2))
    return draw(st.sampled_from(["linf", "l2", "l1"])), 10 ** draw(st.floats(-2.5, -0.05)), origin, direction


@given(problems())
def test_every_point_that_a_threat_makes_is_allowed(problem):
    norm, eps, origin, direction = problem
    threat, key = Threat(norm, eps), seeding.keys(0, torch.arange(3))
    points = [
        threat.project(origin + direction, origin),
        threat.nearest(origin + direction, origin),
        threat.extreme(direction, origin),
        threat.sample(key, origin),
    ]
    for point in [*points, *(Threat(norm, eps, 8).snap(point, origin) for point in points)]:
        assert point.min() >= 0 and point.max() <= 1
        assert threat.within(distance(point, origin, norm)).all()


@given(problems())
def test_the_extreme_point_is_optimal(problem):
    norm, eps, origin, direction = problem
    direction = direction / direction.abs().max()
    gain = ((Threat(norm, eps).extreme(direction, origin) - origin) * direction)[0].sum()
    truth = best_gain(*(tensor[0].flatten().double().numpy() for tensor in (direction, origin)), eps, norm)
    assert gain == pytest.approx(truth, rel=1e-3, abs=1e-6)


@given(problems())
def test_no_allowed_point_is_nearer_than_the_nearest(problem):
    norm, eps, origin, direction = problem
    threat, point = Threat(norm, eps), origin + direction.clamp(-1, 1)
    nearest = threat.nearest(point, origin)
    # The projection on a convex set makes an obtuse angle with every other point of it.
    other = threat.extreme(point - nearest, origin)
    assert (((point - nearest) * (other - nearest)).sum((1, 2, 3)) <= 1e-3 * eps + 1e-4).all()


def test_draws_have_their_distributions_and_are_independent():
    key = seeding.keys(7, torch.arange(200))
    uniform, normal = seeding.uniform(key, (101,)), seeding.normal(seeding.fold(key, 1), (101,))
    assert stats.kstest(uniform.flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(normal.flatten(), "norm").pvalue > 0.01
    for other in (normal, uniform.roll(1, 0), uniform.roll(1, 1), seeding.uniform(key + 1, (101,))):
        assert abs(stats.pearsonr(uniform.flatten(), other.flatten()).statistic) < 0.03
