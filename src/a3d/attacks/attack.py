"""What every attack is: a frozen spec that can run, and the ways in which attacks combine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import model_serializer
from torch import Tensor

from a3d.attacks.access.oracle import Oracle
from a3d.attacks.goal import Batch, Found, rivals
from a3d.attacks.loop import Keep, Rule, drive
from a3d.attacks.losses import LOSSES, Loss
from a3d.core import rows
from a3d.core.errors import SPEC_MB, InputError, unknown
from a3d.core.spec import Spec, fold_case
from a3d.core.threat import Threat
from a3d.runtime.files import read_json, write_json


@dataclass(frozen=True)
class Job:
    """One attack's assignment."""

    oracle: Oracle
    threat: Threat
    batch: Batch
    keep: Keep = Keep.FIRST
    start: Tensor | None = None
    """A point to go on from, in place of the attack's own start."""

    def subset(self, positions: Tensor) -> "Job":
        return replace(self, batch=rows.take(self.batch, positions), start=rows.take(self.start, positions))

    def salted(self, salt: int) -> "Job":
        return replace(self, batch=self.batch.salted(salt))

    def against(self, rival: Tensor) -> "Job":
        return replace(self, batch=self.batch.against(rival))

    def begin(self, *, random: bool, reach: float = 1.0) -> Tensor:
        """The first point: the given one, a random one within `reach` times eps, or the clean image."""
        if self.start is not None:
            return self.threat.project(self.start, self.batch.origin)
        return self.threat.scaled(reach).sample(self.batch.key, self.batch.origin) if random else self.batch.origin

    def open(self, found: Found) -> Tensor:
        """The positions of the rows that are worth more work."""
        return (~found.broken | (self.keep is not Keep.FIRST)).nonzero()[:, 0]

    def merge(self, found: Found, positions: Tensor, other: Found) -> None:
        found.absorb(positions, other, by_merit=self.keep is Keep.SMALLEST)

    def drive(self, start: Tensor, rule: Rule, loss: str | Loss) -> Found:
        return drive(self.oracle, self.batch, start, rule, LOSSES[loss] if isinstance(loss, str) else loss, self.keep)

    def draft(self, start: Tensor, rule: Rule, loss: str | Loss) -> Found:
        """`drive` in low precision. A success that might be mere rounding is looked at again in full precision."""
        found = replace(self, oracle=self.oracle.draft()).drive(start, rule, loss)
        if self.oracle.cheap and len(narrow := (~found.broken & (found.margin > 0)).nonzero()[:, 0]):
            rows.put(found, narrow, self.subset(narrow).drive(found.point[narrow], Rule(self.threat, 0), loss))
        return found


Stage = Callable[[Job], Found]
ALL_NORMS = ("linf", "l2", "l1")
CATALOGUE: dict[str, type["Attack"]] = {}
"""Every subclass of `Attack` that has a name."""
PRESETS: dict[str, dict[str, Any]] = {}
"""Further names, each for one of those attacks with some settings."""


