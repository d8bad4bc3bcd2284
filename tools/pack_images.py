"""Pack photographs into a .npz file at a model's input size: the short side is scaled, and the centre is cut out.

    python tools/pack_images.py SOURCE SIDE OUT.npz [--n N]

SOURCE is a folder of classes or a CSV file, and N chooses among its images, as for `a3d evaluate`.
"""

import argparse

import numpy as np

from a3d.data import sources
from a3d.data.photos import Photos

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
flags.add_argument("source")
flags.add_argument("side", type=int)
flags.add_argument("out")
flags.add_argument("--n", type=int)
given = flags.parse_args()

images = sources.load(given.source, "test").first(given.n, 0)
pixels = Photos(images.store.paths, (3, given.side, given.side)).read()
np.savez(given.out, images=pixels.permute(0, 2, 3, 1), labels=images.labels)
