"""Pack photographs into a .npz file at a model's input size: the short side is scaled, and the centre is cut out.

    python tools/pack_images.py SOURCE SIDE OUT.npz [--n N]

SOURCE is a CSV file with the columns path and label, or a folder with one folder per class, such as ImageNet's
validation set. Of a folder, N images are drawn at random; of a CSV file, the first N are taken.
"""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
flags.add_argument("source", type=Path)
flags.add_argument("side", type=int)
flags.add_argument("out", type=Path)
flags.add_argument("--n", type=int)
given = flags.parse_args()

if given.source.is_dir():
    entries = ImageFolder(given.source).samples
    random.Random(0).shuffle(entries)
else:
    rows = csv.DictReader(given.source.read_text("utf-8-sig").splitlines())
    entries = [(given.source.parent / row["path"], int(row["label"])) for row in rows]
paths, labels = zip(*entries[: given.n], strict=True)
size = (given.side, given.side)
images = [ImageOps.fit(Image.open(path).convert("RGB"), size, Image.Resampling.BILINEAR) for path in paths]
np.savez(given.out, images=np.stack(images), labels=labels)
