"""The attacks. Each is a frozen spec: `a3d.evaluate(..., attack=PGD(steps=10))`."""

from a3d.attacks import policies as policies
from a3d.attacks.attack import Attack
from a3d.attacks.auto.attack import Auto, Climbing
from a3d.attacks.gradient.recipes import APGD, APGDT, CW, DDN, FAB, FGSM, FMN, MIFGSM, MT, PGD
from a3d.attacks.protocol import AutoAttack
from a3d.attacks.query.auto import AutoQuery
from a3d.attacks.query.bandits import Bandits
from a3d.attacks.query.parsimonious import Parsimonious
from a3d.attacks.query.rays import RayS
from a3d.attacks.query.square import Square
from a3d.attacks.query.tiles import DFO, TiledNoise
from a3d.attacks.sequence import Cell, Sequence

__all__ = [
    "APGD",
    "APGDT",
    "CW",
    "DDN",
    "DFO",
    "FAB",
    "FGSM",
    "FMN",
    "MIFGSM",
    "MT",
    "PGD",
    "Attack",
    "Auto",
    "AutoAttack",
    "AutoQuery",
    "Bandits",
    "Cell",
    "Climbing",
    "Parsimonious",
    "RayS",
    "Sequence",
    "Square",
    "TiledNoise",
]
