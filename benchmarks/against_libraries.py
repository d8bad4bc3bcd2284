"""a3d's named attacks beside torchattacks and Foolbox, at equal settings."""

import peers
import torch
from harness import Bench, parser

ATTACKS = {"linf": ["pgd", "mi-fgsm", "apgd"], "l2": ["pgd", "cw", "ddn", "apgd"]}

flags = parser(__doc__)
flags.add_argument("--attacks", nargs="+", help="By default all that the peers have under this norm.")
flags.add_argument("--steps", type=int, default=50)
flags.add_argument("--batch-size", type=int, default=100, help="The peers'.")
arguments = flags.parse_args()
bench = Bench(arguments)
parts = list(zip(bench.images.split(arguments.batch_size), bench.labels.split(arguments.batch_size), strict=True))

for name in arguments.attacks or ATTACKS[bench.options.norm]:
    ours, theirs = bench.ours(peers.spec(name, arguments.steps)), {}
    for library in (peers.torchattacks, peers.foolbox):
        if attack := library(bench.model, name, bench.options.norm, bench.options.eps, arguments.steps):
            theirs[library.__name__] = bench.time(lambda _, run=attack: torch.cat([run(*part) for part in parts]))
    print(f"  {name}: {min(peer.median for peer in theirs.values()) / ours.median:.2f}x faster")
    for who, timing in {"a3d": ours, **theirs}.items():
        print(f"    {who}: {timing}")
