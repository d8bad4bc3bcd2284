"""Where a query attack's time goes, and the tiling paper's attacks beside the same ones written on Nevergrad."""

import time

import peers
import torch
from harness import Bench, parser

ATTACKS = [
    "auto-query",
    "square",
    "bandits",
    "parsimonious",
    "rays",
    *(f"dfo-c-{name}" for name in peers.NEVERGRAD),
    "dfo-d-diagonal-cma",
]


def ours(bench, attack, budget):
    """Seconds per query of a whole call of `a3d.evaluate`, and the share of them inside the model."""
    marks = []

    def mark(*_):
        torch.get_device_module(bench.device).synchronize()
        marks.append(time.perf_counter())

    with bench.model.register_forward_pre_hook(mark), bench.model.register_forward_hook(mark):
        started = time.perf_counter()
        result = bench.evaluate(
            bench.model, (bench.images, bench.labels), eps=bench.options.eps, attack=attack, budget=budget
        )
        seconds = time.perf_counter() - started
    return seconds / int(result.queries.sum()), (sum(marks[1::2]) - sum(marks[::2])) / seconds


def theirs(bench, attack, budget, seconds):
    """Seconds per query, one image at a time. It starts no further image after `seconds`."""
    queries, started = 0, time.perf_counter()
    for image, label in zip(bench.images.split(1), bench.labels.split(1), strict=True):
        queries += peers.nevergrad(bench.model, image, label, bench.options.eps, attack, budget)[1]
        if time.perf_counter() - started > seconds:
            break
    return (time.perf_counter() - started) / queries


def main():
    flags = parser(__doc__)
    flags.add_argument("--budget", type=int, default=1000)
    flags.add_argument("--attacks", nargs="+", default=ATTACKS)
    flags.add_argument("--peer-seconds", type=float, default=3)
    arguments = flags.parse_args()
    bench = Bench(arguments)
    peers.nevergrad(bench.model, bench.images[:1], bench.labels[:1], 0, "dfo-c-cma", 2)  # It imports.
    ours(bench, "square", 2)
    for attack in arguments.attacks:
        pace, inside = ours(bench, attack, arguments.budget)
        line = f"{attack:19} {1000 * pace:.2f} ms per query, {100 * (1 - inside):.0f} % outside the model"
        if attack.startswith("dfo") and arguments.peer_seconds:
            peer = theirs(bench, attack, arguments.budget, arguments.peer_seconds)
            line += f"; Nevergrad {1000 * peer:.2f} ms, {peer / pace:.1f}x"
        print(line, flush=True)


if __name__ == "__main__":
    main()
