"""The single-shot experiment of Meunier, Atif and Teytaud (2019, section 4.2): tiled noise, by tiles and radius."""

from dataclasses import asdict, dataclass, field, replace
from itertools import product
from pathlib import Path

import torch

from a3d.attacks.query.tiles import TiledNoise
from a3d.core import events, rows, seeding
from a3d.core.classifier import Model
from a3d.core.errors import InputError
from a3d.core.options import SweepTilesOptions
from a3d.core.statistics import wilson
from a3d.core.threat import Threat
from a3d.data.images import Images
from a3d.evaluation import doubts
from a3d.evaluation.examiner import examining
from a3d.runtime.files import Record
from a3d.runtime.workers import Workers


@dataclass(frozen=True)
class Shot:
    eps: float
    tiles: int
    success_rate: float
    interval: tuple[float, float]
    """95 %, over the choice of images."""


@dataclass(frozen=True)
class TileSweep:
    shots: list[Shot]
    attacked: int
    """The images that were classified right. Success rates are shares of these."""
    reasons: list[str] = field(default_factory=list)

    @property
    def conclusive(self) -> bool:
        return not self.reasons

    @classmethod
    def load(cls, folder: Path, record: Record) -> "TileSweep":
        return cls([_shot(entry) for entry in record["shots"]], record["attacked"], record.get("reasons", []))


def _shot(entry: Record) -> Shot:
    return Shot(entry["eps"], entry["tiles"], entry["success_rate"], tuple(entry["interval"]))


def sweep_tiles(
    model: Model, data: Images, options: SweepTilesOptions, device: torch.device, workers: Workers
) -> TileSweep:
    images, widest = data.first(options.n, options.seed).held(), Threat(options.norm, max(options.eps))
    TiledNoise().check(widest)
    counts = sorted({min(tiles, max(images.shape[1:])) for tiles in options.tiles})
    plan = list(product(sorted(set(options.eps)), counts))
    with (
        examining(
            model, images, widest, TiledNoise, device=device, seed=options.seed, batch_size=options.batch_size
        ) as examiner,
        examiner.run(options.out, {"verb": "sweep-tiles"} | options.settings()) as run,
    ):
        if not (attacked := int((right := examiner.clean > 0.5).sum())):
            raise InputError("The model classifies none of the images right. Check its classes against the labels.")
        reasons = doubts.of_model(examiner, options.expected_accuracy)
        oracle, shots = examiner.oracle(), [_shot(entry) for entry in run.journal()]

        def fire(number: int) -> Shot:
            eps, tiles = plan[number]
            at_radius, attack = replace(examiner, threat=replace(widest, eps=eps)), TiledNoise(tiles=tiles)
            with seeding.seeded(options.seed, device, 1, number):
                outcome = rows.concat([at_radius.examine(attack, oracle, shard) for shard in examiner.shards()])
            rate = 1 - float(outcome.robust_share[right].double().mean())
            return Shot(eps, tiles, rate, wilson(rate, attacked))

        done = {(shot.eps, shot.tiles) for shot in shots}
        for _, shot in workers.mapper(fire)(number for number, pair in enumerate(plan) if pair not in done):
            shots.append(shot)
            run.log(asdict(shot))
            events.progress("Sweeping", len(shots), len(plan))
        shots.sort(key=lambda shot: (shot.eps, shot.tiles))
        run.finish("sweep-tiles", asdict(result := TileSweep(shots, attacked, reasons)) | {"n": len(images)})
    return result
