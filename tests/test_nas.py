"""The methods of architecture search."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import a3d
from a3d.attacks.attack import resolve
from a3d.cli.main import main
from a3d.core import seeding
from a3d.core.fit_options import SearchArchitectureOptions
from a3d.data.images import checked
from a3d.models.depthwise import Depthwise
from a3d.models.genotype import PUBLISHED
from a3d.nas import relaxations
from a3d.nas.bilevel import Bilevel
from a3d.nas.candidates import Sharing
from a3d.nas.result import ArchitectureSearch
from a3d.nas.space import BARE, CellSpace, price_list
from a3d.nas.supernet import MIX, derive
from a3d.nas.task import Task
from a3d.runtime.folder import Run
from a3d.search.predictor import Predictor
from a3d.training.feed import Feed
from a3d.training.fit import MOMENTUM, fit
from a3d.training.objectives import Objective, goals, written
from a3d.training.terms import Term
from a3d.training.train import blueprint_of

GRADIENT = ["darts", "pc-darts", "nasp", "fair-darts", "smooth-darts"]
SAMPLING = ["random", "de", "weight-sharing", "predictor"]
OBJECTIVES = ["clean", "fgsm", "pgd:steps=2", "saved.json", "corruption", "snow", "perturbation", "system"]
OBJECTIVES += ["jacobian", "hessian", "fgsm + 0.5*corruption/fog/3"]
TINY = {"eps": 0.1, "epochs": 1, "channels": 4, "layers": 1, "steps": 1, "trials": 2}


def images(count=8):
    return torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(0)), torch.arange(count) % 2


def task(data=None, **options):
    data, options = checked(*data or images()), SearchArchitectureOptions(**TINY | options)
    plan = blueprint_of(BARE, data, data, options)
    feed = Feed(data, torch.arange(len(data)).chunk(2), options, torch.device("cpu"), plan.mean)
    return Task(feed, Objective.of(goals(options.objective), options, data), plan, options)


@pytest.mark.parametrize("method", GRADIENT + SAMPLING)
def test_every_method_runs_with_every_objective(method):
    resolve({"name": "sequence", "cells": [{"attack": "mi-fgsm:steps=1"}, {"attack": "apgd:steps=2"}]}).save(
        "saved.json"
    )
    seen = set()
    for objective in OBJECTIVES:
        result = a3d.search_architecture(images(), method=method, objective=objective, **TINY)
        if method in GRADIENT:
            seen.add(tuple(result.history[0]["losses"].values()))
            assert result.genotype == derive(result.mix) and result.mix.isfinite().all()
        else:
            seen.add(tuple(trial.cost for trial in result.trials))
            assert len(result.trials) == 2 and result.genotype == result.front[0].genotype
    assert len(seen) >= (9 if method in GRADIENT else 3)  # On so few images, some objectives agree.


@pytest.mark.parametrize(
    ("method", "planted"), [*zip(GRADIENT + SAMPLING, ["sep_conv_3x3", "sep_conv_5x5"] * 5, strict=False)]
)
def test_every_method_finds_a_planted_operation(method, planted, monkeypatch):
    """The classes are each other's transposes, and every layer but the planted one commutes with transposition."""

    def convolve(layer, features, kernel, convolve=Depthwise.convolve):
        free = layer.dilation == (1, 1) and layer.kernel_size[0] == int(planted[-1])
        return convolve(layer, features, kernel if free else (kernel + kernel.mT) / 2)

    monkeypatch.setattr(Depthwise, "convolve", convolve)
    monkeypatch.setattr("a3d.models.cells.convolution", lambda inputs, outputs: nn.Conv2d(inputs, outputs, 1))
    labels, stripes = torch.arange(320) % 2, torch.rand(320, 1, 1, 8).round().expand(-1, -1, 8, -1)
    data = torch.where(labels.view(-1, 1, 1, 1) == 1, stripes, stripes.mT), labels
    options = {"objective": "clean", "channels": 4, "layers": 1, "batch_size": 16, "lr": 0.2, "architecture_lr": 0.03}
    options |= {"epochs": 3, "trials": 6} | ({"epochs": 12} if method == "weight-sharing" else {})
    result = a3d.search_architecture(data, method=method, **options)
    if method in GRADIENT:
        assert Counter(name for name, _ in result.genotype.reduce).most_common(1)[0][0] == planted
    else:
        without = [trial.cost for trial in result.trials if planted not in dict(trial.genotype.reduce)]
        assert planted in dict(result.genotype.reduce) and result.front[0].cost < 0.2 and min(without, default=1) > 0.35


