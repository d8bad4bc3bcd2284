"""Powell's conjugate directions with Brent's line search, as SciPy runs it with no tolerance.

SciPy's own calls the function, where a coroutine has to yield.
"""

from collections.abc import Generator

import numpy as np
from torch import Tensor

from a3d.attacks.query.optimisers.simple import LARGEST, Optimiser
from a3d.attacks.query.solo import Run, Solo

Search = Generator[float, float, tuple[float, float]]
"""Yields positions on a line, is sent their costs, and returns the best with its cost."""

_GOLD, _SECTION = 1.618034, 0.381966


class Powell(Solo, Optimiser):
    def __init__(self, key: Tensor, centre: Tensor, budget: int) -> None:
        super().__init__(map(_powell, centre.cpu().double().numpy()), key.device)


def _powell(point: np.ndarray) -> Run:
    def along(direction: int | np.ndarray) -> Generator[np.ndarray, float, tuple[np.ndarray, float]]:
        """The best step along an axis or a vector, and the cost there."""
        vector = np.eye(1, len(point), direction)[0] if isinstance(direction, int) else direction
        position = next(search := _line_search())
        try:
            while True:
                position = search.send((yield point + position * vector))
        except StopIteration as done:
            return done.value[0] * vector, done.value[1]

    directions: list[int | np.ndarray] = list(range(len(point)))
    cost, anchor = (yield point), point
    while True:
        before, gains = cost, []
        for direction in directions:
            step, after = yield from along(direction)
            gains.append(cost - after)
            point, cost = point + step, after
        sweep, anchor, most = point - anchor, point, max(gains)
        beyond = yield point + sweep
        bend = 2 * (before + beyond - 2 * cost) * (before - cost - most) ** 2
        if beyond < before and bend < most * (before - beyond) ** 2:
            step, cost = yield from along(sweep)
            point = point + step
            if step.any():
                directions[gains.index(most)], directions[-1] = directions[-1], step


def _line_search() -> Search:
    """Walk downhill from 0 and 1 until three points enclose a minimum, and close in on it."""
    a, b, fa, fb = 0.0, 1.0, (yield 0.0), (yield 1.0)
    if fa < fb:
        a, b, fa, fb = b, a, fb, fa
    fc = yield (c := b + _GOLD * (b - a))
    while fc < fb and abs(c) < LARGEST:
        left, right = (b - a) * (fb - fc), (b - c) * (fb - fa)
        w = b - ((b - c) * right - (b - a) * left) / (2 * (right - left) or 2e-21)
        limit, onward = b + 110 * (c - b), c + _GOLD * (c - b)
        if (w - c) * (b - w) > 0:
            if (fw := (yield w)) < fc:
                return (yield from _brent(b, w, c, fw))
            if fw > fb:
                return (yield from _brent(a, b, w, fb))
            fw = yield (w := onward)
        elif (w - limit) * (limit - c) >= 0:
            fw = yield (w := limit)
        elif (w - limit) * (c - w) > 0:
            if (fw := (yield w)) < fc:
                b, c, fb, fc = c, w, fc, fw
                fw = yield (w := c + _GOLD * (c - b))
        else:
            fw = yield (w := onward)
        a, b, c, fa, fb, fc = b, c, w, fb, fc, fw
    if (fb < fc and fb <= fa) or (fb < fa and fb <= fc):
        return (yield from _brent(a, b, c, fb))
    return min((a, fa), (b, fb), (c, fc), key=lambda pair: pair[1])


def _brent(one: float, x: float, other: float, fx: float) -> Search:
    """Parabolic steps where they are safe, golden sections elsewhere. x, w and v are the three best points."""
    low, high = sorted((one, other))
    w, v, fw, fv, step, earlier, least = x, x, fx, fx, 0.0, 0.0, 1e-11
    for _ in range(500):
        middle = (low + high) / 2
        if abs(x - middle) < 2 * least - (high - low) / 2:
            break
        left, right = (x - w) * (fx - fv), (x - v) * (fx - fw)
        vertex = -((x - v) * right - (x - w) * left) / (2 * (right - left)) if right != left else np.inf
        if abs(earlier) > least and low < x + vertex < high and abs(vertex) < abs(earlier) / 2:
            near_end = min(x + vertex - low, high - x - vertex) < 2 * least
            earlier, step = step, (least if middle >= x else -least) if near_end else vertex
        else:
            earlier = (low if x >= middle else high) - x
            step = _SECTION * earlier
        fu = yield (u := x + (step if abs(step) >= least else least if step >= 0 else -least))
        if fu <= fx:
            low, high = (x, high) if u >= x else (low, x)
            v, w, x, fv, fw, fx = w, x, u, fw, fx, fu
            continue
        low, high = (u, high) if u < x else (low, u)
        if fu <= fw or w == x:
            v, w, fv, fw = w, u, fw, fu
        elif fu <= fv or v in (x, w):
            v, fv = u, fu
    return x, fx
