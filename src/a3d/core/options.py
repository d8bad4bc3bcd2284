"""The options of each verb. A field's docstring is its help text."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from a3d.core.errors import unknown
from a3d.core.spec import Count, Name, Norm, Positive, Radius, Spec, fold_case


def _several(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if value is None else [value] if callable(value) or not isinstance(value, Iterable) else value


Several = BeforeValidator(_several)
Folder = Annotated[Path, AfterValidator(Path.expanduser)]
CHECKS = ("adversarial", "corruption", "perturbation", "system", "jacobian", "hessian")


def _check(name: str) -> str:
    if name != "all" and name.partition("/")[0] not in CHECKS:
        raise unknown("check", name, ("all", *CHECKS))
    if name.startswith("adversarial/"):
        raise ValueError("write adversarial, and name the attack in the option attack")
    return name


Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Options(Spec):
    """What every verb takes."""

    eps: Radius
    """The radius of the attacker's ball, for pixels in [0, 1], such as 8/255."""
    norm: Norm = "linf"
    """The norm of that ball."""
    n: Count | None = None
    """Use the first n images, or a seeded draw of n where the data is ordered by class."""
    size: Annotated[int, Field(ge=2, le=4096)] | None = None
    """The side at which image files are read. By default 224, unless they are all small and of one size."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Every random draw derives from this."""
    device: Annotated[str | None, BeforeValidator(lambda value: value and str(value))] = None
    """cpu, cuda, cuda:1 or mps. By default a module stays where it is, and all else takes the best device."""
    out: Folder | None = None
    """The run folder. The same call on the same folder resumes."""

    def settings(self) -> dict[str, Any]:
        """The plain options that decide the result."""
        return self.model_dump(mode="json", exclude={"device", "out", "objective", "size", "dry_run"})


class EvaluateOptions(Options):
    """Measure a classifier's robust accuracy."""

    eps: Radius | None = None  # type: ignore[assignment]
    """The radius of the attacker's ball, for pixels in [0, 1], such as 8/255. Only the adversarial check needs it."""
    attack: Any = "auto"
    """A name from `a3d list attacks`, or a saved attack's JSON file."""
    checks: Annotated[tuple[Annotated[str, Name, AfterValidator(_check)], ...], Several, Field(min_length=1)] = (
        "adversarial",
    )
    """all, or any of adversarial (the default), corruption, perturbation, system, jacobian, hessian, corruption/fog."""
    targets: Any = None
    """One class per image, or a .npy file of them. Only reaching that class then breaks an image."""
    budget: Count | None = None
    """The most queries that a query attack may spend on one image."""
    surrogates: Annotated[tuple[Any, ...], Several] | None = None
    """Differentiable models with the same classes, named like the model, whose gradients auto-query may use."""
    bits: Annotated[Literal[8] | None, BeforeValidator(lambda value: 8 if value == "8" else value)] = None
    """Allow only 8-bit examples, which survive saving as PNG."""
    batch_size: Count | None = None
    """Images per pass of the model. By default it is chosen from the model's size."""
    corruption_folder: Folder | None = None
    """The released CIFAR-10-C, CIFAR-100-C or ImageNet-C, to read in place of generated images."""
    perturbation_folder: Folder | None = None
    """The released CIFAR-10-P or ImageNet-P, likewise."""
    frost_folder: Folder | None = None
    """The benchmark's frost photographs. By default an installed package's, or else a generated texture."""
    round_trip: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The short side through which system noise resizes arrays and back. By default 7/8 of theirs."""

    @model_validator(mode="after")
    def _needs(self) -> Self:
        if self.patterns("adversarial") and self.eps is None:
            raise ValueError("eps is required for the adversarial check. Give the ball's radius, such as 8/255")
        serving = {"corruption": self.corruption_folder, "perturbation": self.perturbation_folder}
        for kind, folder in serving.items():
            if folder and not self.patterns(kind):
                raise ValueError(f"{kind}_folder is given, but checks lacks {kind}. Add it")
        return self

    def patterns(self, kind: str) -> list[str]:
        """The checks of this kind that are asked for."""
        return [kind] * ("all" in self.checks) + [name for name in self.checks if name.partition("/")[0] == kind]


class SweepTilesOptions(Options):
    """Plot how often one draw of tiled noise fools a classifier, by tile count and radius."""

    eps: Annotated[tuple[Radius, ...], Several, Field(min_length=1)] = (0.01, 0.03, 0.05, 0.1)  # type: ignore[assignment]
    """The radii, such as 0.03,8/255. By default 0.01, 0.03, 0.05 and 0.1."""
    tiles: Annotated[tuple[Count, ...], Several, Field(min_length=1)] = (1, 2, 4, 8, 12, 20, 30, 50, 75, 110, 300)
    """The numbers of tiles per side, such as 10,30,50. By default eleven, from 1 to 300."""
    batch_size: Count | None = None
    """Images per pass of the model. By default it is chosen from the model's size."""


class SearchAttackOptions(Options):
    """Search for the attack sequences that break a classifier most, and most cheaply."""

    method: Annotated[Literal["cover", "nsga2", "de", "pso", "local", "random"], Name] = "cover"
    """The searcher."""
    trials: Count = 40
    """How many different attacks to measure."""
    population: Annotated[int, Field(ge=4)] | None = None
    """Of the paper's searchers. By default a quarter of the trials, from 4 to 20."""
    space: Annotated[Literal["default", "paper"], Name] = "default"
    """The paper's operations, or those and a3d's others."""
    operations: Annotated[tuple[Annotated[str, Name], ...], Several, Field(min_length=1)] | None = None
    """Only these operations, from `a3d list operations`."""
    losses: Annotated[tuple[Annotated[str, Name], ...], Several, Field(min_length=1)] | None = None
    """Only these losses. By default the paper's seven."""
    cells: Annotated[int, Field(ge=1, le=100)] = 3
    """The longest sequence."""
    steps: Count = 50
    """The most steps in one cell."""
    max_passes: Positive | None = None
    """Find the strongest attack that takes at most so many forward and backward passes per image."""
    preset: Annotated[Literal["paper"] | None, Name] = None
    """paper sets the paper's space, nsga2, and five generations of 20 (for random search, 40 draws)."""
    batch_size: Count | None = None
    """Images per pass of the model. By default it is chosen from the model's size."""

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        trials = 40 if fold_case(given.get("method")) == "random" else 100
        paper = {"method": "nsga2", "space": "paper", "population": 20, "trials": trials}
        return paper | given if fold_case(given.get("preset")) == "paper" else given


class TabulateOptions(Options):
    """Measure every attack on every model, with the same images."""

    attack: Annotated[tuple[Any, ...], Listed, Field(min_length=1)] = ("auto",)
    """An attack, as for evaluate. Give it once for each; by default, auto."""
    batch_size: Count | None = None
    """Images per pass of the model. By default it is chosen from the model's size."""
