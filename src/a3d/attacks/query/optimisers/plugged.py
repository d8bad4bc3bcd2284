"""Any optimiser of Nevergrad's, one instance per row."""

from typing import Any

import numpy as np
from torch import Tensor

from a3d.attacks.query.optimisers.simple import LARGEST, Optimiser
from a3d.attacks.query.solo import Run, Solo
from a3d.core import seeding
from a3d.core.errors import InputError, unknown


def nevergrad(name: str) -> type[Optimiser]:
    """The optimiser of that name in Nevergrad's registry."""
    try:
        import nevergrad as ng
    except ImportError:
        raise InputError("Nevergrad is not installed. Run: pip install nevergrad") from None
    known = {known.lower(): known for known in ng.optimizers.registry}
    if name.lower() not in known:
        raise unknown("Nevergrad optimiser", name, known.values())
    found = name if name in ng.optimizers.registry else known[name.lower()]

    def run(key: int, centre: np.ndarray, budget: int) -> Run:
        # Some optimisers draw from NumPy's global generator, so each run has its own turn on that.
        generator = np.random.MT19937(key % 2**64)
        with seeding.numpy_global(generator):
            space: Any = ng.p.Array(init=centre)
            space.random_state = np.random.RandomState(generator)
            optimiser = ng.optimizers.registry[found](space, budget=budget)
            candidate = optimiser.ask()
        while True:
            cost = yield np.nan_to_num(candidate.value).clip(-LARGEST, LARGEST)
            with seeding.numpy_global(generator):
                optimiser.tell(candidate, cost)
                candidate = optimiser.ask()

    class Plugged(Solo, Optimiser):
        def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
            starts = zip(key.tolist(), centre.cpu().double().numpy(), strict=True)
            super().__init__((run(*start, budget) for start in starts), key.device)

        @classmethod
        def values(cls, dimension: int, budget: int) -> int:
            return 2 * dimension * (budget + 3 * dimension * ("cma" in found.lower()))  # It archives what it is told.

    return Plugged
