"""The truncated Newton method: conjugate gradients on the Hessian, and then a line search."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hpctensor.quasinewton.line_search import Trial, measure, strong_wolfe
from hpctensor.quasinewton.space import Space, Vector
from hpctensor.scipy.optimize.hessian import Hessian
from hpctensor.scipy.optimize.objective import Objective, Progress

_EPS = float(np.finfo(float).eps)
_LONGEST_STEP, _MOST_TRIALS = 50.0, 40
# SciPy's statuses and messages.
_SUCCESS = 0, "Optimization terminated successfully."
_ITERATIONS = 1, "Warning: Maximum number of iterations has been exceeded."
_PRECISION = 2, "Warning: Desired error not necessarily achieved due to precision loss."
_INDEFINITE = 3, "Warning: CG iterations didn't converge. The Hessian is not positive definite."
_NAN = 3, "NaN result encountered."
_HALTED = 5, ""


def newton_cg(
    objective: Objective,
    x: Vector,
    progress: Progress,
    hessian: Hessian,
    *,
    xtol: float = 1e-5,
    maxiter: int | None = None,
    return_all: bool = False,
    c1: float = 1e-4,
    c2: float = 0.9,
) -> Any:
    """Minimise, until the unknowns move by less than ``xtol`` on average."""
    if not 0 < c1 < c2 < 1:
        raise ValueError("minimize: 'c1' and 'c2' do not satisfy '0 < c1 < c2 < 1'.")
    space, size = objective.space, objective.spec.size
    maxiter = 200 * size if maxiter is None else maxiter
    iterates = space.unpack(x) if return_all else []

    def attempt(origin: Vector, direction: Vector, step: float) -> Trial:
        return measure(
            space, *objective.value_and_gradient(origin + step * direction), step, direction
        )

    here = measure(space, *objective.value_and_gradient(x))
    nit, fall, outcome = 0, 0.0, None
    while outcome is None:
        if nit >= maxiter:
            outcome = _ITERATIONS
            break
        direction = _newton_step(space, hessian.at(x, here.gradient), here.gradient, 20 * size)
        if direction is None:
            outcome = _INDEFINITE
            break
        sums = space.dot(here.gradient, direction), space.sum(abs(direction))
        slope, length = space.reduce(sums).tolist()
        if math.isnan(slope + here.value):
            outcome = _NAN
            break
        found = start = here._replace(step=0.0, slope=slope)
        if slope < 0:
            # The first trial expects a parabola, and about the same fall as the last iteration's.
            first = min(1.0, -2.02 * fall / slope) if fall > 0 else 1.0
            line = partial(attempt, x, direction)
            found = strong_wolfe(
                line, start, first, trials=_MOST_TRIALS, c1=c1, c2=c2, longest=_LONGEST_STEP
            )
        if not found.step and length > size * xtol:
            outcome = _PRECISION
            break
        x, here, fall, nit = x + found.step * direction, found, here.value - found.value, nit + 1
        iterates += space.unpack(x) if return_all else []
        if progress.should_stop(x, here.value):
            outcome = _HALTED
        elif found.step * length <= size * xtol:
            outcome = _SUCCESS
    more = {"allvecs": iterates} if return_all else {}
    return objective.result(outcome, x, here, nit, nhev=hessian.nhev, **more)


def _newton_step(
    space: Space, multiply: Callable[[Vector], Vector], gradient: Vector, most: int
) -> Vector | None:
    """Roughly solve ``H step = -gradient``, by two all-reduces for each product. None if that fails.

    It ends early at a direction along which the curvature is not positive.
    """

    def norms(v: Vector) -> list[float]:
        found: list[float] = space.reduce([space.dot(v, v), space.sum(abs(v))]).tolist()
        return found

    step, residual, direction = space.zeros(), -gradient, -gradient
    square, size = norms(residual)
    # The nearer the minimum, the more exact the solution, which makes convergence superlinear.
    goal = min(0.5, math.sqrt(size)) * size
    for turn in range(most):
        if not size > goal:
            return step
        image = multiply(direction)
        (curvature,) = space.reduce([space.dot(direction, image)]).tolist()
        if math.isnan(curvature):
            return step + math.nan
        if curvature <= 3 * _EPS:
            return step if turn or curvature >= 0 else square / -curvature * direction
        step += square / curvature * direction
        residual -= square / curvature * image
        before, (square, size) = square, norms(residual)
        direction = residual + (square / before if before else 0.0) * direction
    return None
