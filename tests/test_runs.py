"""Run folders: they resume to the same result, open again, and never take another run's work."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import a3d
from a3d.attacks.access.tape import Recorder
from a3d.core import devices, events
from a3d.report.page import write_report

TINY = {"eps": 0.1, "n": 48, "epochs": 3, "channels": 2, "layers": 1, "batch_size": 12, "device": "cpu"}
VERBS = {
    "evaluate": lambda **out: a3d.evaluate("sample", "sample", eps=0.1, n=20, device="cpu", **out),
    "evaluate-pgd": lambda **out: a3d.evaluate(
        "sample", "sample", eps=0.1, n=40, attack="mt:steps=4", device="cpu", **out
    ),
    "evaluate-query": lambda **out: a3d.evaluate(
        "sample", "sample", eps=0.2, n=20, attack="dfo-c-cma:tiles=4", budget=40, device="cpu", **out
    ),
    "search-attack": lambda **out: a3d.search_attack(
        "sample", "sample", eps=0.1, n=20, trials=9, steps=4, device="cpu", **out
    ),
    "search-architecture": lambda **out: a3d.search_architecture("sample", **TINY | {"n": 24}, **out),
    "train": lambda **out: a3d.train("darts-v2", "sample", steps=1, **TINY, **out),
}


def essence(result):
    if hasattr(result, "robust"):
        return [tensor.tolist() for tensor in (result.robust, result.examples, result.forwards, result.backwards)]
    if hasattr(result, "front"):
        return result.trials, result.front
    if hasattr(result, "genotype"):
        return result.genotype, result.mix.tolist()
    return [tensor.tolist() for tensor in result.model.state_dict().values()]


@contextmanager
def counting(stop_at=None):
    ticks = []

    def listen(*event):
        ticks.append(event)
        if len(ticks) == stop_at:
            raise KeyboardInterrupt

    with events.listening(listen):
        yield ticks


@pytest.mark.parametrize("verb", VERBS)
def test_an_interrupted_run_resumes_to_the_same_result(verb, monkeypatch):
    monkeypatch.setattr(Recorder, "PERIOD", 0)
    monkeypatch.setattr(devices, "shard_size", lambda *_: 7)
    with counting() as whole:
        expected = essence(VERBS[verb]())
    for share in (0.2, 0.5, 0.8):
        out = Path(f"run{share}")
        with pytest.raises(KeyboardInterrupt), counting(int(share * len(whole))):
            VERBS[verb](out=out)
        with (out / "journal.jsonl").open("a") as journal:
            journal.write('{"torn')
        with counting() as rest:
            assert essence(VERBS[verb](out=out)) == expected
        assert essence(a3d.load(out)) == expected
        assert "<h1>" in (out / "report.html").read_text()
    assert len(rest) < 0.7 * len(whole) or verb == "search-attack"


def test_a_finished_search_measures_no_trial_again():
    VERBS["search-attack"](out="run")
    journal = Path("run/journal.jsonl").read_text()
    VERBS["search-attack"](out="run")
    assert Path("run/journal.jsonl").read_text() == journal


@pytest.mark.parametrize("what", ["eps", "data", "model", "attack", "seed"])
def test_a_folder_refuses_another_run(what, model, data):
    arguments = {"model": model, "data": data, "eps": 0.1, "n": 10, "out": "run"}
    a3d.evaluate(**arguments)
    before = Path("run/result.json").read_text()
    with torch.no_grad():
        next(model.parameters()).mul_(1.0001 if what == "model" else 1)
    changes = {"eps": 0.2, "data": (data[0].flip(3), data[1]), "model": model, "attack": "pgd", "seed": 1}
    with pytest.raises(a3d.InputError, match=f"differs in.*{what}"):
        a3d.evaluate(**arguments | {what: changes[what]})
    assert Path("run/result.json").read_text() == before


@pytest.mark.parametrize(
    "edited",
    [
        lambda x: (x * 15).round() / 15,
        lambda x: x.clamp(0, 0.999),
        lambda x: torch.tensor(x.detach().numpy().clip(0, 0.9)),
    ],
)
def test_a_folder_refuses_the_same_weights_behind_other_preprocessing(edited, model, data):
    arguments = {"data": data, "eps": 0.1, "n": 3, "attack": "fgsm", "out": "run"}
    a3d.evaluate(lambda x: model(torch.tensor(x.detach().numpy().clip(0, 1))), **arguments)
    with pytest.raises(a3d.InputError, match="differs in: model"):
        a3d.evaluate(lambda x: model(edited(x)), **arguments)


def test_a_folder_of_other_files_is_left_alone():
    Path("thesis.tex").write_text("mine")
    with pytest.raises(a3d.InputError, match="not an a3d run"):
        VERBS["evaluate"](out=".")
    assert [path.name for path in Path().iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize("name", ["square", "square-unfinished"])
def test_a_folder_of_format_1_opens_and_resumes(name):
    shutil.copytree(Path(__file__).parent / "stored" / "1" / name, "run")
    if name == "square":
        assert a3d.load("run").query_statistics.charged_mean == pytest.approx(121 / 3)
        assert "robust accuracy" in write_report(Path("run")).read_text()
    result = a3d.evaluate("sample", "sample", eps=0.2, n=3, attack="square:budget=60", device="cpu", out="run")
    assert result.queries.tolist() == [1, 60, 60] and result.robust.tolist() == [False, True, True]


def test_searches_and_models_of_format_1_open_and_resume():
    shutil.copytree(Path(__file__).parent / "stored" / "1", ".", dirs_exist_ok=True)
    options = {"eps": 0.1, "n": 16, "epochs": 2, "channels": 2, "layers": 1, "batch_size": 8, "device": "cpu"}
    cell, trained, evaluated = map(a3d.load, ("cell", "train", "evaluate-trained"))
    assert cell.genotype == a3d.Genotype.load("cell/genotype.json") and cell.mix.shape == (2, 14, 8)
    assert all("<svg" in write_report(Path(name)).read_text() for name in ("cell", "train"))
    again = a3d.evaluate("train", "sample", eps=0.1, n=4, attack="fgsm", device="cpu", out="evaluate-trained")
    assert again.examples.equal(evaluated.examples)
    again = a3d.train("darts-v2", "sample", steps=1, out="train", **options)
    assert all(map(torch.equal, again.model.state_dict().values(), trained.model.state_dict().values()))
    resumed = a3d.train("darts-v2", "sample", steps=1, out="train-unfinished", **options)
    assert resumed.history[0]["losses"] == trained.history[0]["losses"]
    assert resumed.history[1]["losses"] == pytest.approx(trained.history[1]["losses"], rel=0.02)
    resumed = a3d.search_architecture("sample", out="cell-unfinished", **options)
    assert resumed.history[0]["losses"] == cell.history[0]["losses"] and torch.allclose(
        resumed.mix, cell.mix, atol=1e-3
    )


def test_a_later_format_is_refused():
    VERBS["evaluate"](out="run")
    record = json.loads(Path("run/result.json").read_text())
    assert record["n"] == 20 and set(record["scores"]) == {"clean", "adversarial"}
    Path("run/result.json").write_text(json.dumps(record | {"version": 99}))
    with pytest.raises(a3d.InputError, match="version 99"):
        a3d.load("run")


def test_a_report_is_one_file_and_shows_names_as_text():
    VERBS["evaluate"](out="<b>&run")
    page = Path("<b>&run/report.html").read_text()
    assert "&lt;b&gt;&amp;run" in page and "<b>&run" not in page
    assert page.count('src="') == page.count('src="data:') > 0 and "http" not in page
