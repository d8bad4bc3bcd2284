"""The circuit, at a size of a few seconds."""

import json
from pathlib import Path

import pytest
import torch

import a3d
from a3d import api
from a3d.cli.main import main
from a3d.core.circuit_options import CircuitOptions
from a3d.loop import circuit
from a3d.loop.result import Round

TINY = {
    "eps": 0.02,
    "epochs": 1,
    "channels": 2,
    "layers": 1,
    "holdout": 6,
    "train": {"steps": 1},
    "judge": "pgd:steps=9",
}
TINY |= {"attack": {"trials": 3, "operations": ["mi-fgsm", "apgd"]}}


def images():
    labels = torch.arange(34) % 2
    return torch.rand(34, 1, 6, 6, generator=torch.Generator().manual_seed(0)) / 2 + labels.view(
        -1, 1, 1, 1
    ) / 3, labels


def test_rounds_remember_keep_their_images_apart_and_resume(monkeypatch):
    calls = []

    def watched(name, verb):
        def call(*sources, **options):
            if len(calls) == limit:
                raise KeyboardInterrupt
            calls.append((name, sources[0], set(sources[-1].ids.tolist()), options))
            return verb(*sources, **options)

        return call

    for name in ("search_architecture", "train", "search_attack", "evaluate"):
        monkeypatch.setattr(api, name, watched(name, getattr(api, name)))
    limit = None
    result = a3d.circuit(images(), rounds=2, **TINY)
    first, second = (options["objective"] for name, *_, options in calls if name == "search_architecture")
    assert second.attacks[0] == first and 2 * second.attacks[1].evaluations(2) <= 8
    assert [len(models) for name, models, *_ in calls if name == "search_attack"] == [1, 2]
    splits = {frozenset(ids) for _, _, ids, _ in calls}
    assert sorted(map(len, splits)) == [6, 6, 6, 16] and len(set().union(*splits)) == 34
    assert {entry.model for entry in result.matrix.entries} == {"round 1", "round 2", "random cells"}

    limit = len(calls) + 8
    with pytest.raises(KeyboardInterrupt):
        a3d.circuit(images(), rounds=2, out="run", **TINY)
    limit = None
    resumed, stored = a3d.circuit(images(), rounds=2, out="run", **TINY), a3d.load("run")
    assert [entry.model_dump(exclude={"seconds"}) for entry in resumed.rounds] == [
        e.model_dump(exclude={"seconds"}) for e in result.rounds
    ]
    assert stored.rounds == resumed.rounds and torch.allclose(
        stored.model(images()[0]), result.model(images()[0]), atol=1e-6
    )
    assert a3d.Genotype.load("run/genotype.json") == result.genotype and Path("run/attack.json").exists()
    assert all(
        text in Path("run/report.html").read_text()
        for text in ("by round", "Every attack", "Random cells", "normal cell")
    )


def test_each_direction_works_alone():
    cells = a3d.circuit(
        images(), rounds=1, direction="architecture", method="random", search="trials=2 steps=1", baseline=False, **TINY
    )
    assert cells.genotype and cells.attack is None and cells.baseline is None
    attacks = a3d.circuit(
        images(), rounds=1, direction="attack", architecture="small-cnn", attack_method="de", recipe="fast", **TINY
    )
    assert attacks.genotype is None and attacks.attack and attacks.rounds[0].objective is None


def test_what_would_flatter_the_result_is_refused():
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 2))
    for options, message in [
        ({"objective": a3d.attacks.Sequence(cells=[{"attack": "pgd"}])}, "cannot judge"),
        ({"objective": "fgsm+snow"}, "one attack"),
        ({"direction": "attack", "architecture": module}, "may have seen"),
        ({"test": images()}, "must be others"),
    ]:
        with pytest.raises(a3d.InputError, match=message):
            a3d.circuit(images(), **TINY | options)
    result = a3d.circuit(
        images(),
        rounds=1,
        direction="attack",
        architecture=module,
        test=(torch.rand(5, 1, 6, 6), [0, 1, 0, 1, 1]),
        **TINY,
    )
    assert result.matrix.n == 5


def entry(validation, reasons=()):
    figures = {
        "parameters": 1,
        "clean_accuracy": 1,
        "robust_accuracy": 1 - validation,
        "interval": (0, 1),
        "seconds": 60,
    }
    return Round(name=str(validation), genotype=None, validation=validation, reasons=reasons, **figures)


def test_when_it_stops_and_what_it_keeps():
    def reason(rounds, finished=0, **options):
        return circuit._reason(rounds, CircuitOptions(eps=0.1, rounds=5, **options), finished)

    rounds = [entry(0.3), entry(0.5), entry(0.9, ("hidden",)), entry(0.4)]
    assert a3d.api.Circuit(None, rounds, None, None, "").best is rounds[1]
    assert reason(rounds[:3]) is None and "no better" in reason(rounds) and reason(rounds, 5) is None
    assert reason(rounds[:2], minutes=3) is None and "time limit" in reason(rounds[:2], minutes=2.9)


def test_one_toml_file_holds_it_all(capsys):
    top = 'data = "sample"\neps = 0.05\nn = 24\nrounds = 1\nepochs = 1\nchannels = 2\nlayers = 1\nbaseline = false\n'
    Path("circuit.toml").write_text(top + '[search]\nmethod = "nasp"\n[train]\nrecipe = "fast"\n[attack]\ntrials = 2\n')
    assert main(["circuit", "--config", "circuit.toml", "--out", "run"]) == 0 and "round 1" in capsys.readouterr().out
    assert json.loads(Path("run/round-1/search/run.json").read_text())["settings"]["method"] == "nasp"
    for flags, message in [
        (["--judge", "apgd"], "cannot judge"),
        (["--train", "recipe=slow"], "recipe"),
        (["--search", "eps=1"], "every stage"),
        (["--direction", "attack"], "architecture"),
    ]:
        assert main(["circuit", "--config", "circuit.toml", *flags]) == 2 and message in capsys.readouterr().err
