"""Time one step of search or of training beside plain implementations, and measure each one's peak memory.

    python benchmarks/against_darts.py search --sides plain nni a3d a3d-full
    python benchmarks/against_darts.py train --channels 36 --layers 20

`search` is a first-order DARTS step on the clean loss, and `jacobian` the same with that regulariser. `train` is a step
of PGD-7 training of DARTS's own cells, where the plain side uses torchattacks. `a3d-full` sets precision="full".
Each side has its own process, and they take their steps in turn. The first step is not counted.
"""

import argparse
import multiprocessing
import resource
import statistics
import time

import peers
import torch


def batch(given):
    images, labels = torch.rand(given.batch_size, 3, 32, 32), torch.randint(10, (given.batch_size,))
    return images.to(given.device), labels.to(given.device)


def searching(model, weights, alphas, given, turn):
    step = peers.search_step(model, weights, alphas, given.job == "jacobian")
    while turn():
        step(batch(given), batch(given))


def plain(given, turn):
    sizes = given.channels, given.layers, given.device
    if given.job != "train":
        return searching(*peers.supernet(*sizes), given, turn)
    model, optimiser = peers.darts_v2(*sizes)
    attack = peers.torchattacks(model, "pgd", "linf", 8 / 255, 7)
    while turn():
        images, labels = batch(given)
        peers.descend(model, optimiser, attack(images, labels), labels)


def nni(given, turn):
    from nni.nas.hub.pytorch import DARTS
    from nni.nas.strategy import DARTS as Strategy

    model = (
        Strategy().mutate_model(DARTS(width=given.channels, num_cells=given.layers, dataset="cifar")).to(given.device)
    )
    groups = [
        [w for name, w in model.named_parameters() if ("_arch_alpha" in name) == alpha] for alpha in (False, True)
    ]
    searching(model, *groups, given, turn)


def ours(given, turn, precision):
    import a3d
    from a3d.core import events

    count = given.batch_size * (given.steps + 2) * (1 if given.job == "train" else 2)
    data = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.arange(count) % 10
    options = {name: getattr(given, name) for name in ("channels", "layers", "batch_size", "device")}
    options |= {"epochs": 1, "precision": precision}
    events.heard = lambda: False  # No dry run.
    with events.listening(lambda *_: turn()):
        if given.job == "train":
            a3d.train("darts-v2", data, eps="8/255", holdout=0, **options)
        else:
            a3d.search_architecture(data, objective={"search": "clean"}.get(given.job, given.job), **options)


def side(name, given, pipe):
    def turn():
        """Report the last step, and wait to be called for the next."""
        cuda = given.device.startswith("cuda")
        if cuda:
            torch.cuda.synchronize()
        pipe.send(
            torch.cuda.max_memory_reserved() if cuda else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        )
        return pipe.recv()

    if name.startswith("a3d"):
        ours(given, turn, "full" if name == "a3d-full" else "auto")
    else:
        {"plain": plain, "nni": nni}[name](given, turn)


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("job", choices=["search", "jacobian", "train"])
    flags.add_argument("--sides", nargs="+", default=["plain", "a3d", "a3d-full"])
    flags.add_argument("--device", default="cpu")
    for name, default in {"--channels": 16, "--layers": 8, "--batch-size": 32, "--steps": 5}.items():
        flags.add_argument(name, type=int, default=default)
    given, spawn, pipes = flags.parse_args(), multiprocessing.get_context("spawn"), {}
    for name in given.sides:
        pipes[name], theirs = spawn.Pipe()
        spawn.Process(target=side, args=(name, given, theirs), daemon=True).start()
        theirs.close()
    seconds, memory = {name: [] for name in pipes}, {name: pipe.recv() for name, pipe in pipes.items()}
    for _ in range(given.steps + 1):
        for name, pipe in pipes.items():
            started = time.perf_counter()
            pipe.send(True)
            memory[name] = pipe.recv()
            seconds[name].append(time.perf_counter() - started)
    for process in multiprocessing.active_children():
        process.kill()
    print(given)
    for name, (_, *times) in seconds.items():
        line = f"{name:9} {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
        line += f", {memory[name] / 1e9:.2f} GB"
        for other in seconds if name.startswith("a3d") else ():
            ratios = sorted(a / b for a, b in zip(seconds[other][1:], times, strict=True))
            gain = f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
            line += f"; {gain} and {memory[name] / memory[other]:.0%} of {other}" * (not other.startswith("a3d"))
        print(line)


if __name__ == "__main__":
    main()
