"""What a release must reach, as users write it."""

import re
from typing import Any, NamedTuple

from a3d.core.errors import unknown
from a3d.core.metrics import METRICS, metric
from a3d.core.spec import fold_case, fraction

_FORM = re.compile(r"\s*([\w/-]+)\s*(?:\[(.+)\])?\s*(>=?|<=?|≥|≤)\s*([^%]+)(%?)\s*")


class Requirement(NamedTuple):
    score: str
    among: str | None
    """A class's name or number, or * for each class. By default all images together."""
    level: float

    @classmethod
    def parsed(cls, text: Any) -> Any:
        if not isinstance(text, str):
            return text
        if not (match := _FORM.fullmatch(text)):
            raise ValueError('write one like "adversarial>=0.45", with the quotes, or a shell takes > for a file')
        name, among, sign, number, percent = match.groups()
        family, slash, part = str(fold_case(name)).partition("/")
        if (family := family.replace("-", "_")) not in METRICS:
            raise unknown("score", family, METRICS)
        found = cls(family + slash + part, among and among.strip(), fraction(number) / (100 if percent else 1))
        if found.floor != (sign[0] in ">≥"):
            raise ValueError(f"a {'higher' if found.floor else 'lower'} {family} is better, so write {found}")
        if metric(family).kind in ("accuracy", "share") and not 0 <= found.level <= 1:
            raise ValueError(f"{family} lies between 0 and 1. For a percentage, write {number.strip()}%")
        return found

    @property
    def floor(self) -> bool:
        """Whether the score must be at least the level, and not at most."""
        return metric(self.score).kind == "accuracy"

    @property
    def check(self) -> str | None:
        return metric(self.score).check

    def __str__(self) -> str:
        return f"{self.score}{f'[{self.among}]' if self.among else ''}{'>=' if self.floor else '<='}{self.level:g}"
