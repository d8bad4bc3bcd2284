"""The attacks. Each is a frozen spec: `a3d.evaluate(..., attack=PGD(steps=10))`."""

from a3d.attacks.attack import Attack
from a3d.attacks.auto.attack import Auto
from a3d.attacks.gradient.recipes import APGD, APGDT, CW, DDN, FAB, FGSM, FMN, MIFGSM, MT, PGD
from a3d.attacks.protocol import AutoAttack
from a3d.attacks.query.square import Square
from a3d.attacks.sequence import Cell, Sequence

__all__ = [
    "APGD",
    "APGDT",
    "CW",
    "DDN",
    "FAB",
    "FGSM",
    "FMN",
    "MIFGSM",
    "MT",
    "PGD",
    "Attack",
    "Auto",
    "AutoAttack",
    "Cell",
    "Sequence",
    "Square",
]
