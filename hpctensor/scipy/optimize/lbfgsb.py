"""The iteration of L-BFGS-B, with SciPy's tests of convergence, and its inverse Hessian."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.ops.contract.products import tensordot
from hpctensor.ops.shape.diagonals import eye
from hpctensor.quasinewton.history import History
from hpctensor.quasinewton.line_search import Trial, measure, strong_wolfe
from hpctensor.quasinewton.space import Small, Vector
from hpctensor.scipy.optimize.bounded_step import bounded_target
from hpctensor.scipy.optimize.objective import Objective, Progress
from hpctensor.scipy.sparse.linalg.operator import LinearOperator

_EPS = float(np.finfo(float).eps)
_LONGEST_STEP = 1e10
# SciPy's statuses and messages.
_FLAT = 0, "CONVERGENCE: NORM OF PROJECTED GRADIENT <= PGTOL"
_STALLED = 0, "CONVERGENCE: RELATIVE REDUCTION OF F <= FACTR*EPSMCH"
_ITERATIONS = 1, "STOP: TOTAL NO. OF ITERATIONS REACHED LIMIT"
_EVALUATIONS = 1, "STOP: TOTAL NO. OF F,G EVALUATIONS EXCEEDS LIMIT"
_HALTED = 2, "STOP: CALLBACK REQUESTED HALT"
_ABNORMAL = 2, "ABNORMAL: "


def lbfgsb(
    objective: Objective,
    x: Vector,
    progress: Progress,
    *,
    maxcor: int = 10,
    ftol: float = 1e7 * _EPS,
    gtol: float = 1e-5,
    maxfun: int = 15000,
    maxiter: int = 15000,
    maxls: int = 20,
) -> Any:
    """Minimise from a point that is within the objective's bounds."""
    for name, option in ("maxcor", maxcor), ("maxls", maxls):
        if not option >= 1:
            raise ValueError(f"minimize: {name} must be positive, not {option}")
    history = History(objective.space, int(maxcor))
    here, products, nit = _evaluate(objective, x), np.zeros(0), 0
    outcome = _FLAT if here.optimality <= gtol and math.isfinite(here.value) else None
    while outcome is None:
        spent = objective.njev + maxls
        start, found, moved = _search(objective, history, x, here, products, not nit, int(maxls))
        size = max(abs(start.value), abs(found.value), 1)
        fall = (start.value - found.value) / size
        if not found.step or (objective.njev >= spent and fall <= ftol):
            # The search failed, which is no fault if the fall that it expected is lost in rounding.
            if 0 < -start.slope <= max(ftol, 8 * objective.eps) * size < math.inf:
                outcome = _STALLED
            elif not len(history):
                outcome = _ABNORMAL
            else:
                history.clear()
            continue
        before, x, here, nit = x, moved, found, nit + 1
        if progress.should_stop(x, here.value):
            outcome = _HALTED
        elif nit >= maxiter:
            outcome = _ITERATIONS
        elif objective.nfev > maxfun:
            outcome = _EVALUATIONS
        elif here.optimality <= gtol:
            outcome = _FLAT
        elif fall <= ftol:
            outcome = _STALLED
        else:
            least = -_EPS * start.slope * here.step
            products = history.update(
                x - before, here.gradient - start.gradient, here.gradient, least
            )
        del before, start
    return objective.result(outcome, x, here, nit, hess_inv=LbfgsInvHessProduct(history))


def _evaluate(
    objective: Objective, x: Vector, step: float = 0.0, direction: Vector = None
) -> Trial:
    value, gradient = objective.value_and_gradient(x)
    projected = objective.box and objective.box.projected_gradient(x, gradient)
    return measure(objective.space, value, gradient, step, direction, projected)


def _search(
    objective: Objective,
    history: History,
    x: Vector,
    here: Trial,
    products: Small,
    is_first: bool,
    trials: int,
) -> tuple[Trial, Trial, Vector]:
    """Choose a direction and search along it. Return the trials at both ends, and the new point."""
    space, box = objective.space, objective.box
    failed = here._replace(step=0.0, slope=math.nan)
    if box is None:
        direction = history.direction(here.gradient, products[: len(history.gram)])
        target, nearest = None, -math.inf
    else:
        try:
            target = bounded_target(history, box, x, here.gradient)
        except np.linalg.LinAlgError:
            return failed, failed, x
        direction = target - x
        nearest = space.largest(-box.breakpoints(x, direction), -math.inf)
    sums = space.dot(here.gradient, direction), space.dot(direction, direction)
    slope, square, nearest = space.reduce(sums, [nearest]).tolist()
    if not -math.inf < slope < 0:
        return failed, failed, x

    def point(step: float) -> Vector:
        if box is None:
            return x + step * direction
        return target if step == 1 else box.project(x + step * direction)

    longest = 1.0 if is_first and box else min(max(-nearest, 1.0), _LONGEST_STEP)
    # Without a history, the direction's length means nothing, so the first move has length 1.
    is_unscaled = is_first and not (box and box.is_closed) and 0 < square < math.inf
    first = min(1 / math.sqrt(square), longest) if is_unscaled else 1.0
    start = here._replace(step=0.0, slope=slope)
    found = strong_wolfe(
        lambda step: _evaluate(objective, point(step), step, direction),
        start,
        first,
        trials=trials,
        c1=1e-3,
        longest=longest,
    )
    return start, found, point(found.step)


class LbfgsInvHessProduct(LinearOperator):
    """The inverse Hessian that a history gives, built on the identity as SciPy's is."""

    def __init__(self, history: History) -> None:
        (spec,) = history.space.specs
        super().__init__(float, (spec.shape, spec.shape))
        self.mesh, self.n_corrs = spec.mesh, len(history)
        self._weights = history.inverse_weights(np.eye(len(history.gram)), 1.0)
        self._history = history

    @cached_property
    def _rows(self) -> DTensor:
        """The history's matrix as a tensor, which is made only if the operator is used."""
        (rows,) = self._history.space.stack(self._history.rows(), len(self._weights))
        self._history.clear()
        return rows

    def _matmat(self, X: DTensor) -> Any:
        weights = self._weights @ tensordot(self._rows, X, len(self.input_shape))
        return X + tensordot(self._rows, weights, (0, 0))

    def _adjoint(self) -> LinearOperator:
        return self

    def todense(self) -> DTensor:
        """Return the operator as a matrix."""
        return self.matmat(eye(self.shape[0], mesh=self.mesh))
