"""Gating a release: requirements, the time limit, comparisons, and evidence."""

import csv
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import exactly_robust, linear
from PIL import Image
from scipy.stats import binomtest

import a3d
from a3d.cli.main import main
from a3d.evaluation import shards

COMMAND = "evaluate --model sample --data sample --eps 0.1 --n 100 --attack pgd:steps=3 --out run".split()


def test_gates_judge_the_bound_and_set_the_exit_code(capsys):
    assert main(COMMAND) == 0
    result = a3d.load("run")
    bound = binomtest(int(result.robust.sum()), 100).proportion_ci(method="wilson").low
    assert main([*COMMAND, "--require", f"Adversarial >= {bound - 1e-4}", "--require", "clean[trouser]>=50%"]) == 0
    assert main([*COMMAND, "--require", f"adversarial>={bound + 1e-4}"]) == 1 and result.robust_accuracy > bound + 0.05
    assert "FAILED adversarial>=" in capsys.readouterr().out and not a3d.load("run").passed
    assert main([*COMMAND, "--require", "adversarial[*]>=0.3"]) == 1
    hits = [result.robust[result.labels == label] for label in range(10)]
    failing = [binomtest(int(one.sum()), len(one)).proportion_ci(method="wilson").low < 0.3 for one in hits]
    suite = ElementTree.parse("run/junit.xml").find("testsuite")
    assert [case.find("failure") is not None for case in suite][1:] == failing and 0 < sum(failing) < 10
    assert suite.get("failures") == str(sum(failing)) and suite[2].get("name") == "adversarial[Trouser]>=0.3"


def test_a_lower_is_better_score_is_judged_on_its_upper_bound(model, data):
    options = {"checks": "jacobian,corruption/gaussian_noise", "n": 20}
    high = a3d.evaluate(model, data, **options).intervals["jacobian"][1]
    require = [f"jacobian<={high * 1.01}", f"jacobian<={high * 0.99}", "corruption/Gaussian-noise/1>=0.1"]
    assert [gate.passed for gate in a3d.evaluate(model, data, require=require, **options).gates] == [True, False, True]


def test_an_inconclusive_run_passes_no_gate(data):
    np.savez("shifted.npz", images=data[0], labels=(data[1] + 1) % 10)
    assert main([*COMMAND, "--data", "shifted.npz", "--require", "clean>=0"]) == 3 and not a3d.load("run").passed
    assert ElementTree.parse("run/junit.xml").find("*/*/error") is not None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("adversarial", "quotes"),
        ("adversarial>=45", "45%"),
        ("adversarial<=0.4", "higher"),
        ("adverserial>=0.4", "Did you mean"),
        ("corruption>=0.4", "Add it to checks"),
        ("clean[zebra]>=0.4", "Unknown class"),
        ("corruption/fogg>=0.4 --checks corruption", "Did you mean"),
        ("corruption>=0.4 --checks corruption/fog", "all its parts"),
    ],
)
def test_a_bad_gate_is_refused_before_any_work(text, words, capsys):
    assert main([*COMMAND, "--require", *text.split()]) == 2
    assert words in capsys.readouterr().err and not Path("run").exists()


def test_unfinished_images_never_count_as_robust(model, data, baseline, monkeypatch):
    clock = [0.0]

    def slow(images):
        clock[0] += 1
        return model(images)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    cut = a3d.evaluate(slow, data, eps=0.1, minutes=7, out="run")
    assert 0 < cut.robust.sum() < baseline.robust.sum() and cut.robust.equal(baseline.robust & cut.finished)
    assert "Time ran out" in cut.reasons[0] and a3d.load("run").finished.equal(cut.finished)
    assert a3d.replay("run", model, data).conclusive
    assert a3d.evaluate(slow, data, eps=0.1, minutes=1e-9, require="adversarial>=0.01", out="run").passed
    assert not a3d.evaluate(slow, data, eps=0.1, minutes=1e-9, require="clean>=0.01", out="run").passed
    a3d.evaluate(model, data, eps=0.1, out="other")
    comparison = a3d.compare("run", "other")
    assert [change.score for change in comparison.changes] == ["clean"] and "not compared" in comparison.warnings[-1]
    whole = a3d.evaluate(slow, data, eps=0.1, out="run")
    assert whole.robust.equal(baseline.robust) and whole.conclusive


