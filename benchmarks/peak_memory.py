"""The time and the peak memory of `a3d evaluate` at several numbers of images, each in a new process.

    python benchmarks/peak_memory.py 1000,10000 --model zoo.py:build --data test.npz --checks corruption

A .npz file is cut to that number first, so that the smaller run does not carry the rest.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

counts, flags = map(int, sys.argv[1].split(",")), sys.argv[2:]
data = flags[flags.index("--data") + 1]
for count in counts:
    with tempfile.TemporaryDirectory() as folder:
        more = ["--n", str(count), "--out", str(Path(folder, "run"))]
        if data.endswith(".npz"):
            np.savez(cut := Path(folder, "cut.npz"), **{name: array[:count] for name, array in np.load(data).items()})
            more += ["--data", str(cut)]
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "a3d", "evaluate", *flags, *more], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert not status
        print(f"{count} images: {time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 1024:.0f} MB")
