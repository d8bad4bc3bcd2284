import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import Counted, convnet, distance, linear

import a3d
from a3d.attack_search import ledger
from a3d.attack_search.space import OPERATIONS, SequenceSpace
from a3d.attacks import Sequence
from a3d.attacks.attack import PRESETS, resolve
from a3d.cli.main import main
from a3d.core import seeding
from a3d.core.options import SearchAttackOptions
from a3d.core.spec import Spec
from a3d.report.page import write_report
from a3d.search.driver import front, search
from a3d.search.methods import searcher

GENERAL = ["nsga2", "de", "pso", "local", "random"]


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


def explore(method, side, measure, trials, seed=0):
    return search(
        Grid(side),
        lambda attempt: searcher(method, (side, side), 12, 99 * seed + attempt),
        lambda some: map(measure, some),
        trials,
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", GENERAL[:-1])
def test_a_known_optimum_and_front_are_found_with_a_part_of_the_space(method, seed):
    found = [(point.x, point.y) for point in front(explore(method, 30, distances, 300, seed))]
    assert found[0] == (3, 5)
    assert method != "nsga2" or found == [(x, 5) for x in range(3, 9)]


@pytest.mark.parametrize("method", GENERAL)
def test_a_small_space_ends_the_search_and_nothing_is_measured_twice(method):
    measured = []
    explore(method, 4, lambda point: measured.append(point) or distances(point), 99)
    assert sorted((point.x, point.y) for point in measured) == list(itertools.product(range(4), repeat=2))


class Wavy(torch.nn.Module):
    def forward(self, features):
        return (12 * features).sin()


SMALL = {"eps": 0.004, "operations": "fgsm,pgd", "losses": "ce,hinge,l1", "cells": 1, "steps": 8}


@pytest.fixture(scope="module")
def enumerated():
    """A small network, and what `evaluate` says of every attack in a space of 27 on the search's half of the images."""
    torch.manual_seed(0)
    model, (images, labels) = convnet(n=60, activation=Wavy)
    space, seen = SequenceSpace.of(SearchAttackOptions(**SMALL)), seeding.permutation(60, 0)[:30]
    attacks = {space.decode(genome) for genome in itertools.product(*map(range, space.sizes))}
    results = {attack: a3d.evaluate(model, (images, labels), eps=SMALL["eps"], attack=attack) for attack in attacks}
    # These attacks spend a forward pass with each backward one, and one more on an image that stands.
    return (
        model,
        (images, labels),
        {
            attack: (
                float(result.robust[seen].double().mean()),
                float((2 * result.backwards + result.robust)[seen].sum()),
            )
            for attack, result in results.items()
        },
    )


@pytest.mark.parametrize("method", ["cover", *GENERAL])
def test_every_searcher_finds_the_strongest_attack_of_an_enumerated_space(method, enumerated):
    model, data, truth = enumerated
    result = a3d.search_attack(model, data, method=method, trials=27, **SMALL)
    assert len(truth) == 27 and len({strength for strength, _ in truth.values()}) > 2
    assert all(trial.robust_accuracy == truth[trial.attack][0] for trial in result.trials)
    assert truth[result.best][0] == min(truth.values())[0]
    if method == "nsga2":
        assert [truth[trial.attack][0] for trial in result.front] == [truth[attack][0] for attack in front(truth)]


@pytest.mark.parametrize(("method", "norm", "eps"), [("cover", "linf", 0.05), ("de", "l2", 0.4), ("local", "l1", 1.5)])
def test_recorded_outcomes_are_those_of_running_each_attack_alone(method, norm, eps):
    network, data = linear(n=16)
    model, options = Counted(network), {"eps": eps, "norm": norm}
    result = a3d.search_attack(model, data, method=method, trials=8, steps=4, **options)
    assert (result.baselines or result.front)[-1].spent == sum(model.counts().values())
    assert len({trial.attack for trial in result.trials}) == 8
    assert result.best == min(result.trials, key=lambda trial: (trial.robust_accuracy, trial.passes)).attack
    seen, unseen = seeding.permutation(16, 0).tensor_split(2)
    for trials, half in ((result.trials, seen), (result.front, unseen)):
        for trial in trials:
            alone = a3d.evaluate(network, data, attack=trial.attack, **options)
            assert trial.robust_accuracy == alone.robust[half].double().mean()
            assert distance(alone.examples, data[0], norm).max() <= eps * (1 + 1e-5) + 2e-7
            assert trial.passes == pytest.approx(float((alone.forwards + alone.backwards)[half].double().mean()), abs=6)


def test_a_cell_beside_auto_keeps_the_models_own_gradient():
    network, data = linear(n=10)
    cells = [{"attack": "pgd:steps=9,loss=hinge"}, {"attack": "auto"}]
    first, second, both = (
        a3d.evaluate(lambda x: network(2 * x.detach() - x), data, eps=0.2, attack=attack).backwards.sum()
        for attack in (Sequence(cells=cells[:1]), Sequence(cells=cells[1:]), Sequence(cells=cells))
    )
    assert first > 50 and both > second + first / 2


def test_on_a_random_model_every_cell_is_paid_for():
    network, data = linear(n=6)
    options = {"eps": 0.3, "operations": "pgd", "steps": 1, "method": "random", "trials": 4}
    result = a3d.search_attack(lambda x: network(x + 0.01 * torch.randn_like(x)), data, **options)
    assert [trial.passes for trial in result.trials] == [60 * len(trial.attack.cells) for trial in result.trials]


def test_the_unseen_images_have_no_say():
    model, (images, labels) = linear(n=20)
    other, unseen = images.clone(), seeding.permutation(20, 0)[10:]
    other[unseen] = other[unseen].flip(3)
    first, second = (a3d.search_attack(model, (pixels, labels), eps=0.05, trials=6) for pixels in (images, other))
    assert first.trials == second.trials and first.best == second.best and first.front != second.front


def test_shared_cells_run_once_and_a_small_cache_changes_only_the_cost(monkeypatch):
    model, data = linear(n=16)
    options = {"eps": 0.02, "method": "random", "trials": 30, "steps": 1, "operations": "pgd,apgd", "losses": "ce"}
    roomy = a3d.search_attack(model, data, **options).trials
    assert roomy[-1].spent < 0.8 * sum(trial.passes * trial.n for trial in roomy)
    monkeypatch.setattr(ledger, "POINTS", 0)
    tight = a3d.search_attack(model, data, **options).trials
    assert tight == roomy and tight[-1].spent > roomy[-1].spent


@pytest.mark.parametrize("method", ["cover", "pso"])
def test_the_strongest_attack_within_a_cost(method):
    model, data = linear(n=30)
    result = a3d.search_attack(model, data, eps=0.05, method=method, trials=12, steps=8, max_passes=6, out="run")
    cheap = [trial for trial in result.trials if trial.passes <= 6]
    assert result.best == result.within(6) and {trial.attack for trial in result.front} <= {t.attack for t in cheap}
    assert [resolve(path) for path in sorted(Path("run/front").iterdir())] == [trial.attack for trial in result.front]
    with pytest.raises(a3d.InputError, match="the cheapest took"):
        result.within(0.01)


def test_a_search_over_two_models_averages_them():
    (one, data), (two, _) = linear(n=20), linear()
    two[1].load_state_dict({name: value + 0.1 * torch.randn_like(value) for name, value in one[1].state_dict().items()})
    options = {"eps": 0.04, "method": "random", "trials": 4, "steps": 4}
    both, *alone = (a3d.search_attack(models, data, **options).trials for models in ([one, two], one, two))
    for trial, *apart in zip(both, *alone, strict=True):
        assert trial.by_model == [single.robust_accuracy for single in apart]
        assert trial.passes == pytest.approx(sum(single.passes for single in apart) / 2)


def test_a_search_turns_to_queries_where_gradients_mislead():
    model, data = linear(n=30)

    def misleading(images):
        return model(2 * images.detach() - images)

    result = a3d.search_attack(misleading, data, eps=0.06, trials=8, steps=16)
    assert any(not cell.attack.white_box for cell in result.best.cells)
    assert result.front[0].robust_accuracy < min(trial.robust_accuracy for trial in result.baselines) - 0.2


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("bits", [None, 8])
def test_a_cell_that_goes_on_stays_near_its_start_and_inside_the_ball(norm, bits):
    network, (images, _) = linear(n=6)
    images, shown = (images * 255).round() / 255, []
    cells = [{"attack": "pgd:steps=3"}, {"attack": "pgd:steps=3,loss=l1", "magnitude": 0.25, "restart": False}]

    def model(points):
        shown.append(points.detach())
        return network(points) + torch.tensor([99] + [0] * 9)

    eps = {"linf": 0.05, "l2": 0.5}[norm]
    a3d.evaluate(model, (images, [0] * 6), eps=eps, norm=norm, bits=bits, attack=Sequence(cells=cells))
    start, *later = shown[-5:-1]
    assert distance(start, images, norm).min() > 0.8 * eps
    assert max(distance(points, images, norm).max() for points in later) <= eps * 1.0001
    assert 0 < max(distance(points, start, norm).max() for points in later) <= eps * (0.2501 if bits is None else 0.3)


@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith("paper")])
def test_the_papers_policies_run(name):
    model, data = linear(3, n=4)
    norm, eps = ("l2", 2) if "l2" in name else ("linf", 0.3)
    assert not a3d.evaluate(model, data, eps=eps, norm=norm, attack=name).robust.any()


