"""a3d's named attacks beside torchattacks and Foolbox, at equal settings.

pip install -e ".[bench]" && pip install --no-deps torchattacks    # it pins an old requests
"""

import foolbox
import torch
import torchattacks
from harness import Bench, parser

flags = parser(__doc__)
flags.add_argument("--attacks", nargs="+", help="By default all that the peers have under this norm.")
flags.add_argument("--steps", type=int, default=50)
flags.add_argument("--batch-size", type=int, default=100, help="The peers'.")
arguments = flags.parse_args()
bench = Bench(arguments)
model, eps, steps = bench.model, bench.options.eps, arguments.steps
boxed, fb = foolbox.PyTorchModel(model, bounds=(0, 1), device=bench.device), foolbox.attacks

# Each row: a3d's attack, then torchattacks's and Foolbox's where they have it.
ROWS = {
    "linf": {
        "pgd": (
            f"pgd:steps={steps},step_size=0.25",
            torchattacks.PGD(model, eps, eps / 4, steps),
            fb.LinfPGD(rel_stepsize=0.25, steps=steps),
        ),
        "mi-fgsm": (
            f"mi-fgsm:steps={steps},step_size=0.25",
            torchattacks.MIFGSM(model, eps, eps / 4, steps),
            fb.LinfMomentumIterativeFastGradientMethod(rel_stepsize=0.25, steps=steps),
        ),
        "apgd": (f"apgd:steps={steps}", torchattacks.APGD(model, "Linf", eps, steps), None),
    },
    "l2": {
        "pgd": (
            f"pgd:steps={steps},step_size=0.25",
            torchattacks.PGDL2(model, eps, eps / 4, steps),
            fb.L2PGD(rel_stepsize=0.25, steps=steps),
        ),
        "cw": (
            f"cw:steps={steps},searches=1,weight=1,rate=0.01",
            torchattacks.CW(model, c=1, steps=steps, lr=0.01),
            fb.L2CarliniWagnerAttack(binary_search_steps=1, steps=steps, stepsize=0.01, initial_const=1),
        ),
        "ddn": (f"ddn:steps={steps}", None, fb.DDNAttack(steps=steps)),
        "apgd": (f"apgd:steps={steps}", torchattacks.APGD(model, "L2", eps, steps), None),
    },
}[bench.options.norm]


def batched(attack):
    parts = list(zip(bench.images.split(arguments.batch_size), bench.labels.split(arguments.batch_size), strict=True))
    return bench.time(lambda seed: torch.cat([attack(images, labels) for images, labels in parts]))


for name in arguments.attacks or ROWS:
    spec, first, second = ROWS[name]
    ours, peers = bench.ours(spec), {}
    if first:
        peers["torchattacks"] = batched(first)
    if second:
        peers["Foolbox"] = batched(lambda images, labels, run=second: run(boxed, images, labels, epsilons=eps)[1])
    print(f"  {name}: {min(peer.median for peer in peers.values()) / ours.median:.2f}x faster")
    for who, timing in {"a3d": ours, **peers}.items():
        print(f"    {who}: {timing}")
