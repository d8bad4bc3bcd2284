"""One process, two, and a Ray cluster give the same results, also when a worker is killed."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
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


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch, tmp_path_factory):
    """A head without cores and a node with two, on loopback alone.

    Even with usage statistics off, a head asks the clouds' metadata addresses, unless it finds a cluster's config.
    And Ray would replace 127.0.0.1 with the machine's outward address.
    """
    home, address = tmp_path_factory.mktemp("home"), f"127.0.0.2:{(port := unused_port())}"
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
    for name, value in (quiet | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}).items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("ray")
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--node-ip-address=127.0.0.2"]
    start += ["--disable-usage-stats", "--num-gpus=0", "--object-store-memory=100000000"]
    head = ["--head", f"--port={port}", "--num-cpus=0", "--include-dashboard=false"]
    with ExitStack() as stack:
        for number, role in enumerate([head, [f"--address={address}", "--num-cpus=2"]]):
            log = stack.enter_context((home / f"{number}.log").open("w"))
            node = subprocess.Popen(
                [*start, *role], stdout=log, stderr=log, cwd=home, env=os.environ | {"PYTHONUNBUFFERED": "1"}
            )
            stack.callback(stop, node)
            while "block forever" not in (said := Path(log.name).read_text()):
                assert node.poll() is None, said
                time.sleep(0.1)
        yield address


def stop(node):
    for process in [*psutil.Process(node.pid).children(recursive=True), node] if node.poll() is None else []:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    node.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="a second node needs Linux")
def test_a_ray_cluster(alone, cluster):
    with hire(Options(eps=0, workers=2, address=cluster), torch.device("cpu")):
        assert results(workers=2, address=cluster) == alone


def test_what_cannot_work_is_refused(model, data):
    lock = threading.Lock()
    with pytest.raises(a3d.InputError, match="cannot be sent"):
        a3d.evaluate(lambda images: lock and model(images), data, eps=0.1, n=4, workers=2)
    with socket.socket() as deaf, pytest.raises(a3d.InputError, match="ray start"):
        deaf.bind(("127.0.0.1", 0))
        a3d.evaluate(model, data, eps=0.1, address=f"127.0.0.1:{deaf.getsockname()[1]}")
