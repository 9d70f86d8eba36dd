"""Finding the times at which functions of the state cross zero."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import brentq

from hpctensor.autograd.custom_gradients import first_order_only
from hpctensor.autograd.tape import wanted
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.integrate.runge_kutta import EPS, Interpolant, RungeKutta


class Event:
    """One of the user's event functions, with the times and states at which it has occurred."""

    def __init__(self, function: Callable[..., Any], args: Any, solver: RungeKutta) -> None:
        terminal = getattr(function, "terminal", None) or 0
        if terminal < 0 or int(terminal) != terminal:
            raise ValueError(
                "The `terminal` attribute of each event must be a boolean or positive integer."
            )
        self._function, self._args, self._solver = function, args, solver
        self._limit, self._direction = terminal or math.inf, getattr(function, "direction", 0)
        self._last = self._value(solver.t, solver.y)
        self.times: list[float] = []
        self.states: list[DTensor] = []

    def _value(self, t: float, y: DTensor) -> float:
        with no_grad():
            return float(as_tensor(self._function(t, y, *self._args), y.mesh).item())

    def crossing(self) -> float | None:
        """Return the time at which it occurred in the solver's last step, if it did."""
        solver = self._solver
        before, self._last = self._last, self._value(solver.t, solver.y)
        rises = before <= 0 <= self._last and self._direction >= 0
        if not (rises or (before >= 0 >= self._last and self._direction <= 0)):
            return None
        state, bounds = solver.interpolant(), (solver.t_old, solver.t)
        return float(brentq(lambda t: self._value(t, state(t)), *bounds, (), 4 * EPS, 4 * EPS))

    def occur(self, t: float) -> bool:
        """Note an occurrence, and tell whether it ends the integration."""
        self.times.append(t)
        self.states.append(self._state(t, self._solver.interpolant()))
        return len(self.times) >= self._limit

    def _state(self, t: float, state: Interpolant) -> DTensor:
        """Return the state at a root. Its gradient includes that the root moves with the parameters."""
        y: DTensor = state(t)
        miss = self._function(t, y, *self._args)
        if not wanted(miss) or state.t == state.t_old:
            return y
        dt = np.cbrt(EPS) * (state.t - state.t_old)
        with no_grad():
            before, after = state(t - dt), state(t + dt)
            rise = self._value(t + dt, after) - self._value(t - dt, before)
            if not rise:  # The function stays at zero, so its roots don't move.
                return y
            motion = (after - before) / rise
        # Newton's step to the root, which is zero here but has a gradient.
        moved = as_tensor(y - (miss - miss.detach()) * motion)
        return first_order_only("solve_ivp: the state at an event", moved)
