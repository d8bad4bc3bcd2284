"""How a source is to be read."""

from dataclasses import dataclass, field

from torch import Tensor

from a3d.core.intake import Intake
from a3d.data.images import by_class, chosen

LABEL_KEYS = ("label", "labels", "fine_label", "target", "class", "cls")
IMAGE_KEYS = ("image", "img", "pixel_values", "images")


@dataclass(frozen=True)
class Reading:
    size: int | None = None
    intake: Intake = field(default_factory=Intake)
    n: int | None = None
    """If only so many images will be used, a source may leave the others unread."""
    seed: int = 0

    def positions(self, labels: Tensor) -> Tensor:
        """Those that `Images.first` takes."""
        return chosen(len(labels), self.n, self.seed, drawn=len(labels) > 1 and by_class(labels[:-1], labels[1:]))
