"""Explicit Runge-Kutta steps on a tensor, with the tableaus and the step size control of SciPy's.

Every decision follows from a norm that all ranks share, so they all take the same steps. Step sizes
are Python floats, and so constants to autograd.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import scipy.integrate
from scipy.integrate import DOP853, RK23, RK45

from hpctensor.autograd.transforms import no_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.ops.elementwise.operators import maximum
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.scipy.parameters import host_value

METHODS = (RK23, RK45, DOP853)
EPS = float(np.finfo(float).eps)
#: A new step is this fraction of the longest that is expected to pass, within these ratios to the last.
_SAFETY, _LEAST_GROWTH, _MOST_GROWTH = 0.9, 0.2, 10.0
#: RK45 is stable until a step times an eigenvalue is about 3.3. Accuracy keeps it well below this.
_STIFF = 2.0

#: A weighted sum: the weights, and the tensors.
Terms = tuple[tuple[Any, ...], tuple[DTensor, ...]]


def _terms(weights: Any, stages: Sequence[DTensor]) -> Terms:
    used = np.flatnonzero(weights).tolist()
    return tuple(weights[used].tolist()), tuple(stages[i] for i in used)


def _step_size(h: float, y: DTensor) -> DTensor:
    """Return a step size as a tensor. For each new float, ht.jit would record its function again."""
    return as_tensor(h, y.mesh).copy()


def _sum(terms: Terms) -> Any:
    weights, tensors = terms
    total = weights[0] * tensors[0]
    for i in range(1, len(weights)):
        total = total + weights[i] * tensors[i]
    return total


@jit
def _advanced(y: DTensor, h: Any, terms: Terms, latest: DTensor) -> Any:
    """Return the next stage's state, and a copy of the latest derivative, which is read anyway."""
    return y + _sum(terms) * h, +latest


@jit
def _sums(h: Any, each: tuple[Terms, ...]) -> Any:
    return [_sum(terms) * h for terms in each]


@jit
def _shifted(y: DTensor, terms: Terms) -> Any:
    return y + _sum(terms)


def _scaled(terms: Terms, y: DTensor, new: DTensor, rtol: Any, atol: Any) -> Any:
    return abs(_sum(terms)) / (atol + maximum(abs(y), abs(new)) * rtol)


@jit
def _sum_of_squares(terms: Terms, y: DTensor, new: DTensor, rtol: Any, atol: Any) -> Any:
    return (_scaled(terms, y, new, rtol, atol) ** 2).sum()


@jit
def _largest(terms: Terms, y: DTensor, new: DTensor, rtol: Any, atol: Any) -> Any:
    return _scaled(terms, y, new, rtol, atol).max()


@cache
def _interpolation(method: Any) -> Any:
    """Return the stages' weights in each coefficient of a step's interpolant, as rows."""
    if method is not DOP853:
        return method.P.T
    # Three coefficients make a cubic with the values and slopes at both ends of the step.
    first, last = np.eye(method.D.shape[1])[[0, method.n_stages]]
    step = np.pad(method.B, (0, len(first) - method.n_stages))
    return np.vstack([step, first - step, 2 * step - first - last, method.D])


class Interpolant(scipy.integrate.DenseOutput):  # type: ignore[misc]
    """The polynomial that gives the state within one step. Evaluating it doesn't communicate."""

    def __init__(
        self, t_old: float, t: float, y: DTensor, coefficients: Sequence[DTensor], method: Any
    ) -> None:
        super().__init__(t_old, t)
        self._y, self._coefficients, self._method = y, tuple(coefficients), method

    def _call_impl(self, t: Any) -> Any:
        if not self._coefficients:
            return broadcast_to(self._y, (*t.shape, self._y.size)).copy().T
        x = (t - self.t_old) / (self.t - self.t_old)
        factors = [x, 1 - x] * 4 if self._method is DOP853 else [x] * 4
        basis = np.cumprod(factors[: len(self._coefficients)], axis=0)
        weights = basis[..., None] if t.ndim else basis.tolist()
        return _shifted(self._y, (tuple(weights), self._coefficients)).T


class Solution(scipy.integrate.OdeSolution):  # type: ignore[misc]
    """SciPy's solution as a function of time. A tensor of times is gathered."""

    def __call__(self, t: Any) -> Any:
        """Return the state at a time, or a column for each of several."""
        return super().__call__(times_of("the solution", t))


