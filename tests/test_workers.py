"""One process, two, and a Ray cluster give the same results, also when a worker is killed."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import a3d
from a3d.core.options import Options
from a3d.runtime.workers import hire

TINY = {"epochs": 1, "channels": 2, "layers": 1, "batch_size": 8}


class Mortal(nn.Module):
    """Kills the first other process that attacks it."""

    def __init__(self, model):
        super().__init__()
        self.model, self.home, self.grave = model, os.getpid(), Path("killed").absolute()

    def forward(self, images):
        if os.getpid() != self.home and images.requires_grad and not self.grave.exists():
            self.grave.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.model(images)


def results(**how):
    model, how = Mortal(a3d.load_model("sample")), how | {"eps": 0.1, "device": "cpu"}
    evaluated = a3d.evaluate(model, "sample", n=60, checks="adversarial,corruption/fog", out="evaluate", **how)
    Path("killed").unlink(missing_ok=how["workers"] == 1)
    attacks = a3d.search_attack(model, "sample", n=24, trials=4, steps=4, **how)
    cells = a3d.search_architecture("sample", method="de", n=16, trials=5, steps=1, out="cells", **TINY, **how)
    grid = {
        "baselines": "small-cnn",
        "seeds": 2,
        "n": 32,
        "test_n": 16,
        "attacks": "fgsm",
        "train": TINY | {"steps": 1},
    }
    return {
        "verdicts": [evaluated.robust.tolist(), evaluated.predictions.tolist(), evaluated.scores],
        "attacks": [attacks.trials, attacks.front],
        "cells": [(trial.genotype, trial.cost) for trial in cells.trials],
        "grid": a3d.experiment("sample", out="grid", **grid, **how).arms,
        "files": sorted(map(str, Path("grid").rglob("*.safetensors"))),
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("alone"))
        return results(workers=1)


def test_two_processes(alone):
    with hire(Options(eps=0, workers=2), torch.device("cpu")):  # One start serves all the verbs.
        assert results(workers=2) == alone
    assert not [child for child in psutil.Process().children() if "LokyProcess" in " ".join(child.cmdline())]


def test_a_ray_cluster(alone):
    """Ray looks for a route to the outside whatever it is told, so it gets a network that has only loopback."""
    apart = ["unshare", "--map-root-user", "--net"]
    if not (find_spec("ray") and shutil.which("unshare")) or subprocess.run([*apart, "true"], check=False).returncode:
        pytest.skip("this needs ray, and a network namespace to run it in")
    subprocess.run([*apart, sys.executable, Path(__file__).with_name("clustered.py")], check=True, timeout=300)
    assert pickle.loads(Path("results.pickle").read_bytes()) == alone


def test_what_cannot_work_is_refused(model, data):
    lock = threading.Lock()
    with pytest.raises(a3d.InputError, match="cannot be sent"):
        a3d.evaluate(lambda images: lock and model(images), data, eps=0.1, n=4, workers=2)
    with socket.socket() as deaf, pytest.raises(a3d.InputError, match="ray start"):
        deaf.bind(("127.0.0.1", 0))
        a3d.evaluate(model, data, eps=0.1, address=f"127.0.0.1:{deaf.getsockname()[1]}")
