"""Time every corruption at five severities beside imagecorruptions-imaug, on the same images and the same cores.

    python benchmarks/against_imagecorruptions.py --data test.npz --n 200 --cores 2

Both sides keep a severity's images until all are done. The peer takes one image per call, so it gets one process per
core. It has only the 224 px constants.
"""

import argparse
import multiprocessing
import statistics
import time
import warnings

import cv2
import imagecorruptions
import torch

from a3d.core import seeding
from a3d.data import sources
from a3d.noise import frost
from a3d.noise.corruptions import CORRUPTIONS, SEVERITIES, corrupted


def peer(arrays, name):
    """Its own seconds, without the pool's."""
    cv2.setNumThreads(1)
    warnings.simplefilter("ignore")
    started = time.perf_counter()
    for severity in SEVERITIES:
        _batch = [imagecorruptions.corrupt(array, severity, name) for array in arrays]
    return time.perf_counter() - started


def ours(pixels, name, photographs):
    started = time.perf_counter()
    for severity in SEVERITIES:
        _batch = corrupted(pixels, seeding.keys(0, torch.arange(len(pixels))), name, severity, photographs)
    return time.perf_counter() - started


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data", required=True)
    flags.add_argument("--only", nargs="*", default=list(CORRUPTIONS))
    for name, default in {"--n": 100, "--cores": 2, "--runs": 3}.items():
        flags.add_argument(name, type=int, default=default)
    given = flags.parse_args()
    pixels, photographs = sources.load(given.data, "test")[: given.n].pixels, frost.photographs(None)
    arrays = pixels.permute(0, 2, 3, 1).contiguous().numpy()
    peer(arrays[:1], "glass_blur")  # Numba compiles it.
    with multiprocessing.Pool(given.cores) as pool:
        torch.set_num_threads(given.cores)
        print(f"{tuple(pixels.shape)} on {given.cores} cores; ms per image and severity, the median of {given.runs}")
        times = {}
        for name in given.only:
            ours(pixels[:1], name, photographs)
            shares = [(arrays[core :: given.cores], name) for core in range(given.cores)]
            runs = [(max(pool.starmap(peer, shares)), ours(pixels, name, photographs)) for _ in range(given.runs)]
            times[name] = runs
    times["all"] = [tuple(map(sum, zip(*run, strict=True))) for run in zip(*times.values(), strict=True)]
    for name, runs in times.items():
        theirs, mine = (statistics.median(side) * 200 / len(pixels) for side in zip(*runs, strict=True))
        ratios = sorted(a / b for a, b in runs)
        print(f"{name:18} {theirs:8.3f} {mine:8.3f} {theirs / mine:6.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})")


if __name__ == "__main__":
    main()
