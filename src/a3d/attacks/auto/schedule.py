"""The rounds of the race. Each one's slack bounds, with room to spare, what it and later rounds were seen to gain."""

from functools import partial
from typing import Any

from a3d.attacks.auto.climb import Climb
from a3d.attacks.auto.race import Round
from a3d.attacks.gradient.apgd import Sparse

ROUGH = 0.45


def _climb(steps: int, **options: Any) -> partial[Climb]:
    return partial(Climb, steps=steps, **options)


def _dense(widening: float, slack: tuple[float, float]) -> tuple[Round, ...]:
    """For Linf and L2. Only under L2 does a wider ball lead to better points, and a longer climb gain much."""
    return (
        Round((0.1, 1.7), _climb(2, size=1), places=4, draft=True),
        Round((0.04, 0.65), _climb(8), places=3, draft=True),
        Round((-0.35, 1.8), _climb(12, softness=0.6, widening=widening), roughness=0.4, restart=True, draft=True),
        Round(slack, _climb(20, softness=0.05), places=3),
        Round((0.1, 0.25), _climb(30, softness=1.0, widening=widening), places=3, roughness=ROUGH, restart=True),
        Round((0.01, 0.05), _climb(24, softness=0.3), places=2, restart=True),
        Round((0.01, 0.1), _climb(60, softness=0.3, momentum=0.5), places=2, roughness=0.35, restart=True),
        Round((0.05, 0.15), _climb(50, noise=1.0, momentum=0.7), places=2, roughness=ROUGH, restart=True),
        Round((0.05, 0.1), _climb(100, softness=0.6), places=2, roughness=ROUGH, restart=True),
        *[Round((0.02, 0.03), _climb(100, softness=0.3, noise=0.3), places=2, roughness=ROUGH, restart=True)] * 3,
        Round((0.005, 0.02), _climb(40, size=0.5), places=2),
        Round((0.01, 0.01), _climb(200, size=0.5, softness=0.1), places=2, roughness=ROUGH),
    )


# An L1 ball has a local optimum at nearly every sparse point, so its rounds close in from a wider one.
_SPARSE = (
    Round((0.3, 2.2), _climb(8, size=1, softness=0.3, widening=2), draft=True),
    Round((0.15, 0.4), _climb(30, softness=0.3, momentum=0.5, widening=5), places=4, restart=True, draft=True),
    Round((0.1, 0.1), _climb(100, momentum=0.5, widening=2), places=2),
    Round((0.03, 0.1), _climb(100, size=1, softness=0.3, widening=5), places=2, roughness=ROUGH, restart=True),
    Round((0.03, 0.03), partial(Sparse, steps=100), places=2),
    Round((0.01, 0.01), _climb(60, size=4), places=2),
)
ROUNDS = {"linf": _dense(0, (0.03, 0.25)), "l2": _dense(0.5, (0.06, 0.4)), "l1": _SPARSE}
