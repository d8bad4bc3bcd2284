"""Query attacks: what the victim sees and may be, what is counted, and each algorithm's own rules."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Counted, convnet, exactly_robust, linear
from torch import nn

import a3d
from a3d.attacks import DFO
from a3d.attacks.attack import PRESETS, resolve
from a3d.attacks.goal import Batch
from a3d.attacks.losses import LOSSES
from a3d.attacks.query.tiles import Grid
from a3d.cli.main import main
from a3d.core import devices
from a3d.evaluation.queries import QueryStatistics

MAIN = ["auto-query", "square", "bandits", "parsimonious", "rays", "dfo-c-cma:tiles=3", "dfo-d-de", "dfo-c-powell"]
ALL = [
    *MAIN[:5],
    *(name for name in PRESETS if "dfo" in name),
    "tiled-noise",
    "dfo:problem=sigmoid,start=noise,loss=cw",
]
PLUGGED = "dfo:optimizer=nevergrad.twopointsde"


class Watched:
    """A function that keeps what it is shown, and fails once it has been shown `limit` images."""

    def __init__(self, model, limit=10**9):
        self.model, self.limit, self.shown = model, limit, []

    def __call__(self, images):
        if sum(map(len, self.shown)) >= self.limit:
            raise ConnectionError("quota exceeded")
        self.shown.append(images.clone())
        return self.model(images)


def same(one, other):
    return torch.equal(one.queries, other.queries) and torch.allclose(one.examples, other.examples, atol=1e-6)


@pytest.mark.parametrize("attack", [*ALL, PLUGGED])
def test_the_victim_sees_valid_images_within_the_budget(attack):
    model, (images, labels) = linear(n=8)
    labels[3] = (labels[3] + 1) % 10
    result = a3d.evaluate(victim := Watched(model), (images, labels), eps=0.04, attack=attack, budget=70)
    shown, budget = torch.cat(victim.shown), result.query_statistics.budget

    assert len(shown) == result.forwards.sum()
    assert torch.equal(result.forwards - result.queries, 1 + result.clean.long())
    assert result.query_statistics.outside == 15 and budget <= 70
    assert result.queries[3] == 0 and result.robust.any() and (result.queries[result.robust] == budget).all()
    assert shown.min() >= 0 and shown.max() <= 1
    distances, owners = (shown[:, None] - images).abs().flatten(2).amax(2).min(1)
    if attack != "rays":
        assert distances.max() <= 0.04 + 2e-7
        fooled = model(shown).argmax(1) != labels[owners]
        assert fooled.sum() == 1 + 2 * (result.clean & ~result.robust).sum()  # Nothing follows a success.


def test_a_module_is_only_called():
    network, data = convnet(shape=(3, 64, 64), width=32, n=5)
    model = Counted(network)
    result = a3d.evaluate(model, data, eps=0.001, attack="square", budget=9)
    assert model.counts() == {"forwards": result.queries.sum() + 10, "backwards": 0}


def test_a_module_that_relies_on_its_memory_layout_works():
    class Viewing(nn.Sequential):
        def forward(self, images):
            return self[4](self[2](self[1](self[0](images))).view(len(images), -1))

    network, data = convnet(shape=(3, 64, 64), width=32, n=5)
    plain, viewing = (a3d.evaluate(m, data, eps=0.02, attack="square", budget=30) for m in (network, Viewing(*network)))
    assert same(plain, viewing)


def on_arrays(model):
    def victim(images):
        assert isinstance(images, np.ndarray)
        return model(torch.from_numpy(images)).numpy()

    return victim


FORMS = {
    "probabilities": lambda model: lambda x: model(x).softmax(1),
    "lists": lambda model: lambda x: model(x).tolist(),
    "arrays": on_arrays,
    "a list of arrays": lambda model: lambda x: [on_arrays(model)(x)],
    "rows of arrays": lambda model: lambda x: list(on_arrays(model)(x)),
    "a reused buffer": lambda model: lambda x, buffer=torch.empty(10, 10): buffer[: len(x)].copy_(model(x)),  # noqa: B008
    "a client that draws": lambda model: lambda x: (random.random(), model(x))[1],
    "at most nine": lambda model: lambda x: model(x[:9]),
    "one at a time": lambda model: lambda x: model(x.reshape(1, 3, 6, 6)),
}


@pytest.mark.parametrize("form", FORMS)
def test_scores_in_any_form_give_the_same_result(form):
    model, data = linear(n=10)
    expected, result = (
        a3d.evaluate(victim, data, eps=0.06, attack="auto-query", budget=60) for victim in (model, FORMS[form](model))
    )
    assert same(result, expected) and result.conclusive and 0 < result.robust.sum() < 10


@pytest.mark.parametrize(
    "as_labels", [lambda z: z.argmax(1), lambda z: z.argmax(1).tolist(), lambda z: z.argmax(1, True).int().numpy()]
)
def test_labels_are_enough_for_rays(as_labels):
    model, (images, labels) = linear(n=30)
    data = images[labels < 5], labels[labels < 5]  # The model knows classes that the data lacks.
    expected = a3d.evaluate(model, data, eps=0.1, attack="rays", budget=200)
    for attack in ("rays", "auto-query"):
        result = a3d.evaluate(lambda x: as_labels(model(x)), data, eps=0.1, attack=attack, budget=200)
        assert same(result, expected) and result.conclusive
        assert torch.equal(result.predictions, model(result.examples).argmax(1)) and result.predictions.max() > 5
    for attack in ("auto", "square"):
        with pytest.raises(a3d.InputError, match=r"only labels.*rays"):
            a3d.evaluate(lambda x: as_labels(model(x)), data, eps=0.1, attack=attack)


def test_scores_that_never_move_are_inconclusive():
    model, data = linear(n=10)

    def one_hot(images):
        return nn.functional.one_hot(model(images).argmax(1), 10).float()

    result = a3d.evaluate(one_hot, data, eps=0.06, attack="square", budget=40)
    assert "never changed" in result.reasons[0]
    assert a3d.evaluate(one_hot, data, eps=0.06, attack="rays", budget=40).conclusive


def test_a_random_victim_is_averaged_within_the_budget():
    model, data = linear(n=4)
    victim = Watched(lambda x: model(x.reshape(1, -1)) + 0.01 * torch.randn(1, 10))
    result = a3d.evaluate(victim, data, eps=0.2, attack="auto-query", budget=210)
    assert result.random and result.queries.tolist() == [200] * 4 and result.robust_accuracy < 0.5
    assert sum(len(batch) for batch in victim.shown if len(batch) == 1) == result.forwards.sum()


def test_the_default_attack_falls_back_to_queries_on_a_numpy_model():
    model, data = linear(n=4)
    weight, bias = (tensor.detach().numpy() for tensor in model[1].parameters())
    result = a3d.evaluate(lambda x: np.asarray(x).reshape(len(x), -1) @ weight.T + bias, data, eps=0.3)
    assert not result.robust.any() and not any("softmax" in finding for finding in result.findings)


def test_surrogates_work_on_a_single_row_of_pixels_and_need_a_victims_scores():
    model, data = linear(3, (3, 1, 7), 3)
    options = {"eps": 0.5, "attack": "auto-query", "surrogates": model}
    assert a3d.evaluate(model, data, **options).queries.tolist() == [1, 1, 1]
    with pytest.raises(a3d.InputError, match="gives scores"):
        a3d.evaluate(lambda x: model(x).argmax(1), data, **options)


def test_a_victim_that_is_secretly_random_is_inconclusive():
    (model, data), generator = linear(n=10), np.random.default_rng(0)

    def noisy(images):
        return model(images).numpy() + generator.normal(0, 0.3, (len(images), 10))

    assert "changed its answer" in a3d.evaluate(noisy, data, eps=0.01, attack="square", budget=30).reasons[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["any batch", "batch of 4", "channels last"])
def test_an_onnx_file_gives_the_result_of_its_module(form, capsys):
    pytest.importorskip("onnxruntime")
    model, (images, labels) = linear(n=10)

    class Last(nn.Sequential):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2))

    exported, example = (Last(model), images.permute(0, 2, 3, 1)) if form == "channels last" else (model, images)
    axes = None if form == "batch of 4" else {"x": {0: "batch"}}
    torch.onnx.export(exported, (example[:4],), "Net.ONNX", input_names=["x"], dynamic_axes=axes, dynamo=False)
    np.savez("data.npz", images=images, labels=labels)
    flags = "--model Net.ONNX --data data.npz --eps 0.06 --attack auto-query --budget 60 --out run"
    assert main(["evaluate", *flags.split()]) == 0 and "budget of 60" in capsys.readouterr().out
    assert same(a3d.load("run"), a3d.evaluate(model, (images, labels), eps=0.06, attack="auto-query", budget=60))


def test_a_broken_onnx_file_is_named():
    pytest.importorskip("onnxruntime")
    Path("net.onnx").write_text("weights")
    with pytest.raises(a3d.InputError, match=r"Cannot read net\.onnx"):
        a3d.evaluate("net.onnx", "sample", eps=0.1)


@pytest.mark.parametrize("attack", [*MAIN, PLUGGED])
def test_a_victim_that_raises_stops_the_run_and_no_query_is_repeated(attack, monkeypatch):
    monkeypatch.setattr(devices, "search_memory", lambda device: 400_000)
    model, data = linear(n=12)
    options = {"eps": 0.05, "attack": attack, "budget": 90}
    expected, shown = a3d.evaluate(model, data, **options), 0
    for limit in (12, int(expected.forwards.sum()) // 3, int(expected.forwards.sum()) // 3):
        with pytest.raises(a3d.InputError, match=r"ConnectionError: quota exceeded.*progress is saved") as caught:
            a3d.evaluate(victim := Watched(model, limit), data, out="run", **options)
        assert isinstance(caught.value.__cause__, ConnectionError)
        shown += sum(map(len, victim.shown)) - 12
    victim.limit, victim.shown = 10**9, []
    result = a3d.evaluate(victim, data, out="run", **options)
    assert same(result, expected) and torch.equal(result.forwards, expected.forwards)
    assert shown + sum(map(len, victim.shown)) == expected.forwards.sum()


def test_images_are_scheduled_to_fit_memory(monkeypatch):
    model, data = linear(n=12)
    options = {"eps": 0.05, "attack": "dfo-c-cma", "budget": 200}
    expected = a3d.evaluate(model, data, **options)
    monkeypatch.setattr(devices, "search_memory", lambda device: 700_000)
    assert same(a3d.evaluate(victim := Watched(model), data, **options), expected)
    assert max(map(len, victim.shown[2:-2])) == 3


def test_the_statistics_count_as_the_paper_does_and_charge_failures():
    spent = QueryStatistics.of(torch.tensor([1, 5, 5, 29, 100]), torch.tensor([True] * 4 + [False]), 100, 10)
    assert (spent.success_rate, spent.median, spent.mean, spent.charged_mean) == (0.8, 5, 10, 28)
    assert spent.curve == [(1, 0.2), (5, 0.6), (29, 0.8)]
    assert all(low <= getattr(spent, name) <= high for name, (low, high) in spent.intervals.items())


@pytest.mark.parametrize(("eps", "shift"), [(0.06, 0), (1e-6, 0), (0.06, 1)])
def test_the_statistics_are_stored_and_reported_with_some_successes_none_or_no_image(eps, shift):
    model, (images, labels) = linear(n=10)
    result = a3d.evaluate(model, (images, (labels + shift) % 10), eps=eps, attack="square", budget=50, out="run")
    assert a3d.load("run").query_statistics == result.query_statistics
    assert json.loads(Path("run/result.json").read_text())["query_statistics"]["mean"] == result.query_statistics.mean
    assert ("<svg" in Path("run/report.html").read_text()) == bool(result.query_statistics.success_rate)


@pytest.mark.parametrize(("shape", "tiles"), [((3, 299, 299), 50), ((1, 7, 30), 9), ((2, 5, 5), 1)])
def test_a_pixel_takes_the_cell_that_it_lies_in(shape, tiles):
    grid = Grid(shape, tiles)
    (_, down, across), cells = grid.shape, torch.arange(grid.cells).float()[None]
    channel, row, column = np.indices(shape)
    expected = (channel * down + row * down // shape[1]) * across + column * across // shape[2]
    assert np.array_equal(grid.enlarged(cells)[0], expected)
    assert torch.equal(grid.pooled(grid.enlarged(cells)), cells)


@pytest.mark.parametrize("attack", ["tiled-noise:tiles=3", "dfo-d-cma:tiles=3", "dfo-c-cauchy:tiles=3,start=noise"])
def test_the_first_query_is_fair_tiled_noise(attack):
    model, _ = linear(shape=(3, 6, 6))
    images = torch.full((200, 3, 6, 6), 0.5) + 0.1 * torch.rand(3, 6, 6)
    a3d.evaluate(victim := Watched(model), (images, model(images).argmax(1)), eps=0.1, attack=attack, budget=1)
    noise = (torch.cat(victim.shown)[200:400] - images) / 0.1
    cells = noise[..., ::2, ::2]
    assert torch.allclose(noise, cells.repeat_interleave(2, 2).repeat_interleave(2, 3), atol=1e-5)
    assert cells.abs().min() > 0.98 and cells.mean().abs() < 0.05
    assert (torch.corrcoef(cells.flatten(1).T) - torch.eye(27)).abs().max() < 0.3


@pytest.mark.parametrize(
    ("attack", "share"),
    [
        ("auto-query", 1),
        ("parsimonious", 1),
        ("rays", 0.7),
        ("bandits", 0.7),
        ("dfo-c-cma", 0.9),
        ("dfo-c-diagonal-cma", 0.9),
        ("dfo-d-diagonal-cma", 0.8),
        ("dfo-c-cauchy", 0.7),
    ],
)
def test_enough_queries_find_what_a_linear_model_allows(attack, share):
    model, data = linear(2, n=40)
    breakable = (~exactly_robust(model, data, 0.03, "linf")).sum()
    assert (~a3d.evaluate(model, data, eps=0.03, attack=attack, budget=1500).robust).sum() >= share * breakable >= 8


@pytest.mark.parametrize("targeted", [False, True])
def test_the_papers_cw_loss_is_the_gap_in_probability_and_never_saturates(targeted):
    logits, label = torch.randn(50, 6), torch.randint(6, (50,))
    batch = Batch(logits, label, label, label, targeted)
    assert torch.allclose(LOSSES["cw"](logits, batch).expm1(), LOSSES["hinge-p"](logits, batch), atol=1e-6)
    assert len(LOSSES["cw"](logits + 60 * nn.functional.one_hot((label + targeted) % 6), batch).unique()) == 50


def test_auto_query_needs_fewer_queries_than_square(testbed):
    zoo, data = testbed
    options = {"eps": 8 / 255, "budget": 400}
    ours, square = (
        a3d.evaluate(zoo.cifar10_resnet20_std(), data.tensors("cifar10_test", 40), attack=attack, **options)
        for attack in ("auto-query", "square:area=0.3")
    )
    assert ours.query_statistics.charged_mean < 0.5 * square.query_statistics.charged_mean


@pytest.mark.parametrize("targeted", [False, True])
def test_a_surrogate_saves_queries_costs_none_and_is_reported(targeted, model, data):
    options = {"eps": 0.2, "n": 12, "attack": "auto-query", "budget": 40}
    options["targets"] = (
        model(data[0]).argsort(1)[:, -2].where(model(data[0]).argmax(1) == data[1], (data[1] + 1) % 10)
        if targeted
        else None
    )
    alone = a3d.evaluate(model, data, **options)
    helped = a3d.evaluate(victim := Watched(model), data, surrogates="sample", out="run", **options)
    assert helped.query_statistics.charged_mean < 0.6 * alone.query_statistics.charged_mean
    assert sum(map(len, victim.shown)) == helped.forwards.sum() and not helped.backwards.any()
    assert (alone.surrogates, a3d.load("run").surrogates) == (0, 1) and "surrogate" in Path(
        "run/report.html"
    ).read_text()
    with pytest.raises(a3d.InputError, match="differs in: surrogates"):
        a3d.evaluate(Watched(model), data, out="run", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "square", "surrogates": "sample"}, "square cannot use surrogates"),
        ({"surrogates": [lambda x: x.flatten(1)[:, :3]]}, "Surrogate 1.*3 classes"),
        ({"surrogates": ["sample", lambda x: torch.ones(len(x), 10).cumsum(1)]}, "Surrogate 2.*no gradient"),
        ({"attack": "dfo:optimizer=cmaes"}, "Did you mean 'cma'"),
        ({"attack": "dfo:optimizer=nevergrad.NoSuch"}, "Unknown Nevergrad"),
        ({"attack": "dfo-c-cmaa"}, "Did you mean 'dfo-c-cma'"),
        ({"attack": "parsimonious", "norm": "l2"}, "Use auto-query"),
        ({"attack": "dfo-c-cma:tiles=0"}, "tiles cannot be"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(a3d.InputError, match=message):
        a3d.evaluate("sample", "sample", **{"eps": 0.1, "n": 2, "attack": "auto-query"} | options)


def test_an_attack_prints_as_it_is_typed():
    for text in ("dfo-d-de:tiles=30", "dfo-c-cma", "dfo:optimizer=nevergrad.PSO", "dfo:problem=sigmoid"):
        assert str(resolve(text)) == text
    optimisers = pytest.importorskip("nevergrad").optimizers
    assert [DFO(optimizer=o).optimizer for o in (optimisers.PSO, optimisers.NGOpt)] == [
        "nevergrad.PSO",
        "nevergrad.NGOpt",
    ]


def test_a_sweep_gives_what_single_runs_do(model, data, capsys):
    assert (
        main(
            [
                "sweep-tiles",
                "--model",
                "sample",
                "--data",
                "sample",
                "--n",
                "100",
                "--eps",
                "0.4,1/2",
                "--tiles",
                "4,14,50",
                "--out",
                "run",
            ]
        )
        == 0
    )
    sweep = a3d.load("run")
    assert [(shot.eps, shot.tiles) for shot in sweep.shots] == [(e, t) for e in (0.4, 0.5) for t in (4, 14, 28)]
    for shot in sweep.shots:
        single = a3d.evaluate(model, data, eps=shot.eps, attack=f"tiled-noise:tiles={shot.tiles}")
        assert shot.success_rate == pytest.approx(single.query_statistics.success_rate) and shot.success_rate > 0
    assert re.search(r"0\.5 +28 +\d", capsys.readouterr().out) and "<svg" in Path("run/report.html").read_text()
