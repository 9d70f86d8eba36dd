"""Products with the Hessian, from whichever source the user's arguments give."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hpctensor.autograd.functional import hvp
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.quasinewton.space import Vector
from hpctensor.scipy.optimize.objective import SCHEMES, Objective
from hpctensor.scipy.sparse.linalg.operator import LinearOperator, aslinearoperator, shaped
from hpctensor.scipy.unsupported import refuse


class Hessian:
    """Uses ``hess``, or else ``hessp``, or else autograd if the gradient does, or else differences.

    ``eps`` is the differences' multiple of a vector. By default it suits the sizes of that and of x.
    """

    def __init__(self, objective: Objective, hess: Any, hessp: Any, eps: Any) -> None:
        if hasattr(hess, "initialize") or (isinstance(hess, str) and hess not in SCHEMES):
            refuse("minimize", f"hess={hess!r}", "leave it out, or pass a function or hessp")
        if hessp is not None and not callable(hessp):
            raise TypeError(f"minimize: hessp must be a function, not {hessp!r}")
        if np.ndim(eps):
            refuse("minimize", "an array as Newton-CG's eps", "pass one number")
        self._objective, self._hess, self._hessp, self._eps = objective, hess, hessp, eps
        #: The calls of ``hess`` that gave a matrix, and the products that were not by a matrix.
        self.nhev = 0
        if hasattr(hess, "shape"):
            self._hess = self._operator(hess)

    def at(self, x: Vector, gradient: Vector) -> Callable[[Vector], Vector]:
        """Return the function that multiplies by the Hessian at a point."""
        objective, hess = self._objective, self._hess
        if hess is None and self._hessp is not None:
            return partial(self._by_hessp, x)
        if hess is None and objective.jac is None and self._eps is None:
            return partial(self._by_autograd, x)
        if hess is None or isinstance(hess, str):
            return partial(self._by_differences, x, gradient)
        if not isinstance(hess, LinearOperator):
            hess = hess(objective.tensor(x), *objective.args)
        is_matrix = not hasattr(hess, "matvec")
        self.nhev += is_matrix
        operator = self._operator(hess)

        def multiply(v: Vector) -> Vector:
            self.nhev += not is_matrix
            product = operator.matvec(shaped(objective.tensor(v), operator.input_shape))
            return objective.vector(product, "hess")

        return multiply

    def _operator(self, matrix: Any) -> LinearOperator:
        spec = self._objective.spec
        with spec.mesh:
            dense = not hasattr(matrix, "shape") or isinstance(matrix, np.generic)
            operator = aslinearoperator(as_tensor(matrix) if dense else matrix)
        if operator.shape != (spec.size, spec.size):
            raise ValueError(
                f"minimize: the Hessian has shape {operator.shape}, but there are {spec.size} unknowns"
            )
        return operator

    def _by_hessp(self, x: Vector, v: Vector) -> Vector:
        objective, self.nhev = self._objective, self.nhev + 1
        product = self._hessp(objective.tensor(x), objective.tensor(v), *objective.args)
        return objective.vector(product, "hessp")

    def _by_autograd(self, x: Vector, v: Vector) -> Vector:
        objective, self.nhev = self._objective, self.nhev + 1

        def function(x: DTensor) -> Any:
            return objective.fun(x.copy(), *objective.args)

        try:
            with no_grad():
                _, (product,) = hvp(function, (objective.tensor(x),), (objective.tensor(v),))
        except NotImplementedError as error:
            error.add_note("With hess='2-point', minimize takes differences of gradients instead.")
            raise
        return objective.vector(product, "the Hessian's product")

    def _by_differences(self, x: Vector, gradient: Vector, v: Vector) -> Vector:
        objective, space = self._objective, self._objective.space
        scheme = self._hess or "2-point"
        if (step := self._eps) is None:
            x_square, v_square = space.reduce([space.dot(x, x), space.dot(v, v)]).tolist()
            step = objective.eps ** SCHEMES[scheme]
            step *= (1 + math.sqrt(x_square)) / (math.sqrt(v_square) or 1.0)
        ahead = objective.gradient(x + step * v)
        if scheme == "2-point":
            return (ahead - gradient) / step
        return (ahead - objective.gradient(x - step * v)) / (2 * step)
