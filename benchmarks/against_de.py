"""The default attack search beside the paper's DE: the passes that each needs to reach the best fitness of DE."""

import argparse

import a3d

flags = argparse.ArgumentParser(description=__doc__)
for name in ("--model", "--data", "--eps"):
    flags.add_argument(name, required=True, help="As for `a3d search-attack`.")
flags.add_argument("--n", type=int, default=200)
flags.add_argument("--seeds", type=int, default=3)
flags.add_argument("--out", help="A folder for the runs.")
given = flags.parse_args()

print("| Seed | Robust: DE, ours | DE in full | DE with the cache | Ours, to reach it | Ours, in all | Fewer passes |")
print("|---" * 7 + "|")
for seed in range(given.seeds):
    theirs, ours = (
        a3d.search_attack(
            given.model,
            given.data,
            eps=given.eps,
            n=given.n,
            seed=seed,
            out=given.out and f"{given.out}/{name}-{seed}",
            **options,
        ).trials
        for name, options in {"de": {"method": "de", "preset": "paper"}, "cover": {}}.items()
    )
    best, full = min(trial.robust_accuracy for trial in theirs), round(sum(trial.passes * trial.n for trial in theirs))
    reached = next((trial.spent for trial in ours if trial.robust_accuracy <= best), None)
    cells = [
        seed,
        f"{best:.1%}, {min(trial.robust_accuracy for trial in ours):.1%}",
        f"{full:,}",
        f"{theirs[-1].spent:,}",
    ]
    cells += [f"{reached:,}" if reached else "never", f"{ours[-1].spent:,}"]
    cells += [f"{full / reached:.0f}x; {full / ours[-1].spent:.0f}x in all" if reached else ""]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
