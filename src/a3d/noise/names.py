"""One way to name noise in checks, scores and objectives: corruption/fog/3, or a start or a pattern of such names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from a3d.core.errors import InputError, unknown
from a3d.core.spec import fold_case
from a3d.noise import corruptions, sequences, system

KINDS = ("corruption", "perturbation", "system")


def selected(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    """The names that any pattern matches or starts, in their own order."""
    chosen = set()
    for pattern in map(fold_case, patterns):
        if not (found := [name for name in names if fnmatchcase(f"{fold_case(name)}/", f"{pattern}/*")]):
            raise unknown("name", pattern, dict.fromkeys("/".join(name.split("/")[:2]) for name in names))
        chosen.update(found)
    return [name for name in names if name in chosen]


def corruption_names(patterns: Sequence[str], shape: Sequence[int]) -> list[str]:
    corruptions.calibration(shape)
    kinds = corruptions.available(shape)
    return selected(patterns, [f"corruption/{kind}/{level}" for kind in kinds for level in corruptions.SEVERITIES])


def perturbation_names(patterns: Sequence[str]) -> list[str]:
    """The bare word means the ten standard sequences."""
    standard = [f"perturbation/{kind}" for kind in sequences.STANDARD]
    patterns = [name for pattern in patterns for name in (standard if pattern == "perturbation" else [pattern])]
    return selected(patterns, [f"perturbation/{kind}" for kind in sequences.PERTURBATIONS])


def system_names(patterns: Sequence[str], shape: Sequence[int], *, photographs: bool) -> list[str]:
    corruptions.calibration(shape)
    piped = {fold_case(f"system/{pipeline}") for pipeline in system.PIPELINES} & set(map(fold_case, patterns))
    if piped and not photographs:
        raise InputError("A decoder needs files of photographs. Name only the resizer, as in system/pil_hamming.")
    names = selected(patterns, [f"system/{name}" for name in (system.PIPELINES if photographs else system.RESIZERS)])
    system.require(names)
    return names


def parts(patterns: Sequence[str], store: Any) -> list[str]:
    """The names that patterns of one kind select, for the images of this store."""
    kind, shape = patterns[0].partition("/")[0], store.shape[1:]
    if kind == "system":
        return system_names(patterns, shape, photographs=system.is_photographs(store))
    return corruption_names(patterns, shape) if kind == "corruption" else perturbation_names(patterns)
