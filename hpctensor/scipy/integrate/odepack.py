"""``odeint``: RK45 on a sharded state, and SciPy's LSODA on one that is small or turns out stiff."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.integrate

from hpctensor.autograd.tape import wanted
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import need_values, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import full_like
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.ops.shape.joining import concatenate
from hpctensor.scipy.integrate.host import Host, NeedsTensors, initial_state, suits_scipy
from hpctensor.scipy.integrate.runge_kutta import RungeKutta, as_derivative, times_of
from hpctensor.scipy.parameters import host_value

#: LSODA's defaults: both tolerances, and the most steps from one output to the next.
_TOLERANCE, _LSODA_STEPS = 1.49012e-8, 500
#: Where LSODA can't take over, short steps must make up for it: this many for each of its own.
_EXPLICIT_STEPS = 100
#: Stiffness is tested once in this many steps.
_TEST_EVERY = 25
#: LSODA's Jacobians cost about as much as this many of RK45's steps for each of their bands.
_STEPS_PER_BAND = 5
#: LSODA takes over if its Jacobian, which every rank holds, has no more elements than this.
_JACOBIAN_SIZE = 1 << 22
_SUCCESS = "Integration successful."


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple[Any, ...] = (),
    Dfun: Callable[..., Any] | None = None,
    col_deriv: int = 0,
    full_output: int = 0,
    ml: int | None = None,
    mu: int | None = None,
    rtol: Any = None,
    atol: Any = None,
    tcrit: Any = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: int = 0,
    tfirst: bool = False,
) -> Any:
    """Solve ``dy/dt = func(y, t)``, with a row for each time. It takes one all-reduce a step.

    A sharded state, or one with a gradient, takes steps of RK45. If those are too many, as in a stiff
    problem, SciPy's LSODA starts again on a gathered state, provided that its Jacobian is small. The
    arguments for Jacobians, orders and printing are for LSODA. A failure gives an ``ODEintWarning``,
    and from RK45, NaN for the times that it didn't reach.
    """
    need_values("odeint")
    y0, times = initial_state(y0), times_of("odeint", t).astype(float)
    y0 = y0 if y0.ndim else y0[None]
    if y0.ndim != 1 or times.ndim != 1:
        raise ValueError(
            f"odeint: y0 and t must be one-dimensional, but have shapes {y0.shape} and {times.shape}"
        )
    if not ((np.diff(times) >= 0).all() or (np.diff(times) <= 0).all()):
        raise ValueError("odeint: the values in t must be monotonically increasing or decreasing")
    if not np.can_cast(y0.dtype, float):
        raise TypeError(f"odeint: cannot cast y0 from {y0.dtype} to float64: use solve_ivp")
    if not isinstance(args, tuple):
        raise TypeError("odeint: extra arguments must be in a tuple")
    tcrit = None if tcrit is None else times_of("odeint", tcrit)

    def by_lsoda(may_gather: bool) -> Any:
        host = Host("odeint", y0, may_gather)
        slope, jacobian = (f and host.callback(f, int(bool(tfirst))) for f in (func, Dfun))
        made = scipy.integrate.odeint(
            slope, host.array(y0), times, args, jacobian, col_deriv, full_output, ml, mu,
            *host_value("odeint", "the tolerances", (rtol, atol)), tcrit, h0, hmax, hmin, ixpr,
            mxstep, mxhnil, mxordn, mxords, printmessg, tfirst,
        )  # fmt: skip
        host.finish()
        return (host.tensor(made[0], 1), made[1]) if full_output else host.tensor(made, 1)

    def derivative(t: float, y: DTensor) -> Any:
        slope = as_derivative(func(t, y, *args) if tfirst else func(y, t, *args), y)
        if slope.ndim > 1 or slope.size != y.size:
            raise RuntimeError(
                f"odeint: func returned the shape {slope.shape}, but y0 has the shape {y.shape}"
            )
        if slope.dtype.kind == "c":
            raise TypeError("odeint: func returned complex values: use solve_ivp")
        return slope

    if suits_scipy(y0) or not len(times):
        try:
            return by_lsoda(may_gather=not len(times))
        except NeedsTensors as reason:
            y0 = as_tensor(y0, reason.mesh)
    start, end = float(times[0]), float(times[-1])
    solver = RungeKutta(
        scipy.integrate.RK45, derivative, start, y0.astype(float, copy=False), end,
        rtol=_TOLERANCE if rtol is None else rtol, atol=_TOLERANCE if atol is None else atol,
        first_step=min(abs(h0), abs(end - start)) or None, max_step=hmax or math.inf, min_step=hmin,
        every_component=True,
    )  # fmt: skip
    run = _Run(solver, times, tcrit)
    bands = y0.size if ml is None and mu is None else 2 * (ml or 0) + (mu or 0) + 1
    limit, fits = mxstep or _LSODA_STEPS, y0.size * bands <= _JACOBIAN_SIZE
    if not run.advance(limit, _LSODA_STEPS + _STEPS_PER_BAND * bands if fits else math.inf):
        if fits and not wanted(solver.y):
            with suppress(NeedsTensors):
                return by_lsoda(may_gather=True)
        run.advance(limit * _EXPLICIT_STEPS)
    if run.message != _SUCCESS or printmessg:
        warnings.warn(run.message, scipy.integrate.ODEintWarning, stacklevel=user_frame()[1])
    return (run.states(), run.information()) if full_output else run.states()


class _Run:
    """The steps through a list of times, which can go on after reaching a limit on their number."""

    def __init__(self, solver: RungeKutta, times: Any, tcrit: Any) -> None:
        self._solver, self._times, self.message = solver, times, _SUCCESS
        self._ascending = times * solver.direction
        critical = np.ravel(() if tcrit is None else tcrit) * solver.direction
        inside = critical[(critical > self._ascending[0]) & (critical < self._ascending[-1])]
        #: The times that no step may cross, the next one last.
        self._stops = [solver.end, *(np.unique(inside)[::-1] * solver.direction).tolist()]
        self._rows: list[DTensor] = [solver.y[None]]
        #: For each time after the first that has been reached, the solver's state then.
        self._counts: list[tuple[float, float, int, int]] = []
        self._steps = self._steps_at_output = 0

    def advance(self, limit: int, stiff_limit: float = math.inf) -> bool:
        """Take at most ``limit`` steps from one time to the next, and tell whether all were reached.

        It also stops if the problem is stiff, and would take more than ``stiff_limit`` further steps.
        """
        solver = self._solver
        while (done := 1 + len(self._counts)) < len(self._times):
            if self._steps - self._steps_at_output >= limit:
                return self._fail(
                    f"Excess work done on this call ({limit} steps)",
                    "The problem may be stiff, and a large sharded state or one with a gradient has "
                    "only an explicit method: raise mxstep, or give ml and mu for a banded Jacobian",
                )
            if solver.t == self._stops[-1] and len(self._stops) > 1:
                self._stops.pop()
            solver.end = self._stops[-1]
            if not solver.step():
                return self._fail(
                    "Repeated error test failures",
                    "The solution or its derivative may not be finite",
                )
            self._steps += 1
            reached = int(self._ascending.searchsorted(solver.t * solver.direction, "right"))
            if reached > done:
                self._rows.append(solver.interpolant()(self._times[done:reached]).T)
                counts = solver.t - solver.t_old, solver.t, self._steps, solver.nfev
                self._counts += [counts] * (reached - done)
                self._steps_at_output = self._steps
            if not self._steps % _TEST_EVERY:
                left = (self._times[-1] - solver.t) / (solver.t - solver.t_old)
                if left > stiff_limit and solver.is_stiff():
                    return False
        self.message = _SUCCESS
        return True

    def _fail(self, what: str, why: str) -> bool:
        self.message = f"{what} at t = {self._solver.t}, so later results are NaN. {why}."
        return False

    def states(self) -> Any:
        """Return a row for each time, with NaN for those that were not reached."""
        y, left = self._solver.y, len(self._times) - 1 - len(self._counts)
        rest = [broadcast_to(full_like(y, math.nan), (left, y.size))] if left else []
        return concatenate([*self._rows, *rest])

    def information(self) -> dict[str, Any]:
        """Return those entries of SciPy's ``infodict`` that mean something for an explicit method."""
        table = np.zeros((len(self._times) - 1, 4))
        table[: len(self._counts)] = np.reshape(self._counts, (-1, 4))
        hu, tcur, (nst, nfe) = table[:, 0], table[:, 1], table[:, 2:].T.astype(np.intc)
        return {
            "hu": hu, "tcur": tcur, "nst": nst, "nfe": nfe, "nje": 0 * nst,
            "nqu": np.sign(nst) * scipy.integrate.RK45.order, "mused": np.sign(nst),
            "message": self.message,
        }  # fmt: skip
