"""a3d beside pyautoattack: robust counts, seconds and passes, on the same images in one process."""

import peers
from harness import Bench, parser
from torch import nn

flags = parser(__doc__)
flags.add_argument("--attacks", nargs="+", default=["auto"], help="a3d's attacks.")
flags.add_argument("--version", default="standard", help="standard, rand, or attacks such as apgd-ce,apgd-t.")
flags.add_argument("--batch-size", type=int, default=250, help="pyautoattack's; 250 is its default.")
arguments = flags.parse_args()
bench = Bench(arguments)


class Counted(nn.Module):
    passes = 0

    def forward(self, images):
        scores = bench.model(images)
        self.count(scores)
        if scores.requires_grad:
            scores.register_hook(self.count)
        return scores

    def count(self, rows):
        self.passes += len(rows)


def theirs(seed):
    threat = bench.options.eps, bench.options.norm
    return peers.autoattack(counted, bench.images, bench.labels, *threat, arguments.version, seed, arguments.batch_size)


ours = {attack: bench.ours(attack) for attack in arguments.attacks}
counted = Counted()
peer = bench.time(theirs, runs=1)
print(f"  pyautoattack {arguments.version}: {peer}, {counted.passes:,} passes")
for attack, timing in ours.items():
    passes = bench.passes[attack]
    ratios = [peer.median / seconds for seconds in (timing.median, max(timing.seconds), min(timing.seconds))]
    print(f"  a3d {attack}: {timing}, at most {passes:,} passes")
    print("    {:.1f}x faster ({:.1f} to {:.1f}), {:.1f}x fewer passes".format(*ratios, counted.passes / passes))
