"""The default searcher: race short chains of cells on few images, and cover the broken images with them greedily.

A chain is a cell that restarts, with any cells that go on from it. Chains do not affect each other, so what a
sequence of them would do follows from their records, without a single pass.
"""

import random
from collections.abc import Iterator
from collections.abc import Sequence as Several
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from a3d.attack_search.ledger import Ledger
from a3d.attack_search.space import LEVELS, Genes, SequenceSpace
from a3d.attacks import Sequence
from a3d.search.driver import Genome, Objectives, front

Chain = tuple[Genes, ...]
Plan = tuple[Chain, ...]

RACES = 2
"""New chains per trial."""
FIRST_HEAT = 8
"""The cases on which a new chain is first tried. For a chain of the opening, it is a third of all."""
FULL = LEVELS - 1
OPENING = [
    ("fgsm", "hinge", 0),
    ("climb", "hinge-p", 0),
    ("auto", "ce", 0),
    ("climb-soft", "hinge-p", 1),
    ("climb", "hinge", 1),
    ("mt", "hinge", 0),
    ("auto-query", "hinge", 1),
    ("climb-soft", "hinge", 3),
]
"""The first chains: an operation, a loss and a level of steps. One of each way in which a model tends to break."""


class Score(NamedTuple):
    """Per case. Where nothing is known, the case counts as standing, at the usual price of that."""

    broken: Tensor
    passes: Tensor

    def then(self, other: "Score") -> "Score":
        return Score(self.broken | other.broken, self.passes + ~self.broken * other.passes)


