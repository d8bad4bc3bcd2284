import itertools

import pytest
import torch

import a3d
from a3d.core.spec import Spec
from a3d.runtime.folder import Run
from a3d.search.driver import front, search
from a3d.search.evolution import Nsga2


class Point(Spec):
    x: int
    y: int


class Grid:
    def __init__(self, side):
        self.sizes = (side, side)

    def decode(self, genome):
        return Point(x=genome[0], y=genome[1])


def distances(point):
    """To two towns. The Pareto front is the road between them."""
    return tuple(float((point.x - x) ** 2 + (point.y - 5) ** 2) for x in (3, 8))


def test_nsga2_finds_a_known_front_with_a_part_of_the_space():
    tried = search(Grid(30), Nsga2((30, 30), 2, 16, seed=0), distances, 200, Run(None))
    assert [(trial.candidate.x, trial.candidate.y) for trial in front(tried)] == [(x, 5) for x in range(3, 9)]


def test_a_small_space_ends_the_search_and_nothing_is_measured_twice():
    measured = []
    search(
        Grid(2), Nsga2((2, 2), 2, 8, seed=0), lambda point: measured.append(point) or distances(point), 99, Run(None)
    )
    assert sorted((point.x, point.y) for point in measured) == list(itertools.product(range(2), repeat=2))


def test_the_best_attack_is_chosen_on_one_half_and_reported_on_the_other(model, data):
    result = a3d.search_attack(model, data, eps=0.1, trials=8, steps=8)
    best = min(result.trials, key=lambda trial: (trial.robust_accuracy, trial.passes))
    assert result.best == best.attack and len({trial.attack for trial in result.trials}) == 8
    whole = a3d.evaluate(model, data, eps=0.1, attack=result.best)
    assert (best.robust_accuracy + result.front[0].robust_accuracy) / 2 == pytest.approx(whole.robust_accuracy)


def test_a_cell_stays_in_its_own_ball(model, data):
    attack = a3d.attacks.Sequence(cells=[{"attack": "pgd:steps=3", "magnitude": 0.5}])
    offsets = a3d.evaluate(model, data, eps=0.2, attack=attack).examples - data[0]
    assert torch.isclose(offsets.abs().max(), torch.tensor(0.1))