def test_the_papers_preset_and_space():
    options = SearchAttackOptions(eps=0.1, preset="Paper", method="de")
    assert (options.trials, options.population, SearchAttackOptions(eps=1, preset="paper", trials=7).trials) == (
        100,
        20,
        7,
    )
    assert SequenceSpace.of(options).operations == ("fgsm", "apgd-plain", "apgd", "cw-linf", "mt", "bim", "ddn")
    assert str(resolve("paper-l2-local")) == "mt:loss=dlr,steps=25 > apgd:steps=6 (0.75 eps, continued)"
    assert {resolve(fixed).white_box for fixed in OPERATIONS.values()} == {True, False}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operations": []}, "operations cannot be"),
        ({"losses": "hing"}, "Did you mean 'hinge'"),
        ({"operations": "pgd,sqare"}, "Did you mean 'square'"),
        ({"operations": "parsimonious", "norm": "l2"}, "parsimonious cannot run under l2"),
        ({"space": "paper", "norm": "l1"}, "no attacks under l1"),
        ({"max_passes": 0.5}, "at most 0.5 passes"),
        ({"eps": 0}, "eps of 0"),
        ({"n": 1}, "at least two"),
        ({"model": []}, "empty"),
    ],
)
def test_an_impossible_search_is_named(options, message):
    with pytest.raises(a3d.InputError, match=message):
        a3d.search_attack(
            **{"model": "sample", "data": "sample", "eps": 0.1, "n": 6, "trials": 2, "steps": 2} | options
        )


