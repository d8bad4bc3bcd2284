"""A searched pair of cells, in a3d's form and in DARTS's."""

import ast
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from a3d.core.errors import SPEC_MB, InputError, blaming, unknown
from a3d.core.spec import Spec
from a3d.models.operations import OPERATIONS
from a3d.runtime.files import read_json, write_json

NODES = 4
Edges = tuple[tuple[str, int], ...]
_WRITTEN = re.compile(r"(?:(\w+)\s*=\s*)?(?<!\w)(Genotype\s*\((?:[^()]|\([^()]*\))*\))")
"""A genotype in DARTS's notation, after the name that it is given."""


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
        return cls(**read_json(Path(path), "genotype", SPEC_MB))

    def to_darts(self) -> str:
        return f"Genotype({', '.join(f'{kind}={list(edges)}, {kind}_concat=[2, 3, 4, 5]' for kind, edges in self)})"

    @classmethod
    def from_darts(cls, text: str, name: str | None = None) -> "Genotype":
        """The one genotype in a text, or the one that is given this `name`. The text is parsed, and never run."""
        text = re.sub(r"#.*", "", text)
        found = {call: given for given, call in _WRITTEN.findall(text) if name in (None, given)}
        if len(found) != 1:
            names = ", ".join(dict.fromkeys(filter(None, (given for given, _ in _WRITTEN.findall(text)))))
            advice = (
                f"Keep one, or name it as in file.py:NAME, from: {names}." if names else "Write Genotype(normal=...)."
            )
            raise InputError(f"There are {len(found)} genotypes {f'named {name}' if name else 'in the text'}. {advice}")
        with blaming("Cannot read the genotype", "Give DARTS's four fields, as lists of names and numbers."):
            call: Any = ast.parse(next(iter(found)), mode="eval").body
            fields = dict(zip(("normal", "normal_concat", "reduce", "reduce_concat"), call.args, strict=False))
            fields = {key: _literal(value) for key, value in (fields | {k.arg: k.value for k in call.keywords}).items()}
            if any(list(fields.pop(f"{kind}_concat", range(2, 6))) != [2, 3, 4, 5] for kind in ("normal", "reduce")):
                raise InputError("A cell's output must join the nodes 2 to 5. Other kinds of cell are not supported.")
            return cls(**fields)

    def to_dot(self) -> str:
        """For Graphviz."""
        lines = [
            f'  "{kind} {source}" -> "{kind} {2 + at // 2}" [label="{operation}"]'
            for kind, edges in self
            for at, (operation, source) in enumerate(edges)
        ]
        return "\n".join(["digraph {", *lines, "}"])


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "range":
        return range(*map(ast.literal_eval, node.args))[: NODES + 1]
    return ast.literal_eval(node)


def _wiring(text: str) -> Edges:
    names = dict(zip(("max", "avg", "skip", "s3", "s5", "d3", "d5"), OPERATIONS, strict=True))
    return tuple((names[edge[:-2]], int(edge[-1])) for edge in text.split())


_PUBLISHED = """
darts-v1           | s3:1 s3:0 skip:0 s3:1 skip:0 s3:1 s3:0 skip:2 | max:0 max:1 skip:2 max:0 max:0 skip:2 skip:2 avg:0
darts-v2           | s3:0 s3:1 s3:0 s3:1 s3:1 skip:0 skip:0 d3:2   | max:0 max:1 skip:2 max:1 max:0 skip:2 skip:2 max:1
pc-darts           | s3:1 skip:0 s3:0 d3:1 s5:0 s3:1 avg:0 d3:1    | s5:1 max:0 s5:1 s5:2 s3:0 s3:3 s3:1 s3:2
pc-darts-imagenet  | skip:1 s3:0 s3:0 skip:1 s3:1 s3:3 s3:1 d5:4   | s3:0 skip:1 d5:2 max:1 s3:2 s3:1 s5:0 s3:3
advrush            | s3:1 s3:0 s5:0 s3:1 s3:1 s3:0 skip:0 s3:1     | s3:0 s3:1 skip:0 d3:2 skip:0 avg:1 skip:0 skip:2
racl               | s3:0 s3:1 s5:0 skip:1 s3:0 skip:3 s3:3 skip:4 | s3:0 s5:1 avg:0 d3:1 s3:0 s5:1 s3:2 d3:3
p-darts            | skip:0 d3:1 skip:0 s3:1 s3:1 s3:3 s3:0 d5:4   | avg:0 s5:1 s3:0 d5:2 max:0 d3:1 d3:1 d5:3
sdarts-rs          | s3:1 s3:0 s5:1 skip:0 s3:3 skip:1 s3:1 d3:2   | max:0 s3:1 skip:2 max:0 d5:3 max:0 s3:2 s5:3
sdarts-adv         | s3:0 s3:1 s3:1 skip:0 s5:0 d3:3 d3:4 skip:0   | max:0 s5:1 skip:2 max:0 skip:3 skip:2 skip:2 s5:4
"""
PUBLISHED = {
    name.strip(): Genotype(normal=_wiring(normal), reduce=_wiring(reduce))
    for name, normal, reduce in (line.split("|") for line in _PUBLISHED.strip().splitlines())
}
"""The cells that the papers of these names found."""
