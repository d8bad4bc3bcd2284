"""Make the embedded sample data and model from Fashion-MNIST's four .gz files.

python tools/make_sample.py /usr/share/datasets/fashion-mnist    # Debian's dataset-fashion-mnist
"""

import gzip
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import a3d
from a3d.data.sources import SAMPLE as DATA
from a3d.models.sources import SAMPLE as MODEL


def read(folder, prefix):
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels


train, test = (read(Path(sys.argv[1]), prefix) for prefix in ("train", "t10k"))
for split, (images, labels), size in (("train", train, 4000), ("test", test, 1000)):
    np.savez_compressed(DATA / f"{split}.npz", images=images[:size], labels=labels[:size])
with tempfile.TemporaryDirectory() as run, a3d.show_progress():
    a3d.train("small-cnn", train, recipe="pgd", eps=0.1, steps=3, epochs=5, batch_size=128, lr=0.1, out=run)
    shutil.copy(Path(run, "model.safetensors"), MODEL)
