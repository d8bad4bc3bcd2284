"""Training and searches that `test_ranks.py` runs in one process, and under torchrun. Batch norm is left out."""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import a3d


def fixed(features, mean, variance, weight=None, bias=None, *_, **__):
    return features * (0.5 if weight is None else weight.view(-1, 1, 1)) + (0 if bias is None else bias.view(-1, 1, 1))


def work(out=None):
    options = {"eps": 0.1, "n": 26, "batch_size": 7, "steps": 1, "device": "cpu", "precision": "full"}
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    module = nn.Sequential(nn.Conv2d(1, 4, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(256, 10))
    training = {"recipe": "trades", "awp": 0.01, "epochs": 2} | options
    if out:  # The others must learn from the first rank where to go on.
        a3d.train(module, "sample", out=out, **training)
        if os.environ["RANK"] == "0":
            Path(out, "checkpoint.safetensors").unlink()
    found = list(a3d.train(module, "sample", out=out, **training).model.state_dict().values())
    sizes = {"epochs": 1, "channels": 2, "layers": 1, "architecture_lr": 0.01}
    for method in ({}, {"order": 2}, {"method": "smooth-darts", "smoothing": "adversarial", "objective": "clean"}):
        result = a3d.search_architecture("sample", **options | sizes | method | {"n": 14})
        found += [result.mix, torch.tensor(list(result.history[0]["losses"].values()))]
    return found


if __name__ == "__main__":
    F.batch_norm = fixed
    torch.save(work("run"), f"{sys.argv[1]}{os.environ['RANK']}.pt")