class Cover:
    def __init__(self, space: SequenceSpace, ledger: Ledger, cases: Tensor, limit: float | None, seed: int) -> None:
        """`limit` is the most passes per image."""
        self.space, self.ledger, self.random = space, ledger, random.Random(seed)
        self.cases, self.limit = cases & ledger.clean, (limit or torch.inf) * int(cases.sum())
        self.price = torch.full((len(cases),), torch.inf, dtype=torch.float64)
        """Per case, the least fee of a chain that broke it. A chain's fee is what it spends on a case that stands."""
        self.margin = -self.price
        self.records: dict[Chain, Score] = {}
        self.met: dict[Chain, Tensor] = {}
        self.raced: set[Sequence] = set()
        self.tried: dict[Sequence, Objectives] = {}
        """Cases left standing, and passes, in all."""
        self.plans: dict[Sequence, Plan] = {}
        self.fresh, self.highest_fee = self._fresh(), 30.0

    def ask(self) -> Several[Genome]:
        for _ in range(RACES):
            self._race(next(self.fresh))
        self.asked = self._most_promising()
        return [self._genome(self.asked)]

    def tell(self, objectives: Several[Objectives]) -> None:
        effect = self.ledger.measure(sequence := self._sequence(self.asked), standing := self.cases)
        self.tried[sequence] = (float((standing & ~effect.broken).sum()), float(effect.passes.sum()))
        self.plans[sequence] = self.asked
        for chain in self.asked:
            standing = standing & ~self._learn(chain, standing)

    def _genome(self, plan: Plan) -> Genome:
        return self.space.genome([genes for chain in plan for genes in chain])

    def _sequence(self, plan: Plan) -> Sequence:
        return self.space.decode(self._genome(plan))

    def _fee(self, chain: Chain) -> float:
        """A guess, before the chain has run."""
        classes = self.ledger.examiners[0].classifier.classes
        cells = self._sequence((chain,)).cells
        return sum(cell.attack.evaluations(classes) * (1 + cell.attack.white_box) for cell in cells)

    def _fresh(self) -> Iterator[Chain]:
        """The opening; then changes to the chains on the front, and random cells. Costly ones are drawn less often."""
        operations, losses = self.space.operations, self.space.losses
        for name, loss, steps in OPENING:
            if name in operations:
                yield (Genes(operations.index(name), losses.index(loss) if loss in losses else 0, FULL, steps, 1),)
        while True:
            for _ in range(100):
                chain = self._drawn([chain for best in front(self.tried) for chain in self.plans[best]])
                if (
                    self._sequence((chain,)) not in self.raced
                    and self.random.random() * self._fee(chain) < self.highest_fee
                ):
                    break
            yield chain

    def _drawn(self, good: Several[Chain]) -> Chain:
        cell, choice = Genes(*map(self.random.randrange, self.space.cell_sizes)), self.random.random()
        if not good or choice < 0.25:
            return (cell._replace(magnitude=FULL, restart=1),)
        chain = self.random.choice(good)
        if choice < 0.45 and len(chain) < self.space.cells:
            return (*chain, cell._replace(restart=0))
        gene = self.random.choice(["operation", "loss", "steps"])
        return (*chain[:-1], chain[-1]._replace(**{gene: getattr(cell, gene)}))

    def _race(self, chain: Chain) -> None:
        """Try it on ever more of the cases that nothing much cheaper breaks, easiest first, while it breaks some."""
        if (sequence := self._sequence((chain,))) in self.raced:
            return
        self.raced.add(sequence)
        order = (-self.margin).argsort(stable=True)
        order = order[self.price[order].argsort(stable=True)]
        waiting = order[(self.cases & (self.price >= 0.7 * self._fee(chain)))[order]]
        met, heat, useful = torch.zeros_like(self.cases), FIRST_HEAT, False
        if len(self.raced) <= len(OPENING):
            heat = max(heat, int(self.cases.sum()) // 3)
        while len(waiting):
            met[waiting[:heat]] = True
            if not self._learn(chain, met)[waiting[:heat]].any():
                break
            waiting, heat, useful = waiting[heat:], 2 * heat, True
        if useful or len(waiting) == 0:  # Cases that something breaks mostly fall early, and so cost little.
            self._learn(chain, met | self.price.isfinite())

    def _learn(self, chain: Chain, cases: Tensor) -> Tensor:
        """Run the chain on these cases too. Returns those of them that it breaks."""
        known = self.met[chain] = cases | self.met.get(chain, cases)
        effect = self.ledger.measure(self._sequence((chain,)), known)
        stood = known & ~effect.broken
        fee = float(effect.passes[stood].mean()) if stood.any() else self._fee(chain)
        self.records[chain] = Score(effect.broken, torch.where(known, effect.passes, fee) * self.cases)
        self.margin = self.margin.maximum(effect.margin)
        if (effect.broken & self.price.isinf()).any():
            self.highest_fee = max(self.highest_fee, fee)
        self.price = torch.where(effect.broken, self.price.clamp(max=fee), self.price)
        return effect.broken & cases

    def _most_promising(self) -> Plan:
        """The untried sequence that should most lower the cost of the front, over all levels of strength."""
        chains, total = list(self.records), int(self.cases.sum())
        if not chains:
            return (next(self.fresh),)
        pool = Score(*map(torch.stack, zip(*self.records.values(), strict=True)))
        nothing = Score(torch.zeros_like(self.cases), torch.zeros_like(self.price))
        cheapest = torch.full((total + 1,), 1e5 * (total + 1))
        slots: dict[tuple[Plan, Plan], None] = {((), ()): None}
        for best in front(self.tried):
            standing, cost = self.tried[best]
            cheapest[: total - int(standing) + 1].clamp_(max=cost + 1)
            plan = self.plans[best]
            slots |= {(plan[:at], plan[end:]): None for at in range(len(plan) + 1) for end in (at, at + 1)}
        options: list[tuple[float, Plan]] = []
        for head, tail in slots:
            before, after = (reduce(Score.then, map(self.records.__getitem__, part), nothing) for part in (head, tail))
            broken, passes = (part.sum(1, keepdim=True) for part in before.then(pool).then(after))
            savings = (cheapest / (passes + 1)).log().clamp(min=0) * (torch.arange(total + 1) <= broken)
            # With nothing to gain, the cheapest goes first.
            worth = (savings.sum(1) * (passes[:, 0] <= self.limit) - 1e-9 * passes[:, 0]).tolist()
            options += [(value, (*head, chain, *tail)) for value, chain in zip(worth, chains, strict=True)]
        for _, plan in sorted(options, key=lambda option: -option[0]):
            # Chains that begin alike would draw anew, and not do what their records say.
            fits = sum(map(len, plan)) <= self.space.cells and len({chain[0] for chain in plan}) == len(plan)
            if fits and self._sequence(plan) not in self.tried:
                return plan
        return (chains[-1],)
