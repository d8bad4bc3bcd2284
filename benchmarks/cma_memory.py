"""The peak memory of full CMA at its worst: on a model that is never fooled, every image takes its whole budget."""

import argparse
import resource

import torch

import a3d
from a3d.data import sources

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--data", required=True, help="As for `a3d evaluate`.")
flags.add_argument("--n", type=int, default=100)
flags.add_argument("--budget", type=int, default=2000)
given = flags.parse_args()


def model(images):
    rival = images[:, :, ::16, ::16].mean((1, 2, 3))
    return torch.stack([torch.full_like(rival, 2), rival], 1)


pixels = sources.load(given.data, "test").first(given.n, 0).pixels
result = a3d.evaluate(model, (pixels, [0] * given.n), eps=0.05, attack="dfo-c-cma", budget=given.budget)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KB.
print(f"{int(result.queries.sum()):,} queries on images of shape {tuple(pixels.shape[1:])}: {peak:.2f} GB at the peak")
