"""What `test_workers.py` runs in a network namespace: a Ray head without cores, a node with two, and the work."""

import fcntl
import os
import pickle
import secrets
import socket
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch
from test_workers import results

from a3d.core.options import Options
from a3d.runtime.workers import hire

HOST, SET_FLAGS, UP = "127.0.0.2", 0x8914, 1


def started(name, *role):
    flags = "--block --disable-usage-stats --num-gpus=0 --object-store-memory=100000000".split()
    with (path := Path(f"{name}.log")).open("w") as log:
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", f"--node-ip-address={HOST}", *flags]
        node = psutil.Popen([*command, *role], stdout=log, stderr=subprocess.STDOUT)
    while "block forever" not in path.read_text():
        assert node.poll() is None, path.read_text()
        time.sleep(0.1)
    return node


def stop(node):
    for process in [*node.children(recursive=True), node]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
    # With statistics off, a head still sends one report, and without a cluster's config it asks which cloud it is in.
    Path("ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"HOME": str(Path.cwd()), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with ExitStack() as stack:
        stack.callback(stop, started("head", "--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false"))
        stack.callback(stop, started("node", f"--address={HOST}:6379", "--num-cpus=2"))
        stack.enter_context(hire(Options(eps=0, workers=2, address=f"{HOST}:6379"), torch.device("cpu")))
        Path("results.pickle").write_bytes(pickle.dumps(results(workers=2, address=f"{HOST}:6379")))