class Attack(Spec):
    """An attack and its settings."""

    name: ClassVar[str]
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    white_box: ClassVar[bool] = True
    """False if it may see nothing but the model's output."""
    needs_scores: ClassVar[bool] = True
    """False if it works on a model that gives only labels."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            CATALOGUE[cls.name] = cls

    @model_serializer(mode="wrap")
    def _with_name(self, fields: Callable[["Attack"], dict[str, Any]]) -> dict[str, Any]:
        return {"name": self.name, **fields(self)}

    def __str__(self) -> str:
        settings = {"name": self.name, **dict(self)}
        name = next((name for name, preset in PRESETS.items() if preset.items() <= settings.items()), self.name)
        usual = {key: field.default for key, field in type(self).model_fields.items()} | PRESETS.get(name, {})
        changed = ",".join(f"{key}={value}" for key, value in self if value != usual[key])
        return f"{name}:{changed}" if changed else name

    def save(self, path: str | Path) -> None:
        """Write the JSON file that `evaluate` and `search_architecture` take."""
        write_json(Path(path), "attack", self.model_dump(mode="json"))

    @property
    def surveys(self) -> bool:
        return type(self).survey is not Attack.survey

    def survey(self, probe: Job) -> Oracle:
        """The oracle to use on this model, judged once on a few of its images."""
        return probe.oracle

    def run(self, job: Job) -> Found:
        raise NotImplementedError

    def within(self, budget: int) -> "Attack":
        """The same attack with at most `budget` queries per image."""
        raise InputError(f"budget caps a query attack, and {self.name} is not one. Leave it out, or use auto-query.")

    def evaluations(self, classes: int) -> int:
        """About how many forward passes an image that resists costs."""
        raise NotImplementedError

    def minimal(self, norm: str) -> bool:
        """Whether it looks for the nearest adversarial example, and not merely one inside the ball."""
        return False

    def check(self, threat: Threat) -> None:
        if threat.norm not in self.norms:
            fallback = "auto" if self.white_box or threat.norm == "l1" else "auto-query"
            raise InputError(f"{self.name} works under {' and '.join(self.norms)}, not {threat.norm}. Use {fallback}.")


def resolve(source: Any) -> Attack:
    """An attack from a spec, a saved file, a table of settings, or a name such as `pgd` or `pgd:steps=10,loss=dlr`."""
    if isinstance(source, Attack):
        return source
    if isinstance(source, str | Path) and str(source).lower().endswith(".json"):
        source = read_json(Path(source).expanduser(), "attack", SPEC_MB)
    elif isinstance(source, str):
        name, _, listed = source.partition(":")
        pairs = (setting.partition("=") for setting in listed.split(",") if setting.strip())
        source = {"name": name} | {fold_case(key).replace("-", "_"): value.strip() for key, _, value in pairs}
    if not isinstance(source, Mapping):
        raise InputError(f"{source!r:.80} is not an attack. Give a name, a spec from a3d.attacks, or a JSON file.")
    settings = dict(source)
    name = str(fold_case(settings.pop("name", "")))
    settings = PRESETS.get(name, {"name": name}) | settings
    if (name := settings.pop("name")) not in CATALOGUE:
        raise unknown("attack", name, [*CATALOGUE, *PRESETS])
    return CATALOGUE[name](**settings)


def cascade(job: Job, stages: Iterable[Stage]) -> Found:
    """Run each stage, with draws of its own, on the rows that the earlier ones left standing; keep the best."""
    found: Found | None = None
    for number, stage in enumerate(stages):
        if found is None:
            found = stage(job.salted(number))
            continue
        if not len(standing := job.open(found)):
            break
        job.merge(found, standing, stage(job.subset(standing).salted(number)))
    return Found.nothing(job.batch) if found is None else found


def restarted(job: Job, count: int, stage: Callable[[Job, bool], Found]) -> Found:
    """Run `stage(job, is_restart)` `count` times. Only the first goes on from the job's start."""
    first: Stage = lambda job: stage(job, False)  # noqa: E731
    return cascade(job, [first, *[lambda job: stage(replace(job, start=None), True)] * (count - 1)])


def each_rival(job: Job, count: int, stage: Stage) -> Found:
    """Run `stage` towards each of the classes that score highest on the clean image.

    The first goes alone, since it breaks most of what can be broken. The rest go together, which fills the batches.
    """
    if job.batch.targeted:
        return stage(job)
    ranked = rivals(job.oracle.logits(job.batch, job.batch.origin), job.batch.label, count)
    found, rest = stage(job.against(ranked[:, 0])), ranked[:, 1:]
    if rest.numel() and len(standing := job.open(found)):
        for part in standing.split(max(1, job.oracle.batcher.size // rest.shape[1])):
            positions = part.repeat_interleave(rest.shape[1])
            job.merge(found, positions, stage(job.subset(positions).against(rest[part].flatten())))
    return found