def test_a_norm_as_the_objective_lowers_that_norm(data):
    small = nn.functional.avg_pool2d(data[0], 4), data[1]

    def norms(objective, gamma=None):
        with seeding.seeded(0, torch.device("cpu")):
            learner = Bilevel(
                task(small, objective=objective, gamma=gamma, epochs=6, batch_size=17, channels=2, lr=0.3)
            )
            fit(learner, Run(None), None)
        return a3d.evaluate(learner.model, small, n=30, checks="jacobian,hessian").scores

    plain = norms("clean")
    assert norms("jacobian", 0.02)["jacobian"] < 0.5 * plain["jacobian"]
    assert norms("hessian", 1e-3)["hessian"] < 0.5 * plain["hessian"]


def test_the_second_order_is_the_gradient_through_a_step_of_the_weights(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "relu", torch.Tensor.tanh)  # A finite difference also feels corners.
    monkeypatch.setattr(torch.Tensor, "relu_", torch.Tensor.tanh)
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x.tanh())
    monkeypatch.setattr(nn.MaxPool2d, "forward", lambda pool, x: nn.functional.avg_pool2d(x, 3, pool.stride, 1))
    learner, rate = Bilevel(task(objective="clean", order=2, channels=2)), 0.5
    lessons, model = next(learner.feed.epoch(0)), learner.model
    training, judging = (learner.objective.losses(learner.subject, lesson) for lesson in lessons)
    weights = {f"network.{name}": weight for name, weight in model.network.named_parameters()}
    momentum = {
        name: learner.descent.optimiser.state[w]["momentum_buffer"].normal_(0, 0.01) for name, w in weights.items()
    }
    slopes = torch.autograd.grad(training[0][2](model), list(weights.values()), create_graph=True)
    ahead = {
        n: w - rate * (g + MOMENTUM * momentum[n] + 3e-4 * w) for (n, w), g in zip(weights.items(), slopes, strict=True)
    }
    (exact,) = torch.autograd.grad(judging[0][2](lambda x: torch.func.functional_call(model, ahead, x)), model.alpha)
    (first,) = torch.autograd.grad(judging[0][2](model), model.alpha)
    before = [weight.clone() for weight in weights.values()]
    learner._look_ahead(training, judging, rate)
    assert (model.alpha.grad - exact).norm() < 0.02 * exact.norm() < 0.2 * (first - exact).norm()
    assert all(map(torch.equal, before, weights.values()))


def test_the_robust_loss_trains_the_weights_unless_told_not_to():
    options = TINY | {"epochs": 2, "warmup": 1}
    clean, both, alone = (
        a3d.search_architecture(images(), objective=objective, robust_weights=robust, **options)
        for objective, robust in [("clean", True), ("fgsm", True), ("fgsm", False)]
    )
    assert clean.history[0]["losses"] == pytest.approx(alone.history[0]["losses"]) != both.history[0]["losses"]
    assert set(alone.history[1]["losses"]) == {"training", "validation", "adversarial"}
    assert not torch.allclose(clean.mix, alone.mix, atol=1e-5)


def test_the_relaxations_keep_their_constraints():
    pull = torch.randn(MIX)
    for kind in (relaxations.SmoothDarts, relaxations.AdversarialSmoothDarts):
        mix = kind(nn.Identity()).training_mix(1.0, lambda mix: (mix * pull).sum())
        assert mix.min() >= 0 and torch.allclose(mix.sum(2), torch.tensor(1.0))
    assert (mix * pull).sum() > pull.sum() / 8 + 10
    nasp = relaxations.Nasp(nn.Identity())
    nasp.alpha.data[..., 0] = 7
    (mix := nasp.mix()).backward(pull)
    nasp.constrain()
    assert mix.sum() == 16 and not mix[..., 0].any() and nasp.alpha.grad.equal(pull) and nasp.alpha.max() == 1
    fair = relaxations.FairDarts(nn.Identity())
    fair.alpha.data += 99
    assert fair.penalty() == -2.5


