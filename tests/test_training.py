"""Recipes, the trainer's options, and what it stores."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import convnet, linear
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import a3d
from a3d.attacks.goal import Batch
from a3d.core import devices, events, seeding
from a3d.core.threat import Threat
from a3d.data.augment import cut_out
from a3d.data.images import checked
from a3d.data.photos import Photos
from a3d.training import fit, recipes, trainer
from a3d.training.feed import Lesson
from a3d.training.subject import Subject
from a3d.training.terms import Noisy

SMALL = {"epochs": 2, "channels": 8, "n": 2000, "lr": 0.05, "device": "cpu"}
TINY = {"eps": 0.1, "n": 24, "epochs": 2, "channels": 2, "layers": 3, "batch_size": 8, "steps": 1}


def lesson(images, labels):
    lines = torch.arange(len(labels))
    return Lesson(Batch(images, labels, lines, seeding.keys(0, lines)), checked(images, labels))


@pytest.fixture(scope="module")
def plain():
    return a3d.train("small-cnn", "sample", recipe="standard", **SMALL).model


@pytest.mark.parametrize("recipe", ["pgd", "fast", "trades", "mart"])
def test_each_recipe_buys_robustness_and_reloads(recipe, plain, data):
    robust = a3d.train("small-cnn", "sample", recipe=recipe, eps=0.1, steps=2, out="run", **SMALL)
    before, after = (a3d.evaluate(model, data, eps=0.1, attack="pgd:steps=10") for model in (plain, "run"))
    assert before.clean_accuracy > 0.7 and after.robust_accuracy > before.robust_accuracy + 0.15
    assert isinstance(robust.model, nn.Module) and not robust.model.training
    assert torch.allclose(a3d.load_model("run/model.safetensors")(data[0]), robust.model(data[0]), atol=1e-5)


@pytest.mark.parametrize(("objective", "sign"), [("jacobian", -1), ("hessian", -1), ("corruption/contrast", 1)])
def test_each_kind_of_objective_improves_its_own_score(objective, sign, plain, data):
    trained = a3d.train("small-cnn", "sample", objective=objective, **SMALL).model
    before, after = (a3d.evaluate(model, data, checks=objective) for model in (plain, trained))
    assert sign * (after.scores[objective] / before.scores[objective] - 1) > 0.15 and after.clean_accuracy > 0.6


def test_the_recipes_losses_are_their_formulas():
    model, (images, labels) = linear(2)
    subject, given, threat = Subject(model), lesson(images, labels), Threat("linf", 0.02)
    weight = model[1].weight.detach()
    worst = (images + 0.02 * (weight[1 - labels] - weight[labels]).sign().view_as(images)).clamp(0, 1)
    assert torch.allclose(recipes.recipe("pgd", 8, threat).shown(subject, given), worst, atol=1e-6)
    assert 0.05 < (recipes.recipe("fast", 1, threat).shown(subject, given) - images).abs().max() <= 0.06 + 1e-6
    for name in ("trades", "mart"):
        term = recipes.recipe(name, 8, threat)
        clean, attacked = (model(x).double().softmax(1) for x in (images, term.shown(subject, given)))
        gap, right = (clean * (clean / attacked).log()).sum(1), F.one_hot(labels).bool()
        trades = 6 * gap - clean[right].log()
        mart = 5 * gap * (1 - clean[right]) - attacked[right].log() - (1.0001 - attacked[~right]).log()
        assert term.loss(subject, given)(subject).item() == pytest.approx(
            {"trades": trades, "mart": mart}[name].mean().item(), rel=1e-3
        )


def test_the_folded_twin_follows_the_model():
    model, (images, _) = convnet()
    subject = Subject(nn.Sequential(nn.BatchNorm2d(3), model))
    subject.find_twin(images[:1], half=False)
    for tensor in (*subject.module.parameters(), model[1].running_var):
        tensor.data += 0.1
    with subject.oracle(len(images)) as oracle:
        assert subject.twin and torch.allclose(oracle.view(images), subject.exact(images)[0], atol=1e-3)


def test_noise_replaces_its_share_and_cutout_its_square():
    images, labels = torch.randint(256, (8, 3, 8, 8)) / 255, torch.arange(8)
    shown = Noisy(("corruption/fog/5",), 0.5, ()).shown(None, lesson(images, labels))
    assert (shown != images).flatten(1).any(1).tolist() == [True] * 4 + [False] * 4
    areas = cut_out(torch.zeros(300, 1, 32, 32), seeding.keys(0, torch.arange(300)), 0.5, (1.0,)).sum((1, 2, 3))
    assert areas.max() == 256 and 64 <= areas.min() < 100


@pytest.mark.parametrize("option", ["awp", "average", "drop_path", "auxiliary", "cutout"])
def test_each_option_changes_the_weights_and_not_the_architecture(option):
    usual, other = (a3d.train("darts-v2", "sample", **TINY, **more).model.state_dict() for more in ({}, {option: 0.3}))
    assert usual.keys() == other.keys() and not usual["network.head.weight"].equal(other["network.head.weight"])


def test_awp_leaves_no_trace_but_its_gradient():
    model, data = convnet()
    trained = a3d.train(model, data, eps=0.1, steps=1, epochs=3, lr=1e-9, awp=0.3).model
    assert torch.allclose(trained[0].weight, model[0].weight, atol=1e-6) and not model.training


def test_the_best_epoch_is_chosen_on_images_that_were_not_trained_on(monkeypatch):
    seen, judged, states, costs = set(), set(), [], iter([0.5, 0.2, 0.2, 0.4])

    def cost(objective, subject, lessons):
        judged.update(at for lesson in lessons for at in lesson.images.ids.tolist())
        states.append(subject.module.network[0].weight.clone())
        return next(costs)

    def step(self, lessons, done, step=trainer.Trainer.step):
        seen.update(lessons[0].images.ids.tolist())
        return step(self, lessons, done)

    monkeypatch.setattr(trainer.Objective, "cost", cost)
    monkeypatch.setattr(trainer.Trainer, "step", step)
    result = a3d.train("small-cnn", "sample", **TINY | {"epochs": 4}, holdout=6)
    assert result.best_epoch == 3 and result.model.network[0].weight.equal(states[2]) and not states[2].equal(states[3])
    assert len(judged) == 6 and sorted([*seen, *judged]) == list(range(24))


@pytest.mark.parametrize(
    "run",
    [
        lambda **out: a3d.train(
            "darts-v2", "sample", **TINY, average=0.9, auxiliary=0.4, drop_path=0.3, holdout=4, **out
        ).model.state_dict(),
        lambda **out: {
            "mix": a3d.search_architecture("sample", method="smooth-darts", **TINY | {"layers": 1}, **out).mix
        },
        lambda **out: {
            "costs": torch.tensor(
                [
                    t.cost
                    for t in a3d.search_architecture(
                        "sample", method="de", objective="jacobian", trials=2, **TINY | {"layers": 1}, **out
                    ).trials
                ]
            )
        },
    ],
)
def test_a_run_that_is_killed_within_an_epoch_ends_the_same(run, monkeypatch):
    monkeypatch.setattr(fit, "SAVE_PERIOD", 0)
    steps = [0]

    def mortal(self, done, step=fit.Descent.step):
        steps[0] -= 1
        if not steps[0]:
            raise KeyboardInterrupt
        step(self, done)

    monkeypatch.setattr(fit.Descent, "step", mortal)
    whole, needed = run(), -steps[0]
    steps[0] = needed
    with pytest.raises(KeyboardInterrupt):
        run(out="run")
    assert all(map(torch.equal, run(out="run").values(), whole.values())) and steps[0] == -1


def test_the_dry_run_changes_nothing():
    notes = []
    with events.listening(lambda text, done, total: total or notes.append(text)):
        heard = a3d.train("darts-v2", "sample", **TINY, holdout=4, drop_path=0.5)
    silent = a3d.train("darts-v2", "sample", **TINY, holdout=4, drop_path=0.5)
    assert heard.model.network.head.weight.equal(silent.model.network.head.weight)
    assert len(notes) == 1 and "validation" in notes[0] and "GB" in notes[0]


def test_divergence_keeps_the_last_good_model(monkeypatch, data):
    monkeypatch.setattr(fit.Descent, "rate", lambda self, done: 0.01 if done < 1 else 1e30)
    with pytest.raises(a3d.InputError, match=r"diverged in epoch 2.*last-good"):
        a3d.train("small-cnn", "sample", recipe="standard", n=256, epochs=3, out="run")
    assert a3d.load_model("run/last-good.safetensors")(data[0]).isfinite().all()


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.Linear(4 * 13 * 13, 10)

    def forward(self, images):
        features = F.dropout(F.gelu(self.norm(self.conv(images - torch.tensor([0.3])))), 0.1, self.training)
        return {"logits": self.head(features.view(len(images) if self.training else images.size(0), -1))}


def test_a_users_module_is_stored_without_its_code(data):
    module = Own()
    before, result = module.head.weight.clone(), a3d.train(module, "sample", out="run", **TINY)
    assert type(result.model) is Own and module.head.weight.equal(before) and not result.model.head.weight.equal(before)
    for images in (data[0], data[0][:1]):
        assert torch.allclose(a3d.load("run").model(images), result.model(images)["logits"], atol=1e-5)
    stored, own = (a3d.evaluate(model, data, eps=0.01, n=20, expected_accuracy=0) for model in ("run", result.model))
    assert stored.robust.equal(own.robust) and stored.conclusive
    with safe_open("run/model.safetensors", "pt") as file:
        record = json.loads(file.metadata()["a3d"])
    record["graph"]["steps"][0][1] = "from_file.default"
    save_file(load_file("run/model.safetensors"), "other.safetensors", {"a3d": json.dumps(record)})
    with pytest.raises(a3d.InputError, match="only compute on tensors"):
        a3d.load_model("other.safetensors")


def test_modules_as_people_have_them():
    model, data = convnet()
    options = {"eps": 0.1, "steps": 1, "epochs": 2, "average": 0.9}
    model[1].requires_grad_(False)
    model[0] = nn.utils.spectral_norm(model[0])
    trained = a3d.train(model.double(), data, **options).model
    assert trained[1].running_mean.equal(model[1].running_mean.float()) and not trained[4].bias.equal(
        model[4].bias.float()
    )
    for module, message in [(model.requires_grad_(False), "Unfreeze"), (nn.LazyLinear(3), "lazy")]:
        with pytest.raises(a3d.InputError, match=message):
            a3d.train(module, data, **options)


def test_streamed_data_trains_the_same_model(monkeypatch):
    pixels, labels = np.random.randint(256, size=(12, 8, 8, 3), dtype=np.uint8), np.arange(12) // 6
    np.save("pixels.npy", pixels)
    for at, image in enumerate(pixels):
        Path(f"data/{labels[at]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"data/{labels[at]}/{at:02}.png")
    options = {"recipe": "standard", "epochs": 2, "batch_size": 4, "channels": 2}
    expected = a3d.train("small-cnn", (pixels, labels), **options).history[-1]["losses"]
    monkeypatch.setattr("a3d.data.images.HELD", 0)
    reads, read = [], Photos.read
    monkeypatch.setattr(Photos, "read", lambda photos: reads.append(len(photos.paths)) or read(photos))
    for source in ("data", (np.load("pixels.npy", mmap_mode="r"), labels)):
        assert a3d.train("small-cnn", source, **options).history[-1]["losses"] == pytest.approx(expected)
    assert reads.count(4) == 6
    assert (
        a3d.train("small-cnn", "data", objective="system/opencv-*", size=6, **options).history[-1]["losses"] != expected
    )


def test_low_precision_learns_what_full_precision_does(monkeypatch):
    monkeypatch.setattr(devices, "HEAVY", 0)
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda device: True)
    half, full = (a3d.train("darts-v2", "sample", **TINY, precision=precision) for precision in ("auto", "full"))
    losses = [result.history[0]["losses"]["training"] for result in (half, full)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)
    assert next(half.model.parameters()).dtype == torch.float32
