"""The user's function as the methods see it: values, gradients and callbacks, on packed vectors."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from hpctensor.autograd import backward as engine
from hpctensor.autograd.graph import Edge, edge_of, serials, taped
from hpctensor.autograd.transforms import enable_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.quasinewton.line_search import Trial
from hpctensor.quasinewton.space import Space, Vector
from hpctensor.scipy.optimize.bounds import Box
from hpctensor.scipy.sparse.linalg.operator import shaped
from hpctensor.scipy.sparse.linalg.pullback import history_of
from hpctensor_kernels.dtypes import dtype_kind, is_float

#: For each scheme of finite differences: its step is the machine epsilon to this power.
SCHEMES = {"2-point": 1 / 2, "3-point": 1 / 3}


class Objective:
    """Calls the user's functions, each time with a new tensor in the unknowns' layout.

    ``jac`` is None for autograd, True, a callable or one of ``SCHEMES``. The functions get tensors of
    ``dtype``, which may be narrower than the space's.
    """

    def __init__(
        self, spec: DTensorSpec, dtype: Any, fun: Callable[..., Any], args: Any, jac: Any
    ) -> None:
        self.space, self.spec, self.dtype = Space("minimize", [spec]), spec, dtype
        self.fun, self.args, self.jac = fun, args, jac
        self.box: Box | None = None
        #: For finite differences: the step, as a multiple of ``max(1, |x|)``.
        self.relative_step: Any = None
        self.nfev = self.njev = 0
        #: The machine epsilon of the function's argument or of its value, whichever is coarser.
        self.eps = float(np.finfo(dtype).eps)
        #: What the functions were seen to capture that requires a gradient, or has a tangent.
        self.sources: list[Edge] = []
        self._began = next(serials)

    def tensor(self, x: Vector) -> DTensor:
        """Return a vector as an argument for the user's functions."""
        return self.space.unpack(x)[0].astype(self.dtype, copy=False)

    def vector(self, value: Any, name: str) -> Vector:
        """Return what the user's function ``name`` gave for each unknown."""
        if value is None:
            raise TypeError(f"minimize: {name} returned None")
        tensor = as_tensor(value, self.spec.mesh)
        if dtype_kind(tensor.dtype) not in "biuf":
            raise TypeError(f"minimize: {name} must give real numbers, not {tensor.dtype}")
        is_flat = tensor.size == self.spec.size == max(tensor.shape, default=1)
        if tensor.shape != self.spec.shape and not is_flat:
            raise ValueError(
                f"minimize: {name} gave shape {tensor.shape}, but x0 has shape {self.spec.shape}"
            )
        self._note_sources(edge_of(tensor))
        return self.space.pack([shaped(tensor.detach(), self.spec.shape)])

    def result(
        self, outcome: tuple[int, str], x: Vector, here: Trial, nit: int, **more: Any
    ) -> Any:
        """Return SciPy's result for a method's last point, with its status and message."""
        return OptimizeResult(
            message=outcome[1],
            success=not outcome[0],
            status=outcome[0],
            fun=np.float64(here.value),
            x=self.space.unpack(x)[0],
            nit=nit,
            jac=self.space.unpack(here.gradient)[0],
            nfev=self.nfev,
            njev=self.njev,
            **more,
        )

    def _note_sources(self, edge: Edge | None) -> None:
        if edge is None or self.sources:
            return
        if edge.tangents:
            self.sources = [edge]
        else:
            found = engine.other_sources(edge, [], self._began)
            self.sources = [source for source in found if source.node.serial < self._began]

    def _number(self, result: Any) -> float:
        if isinstance(result, tuple) and len(result) == 2:
            raise ValueError(
                "minimize: fun returned a pair: if that holds a gradient, pass jac=True"
            )
        value = as_tensor(np.nan if result is None else result, self.spec.mesh)
        if result is None or value.size != 1 or dtype_kind(value.dtype) not in "biuf":
            what = "None" if result is None else f"shape {value.shape} and dtype {value.dtype}"
            raise ValueError(
                f"minimize: The user-provided objective function must return a scalar value that is "
                f"real, not {what}"
            )
        if is_float(value.dtype):
            self.eps = max(self.eps, float(np.finfo(value.dtype).eps))
        self._note_sources(edge_of(value))
        return float(value.item())

    def value(self, x: Vector) -> float:
        """Return the function's value."""
        self.nfev += 1
        result = self.fun(self.tensor(x), *self.args)
        return self._number(result[0] if self.jac is True else result)

    def gradient(self, x: Vector) -> Vector:
        """Return the gradient, without a call of the function if ``jac`` is one of its own."""
        if not callable(self.jac):
            return self.value_and_gradient(x)[1]
        self.njev += 1
        return self.vector(self.jac(self.tensor(x), *self.args), "jac")

    def value_and_gradient(self, x: Vector) -> tuple[float, Vector]:
        """Return both."""
        if callable(self.jac):
            return self.value(x), self.gradient(x)
        self.njev += 1
        if isinstance(self.jac, str):
            return (value := self.value(x)), self._differences(x, value)
        self.nfev += 1
        if self.jac is None:
            return self._by_autograd(x)
        result = self.fun(self.tensor(x), *self.args)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("minimize: with jac=True, fun must return its value and its gradient")
        return self._number(result[0]), self.vector(result[1], "fun's gradient")

    def _by_autograd(self, x: Vector) -> tuple[float, Vector]:
        # Unlike ht.value_and_grad, this tells a gradient of zero from a result that x never reached.
        leaf = self.tensor(x).requires_grad_()
        with enable_grad():
            result = self.fun(leaf.copy(), *self.args)  # SciPy lets it write to its argument.
            value, gradient = self._number(result), None
            result = as_tensor(result, self.spec.mesh)
        start, end = taped(edge_of(leaf)), taped(history_of(result))
        if start is not None and end is not None:
            seeds = [engine.seed(result, end, None)]
            (gradient,) = engine.gradients(seeds, [start], False)
        if gradient is None and np.isfinite(value):
            raise ValueError(
                "minimize: without jac, the gradient comes from autograd, but fun's result has no "
                "history that leads to x. Return a tensor, and don't go through float(), .item(), "
                ".numpy(), .local or the math module. Or pass jac: a function, True, or '2-point' for "
                "finite differences, which call fun once for each unknown"
            )
        return value, self.space.zeros() + np.nan if gradient is None else self.space.pack(
            [gradient]
        )

    def _differences(self, x: Vector, value: float) -> Vector:
        """Move each unknown in turn, within the bounds."""
        relative = self.relative_step
        if relative is None:
            relative = self.eps ** SCHEMES[self.jac]
        step = abs(relative) * np.maximum(abs(x), 1)
        ahead, behind = x + step, x - step
        if self.box is not None:
            ahead, behind = self.box.project(ahead), self.box.project(behind)
        if self.jac == "2-point":
            ahead, behind = np.where(ahead - x >= (x - behind) / 2, ahead, behind), x
        ahead, behind = (end.astype(self.dtype).astype(x.dtype) for end in (ahead, behind))
        rises = np.zeros(self.spec.local_shape)
        for index in np.ndindex(self.spec.shape):
            mine = tuple(i - start for i, (start, _) in zip(index, self.spec.box, strict=True))
            is_here = all(0 <= i < n for i, n in zip(mine, rises.shape, strict=True))
            values = []
            for end in (ahead,) if self.jac == "2-point" else (ahead, behind):
                moved = x.copy()
                if is_here:
                    moved.reshape(rises.shape)[mine] = end.reshape(rises.shape)[mine]
                values.append(self.value(moved))
            if is_here:
                rises[mine] = values[0] - (*values, value)[1]
        runs = np.where(ahead == behind, np.inf, ahead - behind)
        return (self.space.backend.bring(rises.ravel()) / runs).astype(x.dtype)


class Progress:
    """Calls the user's callback in the form that it takes, and notes whether it asked to stop."""

    def __init__(self, callback: Callable[..., Any] | None, space: Space) -> None:
        self._callback, self._space, self.stopped = callback, space, False
        try:
            names = set(inspect.signature(callback).parameters) if callback else set()
        except ValueError:  # Some built-in functions have no signature.
            names = set()
        self._takes_result = names == {"intermediate_result"}

    def should_stop(self, x: Vector, value: float) -> bool:
        """Report an iterate. The ranks that share the unknowns stop together, by one all-reduce."""
        if self._callback is None:
            return False
        (tensor,), stops = self._space.unpack(x), False
        try:
            if self._takes_result:
                self._callback(intermediate_result=OptimizeResult(x=tensor, fun=value))
            else:
                self._callback(tensor)
        except StopIteration:
            stops = True
        self.stopped = bool(self._space.reduce([stops])[0])
        return self.stopped
