"""The base of every configurable thing. It does not import torch, so that the command starts at once."""

from collections.abc import Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from a3d.core.errors import InputError


def fraction(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    top, slash, bottom = value.partition("/")
    try:
        return float(Fraction(top.strip()) / Fraction(bottom.strip() if slash else 1))
    except (ValueError, ArithmeticError):
        raise ValueError("write a number or a fraction, such as 0.03 or 8/255") from None


def fold_case(value: Any) -> Any:
    """Names are the same in any letter case, and with `_` for `-`."""
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


Name = BeforeValidator(fold_case)
Radius = Annotated[float, BeforeValidator(fraction), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
Norm = Annotated[Literal["linf", "l2", "l1"], Name]


class Spec(BaseModel):
    """A frozen set of options: at once the Python arguments, the flags, the TOML table and the run's record."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    if not TYPE_CHECKING:  # Type checkers should see each subclass's fields, not this signature.

        def __init__(self, /, **options):
            try:
                super().__init__(**options)
            except ValidationError as error:
                raise InputError(" ".join(_explain(problem, type(self)) for problem in error.errors())) from None


def _explain(problem: Mapping[str, Any], spec: type[Spec]) -> str:
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    if not problem["loc"]:
        return f"{message}."
    name = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        return f"There is no option {name!r}; the options are {', '.join(spec.model_fields)}."
    if problem["type"] == "missing":
        return f"{name} is required. {spec.model_fields[name].description or ''}".strip()
    return f"{name} cannot be {problem['input']!r:.80}: {message[0].lower()}{message[1:]}."