def test_a_shared_candidates_score_does_not_depend_on_those_before_it():
    search = task(method="weight-sharing", objective="jacobian")
    sharing = Sharing(
        search, CellSpace(price_list(search.blueprint, images(1)[0], timed=False), {"a": None, "b": None})
    )
    sharing.prepare(Run(None))
    costs = [sharing.cost(PUBLISHED[name], None, "") for name in ("racl", "advrush", "racl")]
    assert costs[0] == costs[2] != costs[1]


def test_an_attack_on_shared_weights_meets_its_own_cells_statistics(data):
    search = task(data, method="weight-sharing", layers=3, steps=2, batch_size=50)
    sharing = Sharing(search, CellSpace(price_list(search.blueprint, data[0][:1], timed=False), {"a": None, "b": None}))
    (lesson,), (term,), gains = next(sharing.feed.epoch(0)), sharing.recipe.terms, []
    for calibrated in (True, False):
        torch.manual_seed(0)
        sharing._draw(lesson)
        if not calibrated:
            sharing.subject.calibrate([3 * torch.rand_like(lesson.batch.origin)])
        gains.append(term.loss(sharing.subject, lesson)(sharing.subject) - Term().loss(None, lesson)(sharing.subject))
    assert gains[0] > 1.5 * gains[1]


def test_the_predictor_finds_a_needle_that_size_does_not_show():
    best, found = np.array([3, 0, 4, 1, 2, 2]), 0
    for seed in range(5):
        searcher = Predictor([5] * 6, lambda genome: (sum(genome), np.eye(5)[list(genome)].ravel()), seed)
        for _ in range(50):
            searcher.tell([((searcher.ask()[0] != best).sum(),)])
        found += min(searcher.costs) == 0
        assert len(set(searcher.genomes)) == 50
    assert found >= 4


def test_objectives_as_people_write_them():
    assert (
        written(goals("PGD:steps=3,loss=dlr + 1e+1*Gaussian-Noise/2+jacobian"))
        == "pgd:loss=dlr,steps=3 + 10*corruption/gaussian-noise/2 + jacobian"
    )
    assert goals("pgd", 3)[0][0].steps == 3 and goals("pgd:loss=dlr", 3)[0][0].steps == 40
    assert goals({"fgsm": 2, "fog": 0.5}) == goals(["2*fgsm", "0.5*corruption/fog"])
    for objective, message in [
        ("snowy", "'snow'"),
        ("-1*fog", "positive"),
        ("fgsm+", "Unknown objective"),
        ("fog/9", "Unknown"),
    ]:
        with pytest.raises(a3d.InputError, match=message):
            a3d.search_architecture(images(), objective=objective, **TINY)


def test_limits_the_front_and_the_report(capsys):
    command = (
        "search-architecture --data sample --n 16 --method predictor --trials 4 --epochs 1 --channels 2 --layers 3"
    )
    command = f"{command} --objective clean --max-latency 1000 --out run --max-parameters".split()
    assert main([*command, "100"]) == 2 and "No cells meet max_parameters" in capsys.readouterr().err
    assert (
        main([*command, "2000", "--dry-run"]) == 0 and "scoring" in capsys.readouterr().out and not Path("run").exists()
    )
    assert main([*command, "2000"]) == 0 and "Estimated time" in capsys.readouterr().err
    result = a3d.load("run")
    assert all(trial.parameters <= 2000 and 0 < trial.latency < 1000 for trial in result.trials)
    assert a3d.models.sources.architecture("run/genotype.txt") == result.genotype
    assert "against size" in Path("run/report.html").read_text()


def test_a_search_says_when_it_found_nothing():
    result = a3d.search_architecture(images(), out="run", **TINY)
    assert "hardly moved" in result.warnings[0] and "hardly moved" in Path("run/report.html").read_text()
    mix = torch.zeros(MIX)
    mix[..., 3] = 1
    assert [text[:21] for text in ArchitectureSearch(derive(mix), mix + 0.1, []).warnings] == ["Skip connections took"]


def test_presets_yield_to_other_options():
    paper = SearchArchitectureOptions(preset="Paper", method="weight_sharing", lr=0.2)
    assert (paper.lr, paper.weight_decay, paper.trials, paper.epochs, paper.eps) == (0.2, 3e-3, 1000, 50, 0.01)
    assert SearchArchitectureOptions(preset="quick").count(50_000) == 4000
