"""Initial value problems whose state stays sharded, and integrals of samples.

The integrals of functions, such as ``quad``, take scalars and are SciPy's own. So are the solver
classes, which ``solve_ivp`` takes as its ``method``.
"""

from scipy.integrate import (
    BDF,
    DOP853,
    LSODA,
    RK23,
    RK45,
    IntegrationWarning,
    ODEintWarning,
    OdeSolution,
    Radau,
    dblquad,
    fixed_quad,
    nquad,
    quad,
    quad_vec,
    tplquad,
)

from hpctensor.scipy.integrate.ivp import solve_ivp
from hpctensor.scipy.integrate.odepack import odeint
from hpctensor.scipy.integrate.quadrature import cumulative_trapezoid, simpson, trapezoid
from hpctensor.scipy.unsupported import missing

__all__ = [
    "BDF", "DOP853", "LSODA", "RK23", "RK45", "IntegrationWarning", "ODEintWarning", "OdeSolution",
    "Radau", "cumulative_trapezoid", "dblquad", "fixed_quad", "nquad", "odeint", "quad", "quad_vec",
    "simpson", "solve_ivp", "tplquad", "trapezoid",
]  # fmt: skip
__getattr__ = missing(__name__)
