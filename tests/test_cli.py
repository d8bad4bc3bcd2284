import json
import subprocess
import sys
from pathlib import Path

import pytest

import a3d.api
from a3d.cli.main import main

SAMPLE = "--model sample --data sample"


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def test_help_and_bad_flags_do_not_import_torch():
    script = "import sys; from a3d.cli.main import main; main([]); main(['evaluate']); print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "search-architecture" in output and output.endswith("False\n")


def test_evaluate_prints_what_it_stores(capsys, baseline):
    assert main(f"evaluate {SAMPLE} --eps 1/10 --n 100 --device cpu".split()) == 0
    (folder,) = Path("runs").iterdir()
    assert result(folder)["scores"] == baseline.scores
    assert f"Robust accuracy: {100 * baseline.robust_accuracy:.1f} %" in capsys.readouterr().out
    (folder / "report.html").unlink()
    assert main(["report", str(folder)]) == 0 and (folder / "report.html").exists()


def test_flags_override_a_config_file_as_windows_saves_it():
    lines = [
        'model = "sample"',
        'Data = "sample"',
        'eps = "8/255"',
        "n = 30",
        "batch-size = 8",
        "[attack]",
        'name = "PGD"',
    ]
    Path("a3d.toml").write_bytes("\r\n".join([*lines, "steps = 3"]).encode("utf-8-sig"))
    assert main(["evaluate", "--config", "a3d.toml", "--n", "5", "--out", "run"]) == 0
    assert (result("run")["n"], result("run")["threat"]["eps"], result("run")["attack"]["steps"]) == (5, 8 / 255, 3)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"evaluate {SAMPLE}", "eps is required"),
        (f"evaluate {SAMPLE} --eps 8", "8/255"),
        (f"evaluate {SAMPLE} --eps 0.1 --epsilon 1", "--epsilon"),
        ("evaluate --data sample --eps 0.1", "--model is required"),
        ("evaluate --config missing.toml", "missing.toml"),
        ("train --architecture darts-v2 --data sample", "eps is required"),
        ("train --architecture darts --data sample --eps 0.1", "darts-v2"),
        ("search-architecture --data sample --eps 0.1 --epochs 2 --warmup 2", "warmup"),
        ("report .", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(command, words, capsys):
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    assert words in message and message.count("\n") == 1
    assert not Path("runs").exists()


def test_an_inconclusive_run_exits_with_3(capsys):
    Path("opaque.py").write_text("import numpy\ndef build(): return lambda x: numpy.eye(10)[[9] * len(x)]")
    assert main(["evaluate", "--model", "opaque.py:build", "--data", "sample", "--eps", "0.1", "--n", "1"]) == 3
    assert "Inconclusive" in capsys.readouterr().out


def test_each_verb_takes_what_the_one_before_wrote():
    tiny = "--data sample --eps 0.1 --n 16 --epochs 1 --channels 2 --layers 1"
    for command in (
        f"search-attack {SAMPLE} --eps 0.1 --n 10 --trials 2 --steps 2 --out attack",
        f"search-architecture {tiny} --objective attack/attack.json --out cell",
        f"train {tiny} --architecture cell --steps 1 --out model",
        "evaluate --model model --data sample --eps 0.1 --n 5 --attack attack/attack.json --out verdict",
    ):
        assert main(command.split()) == 0
    assert result("model")["architecture"] == result("cell")["genotype"]
    assert result("verdict")["attack"] == result("attack")["front"][0]["attack"]


def test_list(capsys):
    assert main(["list", "Attacks"]) == 0
    assert {"auto", "apgd-t", "square"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}


def test_the_demo_runs_the_whole_loop(capsys, monkeypatch):
    circuit = a3d.api.circuit
    monkeypatch.setattr(a3d.api, "circuit", lambda *data, **options: circuit(*data, **options | {"holdout": 12}))
    assert main(["demo", "--out", "demo"]) == 0
    assert len(list(Path("demo").glob("*/report.html"))) == 2
    assert result("demo/evaluate")["scores"]["adversarial"] > 0.6
    assert [entry["robust_accuracy"] > 0.1 for entry in result("demo/circuit")["rounds"]] == [True, True]
    assert str(Path("demo/evaluate/report.html")) in capsys.readouterr().out