def times_of(name: str, t: Any) -> Any:
    """Return times, which may be in a tensor, as a NumPy array on every rank."""
    return np.asarray(host_value(name, "times", t))


def as_derivative(value: Any, y: DTensor) -> DTensor:
    """Return what the user's function gave as a tensor on the state's mesh."""
    # An array is copied at once, since ht.jit wouldn't see the function write to it again.
    return as_tensor(value.copy() if isinstance(value, np.ndarray) else value, y.mesh)


class RungeKutta:
    """Takes adaptive steps from ``t`` towards ``end``, which the caller may move on.

    With ``every_component``, each error must be within its tolerance, as in LSODA. Otherwise their
    root mean square must, as in SciPy's class ``method``.
    """

    def __init__(
        self,
        method: Any,
        fun: Callable[[float, DTensor], Any],
        t: float,
        y: DTensor,
        end: float,
        *,
        rtol: Any = 1e-3,
        atol: Any = 1e-6,
        first_step: Any = None,
        max_step: Any = math.inf,
        min_step: float = 0.0,
        every_component: bool = False,
    ) -> None:
        if max_step <= 0:
            raise ValueError("`max_step` must be positive.")
        if first_step is not None and not 0 < first_step <= abs(end - t):
            raise ValueError("`first_step` must be positive, and not exceed the bounds.")
        self.t, self.end, self.direction, self.nfev = t, end, -1.0 if end < t else 1.0, 0
        self._method, self._fun, self._every_component = method, fun, every_component
        self._max_step, self._min_step = float(max_step), min_step
        self._exponent = -1 / (method.error_estimator_order + 1)
        self._spec = y.spec.replace(partial=())
        self.y = self._aligned(y).copy()
        slope = self._evaluate(t, self.y)
        if (
            self._spec.is_replicated and slope.shape == y.shape
        ):  # The function says how to shard it.
            self._spec = slope.spec.replace(dtype=y.dtype, partial=())
            self.y = self._aligned(self.y)
        self._slope = +self._aligned(slope)
        self._rtol, self._atol = self._tolerance("rtol", rtol), self._tolerance("atol", atol)
        if np.any(self._atol < 0):
            raise ValueError("`atol` must be positive.")
        if np.any(self._rtol < 100 * EPS):
            message = f"At least one element of `rtol` is too small. It is raised to {100 * EPS}."
            warnings.warn(message, stacklevel=user_frame()[1])
            self._rtol = maximum(self._rtol, 100 * EPS)
        #: Where the last step began, and its stages' derivatives.
        self.t_old, self._y_old, self._stages = t, self.y, list[DTensor]()
        self._interpolant: Interpolant | None = None
        self._length = self._first_length() if first_step is None else float(first_step)

    def _tolerance(self, name: str, value: Any) -> Any:
        if not np.ndim(value):
            return float(value)
        tensor = as_tensor(value, self.y.mesh).detach()
        if tensor.shape not in (self.y.shape, *[(1,)] * (name == "rtol")):
            raise ValueError(
                f"`{name}` has shape {tensor.shape}, but the state has {self.y.shape}."
            )
        return self._aligned(tensor).real

    def _evaluate(self, t: float, y: DTensor) -> DTensor:
        self.nfev += 1
        return as_derivative(self._fun(t, y), y)

    def _aligned(self, x: DTensor) -> DTensor:
        """Return a tensor in the state's spec, without a copy if it has that."""
        spec = self._spec
        if x.spec is spec:
            return x
        if x.shape not in (spec.shape, (), (1,)):
            raise ValueError(
                f"the derivative has shape {x.shape}, but the state has shape {spec.shape}"
            )
        x = broadcast_to(x.astype(spec.dtype, copy=False), spec.shape)
        return x.reshard(spec)

    def derivative(self, t: float, y: DTensor) -> DTensor:
        """Call the user's function. Its next call may overwrite the result."""
        return self._aligned(self._evaluate(t, y))

    def _norm(self, terms: Terms, new: DTensor) -> Any:
        """Return the size of a sum, in units of the tolerance. It takes one all-reduce."""
        with no_grad():
            if self._every_component:
                return np.float64(float(_largest(terms, self.y, new, self._rtol, self._atol)))
            return np.sqrt(
                float(_sum_of_squares(terms, self.y, new, self._rtol, self._atol)) / new.size
            )

    def _first_length(self) -> float:
        """Estimate a step from the sizes of the state and of its first two derivatives.

        This is the rule in Hairer, Norsett and Wanner, Solving Ordinary Differential Equations I.
        """
        y, slope, span = self.y, self._slope, abs(self.end - self.t)
        if not y.size or not span:
            return span
        size, speed = (self._norm(((1.0,), (x,)), y) for x in (y, slope))
        trial = min(
            1e-6 if size < 1e-5 or speed < 1e-5 else 0.01 * float(size) / float(speed), span
        )
        if not trial > 0:
            return trial
        h = trial * self.direction
        later = self.derivative(self.t + h, _shifted(y, ((h,), (slope,))))
        fastest = float(max(speed, self._norm(((1.0, -1.0), (later, slope)), y) / trial))
        guess = max(1e-6, trial * 1e-3) if fastest <= 1e-15 else (0.01 / fastest) ** -self._exponent
        return float(min(100 * trial, guess, span, self._max_step))

    def _extend(
        self, stages: list[DTensor], rows: Any, nodes: Any, t: float, y: DTensor, h: float
    ) -> DTensor:
        """Append a stage for each row of a tableau, and return the last one's state."""
        length = _step_size(h, y)
        for row, node in zip(rows, nodes, strict=True):
            state, stages[-1] = _advanced(y, length, _terms(row, stages), stages[-1])
            stages.append(self.derivative(t + float(node) * h, state))
        stages[-1] = +stages[-1]
        return state  # type: ignore[no-any-return]

    def _error(self, stages: list[DTensor], new: DTensor, h: float) -> float:
        if self._method is not DOP853:
            return abs(h) * float(self._norm(_terms(self._method.E, stages), new))
        fifth, third = (float(self._norm(_terms(e, stages), new)) for e in (DOP853.E5, DOP853.E3))
        return fifth and abs(h) * fifth * (fifth / math.hypot(fifth, 0.1 * third))

    def step(self) -> bool:
        """Take one step, or return False if none is short enough for the tolerance."""
        t, y, method = self.t, self.y, self._method
        self._stages, self._interpolant, self._y_old = [], None, y
        if t == self.end or not y.size:
            self.t_old, self.t = t, self.end
            return True
        shortest = max(10 * abs(math.nextafter(t, self.direction * math.inf) - t), self._min_step)
        length = self._max_step if self._length > self._max_step else max(self._length, shortest)
        rows, nodes, most = [*method.A[1:], method.B], [*method.C[1:], 1], _MOST_GROWTH
        while length >= shortest:  # NaN ends it too.
            reached = t + length * self.direction
            reached = min(reached, self.end) if self.direction > 0 else max(reached, self.end)
            h, stages = reached - t, [self._slope]
            new = self._extend(stages, rows, nodes, t, y, h)
            error = self._error(stages, new, h)
            growth = _SAFETY * error**self._exponent if error else math.inf
            if error < 1:
                self.t_old, self.t, self.y, self._slope = t, reached, new, stages[-1]
                self._stages, self._length = stages, abs(h) * min(most, growth)
                return True
            length, most = abs(h) * max(_LEAST_GROWTH, growth), 1.0
        return False

    def is_stiff(self) -> bool:
        """Tell whether stability, and not accuracy, kept RK45's last step short. Two all-reduces.

        Its last two stages are at the same time, so their differences estimate the step's length times
        the Jacobian's largest eigenvalue. See Hairer and Wanner, Solving Ordinary Differential
        Equations II, section IV.2.
        """
        stages, weights = self._stages, RK45.B - np.append(RK45.A[-1], 0)
        slopes = self._norm(((1.0, -1.0), (stages[-1], stages[-2])), self.y)
        return bool(slopes > _STIFF * self._norm(_terms(weights, stages), self.y))

    def interpolant(self) -> Interpolant:
        """Return the state within the last step, as a function of time."""
        if self._interpolant is None:
            method, stages, h = self._method, self._stages, self.t - self.t_old
            if stages and method is DOP853:
                self._extend(stages, method.A_EXTRA, method.C_EXTRA, self.t_old, self._y_old, h)
            rows = tuple(_terms(row, stages) for row in _interpolation(method)) if stages else ()
            coefficients = _sums(_step_size(h, self.y), rows)
            self._interpolant = Interpolant(self.t_old, self.t, self._y_old, coefficients, method)
        return self._interpolant
