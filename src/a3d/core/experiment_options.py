"""The options of an experiment: a grid of searches, and what to train and measure."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from a3d.core.circuit_options import CircuitOptions, Table
from a3d.core.fit_options import SearchArchitectureOptions, TrainOptions
from a3d.core.options import EvaluateOptions, Listed, Options, Several
from a3d.core.spec import Count, Name

Names = Annotated[tuple[Annotated[str, Name], ...], Several]


class ExperimentOptions(Options):
    """Search with every method, objective and seed; train and measure all alike; and tabulate."""

    methods: Names = ()
    """Of architecture search."""
    objectives: Annotated[tuple[str, ...], Listed, Field(min_length=1)] = ("fgsm",)
    """Each is tried with each method. searched is an attack that is searched on the first one's model."""
    baselines: Annotated[tuple[str, ...], Several] = ()
    """Architectures to train without a search, or random-cells."""
    circuit: Table | None = None
    """Options of circuit. If they are given, its cells are one more arm."""
    seeds: Count = 1
    """How many, counted up from seed."""
    preset: Annotated[Literal["paper", "quick"] | None, Name] = None
    """Of search and training."""
    search: Table | None = None
    """Options of search-architecture."""
    train: Table | None = None
    """Options of train."""
    test: Any = None
    """The images to measure on. By default the test split of the data."""
    test_n: Count | None = None
    """How many of them."""
    attacks: Annotated[tuple[str, ...], Listed] = ("auto",)
    """The attacks to measure with."""
    checks: Names = ()
    """The other checks, or parts of them."""
    dry_run: bool = False
    """With true, only estimate the time."""
    stand_in: Annotated[tuple[Count, Count, Count], Several] | None = None
    """The data's images, side and classes, so that a dry run needs no data."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.methods or self.baselines or self.circuit is not None):
            raise ValueError("There is nothing to compare. Give methods, baselines or circuit")
        if self.objectives[0] == "searched":
            raise ValueError("searched needs another objective before it, such as fgsm")
        for method in self.methods:
            given: dict[str, Any] = self.stage("search") | {"method": method}
            SearchArchitectureOptions(**given)
        TrainOptions(**self.stage("train"))
        if CircuitOptions(**self.stage("circuit")).direction == "attack":
            raise ValueError("An arm needs cells, which direction=attack does not search. Leave it out")
        EvaluateOptions(eps=self.eps, checks=("adversarial", *self.checks))
        return self

    def stage(self, name: str) -> dict[str, Any]:
        """The options of `search`, `train` or `circuit`. The circuit's own stages are by default the experiment's."""
        tables = {"search": self.search or {}, "train": self.train or {}}
        kept = {
            verb: {k: v for k, v in table.items() if k not in (self.circuit or {})} for verb, table in tables.items()
        }
        inner = kept | {"baseline": False} if name == "circuit" else {}
        return (
            {"preset": self.preset}
            | inner
            | (getattr(self, name) or {})
            | self.model_dump(include={"eps", "norm", "device"})
        )
