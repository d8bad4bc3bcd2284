"""Accuracy under other decoders and resizers."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from a3d.core.errors import InputError
from a3d.core.options import EvaluateOptions
from a3d.data.photos import Photos
from a3d.evaluation.checks.base import Check, Part, Values, mean
from a3d.noise import system as noise
from a3d.noise.names import system_names

CHANGE = "change:"
"""Marks how many levels of 255 a variant moved the pixels, which is no score."""


def system(patterns: Sequence[str], whole: Part, options: EvaluateOptions) -> Check:
    photographs = noise.is_photographs(whole.images.store)
    names = system_names(patterns, whole.images.shape, photographs=photographs)
    if photographs and options.round_trip:
        raise InputError("round_trip is for arrays, and photographs go through ImageNet-S's steps. Leave it out.")
    through = noise.midway(whole.images.shape, options.round_trip)

    def measured(name: str, part: Part, pixels: Tensor) -> Values:
        change = (pixels.to(part.pixels.device).float() - part.pixels).abs().mean((1, 2, 3))
        return {name: part.right(pixels), CHANGE + name: change.cpu()}

    def round_trip(name: str, part: Part) -> Values:
        return measured(name, part, noise.round_trip(part.pixels, name.removeprefix("system/"), through))

    def pipelines(decoder: str, group: list[str], part: Part) -> Values:
        assert isinstance(part.images.store, Photos)
        versions = noise.piped(part.images.store, decoder, [name.partition("-")[2] for name in group])
        return {
            k: v for name, pixels in zip(group, versions, strict=True) for k, v in measured(name, part, pixels).items()
        }

    def summary(values: Values) -> Values:
        """A variant that changed no pixel is the clean image again, and would flatter the mean."""
        noisy = [values[name] for name in names if values[CHANGE + name].any()] or [values[names[0]]]
        complete = len(names) == len(noise.PIPELINES if photographs else noise.RESIZERS)
        return {"system": mean(noisy), "system_worst": torch.stack(noisy).amin(0)} if complete else {}

    if not photographs:
        source = "a round trip through {}x{}".format(*through)
        return Check({name: partial(round_trip, name) for name in names}, source, summary, {"through": through})
    groups = {decoder: [name for name in names if name.startswith(f"system/{decoder}-")] for decoder in noise.DECODERS}
    tasks = {group[0]: partial(pipelines, decoder, group) for decoder, group in groups.items() if group}
    return Check(dict(tasks), "the files, decoded, resized and cropped as in ImageNet-S", summary)
