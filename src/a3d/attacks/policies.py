"""The operations of Sun et al. in a3d's terms, and the sequences that their searches found (Tables VII and XIV)."""

from typing import Any

from a3d.attacks.attack import PRESETS

OPERATIONS: dict[str, dict[str, Any]] = {
    "fgsm": {"name": "fgsm", "steps": 1},
    "apgd-plain": {"name": "apgd", "momentum": 0},
    "apgd": {"name": "apgd"},
    "cw-linf": {"name": "apgd", "momentum": 0, "loss": "hinge"},
    "cw-l2": {"name": "cw", "searches": 1, "loss": "hinge"},
    "mt": {"name": "mt"},
    "bim": {"name": "pgd", "random_start": False},
    "ddn": {"name": "ddn"},
}
"""The paper's FGSM, PGD, MI, CW (twice), MT, MomentumIterative and DDN, each with the settings that it fixes."""

# A cell is an operation, a loss, eighths of eps, and steps. What the paper's MT calls CE is DLR.
_POLICIES = {
    "linf-local": "cw-linf hinge 8 25, fgsm ce 6 1, cw-linf hinge 1 31",
    "linf-pso": "mt hinge 7 19, bim hinge 8 25, cw-linf hinge 8 13",
    "linf-de": "mt hinge 8 6, mt dlr 8 31, bim l1-p 8 19",
    "linf-random": "apgd hinge 8 43, fgsm hinge 8 1, cw-linf hinge 8 12",
    "linf-nsga2": "apgd-plain hinge-p 8 25, cw-linf hinge 7 12, fgsm l1 1 1",
    "l2-local": "mt dlr 8 25, apgd ce 6 6",
    "l2-pso": "mt dlr 8 50, mt dlr 8 50, cw-l2 hinge 6 18",
    "l2-de": "mt hinge 8 25, apgd hinge 4 25, apgd l1-p 8 43",
    "l2-random": "mt hinge 8 31, cw-l2 hinge 8 12, apgd l1 7 18",
    "l2-nsga2": "mt dlr 8 50, apgd-plain l1-p 1 18, apgd ce 8 50",
    "darts-fgsm": "bim ce 6 10, mt l1 8 1, apgd hinge 6 8",
    "darts-jacobian": "apgd hinge-p 8 6, apgd hinge-p 7 6, bim dlr 8 7",
}

for _name, _policy in _POLICIES.items():
    PRESETS[f"paper-{_name}"] = {
        "name": "sequence",
        "cells": [
            {"attack": {"loss": loss, "steps": steps} | OPERATIONS[kind], "magnitude": int(size) / 8, "restart": not at}
            for at, (kind, loss, size, steps) in enumerate(map(str.split, _policy.split(",")))
        ],
    }
