"""Kills, a full disk and damaged files: finished work is never lost, nor counted twice."""

import errno
import json
import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import a3d
from a3d.attacks.access.tape import Recorder
from a3d.cli.main import main
from a3d.core import devices, events
from a3d.training import fit

KILLS = 20
TINY = "--epochs 2 --channels 2 --layers 1 --batch-size 8"
VERBS = {
    "evaluate": "--model sample --n 24 --checks adversarial,corruption/fog",
    "search-attack": "--model sample --n 12 --trials 6 --steps 3",
    "search-architecture": f"--n 40 {TINY}",
    "train": f"--architecture darts-v2 --n 48 --steps 1 {TINY}",
    "circuit": f"--n 20 --rounds 2 --judge cw:steps=2,searches=1 --baseline false {TINY} --epochs 1",
}


def command(verb, out):
    more = ["--attack", "trials=2 operations=pgd", "--train", "steps=1"] * (verb == "circuit")
    return [verb, *VERBS[verb].split(), *more, *f"--data sample --eps 0.1 --device cpu --out {out}".split()]


def untimed(value):
    if isinstance(value, dict):
        return {key: untimed(item) for key, item in value.items() if key != "seconds"}
    return list(map(untimed, value)) if isinstance(value, list) else value


def stored(folder):
    """Every result, journal, model and example, in all stages."""
    files = {path.relative_to(folder): path for path in Path(folder).rglob("*")}
    found = {name: untimed(json.loads(path.read_text())) for name, path in files.items() if path.suffix == ".json"}
    for name, path in files.items():
        if path.name == "model.safetensors" or path.parent.name == "shards":
            found[name] = path.read_bytes()
        elif path.name == "journal.jsonl":
            entries = [
                str(untimed(json.loads(line))) for line in path.read_text().splitlines() if "checking" not in line
            ]
            assert len(set(entries)) == len(entries)
    return {name: content for name, content in found.items() if not name.name.startswith(".")}


def child(folder, arguments, moment, how):
    """Run the command, and be struck at that moment: a step of the work, or one of the three of a write."""
    os.chdir(folder)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    Recorder.PERIOD, fit.SAVE_PERIOD, devices.shard_size, passed = 0, 0, lambda *_: 8, 0
    sys.stdout = sys.stderr = Path("log.txt").open("w", buffering=1)  # noqa: SIM115
    events.heard = lambda: False

    def watched(function):
        def call(*given):
            nonlocal passed
            if (passed := passed + 1) == moment and (how != "full" or function is sync):
                if function is sync:  # Half of it has reached the disk.
                    os.ftruncate(given[0], max(0, os.fstat(given[0]).st_size - 9))
                if how == "full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                signal.raise_signal(how)
            passed -= passed == moment
            return function(*given)

        return call

    def sync(file):
        pass

    os.fsync, os.replace, events.progress = map(watched, (sync, os.replace, events.progress))
    code = main(arguments)
    Path("moments").write_text(str(passed))
    sys.exit(code)


def struck(arguments, moment=0, how=None):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["a3d.cli.commands", "torch._dynamo", "matplotlib.figure", "pytest"])
    (process := context.Process(target=child, args=(Path.cwd(), arguments, moment, how))).start()
    process.join()
    return process.exitcode


@pytest.mark.skipif(sys.platform == "win32", reason="it needs fork and SIGKILL")
@pytest.mark.parametrize("verb", VERBS)
def test_a_run_that_is_struck_again_and_again_equals_one_that_is_not(verb):
    assert struck(command(verb, "whole")) == 0
    moments, draw, kills, runs = int(Path("moments").read_text()), random.Random(0), 0, 0
    others = [(signal.SIGINT, 130), ("full", 2)] * 2
    while kills < KILLS:
        reach, runs = 0, runs + 1
        while True:  # A resumed run passes some moments again, so the range grows.
            how, expected = others[0] if others and draw.random() < 0.3 else (signal.SIGKILL, -signal.SIGKILL)
            reach += moments // 40 + 1
            if not (code := struck(command(verb, f"run{runs}"), draw.randint(1, reach + moments // 20), how)):
                break
            assert code == expected and "Traceback" not in (log := Path("log.txt").read_text())
            assert how != "full" or "No space left" in log
            kills, others = kills + (how == signal.SIGKILL), others[how != signal.SIGKILL :]
        assert stored(f"run{runs}") == stored("whole")
    assert not others


@pytest.mark.parametrize(
    ("verb", "file"),
    [
        ("train", "checkpoint.safetensors"),
        ("search-architecture", "checkpoint.safetensors"),
        ("evaluate", "shards/000000.safetensors"),
        ("evaluate", "profile.safetensors"),
    ],
)
def test_a_truncated_file_costs_only_its_own_work(verb, file, monkeypatch):
    assert main(command(verb, "run")) == 0
    results, steps = a3d.load("run"), []
    before = stored("run")
    os.truncate(f"run/{file}", Path("run", file).stat().st_size // 2)
    step = fit.Descent.step
    monkeypatch.setattr(fit.Descent, "step", lambda self, done: steps.append(done) or step(self, done))
    assert main(command(verb, "run")) == 0 and repr(a3d.load("run")) == repr(results)
    assert stored("run") == before and all(done >= 1 for done in steps)


@pytest.mark.parametrize("verb", VERBS)
def test_a_second_process_leaves_a_folder_alone(verb):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert struck(command(verb, "run")) == 2 and "Another process" in Path("log.txt").read_text()
    assert [path.name for path in Path("run").glob("[!.]*")] == []
