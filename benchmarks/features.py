"""Every feature as a call of a3d, and the same work done by its peer or its baseline."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import inputs
import peers
import torch

import a3d

EPS, STEPS, BUDGET, CELLS = {"linf": 0.1, "l2": 1.0}, 20, 500, {"channels": 8, "layers": 3}
FAINT = 1e-6
"""So small that no image of a random network breaks, and a3d saves no step."""


class Feature(NamedTuple):
    peer: str
    sizes: tuple[int, int]
    ours: Callable
    """From a number of images and the device to the verb, its positional arguments and its options."""
    theirs: Callable
    """Does the work on so many images. An attack returns how many stay right."""


@torch.no_grad()
def right(model, images, labels):
    return int((model(images).argmax(1) == labels).sum())


def called(call, device, **more):
    verb, arguments, options = call
    placed = {} if verb == "compare" else {"device": device}
    return getattr(a3d, verb.replace("-", "_"))(*arguments, **options | placed | more)


def on_sample(verb="evaluate", **options):
    given = {"model": "sample", "data": "sample", "eps": EPS[options.get("norm", "linf")]} | options
    return lambda n, device: (verb, (), given | {"n": n})


def attacking(attack):
    def run(n, device):
        model, images, labels = inputs.sample(n, device)
        pairs = zip(images.split(250), labels.split(250), strict=True)
        return sum(right(model, attack(model, images, labels), labels) for images, labels in pairs)

    return run


def named(name, norm="linf", library=peers.torchattacks):
    theirs = attacking(lambda model, *batch: library(model, name, norm, EPS[norm], STEPS)(*batch))
    return Feature(library.__name__, (1, 500), on_sample(attack=peers.spec(name, STEPS), norm=norm), theirs)


def one_by_one(model, images, labels):
    pairs = zip(images.split(1), labels.split(1), strict=True)
    return torch.cat([peers.nevergrad(model, *pair, EPS["linf"], "dfo-c-diagonal-cma", 200)[0] for pair in pairs])


def on_files(name, baseline, sizes, work, **options):
    def ours(n, device):
        data = inputs.folder(name, n, device)
        model = {"model": f"timm:{inputs.NETWORKS[name]}", "checkpoint": f"{name}.pt"}
        return "evaluate", (), model | {"data": data} | options

    def theirs(n, device):
        model, batches = inputs.loaded(name, n, device)
        counts = [work(model, *batch) for batch in batches]
        return None if None in counts else sum(counts)

    return Feature(baseline, sizes, ours, theirs)


def faint_pgd(model, images, labels):
    return right(model, peers.pgd(model, images, labels, FAINT, 10), labels)


def check(kind, baseline, sizes, work):
    return on_files("MobileNet", baseline, sizes, work, checks=kind)


def learning(verb, **options):
    return lambda n, device: (verb, (), {"data": inputs.colours(n), "epochs": 1, "batch_size": 32} | CELLS | options)


def plain_search(n, device):
    step, batches = peers.search_step(*peers.supernet(*CELLS.values(), device)), inputs.batches(n, 32, device)
    for pair in zip(batches[::2], batches[1::2], strict=True):
        step(*pair)


def plain_training(n, device):
    model, optimiser = peers.darts_v2(*CELLS.values(), device)
    for images, labels in inputs.batches(n, 32, device):
        examples = peers.pgd(model.eval(), images, labels, 8 / 255, 7)
        peers.descend(model.train(), optimiser, examples, labels)


def plain_round(n, device):
    plain_search(n, device)
    plain_training(n, device)


def grid(n, device):
    stage = "epochs=1 batch_size=32 channels=8 layers=3"
    arms = {"methods": "darts", "objectives": "clean", "attacks": "fgsm", "search": stage, "train": stage}
    return "experiment", (), {"data": inputs.colours(n), "test": inputs.colours(10, 1), "eps": "8/255"} | arms


def otherwise(ours, **options):
    """a3d itself as the baseline."""

    def theirs(n, device):
        called(ours(n, device), device, **options)

    return theirs


def stored(n, device, seed=0):
    if not (folder := Path(f"stored-{n}-{seed}")).exists():
        called(on_sample()(n, device), device, out=folder, seed=seed)
    return folder


AUTOATTACK = attacking(partial(peers.autoattack, eps=EPS["linf"]))
SQUARE = attacking(partial(peers.square, eps=EPS["linf"], budget=BUDGET))
SEARCH = on_sample("search-attack", steps=8, trials=20)
SHARED = on_sample(attack="square", budget=BUDGET, workers=2)
ROUND = {"eps": "8/255", "rounds": 1, "baseline": False, "direction": "architecture", "holdout": 2}
FEATURES = {
    "auto": Feature("pyautoattack", (1, 20), on_sample(), AUTOATTACK),
    "autoattack": Feature("pyautoattack", (1, 20), on_sample(attack="autoattack"), AUTOATTACK),
    **{name: named(name) for name in ("fgsm", "pgd", "mi-fgsm", "apgd")},
    "cw": named("cw", "l2"),
    "ddn": named("ddn", "l2", peers.foolbox),
    "square": Feature("pyautoattack", (1, 100), on_sample(attack="square", budget=BUDGET), SQUARE),
    "auto-query": Feature("its Square", (1, 100), on_sample(attack="auto-query", budget=BUDGET), SQUARE),
    "dfo": Feature("Nevergrad", (1, 10), on_sample(attack="dfo-c-diagonal-cma", budget=200), attacking(one_by_one)),
    "sweep-tiles": Feature(
        "a plain loop",
        (1, 1000),
        on_sample("sweep-tiles", eps="0.05,0.1", tiles="2,4,7,14,28"),
        lambda n, device: peers.tiled_noise(*inputs.sample(n, device)[:2], (0.05, 0.1), (2, 4, 7, 14, 28)),
    ),
    "tabulate": named("pgd")._replace(ours=on_sample("tabulate", attack=peers.spec("pgd", STEPS))),
    **{f"clean {name}": on_files(name, "timm's loop", (1, 100), right, eps=0) for name in inputs.NETWORKS},
    **{
        f"pgd {name}": on_files(name, "a plain loop", (1, 10), faint_pgd, eps=FAINT, attack="pgd:steps=10")
        for name in inputs.NETWORKS
    },
    "corruption": check("corruption", "imagecorruptions", (1, 10), lambda m, x, y: peers.corruptions(m, x)),
    "perturbation": check("perturbation", "its passes alone", (1, 10), lambda m, x, y: peers.passes(m, x, 320)),
    "system": check("system", "its passes alone", (1, 10), lambda m, x, y: peers.passes(m, x, 33)),
    "jacobian": check("jacobian", "a plain loop", (1, 20), lambda m, x, y: peers.jacobian(m, x)),
    "hessian": on_files("ViT", "a plain loop", (1, 4), peers.hessian, checks="hessian"),
    "search-attack": Feature(
        "the paper's DE", (4, 40), SEARCH, otherwise(SEARCH, method="de", preset="paper", trials=100)
    ),
    "search-architecture": Feature(
        "plain DARTS", (64, 192), learning("search-architecture", objective="clean"), plain_search
    ),
    "train": Feature(
        "a plain loop", (64, 192), learning("train", architecture="darts-v2", eps="8/255", holdout=0), plain_training
    ),
    "circuit": Feature("those two plain ones", (64, 192), learning("circuit", **ROUND), plain_round),
    "experiment": Feature("the same", (64, 192), grid, plain_round),
    "workers": Feature("one process", (10, 1000), SHARED, otherwise(SHARED, workers=1)),
    "replay": Feature(
        "evaluating again",
        (10, 100),
        lambda n, device: ("replay", [stored(n, device)], {"model": "sample", "data": "sample"}),
        otherwise(on_sample()),
    ),
    "compare": Feature(
        "evaluating again",
        (10, 100),
        lambda n, device: ("compare", [stored(n, device, seed) for seed in (0, 1)], {}),
        otherwise(on_sample()),
    ),
}
