"""Integrals of samples, and initial value problems. A state of over 32 elements stays sharded."""

import numpy as np

from tests.support.cases import case, floats, ints

SAMPLES, POINTS = floats(6, 5), floats(6, low=0.1).cumsum()
LARGE, SMALL = floats(37), floats(3)
DECAY = "lambda t, y: xp.roll(y, 1) - 2 * y"

CASES = [
    case("sp.integrate.trapezoid(a, b, axis=0), sp.integrate.trapezoid(a, dx=0.5)", SAMPLES.astype("f4"), POINTS),
    case("sp.integrate.cumulative_trapezoid(a, b, axis=0, initial=0), sp.integrate.cumulative_trapezoid(a)", SAMPLES, POINTS),
    case("sp.integrate.simpson(a, b, axis=0), sp.integrate.simpson(a, dx=0.5)", SAMPLES, POINTS),
    case("[sp.integrate.simpson(a[:n]) for n in (1, 2, 4)]", ints(4)),
    case("sp.integrate.cumulative_trapezoid(a, initial=1)", SAMPLES, raises=ValueError),
    case("sp.integrate.simpson(a, b)", SAMPLES, POINTS, raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 0.1), a, t_eval=b, first_step=0.1).y", LARGE, [0, 0.05, 0.1]),
    case("sp.integrate.solve_ivp(lambda t, y: [y[1], -y[0], 1], (0, 0.1), a, first_step=0.1).y", SMALL),
    case("sp.integrate.odeint(lambda y, t, k: k * y, a, b, (-1,), rtol=1e-3)", SMALL, [0, 1e-3]),
    case("sp.integrate.odeint(lambda t, y: np.arange(37.0), a, [0, 0, 1e-4], tfirst=True)", LARGE),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a)", SAMPLES, raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a)", [*LARGE, np.nan], raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a, 'Euler')", LARGE, raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a, t_eval=[0.5, 0.2])", LARGE, raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a, t_eval=[2])", LARGE, raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a, first_step=2)", LARGE, raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a, atol=a)", LARGE, raises=ValueError),
    case(f"sp.integrate.solve_ivp({DECAY}, (0, 1), a, args=1)", LARGE, raises=TypeError),
    case("sp.integrate.solve_ivp(lambda t, y: y[1:], (0, 1), a)", LARGE, raises=ValueError),
    case("sp.integrate.odeint(lambda y, t: y[1:], a, [0, 1])", LARGE, raises=RuntimeError),
    case("sp.integrate.odeint(lambda y, t: y, a, [0, 1, 0])", LARGE, raises=ValueError),
    case("sp.integrate.odeint(lambda y, t: y, a * 1j, [0, 1])", LARGE, raises=TypeError),
]  # fmt: skip
