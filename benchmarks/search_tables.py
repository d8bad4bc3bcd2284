"""One model's column of Tables V and VI of Sun et al., and a searched front beside each of the paper's policies."""

import argparse
from pathlib import Path

import a3d
from a3d.attack_search.search import BASELINES
from a3d.attacks.attack import PRESETS

flags = argparse.ArgumentParser(description=__doc__)
for name in ("--model", "--data", "--eps"):
    flags.add_argument(name, required=True, help="As for `a3d tabulate`. No search may have seen the images.")
flags.add_argument("--norm", default="linf")
flags.add_argument("--n", type=int, default=200)
flags.add_argument(
    "--front", type=Path, required=True, help="The run folder of a search, whose whole front is measured."
)
flags.add_argument("--searched", type=Path, nargs="*", default=[], help="Those of others, whose best attacks are.")
flags.add_argument("--no-autoattack", action="store_true")
flags.add_argument("--out", type=Path)
given = flags.parse_args()

policies = [name for name in PRESETS if name.startswith(f"paper-{given.norm}-")]
front = sorted(given.front.glob("front/*.json"))
attacks = [*BASELINES, *policies, *front, *(folder / "attack.json" for folder in given.searched)]
attacks += [] if given.no_autoattack else ["autoattack"]
table = a3d.tabulate(given.model, given.data, attack=attacks, eps=given.eps, norm=given.norm, n=given.n, out=given.out)
ours = [entry for entry in table.entries if Path(entry.attack) in front]

print(f"{given.model}, {given.norm} {given.eps}: {table.entries[0].clean_accuracy:.1%} of {table.n} images are clean\n")
print(
    "| Attack | Robust, % | Passes | The front's cheapest that is as strong: fewer passes |", "|---" * 4 + "|", sep="\n"
)
for entry in table.entries:
    equals = [other.passes for other in ours if other.robust_accuracy <= entry.robust_accuracy]
    saving = f"{entry.passes / min(equals):.1f}x" if equals else "none"
    print(f"| {entry.attack} | {100 * entry.robust_accuracy:.1f} | {entry.passes:,.0f} | {saving} |")
