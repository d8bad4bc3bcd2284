"""The options of the circuit. Each stage's own are a table, which overrides the rest."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from a3d.core.fit_options import Preset, SearchArchitectureOptions, TrainOptions
from a3d.core.options import SearchAttackOptions
from a3d.core.spec import Count, Name, Positive, fold_case


def _table(value: Any) -> Any:
    if isinstance(value, str):
        value = dict(pair.partition("=")[::2] for pair in value.split())
    return {fold_case(key).replace("-", "_"): item for key, item in value.items()} if isinstance(value, dict) else value


Table = Annotated[dict[str, Any], BeforeValidator(_table)]
_FIXED: dict[str, dict[str, Any]] = {"train": {"workers": 1, "address": None}, "attack": {"expected_accuracy": 0}}
_OWN = {"eps", "norm", "seed", "device", "out", "size", "dry_run", "workers", "address"}


class CircuitOptions(Preset):
    """Search for architectures and for attacks in turn, each against the other's best."""

    rounds: Count = 3
    """The most rounds."""
    minutes: Positive | None = None
    """Begin no round that would probably end after so many."""
    patience: Count = 2
    """Stop after so many rounds in a row without a better model."""
    direction: Annotated[Literal["both", "architecture", "attack"], Name] = "both"
    """What is searched. attack needs an architecture."""
    architecture: Any = None
    """What to train in every round, if only attacks are searched."""
    objective: Any = "fgsm"
    """The attack that the first round's cells are searched under."""
    attack_passes: Annotated[int, Field(ge=4)] = 8
    """The most forward and backward passes per image of a searched attack that serves as an objective."""
    judge: Any = "auto"
    """The attack that measures each model. No search may use it."""
    holdout: Annotated[int, Field(ge=2)] | None = None
    """Images each for attack search, for choosing a model, and for the report. By default a twelfth, up to 1,000."""
    test: Any = None
    """Other images for the report, in place of held-out ones. A module as the architecture needs them."""
    baseline: bool = True
    """Whether to train and judge random cells too."""
    method: Annotated[str, Name] | None = None
    """Of the architecture search."""
    attack_method: Annotated[str, Name] | None = None
    """Of the attack search."""
    recipe: Annotated[str, Name] | None = None
    """Of training."""
    epochs: Count | None = None
    """Of both the architecture search and training."""
    channels: Count | None = None
    """Likewise."""
    layers: Count | None = None
    """Likewise."""
    batch_size: Count | None = None
    """Likewise."""
    search: Table | None = None
    """Options of search-architecture: a TOML table, or text such as "epochs=10 warmup=2"."""
    train: Table | None = None
    """Options of train, likewise."""
    attack: Table | None = None
    """Options of search-attack, likewise."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.direction == "attack") != (self.architecture is not None):
            raise ValueError("architecture and direction=attack go together. Give both or neither")
        if not self.eps:
            raise ValueError("With an eps of 0 every attack is alike. Give the ball's radius, such as 8/255")
        stages = {"search": SearchArchitectureOptions, "train": TrainOptions, "attack": SearchAttackOptions}
        for name, spec in stages.items():
            own = _OWN | {"objective"} if name == "search" else _OWN
            if taken := sorted(own.intersection(getattr(self, name) or ())):
                raise ValueError(f"The circuit sets {taken[0]} for every stage. Take it out of the table {name}")
            spec(**self.stage(name))
        return self

    def stage(self, name: str) -> dict[str, Any]:
        """The options of the verb that `search`, `train` or `attack` stands for."""
        sizes = {key: getattr(self, key) for key in ("preset", "epochs", "channels", "layers", "batch_size")}
        affordable = {"steps": self.attack_passes // 2 - 1, "cells": 2, "max_passes": self.attack_passes}
        quick, flags = {
            "search": ({"epochs": 1}, sizes | {"method": self.method}),
            "train": ({}, sizes | {"recipe": self.recipe, "holdout": 0}),
            "attack": ({"trials": 12}, affordable | {"method": self.attack_method}),
        }[name]
        given = {key: value for key, value in flags.items() if value is not None} | (getattr(self, name) or {})
        return (quick if self.preset == "quick" else {}) | given | self.given("eps", "norm") | _FIXED.get(name, {})

    def settings(self) -> dict[str, Any]:
        """When to stop is not among them, so a finished run can be given more rounds."""
        stops, sources = {"rounds", "minutes", "patience"}, {"objective", "judge", "architecture", "test"}
        return self.model_dump(mode="json", exclude={"device", "out", "size"} | stops | sources)
