"""``minimize``: SciPy's arguments and options, checked and handed to a method."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy.optimize import OptimizeResult, OptimizeWarning

from hpctensor.autograd.graph import edge_of
from hpctensor.autograd.tape import attach
from hpctensor.core.dispatch import settle
from hpctensor.core.distribute import print0
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE, need_values, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.quasinewton.space import Vector
from hpctensor.scipy.optimize.bounds import box_for, sides_of, spread
from hpctensor.scipy.optimize.hessian import Hessian
from hpctensor.scipy.optimize.lbfgsb import lbfgsb
from hpctensor.scipy.optimize.newton_cg import newton_cg
from hpctensor.scipy.optimize.objective import SCHEMES, Objective, Progress
from hpctensor.scipy.parameters import mesh_for
from hpctensor.scipy.sparse.linalg.operator import shaped
from hpctensor.scipy.unsupported import refuse
from hpctensor_kernels.dtypes import dtype_kind, is_float

_OTHER_METHODS = (
    "nelder-mead", "powell", "cg", "bfgs", "tnc", "cobyla", "cobyqa", "slsqp", "trust-constr",
    "dogleg", "trust-ncg", "trust-exact", "trust-krylov",
)  # fmt: skip
_COUNTS = {
    "nit": "Iterations",
    "nfev": "Function evaluations",
    "njev": "Gradient evaluations",
    "nhev": "Hessian evaluations",
}


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str | None = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Callable[..., Any] | None = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Minimise a scalar function, as SciPy does. Only small all-reduces communicate.

    The functions get tensors with the shape and layout of ``x0``, as the result's ``x`` and ``jac``
    have. Without bounds, an iteration of L-BFGS-B takes two all-reduces, and one for each evaluation.

    Parameters
    ----------
    fun : callable
    x0 : array_like
        Real, and of any shape. What is not a tensor is replicated.
    args : tuple, optional
    method : {"L-BFGS-B", "Newton-CG"}, optional
        The default is L-BFGS-B. Without bounds it then stands in for BFGS, and so goes on until the
        gradient is small.
    jac : callable, True, "2-point" or "3-point", optional
        By default the gradient comes from autograd, so ``fun`` must return a tensor.
    hess, hessp : optional
        For Newton-CG. ``hess`` is, or returns, a dense or sparse matrix or a LinearOperator. With
        neither, products come from ``ht.hvp``, or if ``jac`` is given, from its differences.
    bounds : Bounds, or sequence of (min, max), optional
        For L-BFGS-B. Those of a ``Bounds`` may be numbers, arrays or tensors.
    constraints : tuple, optional
        None are supported.
    tol, callback, options : optional
        As in SciPy.

    Returns
    -------
    OptimizeResult
    """
    need_values("minimize")
    is_newton = _is_newton(method)
    options, args = dict(options or {}), args if isinstance(args, tuple) else (args,)
    if constraints:
        refuse("minimize", "`constraints`", "use bounds, or add a penalty to the function")
    if options.pop("workers", None) not in (None, 1):
        refuse("minimize", "the option `workers`", "leave it out: all ranks share each evaluation")
    if is_newton and bounds is not None:
        raise ValueError("minimize: Method Newton-CG cannot handle bounds: use L-BFGS-B")
    for name, given in ("hess", hess), ("hessp", hessp):
        if given is not None and not is_newton:
            _warn(f"Method L-BFGS-B does not use Hessian information ({name}).", RuntimeWarning)
    replaces_bfgs = method is None and bounds is None
    if replaces_bfgs:
        options.setdefault("ftol", 0.0)
    for name in () if tol is None else ("xtol",) if is_newton else ("ftol", "gtol"):
        options.setdefault(name, tol)

    sides = () if bounds is None else sides_of(bounds)
    x0 = as_tensor(x0, mesh_for(x0, *args, *sides))
    edges, x0 = list(map(edge_of, (x0, *sides))), _start(x0)
    # As in SciPy, L-BFGS-B works in double precision, and with bounds so does the function.
    dtype = np.dtype(float) if sides or not is_float(x0.dtype) else x0.dtype
    spec = x0.spec.replace(dtype=np.result_type(dtype, np.float32) if is_newton else float)
    objective = Objective(spec, dtype, fun, args, _gradient_source(jac, is_newton))
    x, progress = objective.space.pack([x0]), Progress(callback, objective.space)
    if sides and (box := box_for(objective.space, *sides)):
        objective.box, x = box, box.project(x)

    verbose = (is_newton or replaces_bfgs) and options.pop("disp", False)
    if is_newton:
        hessian = Hessian(objective, hess, hessp, options.pop("eps", None))
        result = newton_cg(objective, x, progress, hessian, **_known(newton_cg, options))
    else:
        result = _by_lbfgsb(objective, x, progress, options)
    if verbose:
        counts = [f"{text}: {result[key]}" for key, text in _COUNTS.items() if key in result]
        print0(
            result.message, f"Current function value: {result.fun:f}", *counts, sep="\n" + " " * 9
        )
    if progress.stopped:
        result.update(success=False, status=99, message="`callback` raised `StopIteration`.")
    if STATE.recording and any(edges := edges + objective.sources):
        attach("minimize", [result.x], edges, _no_gradient)
    return result


