"""Time every feature beside its peer or a baseline, small and large, through the Python API and the command.

It needs no network and no data. A peer that is not installed is left out.
Both sides read the model and the images from files. As a command, each starts a new process, and a3d also writes
its run folder and its report.
"""

import argparse
import contextlib
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache

import torch
from features import FEATURES, called

REPEATS, SECONDS = 3, 1.5
"""A call is repeated so often, unless it has taken so long."""
HEADER = "| Feature | Peer | n | API, s | Faster | Command, s | Faster | Robust: a3d, peer |\n" + "|---" * 8 + "|"


def timed(work, device):
    """The seconds of each call, and the last one's result. The first of several is a warm-up."""
    seconds = []
    while len(seconds) <= REPEATS and sum(seconds[1:]) < SECONDS and sum(seconds[:1]) < 2 * SECONDS:
        started, result = time.perf_counter(), work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds[1:] or seconds, result


def process(*arguments):
    """Its seconds. An inconclusive run has done all its work."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode not in (0, 3):
        raise RuntimeError(done.stderr)
    return time.perf_counter() - started


def command(call, device):
    verb, arguments, options = call
    options = options | {"device": device} if verb != "compare" else options
    options = options | {"out": "run"} if verb != "replay" else options
    shutil.rmtree("run", ignore_errors=True)
    return process("-m", "a3d", verb, *arguments, *(f"--{name.replace('_', '-')}={options[name]}" for name in options))


@cache
def peer(work, n, device, commands):
    name = next(name for name, feature in FEATURES.items() if feature.theirs is work)
    return *timed(lambda: work(n, device), device), commands and process(
        __file__, name, "--peer", n, "--device", device
    )


def row(name, n, device, commands):
    feature = FEATURES[name]
    call = feature.ours(n, device)
    theirs, count, their_command = peer(feature.theirs, n, device, commands)
    ours, result = timed(lambda: called(call, device), device)
    ratio = f"{statistics.median(theirs) / statistics.median(ours):.1f}x"
    ratio += f" ({min(theirs) / max(ours):.1f} to {max(theirs) / min(ours):.1f})" * (len(ours + theirs) > 2)
    cells = [name, feature.peer, n, f"{statistics.median(ours):.2g}", ratio]
    cells += [f"{(seconds := command(call, device)):.1f}", f"{their_command / seconds:.1f}x"] if commands else ["", ""]
    counts = f"{int(result.robust.sum())}, {count}" if count is not None and call[0] == "evaluate" else ""
    return f"| {' | '.join(map(str, [*cells, counts]))} |"


def table(rows, device, minutes=math.inf):
    """Each row is a feature's name, its number of images, and whether to time the commands too."""
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}\n\n{HEADER}")
    end = time.monotonic() + 60 * minutes
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, n, commands in rows:
            try:
                print(row(name, n, device, commands) if time.monotonic() < end else f"{name}: no time left", flush=True)
            except ModuleNotFoundError as error:
                print(f"{name}: {error.name} is not installed", flush=True)


def main():
    flags = argparse.ArgumentParser(description=__doc__, epilog=f"The features: {', '.join(FEATURES)}.")
    flags.add_argument("features", nargs="*", default=list(FEATURES))
    flags.add_argument("--device", default="cpu")
    flags.add_argument("--n", type=int, nargs="+", help="Numbers of images, in place of each feature's two.")
    flags.add_argument("--api-only", action="store_true")
    flags.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    given = flags.parse_args()
    if given.peer:
        return FEATURES[given.features[0]].theirs(given.peer, given.device)
    sizes = ((name, given.n or FEATURES[name].sizes) for name in given.features)
    table([(name, n, not given.api_only) for name, counts in sizes for n in counts], given.device)


if __name__ == "__main__":
    main()
