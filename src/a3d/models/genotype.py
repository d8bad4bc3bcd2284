"""A searched pair of cells."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from a3d.core.errors import unknown
from a3d.core.spec import Spec
from a3d.models.operations import OPERATIONS
from a3d.runtime.files import read_json, write_json

NODES = 4
Edges = tuple[tuple[str, int], ...]


def _valid(edges: Edges) -> Edges:
    for at, (operation, source) in enumerate(edges):
        if operation not in OPERATIONS:
            raise unknown("operation", operation, OPERATIONS)
        if not 0 <= source < 2 + at // 2:
            raise ValueError(f"node {2 + at // 2} can read nodes 0 to {1 + at // 2}, not {source}")
    return edges


Wiring = Annotated[Edges, Field(min_length=2 * NODES, max_length=2 * NODES), AfterValidator(_valid)]


class Genotype(Spec):
    """Two (operation, source node) edges for each of the nodes 2 to 5. Nodes 0 and 1 are the cell's inputs."""

    normal: Wiring
    reduce: Wiring

    def save(self, path: str | Path) -> None:
        write_json(Path(path), "genotype", self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | Path) -> "Genotype":
        return cls(**read_json(Path(path), "genotype"))


def _wiring(text: str) -> Edges:
    names = dict(zip(("max", "avg", "skip", "s3", "s5", "d3", "d5"), OPERATIONS, strict=True))
    return tuple((names[edge[:-2]], int(edge[-1])) for edge in text.split())


PUBLISHED = {
    name: Genotype(normal=_wiring(normal), reduce=_wiring(reduce))
    for name, normal, reduce in [
        (
            "darts-v2",
            "s3:0 s3:1 s3:0 s3:1 s3:1 skip:0 skip:0 d3:2",
            "max:0 max:1 skip:2 max:1 max:0 skip:2 skip:2 max:1",
        ),
        ("advrush", "s3:1 s3:0 s5:0 s3:1 s3:1 s3:0 skip:0 s3:1", "s3:0 s3:1 skip:0 d3:2 skip:0 avg:1 skip:0 skip:2"),
    ]
}
"""From Liu, Simonyan and Yang (2019), and Mok, Na, Choe and Yoon (2021)."""