def _is_newton(method: Any) -> bool:
    name = "l-bfgs-b" if method is None else method.lower() if isinstance(method, str) else None
    if callable(method) or name in _OTHER_METHODS:
        refuse("minimize", f"the method {method!r}", "use 'L-BFGS-B' or 'Newton-CG'")
    if name not in ("l-bfgs-b", "newton-cg"):
        raise ValueError(f"minimize: Unknown solver {method}")
    return name == "newton-cg"


def _start(x0: DTensor) -> DTensor:
    if dtype_kind(x0.dtype) not in "biuf":
        raise TypeError(
            f"minimize: x0 must be real, not {x0.dtype}: pass its two parts side by side"
        )
    if not x0.size:
        raise ValueError(f"minimize: x0 has no elements: its shape is {x0.shape}")
    settle(x0)
    return shaped(x0.detach(), x0.shape or (1,))


def _gradient_source(jac: Any, is_newton: bool) -> Any:
    if callable(jac):
        return jac
    if jac is None or isinstance(jac, bool | np.bool_):
        return True if jac else None
    if not isinstance(jac, str) or jac not in (*SCHEMES, "cs"):
        raise ValueError(f"minimize: jac must be a function, True, None or a scheme, not {jac!r}")
    if jac == "cs" or is_newton:
        what = f"jac={jac!r}" + " with Newton-CG" * is_newton
        refuse("minimize", what, "leave it out, and the gradient comes from autograd")
    return jac


def _by_lbfgsb(objective: Objective, x: Vector, progress: Progress, options: dict[str, Any]) -> Any:
    if [options.pop(name) for name in ("disp", "iprint") if name in options]:
        _warn("L-BFGS-B prints nothing: `disp` and `iprint` are deprecated.", DeprecationWarning)
    if options.pop("eps", None) is not None and objective.jac in (None, *SCHEMES):
        message = "`eps` has no effect: autograd takes no step, and a scheme finite_diff_rel_step."
        _warn(message, OptimizeWarning)
    if (relative := options.pop("finite_diff_rel_step", None)) is not None:
        objective.relative_step = spread(objective.space, relative, "finite_diff_rel_step")
    options = _known(lbfgsb, options)
    if objective.box is None or not objective.box.is_point:
        return lbfgsb(objective, x, progress, **options)
    return OptimizeResult(
        message="All independent variables were fixed by bounds.",
        success=True,
        status=0,
        fun=np.float64(objective.value(x)),
        x=objective.tensor(x),
        nit=0,
        nfev=1,
        njev=0,
        nhev=0,
    )


def _known(method: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a method takes, and warn of the others, as SciPy does."""
    known = inspect.getfullargspec(method).kwonlyargs
    if unknown := ", ".join(str(name) for name in options if name not in known):
        _warn(f"Unknown solver options: {unknown}", OptimizeWarning)
    return {name: value for name, value in options.items() if name in known and value is not None}


def _warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=user_frame()[1])


def _no_gradient(*gradients: Any) -> NoReturn:
    raise NotImplementedError(
        "minimize's result has no gradient for x0, the bounds or what its function used: to "
        "take it as a constant, use result.x.detach()"
    )
