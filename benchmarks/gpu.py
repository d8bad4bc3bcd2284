"""Check that CUDA gives the CPU's results, then print the ratios. It takes under 10 minutes, and needs no network."""

import argparse
import sys
import time

import run
import torch
from features import FEATURES

import a3d

MINUTES = 8
"""No row begins later."""
SLOW_PEERS = {"auto": 100, "autoattack": 100, "dfo": 10, "corruption": 10}
"""These keep to so many images. The rest get ten times the CPU's number, as far as there are images."""


def verdicts(attack, norm="linf", eps=0.1):
    def measure(device):
        return a3d.evaluate("sample", "sample", n=100, attack=attack, norm=norm, eps=eps, device=device).robust

    return measure, lambda cpu, cuda: (cpu != cuda).sum() <= 2


def scores(device):
    checks = "corruption,perturbation/rotate,system/pil_*,jacobian,hessian"
    return torch.tensor([*a3d.evaluate("sample", "sample", n=50, checks=checks, device=device).scores.values()])


def losses(verb, *arguments, **options):
    def measure(device):
        sizes = {"n": 128, "epochs": 2, "channels": 4, "layers": 3, "batch_size": 16, "steps": 1, "precision": "full"}
        history = verb(*arguments, "sample", eps=0.05, device=device, **sizes, **options).history
        return torch.tensor([loss for epoch in history for loss in epoch["losses"].values()])

    return measure, lambda cpu, cuda: torch.allclose(cpu, cuda, rtol=0.05)


CHECKS = {
    **{name: verdicts(name) for name in ("auto", "pgd", "apgd:steps=20", "square:budget=200", "auto-query:budget=200")},
    **{f"{name} under L2": verdicts(name, "l2", 1.0) for name in ("auto", "ddn:steps=20")},
    "noise and smoothness": (scores, lambda cpu, cuda: torch.allclose(cpu, cuda, rtol=0.02, atol=0.021)),
    "search": losses(a3d.search_architecture),
    "training": losses(a3d.train, "darts-v2"),
}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--device", default="cuda", help="cpu tries the script itself.")
    flags.add_argument("--minutes", type=float, default=MINUTES)
    given, started = flags.parse_args(), time.monotonic()
    if not torch.get_device_module(given.device).is_available():
        sys.exit(f"This PyTorch sees no {given.device} device.")
    for name, (measure, agree) in CHECKS.items():
        if not agree(*(results := [measure("cpu"), measure(given.device)])):
            sys.exit(f"{name}: the results differ, so nothing is timed.\n{results}")
        print(f"{name}: the same as on the CPU", flush=True)
    sizes = {name: SLOW_PEERS.get(name, min(1000, 10 * feature.sizes[1])) for name, feature in FEATURES.items()}
    sizes |= dict.fromkeys(("search-architecture", "train", "circuit", "experiment"), 640)
    rows = [(name, n, name in ("pgd", "pgd ViT", "train")) for name, n in sizes.items()]
    run.table(rows, given.device, given.minutes - (time.monotonic() - started) / 60)


if __name__ == "__main__":
    main()