def test_a_search_of_format_1_opens():
    shutil.copytree(Path(__file__).parent / "stored" / "1" / "search-attack", "run")
    result, stored = a3d.load("run"), json.loads(Path("run/result.json").read_text())
    assert [trial.passes for trial in result.trials] == [trial["passes"] for trial in stored["trials"]]
    assert result.best == resolve("run/attack.json") and "<svg" in write_report(Path("run")).read_text()


def test_a_table_has_what_evaluate_gives(model, capsys):
    Path("zoo.py").write_text("import torch\nbuild = lambda: lambda x: x.flatten(1)[:, 400:410]\n")
    flags = (
        "--model sample --model zoo.py:build --data sample --eps 0.1 --n 12 --attack fgsm --attack pgd:steps=2,loss=dlr"
    )
    assert main(["tabulate", *flags.split(), "--out", "run"]) == 3
    assert "Inconclusive, fgsm on zoo.py:build: The clean accuracy" in capsys.readouterr().out
    table = a3d.load("run")
    assert len(table.entries) == 4 and Path("run/report.html").read_text().count("passes,") == 4
    for entry in table.entries:
        alone = a3d.evaluate(entry.model, "sample", eps=0.1, n=12, attack=entry.attack)
        assert (entry.robust_accuracy, entry.passes) == (
            alone.robust_accuracy,
            pytest.approx((alone.forwards + alone.backwards).sum() / 12),
        )
    assert a3d.tabulate({"mine": model}, "sample", eps=0.1, n=12, attack="fgsm").entries[0].model == "mine"
