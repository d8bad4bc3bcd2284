"""The options of each verb. A field's docstring is its help text."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from a3d.core.errors import unknown
from a3d.core.requirement import Requirement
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


Unrecorded = Field(exclude=True)
"""Marks an option that is no setting of a run: it decides nothing, or only what the hashes of model and data hold."""
MOMENTS = {"imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


def _moments(which: int) -> BeforeValidator:
    def parsed(value: Any) -> Any:
        if not isinstance(value, str):
            return _several(value.tolist() if hasattr(value, "tolist") else value)
        return MOMENTS[name][which] if (name := fold_case(value)) in MOMENTS else _several(value.strip("[]() "))

    return BeforeValidator(parsed)


class ModelOptions(Spec):
    """How a model is put together."""

    checkpoint: Annotated[Folder | None, Unrecorded] = None
    """Weights for the model: a state dict in a .safetensors, .pt or .pth file."""
    mean: Annotated[tuple[Radius, ...] | None, _moments(0), Unrecorded] = None
    """Subtracted from the pixels inside the model: one number, one per channel, or imagenet."""
    std: Annotated[tuple[Annotated[Radius, Field(gt=0)], ...] | None, _moments(1), Unrecorded] = None
    """What they are then divided by, likewise."""
    preprocessing: Annotated[str | None, Unrecorded] = None
    """Resize, crop and normalise as for this timm:, torchvision: or hf: model, such as the one that was exported."""
    trust: Annotated[bool, Unrecorded] = False
    """Whether the model's files may run code: a pickled checkpoint, a .pt2 file, a hub model's own code."""

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("mean and std go together. Give both, or neither")
        return self


class DataOptions(Spec):
    """How images are read, and where they go."""

    size: Annotated[int, Field(ge=2, le=4096)] | None = None
    """The side at which image files are read. By default the model's, or 224 unless they are small and of one size."""
    classes: Annotated[tuple[Annotated[str, BeforeValidator(str)], ...] | None, Several, Unrecorded] = None
    """The names of the classes in the model's order, or a text file with one on each line."""
    device: Annotated[str | None, BeforeValidator(lambda value: value and str(value))] = None
    """cpu, cuda, cuda:1 or mps. By default a module stays where it is, and all else takes the best device."""


class Options(DataOptions):
    """What every verb takes."""

    eps: Radius
    """The radius of the attacker's ball, for pixels in [0, 1], such as 8/255."""
    norm: Norm = "linf"
    """The norm of that ball."""
    n: Count | None = None
    """Use the first n images, or a seeded draw of n where the data is ordered by class."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Every random draw derives from this."""
    workers: Annotated[int, Field(ge=1, le=1024), Unrecorded] = 1
    """The processes that share the work. They take the GPUs in turn, or divide the CPU's cores."""
    address: Annotated[str | None, Unrecorded] = None
    """Of a Ray cluster, such as auto or HOST:6379, on which the workers then run."""
    out: Folder | None = None
    """The run folder. The same call on the same folder resumes."""

    def given(self, *names: str) -> dict[str, Any]:
        """These options, to hand to another verb."""
        return {name: getattr(self, name) for name in (*names, "device", "workers", "address")}

    def settings(self) -> dict[str, Any]:
        """The plain options that decide the result."""
        return self.model_dump(mode="json", exclude={"device", "out", "objective", "size", "dry_run"})


class ProbeOptions(ModelOptions, Options):
    """What the verbs that examine a given model share."""

    expected_accuracy: Annotated[Annotated[Radius, Field(le=1)] | None, Unrecorded] = None
    """Stop at once if the clean accuracy is clearly below this. With it, being near chance is no cause for doubt."""
    batch_size: Count | None = None
    """Images per pass of the model. By default it is chosen from the model's size."""


class ReplayOptions(ModelOptions, DataOptions):
    """Verify the examples that a run saved, from their files."""


class EvaluateOptions(ProbeOptions):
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
    require: Annotated[tuple[Annotated[Requirement, BeforeValidator(Requirement.parsed)], ...], Listed] = ()
    """A gate on a score's 95 % bound, such as "adversarial>=0.45" or "clean[*]>=0.8". Give it once for each."""
    minutes: Positive | None = None
    """End the attack so long after the start. Unfinished images do not count as robust."""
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
        for requirement in self.require:
            if requirement.check and not self.patterns(requirement.check):
                raise ValueError(f"{requirement} needs the check {requirement.check}. Add it to checks")
        if self.minutes and not self.patterns("adversarial"):
            raise ValueError("minutes limits the attack, and checks lacks adversarial. Leave it out, or lower n")
        return self

    def patterns(self, kind: str) -> list[str]:
        """The checks of this kind that are asked for."""
        return [kind] * ("all" in self.checks) + [name for name in self.checks if name.partition("/")[0] == kind]


class SweepTilesOptions(ProbeOptions):
    """Plot how often one draw of tiled noise fools a classifier, by tile count and radius."""

    eps: Annotated[tuple[Radius, ...], Several, Field(min_length=1)] = (0.01, 0.03, 0.05, 0.1)  # type: ignore[assignment]
    """The radii, such as 0.03,8/255. By default 0.01, 0.03, 0.05 and 0.1."""
    tiles: Annotated[tuple[Count, ...], Several, Field(min_length=1)] = (1, 2, 4, 8, 12, 20, 30, 50, 75, 110, 300)
    """The numbers of tiles per side, such as 10,30,50. By default eleven, from 1 to 300."""


class SearchAttackOptions(ProbeOptions):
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

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        trials = 40 if fold_case(given.get("method")) == "random" else 100
        paper = {"method": "nsga2", "space": "paper", "population": 20, "trials": trials}
        return paper | given if fold_case(given.get("preset")) == "paper" else given


class TabulateOptions(ProbeOptions):
    """Measure every attack on every model, with the same images."""

    attack: Annotated[tuple[Any, ...], Listed, Field(min_length=1)] = ("auto",)
    """An attack, as for evaluate. Give it once for each; by default, auto."""
