"""A CIFAR-10 model's accuracy by corruption, beside that of a plain WRN-28-10 on the released CIFAR-10-C.

    python benchmarks/corruption_table.py --model zoo.py:build --data test.npz --n 2000

It also measures frost with the generated texture, and contrast from plain NumPy. The WRN's figures are RobustBench's.
"""

import argparse
from unittest import mock

import numpy as np

import a3d
from a3d.data import sources
from a3d.noise.corruptions import STANDARD
from a3d.report.wording import stated

PUBLISHED = [47.0, 58.8, 55.3, 81.5, 51.0, 77.7, 75.6, 81.9, 75.0, 88.8, 93.3, 82.6, 83.8, 72.0, 77.6]

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--model", required=True)
flags.add_argument("--data", required=True)
flags.add_argument("--n", type=int)
given = vars(flags.parse_args())

names = [f"corruption/{kind}" for kind in STANDARD]
record = a3d.evaluate(**given, checks=names).record()
for name, published in [("clean", 94.8), *zip(names, PUBLISHED, strict=True), ("corruption", 73.5)]:
    score = 100 * record["scores"][name]
    print(f"| {name.split('/')[-1]} | {stated(name, record)} | {published} | {score - published:+.1f} |")
with mock.patch("a3d.noise.frost.photographs", return_value=()):
    print("Generated frost:", stated("corruption/frost", a3d.evaluate(**given, checks="corruption/frost").record()))

images = sources.load(given["data"], "test").first(given["n"], 0)


def at_contrast(pixels, factor):
    pixels = pixels / 255
    mean = pixels.mean((2, 3), keepdims=True)
    return np.uint8(255 * ((pixels - mean) * factor + mean).clip(0, 1))


faded = [at_contrast(images.pixels.numpy(), factor) for factor in (0.75, 0.5, 0.4, 0.3, 0.15)]
*shares, restored = (
    a3d.evaluate(given["model"], (pixels, images.labels), eps=0).clean_accuracy
    for pixels in [*faded, at_contrast(faded[-1], 1 / 0.15)]
)
print(f"Contrast in NumPy: {np.mean(shares):.2%}, by severity {np.round(shares, 3)}; stretched back: {restored:.2%}")
