"""The step of L-BFGS-B: a generalised Cauchy point, and then a minimum over the unknowns left free.

Both minimise the quadratic model with the Hessian ``B = theta * I - W.T @ inv(middle) @ W``, where
``W`` is the history's matrix. This is the method of Byrd, Lu, Nocedal and Zhu, with the projection of
Morales and Nocedal. Only the search for the Cauchy point differs, since it can't sort the unknowns.
"""

import math
from typing import NamedTuple

import numpy as np

from hpctensor.quasinewton.history import History
from hpctensor.quasinewton.space import Small, Vector
from hpctensor.scipy.optimize.bounds import Box

#: The search for the Cauchy point looks at no more pieces of the path than this.
_MOST_PIECES = 8
#: Among dense breakpoints, it ends once it is within this fraction of the minimum's step.
_CLOSE = 1e-3


class _Stop(NamedTuple):
    """A point on the projected path of steepest descent."""

    #: The model's value, less that at the path's start.
    change: float
    step: float
    #: ``W`` times the move to it.
    products: Small


def bounded_target(history: History, box: Box, x: Vector, gradient: Vector) -> Vector:
    """Return a point in the box that nearly minimises the model.

    It raises LinAlgError if rounding has spoilt the history.
    """
    if not len(history):  # B is the identity, so each unknown has a parabola of its own.
        return box.project(x - gradient)
    theta = 1 / history.scale
    middle = _middle(history, np.zeros_like(history.gram), history.gram)
    downhill = -gradient
    breakpoints = box.breakpoints(x, downhill)
    stop = _cauchy_point(history, middle, downhill, breakpoints)
    cauchy = box.advance(x, downhill, stop.step, breakpoints)
    # An unknown with no gradient has no breakpoint, but stays on a bound that it is on.
    free = (breakpoints > stop.step) & ((gradient != 0) | ((box.lower < x) & (x < box.upper)))
    del downhill, breakpoints

    space = history.space
    residual = history.combination(np.linalg.solve(middle, stop.products))
    residual -= gradient + theta * (cauchy - x)
    residual *= free
    addends = history.split_gram(free).reshape(-1, len(middle)), history.products(residual).T
    found = space.reduce(np.vstack(addends)).reshape(-1, len(middle))
    reduced = _middle(history, *found[:-1].reshape(2, *middle.shape))
    # The Sherman-Morrison-Woodbury formula inverts the part of B for the free unknowns.
    newton = history.combination(np.linalg.solve(reduced, found[-1]) / theta)
    newton += residual
    newton *= free
    newton /= theta

    target, breakpoints = box.project(cauchy + newton), box.breakpoints(cauchy, newton)
    nearest = space.largest(-breakpoints, -math.inf)
    slope, nearest = space.reduce([space.dot(target - x, gradient)], [nearest]).tolist()
    if slope < 0:
        return target
    # The projection leads uphill, so stop at the first bound instead.
    return box.advance(cauchy, newton, min(1.0, -nearest), breakpoints)


def _middle(history: History, free: Small, held: Small) -> Small:
    """Return ``middle - free / theta``, given the rows' products over the free and the held unknowns.

    Each entry comes from one of the two, since their difference from the total would cancel.
    """
    s, scale = history.step_rows, history.scale
    y, matrix = s + 1, np.empty_like(free)
    is_later = np.tri(len(s), k=-1, dtype=bool)
    mixed = scale * np.where(is_later, held[np.ix_(s, y)], -free[np.ix_(s, y)])
    matrix[np.ix_(s, y)], matrix[np.ix_(y, s)] = mixed, mixed.T
    matrix[np.ix_(s, s)] = scale * held[np.ix_(s, s)]
    matrix[np.ix_(y, y)] = -np.diag(history.gram[s, y]) - scale * free[np.ix_(y, y)]
    return matrix


def _cauchy_point(history: History, middle: Small, downhill: Vector, breakpoints: Vector) -> _Stop:
    """Find a minimum of the model along the projected path, which is straight between breakpoints.

    On each piece the model is a parabola, which one all-reduce gives. The next piece to look at is
    the one that holds that parabola's minimum, or if that is ruled out, one found by bisection.
    """
    space, theta = history.space, 1 / history.scale
    best = _Stop(0.0, 0.0, np.zeros(len(middle)))
    low, high, step = 0.0, math.inf, 0.0
    for _ in range(_MOST_PIECES):
        passed = breakpoints <= step
        # On this piece, the move from x is `bent + t * straight`. The two share no unknown.
        straight, times = np.where(passed, 0.0, downhill), np.where(passed, breakpoints, 0.0)
        bent = times * downhill
        dots = [space.dot(*pair) for pair in ((straight, straight), (bent, bent), (bent, downhill))]
        ends = (
            space.largest(times),
            space.largest(np.where(passed, -math.inf, -breakpoints), -math.inf),
        )
        found = space.reduce([*history.products(straight, bent).T.ravel(), *dots], ends)
        (speed, distance, gain, begin, end), (p, c) = found[-5:].tolist(), found[:-5].reshape(2, -1)
        end, (middle_p, middle_c) = -end, np.linalg.solve(middle, np.stack([p, c], 1)).T
        curvature = max(theta * speed - p @ middle_p, np.finfo(float).eps * theta * speed)
        slope = -speed - p @ middle_c
        lowest = -slope / curvature if curvature > 0 else begin
        t = min(max(lowest, begin), end)
        change = (theta * distance - c @ middle_c) / 2 - gain + t * (slope + t * curvature / 2)
        if change <= best.change:
            best = _Stop(change, t, c + t * p)
        if not abs(lowest - t) > _CLOSE * t:
            break
        low, high = (end, high) if lowest > t else (low, begin)
        if low >= high:
            break
        step = lowest if low <= lowest < high else math.sqrt(low * high)
    return best
