"""The exceptions that a3d raises on purpose."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

SPEC_MB = 1
"""The limit on a config file, an attack's or a genotype's."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the fix."""


class ModelError(InputError):
    """The user's model raised an exception, which is this one's cause."""


class Diverged(InputError):
    """A loss or a gradient in training is not finite."""


def described(error: BaseException) -> str:
    detail = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {detail}"


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the `known` ones."""
    choices = list(known)
    near = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


@contextmanager
def blaming(cause: str, fix: str) -> Iterator[None]:
    """Report a failure in the user's own code or file as bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{cause} ({described(error)}). {fix}") from error


def library(name: str, package: str | None = None) -> Any:
    """An optional dependency."""
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f"This needs {name} ({described(error)}). Run: pip install {package or name}") from None


def bounded(path: Path, megabytes: int) -> Path:
    """The file, unless it is larger than any of its kind should be."""
    if (size := path.stat().st_size) > megabytes * 10**6:
        raise InputError(f"{path} has {size / 1e6:,.0f} MB, and the limit is {megabytes} MB. Give a smaller file.")
    return path
