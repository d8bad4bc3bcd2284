"""A grid of searches, and its tables."""

import csv
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import a3d
from a3d.cli.main import main
from a3d.core.experiment_options import ExperimentOptions
from a3d.loop.experiment import arms, stand_in
from a3d.loop.outcomes import Arm, Experiment, Replicate
from a3d.report.tables import tables, write_tables

SHIPPED = sorted(Path(__file__).parents[1].glob("experiments/*.toml"))
GRID = """
data = "train.npz"
eps = 0.02
methods = ["nasp"]
objectives = ["fgsm", "searched"]
baselines = ["small-cnn", "random-cells"]
attacks = ["fgsm", "pgd:steps=2"]
checks = ["corruption/fog", "system/pil_box", "jacobian"]
search = {epochs = 1, channels = 2, layers = 1}
train = {epochs = 1, channels = 2, layers = 1, steps = 1}
circuit = {rounds = 1, attack = {trials = 2, operations = ["mi-fgsm"]}, judge = "pgd:steps=2"}
"""


def test_a_grid_gives_its_tables_and_takes_more_seeds(capsys, monkeypatch):
    for name in ("train", "test"):
        np.savez(f"{name}.npz", images=torch.rand(16, 1, 6, 6), labels=np.arange(16) % 2)
    Path("grid.toml").write_text(GRID)
    command = ["experiment", "--config", "grid.toml", "--out", "run"]
    assert main(command) == 2 and "must be others" in capsys.readouterr().err
    assert main([*command, "--checks", "corruption/fgo"]) == 2 and "corruption/fog" in capsys.readouterr().err
    assert main([*command, "--dry-run"]) == 0 and "circuit" in capsys.readouterr().out
    monkeypatch.setattr("a3d.core.events.heard", lambda: False)
    assert main([*command, "--test", "test.npz"]) == 0
    once = a3d.load("run")
    assert (
        main([*command, "--test", "test.npz", "--seeds", "2"]) == 0 and "nasp under searched" in capsys.readouterr().out
    )
    twice = a3d.load("run")
    assert [arm.by_seed["jacobian"][0] for arm in twice.arms] == [arm.scores["jacobian"] for arm in once.arms]
    again = a3d.evaluate("run/03-nasp-fgsm/seed-1/train", "test.npz", eps=0.02, attack="pgd:steps=2", seed=1)
    assert twice.arms[3].by_seed["adversarial/pgd:steps=2"][1] == again.robust_accuracy
    assert (
        a3d.load("run/04-nasp-searched/seed-0/attack").trials and "Search hours" in Path("run/report.html").read_text()
    )
    assert len(list(Path("run/tables").iterdir())) == 15
    header, *rows = csv.reader(Path("run/tables/attacks.csv").read_text().splitlines())
    assert header[2:] == ["clean", "fgsm", "pgd:steps=2"] and len(rows) == 5


def test_a_shuffled_part_of_the_training_images_is_no_test_set():
    images, labels = torch.randint(256, (20, 1, 4, 4), dtype=torch.uint8), torch.arange(20) % 2
    with pytest.raises(a3d.InputError, match="must be others"):
        a3d.experiment((images, labels), test=(images[10:].flip(0) / 255, labels[10:]), eps=0.1, baselines="small-cnn")


def test_intervals_allow_for_seeds_and_names_stay_text(tmp_path):
    def arm(*shares):
        values = [
            {"clean": (values := (torch.arange(400) < 400 * share).float()), "adversarial/a_b": values}
            for share in shares
        ]
        return Arm.of("=1|2_&", None, [Replicate(1, 0, one, []) for one in values])

    assert arm(0.5).intervals["clean"] == pytest.approx([0.451, 0.549], abs=1e-3)
    assert arm(0.4, 0.5, 0.6).intervals["clean"] == pytest.approx([0.247, 0.753], abs=0.01)
    write_tables(tmp_path, tables(Experiment([arm(0.5)], 400, 1)))
    for suffix, text in {"csv": "'=1|2_&", "md": r"=1\|2\_\&", "tex": r"=1\textbar{}2\_\&"}.items():
        assert text in Path(f"tables/attacks.{suffix}").read_text()


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_the_shipped_files_are_valid(path):
    table = tomllib.loads(path.read_text())
    assert table.pop("data") and len(arms(ExperimentOptions(**table, dry_run=True), stand_in(2, 32, 2))) > 3
