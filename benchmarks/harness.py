"""What the benchmarks share: their arguments, a clock, and one judge for a3d and its peers alike."""

import argparse
import platform
import statistics
import time
from dataclasses import dataclass

import torch

import a3d
from a3d.core import devices
from a3d.core.options import Options
from a3d.data import sources as data_sources
from a3d.models import sources as model_sources

ORDER = {"linf": torch.inf, "l2": 2, "l1": 1}


def parser(description):
    flags = argparse.ArgumentParser(description=description)
    for name in ("--model", "--data", "--eps"):
        flags.add_argument(name, required=True, help="As for `a3d evaluate`.")
    flags.add_argument("--norm", default="linf")
    flags.add_argument("--n", type=int)
    flags.add_argument("--device")
    flags.add_argument("--runs", type=int, default=3, help="Runs of each attack, with seeds 0, 1, ..., for up to 30 s.")
    return flags


@dataclass
class Timing:
    seconds: list
    robust: list

    @property
    def median(self):
        return statistics.median(self.seconds)

    def __str__(self):
        spread = f" ({min(self.seconds):.3g} to {max(self.seconds):.3g})" if len(self.seconds) > 1 else ""
        return f"{self.median:.3g} s{spread}, robust {' '.join(f'{count:.4g}' for count in self.robust)}"


class Bench:
    def __init__(self, arguments):
        self.options = Options(eps=arguments.eps, norm=arguments.norm)
        self.device, self.runs = devices.resolve(arguments.device), arguments.runs
        self.model = model_sources.load(arguments.model).to(self.device).eval()
        images = data_sources.load(arguments.data, "test").first(arguments.n, 0)
        self.images, self.labels = images.floats(self.device), images.labels.to(self.device)
        self.model(self.images[:2].clone().requires_grad_()).sum().backward()  # Neither side pays for torch's start.
        self.model.zero_grad()
        self.evaluate, self.passes = a3d.evaluate, {}
        cuda = self.device.type == "cuda"
        hardware = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} {platform.machine()} threads"
        case = f"{arguments.model}, {arguments.norm} {arguments.eps}, {len(images)} images"
        print(f"{case}; {hardware}, torch {torch.__version__}")

    def ours(self, attack):
        """A whole call of `a3d.evaluate`, with its checks and its verifier."""

        def run(seed):
            options = {"eps": self.options.eps, "norm": self.options.norm, "attack": attack, "seed": seed}
            result = self.evaluate(self.model, (self.images, self.labels), **options)
            self.passes[attack] = max(self.passes.get(attack, 0), int((result.forwards + result.backwards).sum()))
            return result.examples

        return self.time(run)

    def time(self, attack, runs=None):
        timing = Timing([], [])
        for seed in range(runs or self.runs):
            torch.manual_seed(seed)
            started = time.perf_counter()
            examples = attack(seed).detach().cpu()
            timing.seconds.append(time.perf_counter() - started)
            timing.robust.append(self.robust(examples.to(self.device)))
            if sum(timing.seconds) > 30:
                break
        return timing

    def robust(self, examples):
        """How many images are classified right, and have no misclassified example inside the ball."""
        distances = (examples - self.images).flatten(1).norm(ORDER[self.options.norm], dim=1)
        examples = torch.where((distances <= self.options.eps * 1.0001).view(-1, 1, 1, 1), examples, self.images)
        clean, attacked = (self.right(images) for images in (self.images, examples))
        return float(clean.minimum(attacked).sum())

    def right(self, images):
        """The share of draws on which each image is classified right. A model that is not random gets two."""
        with torch.no_grad(), devices.full_precision(self.device):
            draws = [torch.cat([self.model(part) for part in images.split(100)]) for _ in range(2)]
            while not torch.allclose(draws[0], draws[1]) and len(draws) < 100:
                draws.append(torch.cat([self.model(part) for part in images.split(100)]))
        return (torch.stack(draws).argmax(2) == self.labels).float().mean(0)
