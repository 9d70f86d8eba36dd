"""``solve_ivp``: the choice between our solver and SciPy's, and the loop over our solver's steps."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate
from scipy.optimize import OptimizeResult

from hpctensor.core.operands import as_tensor
from hpctensor.core.state import need_values, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.operators import isfinite
from hpctensor.ops.shape.joining import concatenate, stack
from hpctensor.scipy.integrate.events import Event
from hpctensor.scipy.integrate.host import Host, NeedsTensors, initial_state, suits_scipy
from hpctensor.scipy.integrate.runge_kutta import (
    METHODS,
    RungeKutta,
    Solution,
    as_derivative,
    times_of,
)
from hpctensor.scipy.parameters import host_value
from hpctensor.scipy.unsupported import refuse

_OPTIONS = ("rtol", "atol", "first_step", "max_step")
_MESSAGES = {
    -1: scipy.integrate.OdeSolver.TOO_SMALL_STEP,
    0: "The solver successfully reached the end of the integration interval.",
    1: "A termination event occurred.",
}


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> Any:
    """Solve ``dy/dt = fun(t, y)``. RK23 and RK45 take one all-reduce a step, and DOP853 two.

    ``fun`` gets the state in the layout of ``y0``, which the rows of the result's ``y`` have too.
    Times are NumPy arrays. Gradients flow through these three methods. The others are SciPy's, on a
    copy of the state that every rank gathers, as they all are for up to 32 elements.
    """
    need_values("solve_ivp")
    explicit = next((known for known in METHODS if method in (known, known.__name__)), None)
    t0, end = map(float, times_of("solve_ivp", t_span))
    t_eval = None if t_eval is None else times_of("solve_ivp", t_eval)
    y0, events = initial_state(y0), [events] if callable(events) else events
    if y0.ndim != 1:
        raise ValueError(f"solve_ivp: `y0` must be 1-dimensional, but has shape {y0.shape}")
    if args is not None and not np.iterable(args):
        raise TypeError(f"solve_ivp: `args` cannot be unpacked: pass a tuple, such as ({args},)")
    args = () if args is None else tuple(args)
    if explicit is None or suits_scipy(y0):
        host = Host("solve_ivp", y0, may_gather=explicit is None)
        try:
            return _by_scipy(
                host, fun, (t0, end), y0, events, options,
                method=method, t_eval=t_eval, dense_output=dense_output, vectorized=vectorized, args=args,
            )  # fmt: skip
        except NeedsTensors as reason:
            y0 = as_tensor(y0, reason.mesh)
    if explicit is None:
        refuse(
            "solve_ivp", f"a gradient through {method}", "use RK23, RK45 or DOP853, or ht.no_grad"
        )

    if unused := ", ".join(f"`{name}`" for name in options if name not in _OPTIONS):
        message = f"The following arguments have no effect for a chosen solver: {unused}."
        warnings.warn(message, stacklevel=user_frame()[1])
    if t_eval is not None:
        _check_times(t_eval, t0, end)
    y0 = y0.astype(complex if y0.dtype.kind == "c" else float, copy=False)
    if not isfinite(y0).all():
        raise ValueError("solve_ivp: all components of the initial state `y0` must be finite")

    def derivative(t: float, y: DTensor) -> Any:
        if vectorized:
            return as_derivative(fun(t, y[:, None], *args), y).ravel()
        return fun(t, y, *args)

    used = {name: options[name] for name in _OPTIONS if name in options}
    solver = RungeKutta(explicit, derivative, t0, y0, end, **used)
    watched = None if events is None else [Event(event, args, solver) for event in events]
    return _integrate(solver, t_eval, dense_output, watched)


def _by_scipy(
    host: Host, fun: Any, t_span: Any, y0: Any, events: Any, options: Any, **arguments: Any
) -> Any:
    def converted(name: str, value: Any) -> Any:
        if name == "jac" and callable(value):
            return host.callback(value)
        if name in ("jac", "jac_sparsity"):
            return host.array(value)
        return host_value("solve_ivp", name, value)

    result = scipy.integrate.solve_ivp(
        host.callback(fun),
        t_span,
        host.array(y0),
        events=None if events is None else [host.callback(event) for event in events],
        **arguments,
        **{name: converted(name, value) for name, value in options.items()},
    )
    host.finish()
    result.t = np.asarray(result.t)  # Both are lists if no time of t_eval was reached.
    result.y = host.tensor(np.reshape(result.y, (y0.size, len(result.t))))
    if events is not None:
        result.y_events = [host.tensor(states, 1) for states in result.y_events]
    if (sol := result.sol) is not None:
        pieces = [lambda t, piece=piece: host.tensor(piece(t)) for piece in sol.interpolants]
        result.sol = Solution(sol.ts, pieces)
        result.sol.side = sol.side
    return result


def _check_times(t_eval: Any, t0: float, end: float) -> None:
    if t_eval.ndim != 1:
        raise ValueError("solve_ivp: `t_eval` must be 1-dimensional")
    if np.any((t_eval < min(t0, end)) | (t_eval > max(t0, end))):
        raise ValueError("solve_ivp: values in `t_eval` are not within `t_span`")
    if t0 != end and np.any(np.diff(t_eval.astype(float)) * np.sign(end - t0) <= 0):
        raise ValueError("solve_ivp: values in `t_eval` are not properly sorted")


def _first_terminal(events: list[Event], direction: float) -> Event | None:
    """Note the last step's events in the order of time, up to one that ends the integration."""
    found = [(t, event) for event in events if (t := event.crossing()) is not None]
    found.sort(key=lambda pair: pair[0] * direction)
    return next((event for t, event in found if event.occur(t)), None)


def _integrate(
    solver: RungeKutta, t_eval: Any, dense_output: bool, events: list[Event] | None
) -> Any:
    direction, status, done = solver.direction, None, 0
    ascending = None if t_eval is None else t_eval * direction
    # The results are kept as rows, so that each state stays contiguous.
    times, pieces, rows = [solver.t], [], [solver.y[None][: int(t_eval is None)]]
    while status is None:
        if not solver.step():
            status = -1
            break
        t, y = solver.t, solver.y
        status = 0 if t == solver.end else None
        if dense_output:
            pieces.append(solver.interpolant())
        if (terminal := _first_terminal(events or [], direction)) is not None:
            status, t, y = 1, terminal.times[-1], terminal.states[-1]
        if dense_output and len(times) > 1 and t == times[-1]:  # An event at the step's very start.
            pieces.pop()
            continue
        times.append(t)
        if ascending is None:
            rows.append(y[None])
        elif (reached := int(ascending.searchsorted(t * direction, "right"))) > done:
            rows.append(solver.interpolant()(t_eval[done:reached]).T)
            done = reached
    states = [stack(e.states) if e.states else solver.y[:0].copy() for e in events or ()]
    return OptimizeResult(
        message=_MESSAGES[status],
        success=status >= 0,
        status=status,
        t=np.array(times) if t_eval is None else t_eval[:done].copy(),
        y=concatenate(rows).T,
        sol=Solution(times, pieces) if dense_output else None,
        t_events=None if events is None else [np.array(event.times) for event in events],
        y_events=None if events is None else states,
        nfev=solver.nfev,
        njev=0,
        nlu=0,
    )
