"""Minimisation over unknowns that stay sharded. The classes here are SciPy's own."""

from scipy.optimize import Bounds, OptimizeResult, OptimizeWarning

from hpctensor.scipy.optimize.minimization import minimize
from hpctensor.scipy.optimize.rosenbrock import rosen, rosen_der, rosen_hess, rosen_hess_prod
from hpctensor.scipy.unsupported import missing

__all__ = [
    "Bounds", "OptimizeResult", "OptimizeWarning", "minimize", "rosen", "rosen_der", "rosen_hess",
    "rosen_hess_prod",
]  # fmt: skip
__getattr__ = missing(__name__)