def test_compare_pairs_the_same_images_in_any_order(capsys):
    old, (images, labels) = linear()
    new, order = linear()[0], torch.randperm(60)[:50]
    for weight, other in zip(new.parameters(), old.parameters(), strict=True):
        weight.data = other.data + 0.15 * weight.data
    a3d.evaluate(old, (images, labels), eps=0.02, out="old")
    a3d.evaluate(new, (images[order], labels[order]), eps=0.02, out="new")
    before, after = (exactly_robust(model, (images[order], labels[order]), 0.02, "linf") for model in (old, new))
    change, lost, won = a3d.compare("old", "new").changes[-1], before & ~after, after & ~before
    assert change.regressed == lost.nonzero()[:, 0].tolist() != [] and change.improved == won.nonzero()[:, 0].tolist()
    shares = [(int(mask.sum()) + 1) / 52 for mask in (won, lost)]  # Bonett and Price's own formula.
    half = 1.96 * ((sum(shares) - (shares[0] - shares[1]) ** 2) / 52) ** 0.5
    assert change.interval == pytest.approx([shares[0] - shares[1] + side * half for side in (-1, 1)], abs=0.005)
    assert main(["compare", "old", "new", "--out", "both"]) == 0 and "Only the 50 in both" in capsys.readouterr().out
    rows = csv.DictReader(Path("both/regressed.csv").read_text("utf-8-sig").splitlines())
    assert [int(row["id"]) for row in rows if row["score"] == "adversarial"] == change.regressed


def test_compare_tells_of_other_labels_and_other_images(model, data):
    images, labels = data[0][:8], data[1][:8]
    for name, given in {"a": (images, labels), "b": (images, labels.roll(1)), "c": (1 - images, labels)}.items():
        a3d.evaluate(model, given, eps=0, out=name)
    assert any("another label" in warning for warning in a3d.compare("a", "b").warnings)
    assert (
        not a3d.compare("a", "c", out="both").changes and "no image in common" in Path("both/compare.html").read_text()
    )


def test_a_class_that_was_not_drawn_fails_its_gate(model, data):
    gates = a3d.evaluate(model, data, eps=0, n=5, require="clean[*]>=0", out="run").gates
    assert [gate.passed for gate in gates] == [label in data[1][:5] for label in range(10)]


def test_runs_of_format_1_are_paired_too():
    shutil.copytree(Path(__file__).parent / "stored" / "1" / "square", "old")
    a3d.evaluate("sample", "sample", eps=0.2, n=3, out="new")
    comparison = a3d.compare("old", "new")
    assert comparison.changes[-1].n == 3 and "threat or attack" in comparison.warnings[0]


@pytest.mark.parametrize("bits", [None, 8])
def test_saved_examples_are_verified_again_from_their_files(bits, model, data, monkeypatch, capsys):
    monkeypatch.setattr(shards, "KEPT", 0)
    result = a3d.evaluate("sample", "sample", eps=0.1, n=40, bits=bits, out="run")
    assert result.examples.equal(a3d.evaluate("sample", "sample", eps=0.1, n=40, bits=bits).examples)
    command, broken = "replay run --model sample --data sample".split(), result.broken.nonzero()[:, 0].tolist()

    def remembering(images):
        return model(data[0][torch.cdist(images.flatten(1), data[0].flatten(1), torch.inf).argmin(1)])

    assert main(command) == 0 and f"{len(broken)} of {len(broken)} examples hold" in capsys.readouterr().out
    assert a3d.replay("run", remembering, data).failed == broken
    with pytest.raises(a3d.InputError, match="not the images"):
        a3d.replay("run", model, (data[0].flip(3), data[1]))
    if bits:
        Image.new("L", (28, 28), 255).save(f"run/examples/{broken[1]:06}.png")
        assert main(command) == 3 and a3d.replay("run", "sample", "sample").failed == broken[1:2]
