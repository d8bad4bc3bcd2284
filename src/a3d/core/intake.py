"""What a model is known to expect of its images. The model's loader says it, and the data's loader follows it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image
from torch import Tensor


class Framing(NamedTuple):
    name: str
    steps: Callable[[Image.Image], Tensor]
    """A library's own resizing and cropping. It gives CHW, as uint8 or in [0, 1]."""


@dataclass(frozen=True)
class Intake:
    colours: int | None = None
    size: tuple[int, int] | None = None
    framing: Framing | None = None
    classes: tuple[str, ...] = ()
    """In the model's order. Commas separate one class's synonyms."""
    strict: bool = False
    """Whether the user gave those, so that the data must keep to them."""
    outputs: int | None = None
    """How many classes it seems to have. One that is yet to be built has 0."""
