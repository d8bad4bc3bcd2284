"""`replay`: the examples that a run saved, read from their files and verified again."""

import io
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from a3d.core import devices, rows
from a3d.core.classifier import Model
from a3d.core.errors import InputError
from a3d.data.images import Images
from a3d.data.photos import Photos, as_bytes
from a3d.evaluation.examiner import examining
from a3d.evaluation.result import Evaluation
from a3d.runtime.files import write
from a3d.runtime.folder import settings_of


@dataclass(frozen=True)
class Replay:
    examples: int
    """How many the run saved."""
    failed: list[int]
    """The ids of those that are not allowed, or that do not fool this model."""
    source: str
    """The files that they were read from."""

    @property
    def conclusive(self) -> bool:
        return not self.failed


def _pictures(result: Evaluation, folder: Path, positions: Tensor, shape: tuple[int, ...]) -> list[Path]:
    """Only 8-bit examples survive as PNG files."""
    wanted = result.threat.bits and shape[0] in (1, 3)
    return [folder / "examples" / f"{number:06}.png" for number in result.index.ids[positions].tolist() if wanted]


def save_pictures(result: Evaluation, folder: Path) -> None:
    def save(entry: tuple[Path, Tensor]) -> None:
        if not entry[0].exists():
            Image.fromarray(entry[1].permute(1, 2, 0).squeeze(2).numpy()).save(file := io.BytesIO(), "png")
            write(entry[0], file.getvalue())

    if result.assault and result.threat.bits:
        for positions, examples in result.assault.examples.parts(result.broken):
            paths = _pictures(result, folder, positions, examples.shape[1:])
            devices.threaded(save, list(zip(paths, as_bytes(examples), strict=False)))


def replay(result: Evaluation, folder: Path, model: Model, data: Images, device: torch.device) -> Replay:
    if not result.assault:
        raise InputError(f"{folder} ran no attack, and so has no examples.")
    settings, positions = settings_of(folder), torch.isin(data.ids, result.index.ids).nonzero()[:, 0]
    images, marks = data[positions], result.index.marks
    same = len(images) == result.n and (
        images.fingerprint() == settings["data"] if marks is None else images.marks().equal(marks)
    )
    shown = result.assault.gallery
    framed = images[torch.isin(images.ids, shown["ids"])].floats()
    alike = framed.shape == shown["images"].shape and torch.allclose(framed, shown["images"], 0, 1e-6)
    if not (same and alike and images.labels.equal(result.labels)):
        raise InputError(
            f"These are not the images of {folder}. Give its data, read at the same size and preprocessing."
        )
    failed, source, (colours, height, width) = list[int](), "shards", images.shape
    with examining(model, images[:32], result.threat, None, device=device, seed=settings["seed"] + 1) as examiner:
        for positions, examples in result.assault.examples.parts(result.broken):
            if paths := _pictures(result, folder, positions, images.shape):
                source, pictures = "PNG files", Photos(np.array(paths), (colours, height, width))
                examples = replace(images[positions], store=pictures).floats()
            goal = result.predictions if result.assault.targeted else images.labels
            points, origin, label = rows.apply(
                lambda tensor: tensor.to(device), (examples, images[positions].floats(), goal[positions])
            )
            verdict, _ = examiner.verifier.judge(points, origin, label, targeted=result.assault.targeted)
            failed += images.ids[positions][verdict.success.cpu() == 0].tolist()
    return Replay(int(result.broken.sum()), failed, source)
