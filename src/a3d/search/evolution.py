"""pymoo's searchers with the settings of Sun et al., behind the driver's ask and tell."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.soo.nonconvex.de import DE
from pymoo.algorithms.soo.nonconvex.pso import PSO
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination

from a3d.search.driver import Genome, Objectives

ALGORITHMS: dict[str, Any] = {
    "de": lambda size: DE(size, variant="DE/rand/1/bin", F=0.5, CR=0.6),
    "pso": lambda size: PSO(size, w=0.8, c1=2.0, c2=2.0, adaptive=False, pertube_best=False),
    "nsga2": NSGA2,
}


class Evolution:
    """Genes lie in [0, 1], and are binned when they are handed out.

    NSGA-II has two objectives. The others lower the first, and the second only breaks ties.
    """

    def __init__(self, method: str, sizes: Sequence[int], population: int, seed: int) -> None:
        self._sizes, self._weights = np.array(sizes), np.eye(2) if method == "nsga2" else np.array([[1], [1e-11]])
        problem = Problem(n_var=len(sizes), n_obj=self._weights.shape[1], xl=0.0, xu=1.0)
        self._algorithm = ALGORITHMS[method](population).setup(problem, termination=NoTermination(), seed=seed)

    def ask(self) -> Sequence[Genome]:
        self._asked = self._algorithm.ask()
        return np.minimum(self._asked.get("X") * self._sizes, self._sizes - 1).astype(int).tolist()

    def tell(self, objectives: Sequence[Objectives]) -> None:
        self._algorithm.tell(self._asked.set("F", np.array(objectives) @ self._weights))
