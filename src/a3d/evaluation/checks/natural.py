"""Accuracy under corruptions, and stability along perturbation sequences."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from a3d.core.classifier import digest
from a3d.core.errors import InputError
from a3d.core.options import EvaluateOptions
from a3d.data.photos import Photos
from a3d.evaluation.checks.base import Check, Part, Values, mean, means
from a3d.noise import corruptions, frost, sequences
from a3d.noise.corruptions import ALEXNET, ALEXNET_CLEAN, SEVERITIES
from a3d.noise.names import corruption_names, perturbation_names
from a3d.noise.released import Released


def corruption(patterns: Sequence[str], whole: Part, options: EvaluateOptions) -> Check:
    released = options.corruption_folder and Released(options.corruption_folder)
    names = corruption_names(patterns, whole.images.shape)
    kinds = {name: (name.split("/")[1], int(name[-1])) for name in names}
    frosty = not released and any(kind == "frost" for kind, _ in kinds.values())
    photographs = frost.photographs(options.frost_folder) if frosty else ()

    def version(name: str, part: Part) -> Tensor:
        if released:
            return released.corrupted(part.images, *kinds[name])
        return corruptions.corrupted(part.pixels, part.key, *kinds[name], photographs)

    def task(name: str, part: Part) -> Values:
        return {name: part.right(version(name, part))}

    def samples(part: Part) -> dict[str, Tensor]:
        shown = {kinds[name][0]: name for name in sorted(names, key=lambda name: -abs(kinds[name][1] - 3))}
        return {name: version(name, part) for name in names if name in shown.values()}

    source, settings = _generated(whole), {}
    if released:
        names = _present(names, released, optional=corruptions.CORRUPTIONS.keys() - ALEXNET)
        released.check_labels(whole.images)
        version(names[0], replace(whole, images=whole.images[-1:]))
        source, settings = f"released: {released.folder.resolve().name}", {"released": released.digest()}
    elif frosty:
        source += "; frost from " + ("the benchmark's photographs" if photographs else "a generated texture")
        settings = {"frost": digest(map(frost.texture, photographs))}
    imagenet = whole.classifier.classes == 1000 and corruptions.calibration(whole.images.shape)[0] == 224
    return Check({name: partial(task, name) for name in names}, source, partial(_summary, imagenet), settings, samples)


def _summary(imagenet: bool, values: Values) -> Values:
    kinds = [f"corruption/{kind}" for kind in corruptions.CORRUPTIONS]
    found = means(values, {kind: [f"{kind}/{severity}" for severity in SEVERITIES] for kind in kinds})
    found |= means(found, {"corruption": [f"corruption/{kind}" for kind in ALEXNET]})
    if imagenet and "corruption" in found:
        pairs = [(found[f"corruption/{kind}"], error) for kind, error in ALEXNET.items()]
        found["mce"] = mean([(1 - right) / error for right, error in pairs])
        found["relative_mce"] = mean([(values["clean"] - right) / (error - ALEXNET_CLEAN) for right, error in pairs])
    return found


def perturbation(patterns: Sequence[str], whole: Part, options: EvaluateOptions) -> Check:
    released = options.perturbation_folder and Released(options.perturbation_folder)
    names, ranks = perturbation_names(patterns), whole.classifier.classes > 5 and not whole.classifier.labels_only

    def frames(kind: str, part: Part) -> Iterator[Tensor]:
        if released:
            return released.frames(part.images, kind)
        store, pixels = part.images.store, part.pixels
        if kind in sequences.WARPS and isinstance(store, Photos):  # What the crop cut off moves into view.
            pixels = store.uncropped().read().to(pixels.device)
        return sequences.frames(pixels, part.key, kind, shape=part.images.shape)

    def task(name: str, part: Part) -> Values:
        kind, lead = name.split("/")[1], sequences.leaders if ranks else lambda s: part.classifier.decide(s)[:, None]
        ranked = torch.stack([lead(part.scores(frame)) for frame in frames(kind, part)], 1)
        flips, distances = sequences.instability(ranked, kind)
        return {name: flips} | ({f"top5_distance/{kind}": distances} if ranks else {})

    def summary(values: Values) -> Values:
        metrics = ("perturbation", "top5_distance")
        return means(values, {metric: [f"{metric}/{kind}" for kind in sequences.STANDARD] for metric in metrics})

    source, settings = _generated(whole), {}
    if released:
        names = _present(names, released, optional=())
        next(frames(names[0].split("/")[1], replace(whole, images=whole.images[-1:])))
        source, settings = f"released: {released.folder.resolve().name}", {"released": released.digest()}
    return Check({name: partial(task, name) for name in names}, source, summary, settings)


def _generated(whole: Part) -> str:
    reference, multiple = corruptions.calibration(whole.images.shape)
    return f"generated, with the {reference} px constants" + (f" and lengths times {multiple}" * (multiple > 1))


def _present(names: list[str], released: Released, optional: Iterable[str]) -> list[str]:
    """Those that the set has. It must have all but the `optional` kinds, and those too if nothing else is asked for."""
    kinds = {name: name.split("/")[1] for name in names}
    needed = set(kinds.values()).difference(optional) or set(kinds.values())
    if missing := sorted(needed - released.places.keys()):
        raise InputError(f"{released.folder} lacks {', '.join(missing)}. Add them, or name the other kinds in checks.")
    return [name for name in names if kinds[name] in released.places]
