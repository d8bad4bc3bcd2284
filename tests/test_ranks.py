"""Two gloo ranks under torchrun make the update that one process makes on the same batch."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranked
import torch

import a3d


def test_two_ranks_equal_one_process(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, "-m", *launch, ranked.__file__, "rank"], check=True, env=loopback, timeout=300)
    monkeypatch.setattr(ranked.F, "batch_norm", ranked.fixed)
    for first, second, expected in zip(torch.load("rank0.pt"), torch.load("rank1.pt"), ranked.work(), strict=True):
        assert first.equal(second) and torch.allclose(first, expected, atol=1e-4)
    assert len(a3d.load("run").history) == len(Path("run/journal.jsonl").read_text().splitlines()) == 2


def test_other_verbs_refuse_torchrun(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "1", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(a3d.InputError, match="set workers"):
        a3d.circuit("sample", eps=0.1)
