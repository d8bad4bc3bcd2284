"""pymoo's searchers, behind the driver's ask and tell."""

from collections.abc import Sequence

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination

from a3d.search.driver import Genome, Objectives


class Nsga2:
    """NSGA-II (Deb et al. 2002) over genes in [0, 1], which are binned when they are handed out."""

    def __init__(self, sizes: Sequence[int], objectives: int, population: int, seed: int) -> None:
        self._sizes = np.array(sizes)
        problem = Problem(n_var=len(sizes), n_obj=objectives, xl=0.0, xu=1.0)
        self._algorithm = NSGA2(population).setup(problem, termination=NoTermination(), seed=seed)

    def ask(self) -> Sequence[Genome]:
        self._asked = self._algorithm.ask()
        return np.minimum(self._asked.get("X") * self._sizes, self._sizes - 1).astype(int).tolist()

    def tell(self, objectives: Sequence[Objectives]) -> None:
        self._algorithm.tell(self._asked.set("F", np.array(objectives)))
