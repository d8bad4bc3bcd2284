"""Tables of what query attacks cost: those of Meunier, Atif and Teytaud (2019), or one of any attacks.

A table's number sets the paper's attacks, radii, budget and number of images; a flag overrides each.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import torch

import a3d
from a3d.attacks.access import rewrite
from a3d.core import devices, seeding
from a3d.core.statistics import bootstrap, wilson
from a3d.data import sources as data_sources
from a3d.models import sources as model_sources

MAIN = ["dfo-c-cauchy", "dfo-c-diagonal-cma", "dfo-c-cma", "dfo-d-diagonal-cma"]
WEAK = ["dfo-c-de", "dfo-c-gaussian", "dfo-c-random", "dfo-c-powell"]


def tiled(names, *counts, more=""):
    return [f"{name}:tiles={tiles}{more}" for name in names for tiles in counts]


USUAL = {"eps": ["0.05"], "budget": 10_000, "n": 10_000, "targeted": False}
TABLES = {
    1: {"attacks": ["parsimonious", *tiled(["bandits", *MAIN], 30, 50)]},
    2: {"attacks": ["parsimonious", "bandits", *MAIN], "targeted": True, "budget": 100_000, "n": 1000},
    3: {"attacks": tiled(MAIN, 30, 50, more=",loss=cw")},
    4: {"attacks": ["parsimonious", "bandits", *MAIN], "eps": ["0.05", "0.03", "0.01"]},
    5: {"attacks": tiled(MAIN, 30, 50)},
    6: {
        "attacks": ["parsimonious", *tiled(["bandits", *MAIN[:3]], 10, 20, 32)],
        "eps": ["8/256"],
        "budget": 20_000,
        "n": 1000,
    },
    7: {"attacks": tiled(MAIN[:3] + WEAK, 30, 50)},
}


def arguments():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--table", type=int, choices=TABLES)
    for name in ("--model", "--data"):
        flags.add_argument(name, required=True, help="As for `a3d evaluate`.")
    flags.add_argument("--attacks", nargs="+", help="auto-query+ is auto-query with the surrogates.")
    flags.add_argument("--surrogates", nargs="+")
    flags.add_argument("--eps", nargs="+")
    flags.add_argument("--norm", default="linf")
    flags.add_argument("--budget", type=int)
    flags.add_argument("--n", type=int, help="Attack the first n images that are classified right.")
    flags.add_argument("--targeted", action="store_true", help="Draw a wrong class for each image.")
    flags.add_argument("--seeds", type=int, default=1)
    flags.add_argument("--device")
    flags.add_argument("--out", type=Path, help="A folder for the runs, from which the table resumes.")
    flags.set_defaults(**USUAL | TABLES.get(flags.parse_args().table, {"attacks": ["square", "auto-query"]}))
    return flags.parse_args()


def victim(given):
    """The model with its batch norms folded, as for deployment, and the images that it classifies right."""
    device, images = devices.resolve(given.device), data_sources.load(given.data, "test")
    model = model_sources.load(given.model).to(device).eval()
    model = rewrite.folded(model, images[:1].floats(device)).to(memory_format=torch.channels_last)
    right = []
    for part in torch.arange(len(images)).split(25):
        scores = model(images[part].floats(device)).cpu()
        right += part[scores.argmax(1) == images.labels[part]].tolist()
        if len(right) >= given.n:
            break
    images = images[torch.tensor(right[: given.n])]
    others = (seeding.uniform(seeding.keys(1, images.ids), ()) * (scores.shape[1] - 1)).long()
    return model, (images.pixels, images.labels), (images.labels + 1 + others) % scores.shape[1]


def shown(value, interval, digits=0):
    return f"{value:,.{digits}f} ({interval[0]:,.{digits}f} to {interval[1]:,.{digits}f})"


def row(results, first):
    """Seeds are pooled, and images are resampled with all their seeds. Returns the cells and the charged queries."""
    budget = results[0].attack.budget
    spent = np.stack([torch.where(result.robust, torch.nan, result.queries) for result in results], 1)
    rate, charged = np.isfinite(spent).mean(), np.nan_to_num(spent, nan=budget).mean(1)
    cells, some = [shown(100 * rate, 100 * np.array(wilson(rate, len(spent))))], spent[np.isfinite(spent).any(1)]
    for how in (np.nanmedian, np.nanmean):
        cells.append(
            shown(how(some), bootstrap(lambda drawn, axis, how=how: how(drawn, (1, 2)), some)) if len(some) else ""
        )
    cells.append(shown(charged.mean(), bootstrap(np.mean, charged), int(charged.mean() < 100)))
    pairs = np.stack([charged, charged if first is None else first], 1)
    ratio = bootstrap(lambda drawn, axis: np.divide(*drawn.mean(1).T), pairs)
    return [*cells, shown(np.divide(*pairs.mean(0)), ratio, 2)], pairs[:, 1]


def main():
    given = arguments()
    model, data, targets = victim(given)
    print(f"{given.model}: {len(targets)} images, {given.seeds} seed(s), {given.budget:,} queries; 95 % intervals\n")
    print(
        "| Attack | eps | Success, % | Median | Mean | Charged mean | Over the first row's |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for eps in given.eps:
        first = None
        for attack in given.attacks:
            options = {"eps": eps, "norm": given.norm, "attack": attack.rstrip("+"), "budget": given.budget}
            options |= {
                "targets": targets if given.targeted else None,
                "surrogates": given.surrogates if attack.endswith("+") else (),
            }
            folders = [
                given.out and given.out / re.sub(r"[^\w.+=]", "-", f"{attack}-{eps}-{seed}")
                for seed in range(given.seeds)
            ]
            results = [a3d.evaluate(model, data, seed=seed, out=out, **options) for seed, out in enumerate(folders)]
            cells, first = row(results, first)
            print("|", " | ".join([f"`{attack}`", eps, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
