"""What the iterative solvers share: their arguments, the layout of their vectors, and their gradient."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from hpctensor.autograd.transforms import no_grad
from hpctensor.core.dispatch import settle
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import unrecorded
from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.create.creation import zeros
from hpctensor.scipy.sparse.linalg.adjoint import with_adjoint
from hpctensor.scipy.sparse.linalg.operator import (
    LinearOperator,
    aslinearoperator,
    common_shape,
    mesh_for,
    shaped,
)
from hpctensor.scipy.sparse.linalg.pullback import Product, Pullback


@jit
def inner(x: DTensor, y: DTensor) -> Any:
    """Return the inner product, conjugating ``x``. Unlike ``vdot``, it sums in double precision."""
    return (x.conj() * y).sum()


def root(square: DTensor) -> float:
    """Return a norm, given the inner product of a vector with itself."""
    return math.sqrt(square.item().real)


def norm(x: DTensor) -> float:
    """Return the 2-norm of all the elements."""
    return root(inner(x, x))


def working_dtype(*dtypes: Any) -> "np.dtype[Any]":
    """Return the dtype that SciPy's solvers work in: integers and halves count as doubles."""
    found = [np.dtype(dtype) for dtype in dtypes if dtype is not None]
    usual = (d if d.char in "fdFD" else complex if d.kind == "c" else float for d in found)
    return np.result_type(*usual)


def layout_of(A: LinearOperator, start: DTensorSpec) -> DTensorSpec:
    """Return the layout that an operator gives its products, found by one product with zeros."""
    spec = start.replace(partial=())
    image = shaped(
        A.matvec(shaped(zeros(spec.shape, spec.dtype, placements=spec), A.input_shape)), spec.shape
    )
    # An operator may have been declared real, or not at all, and yet give complex values.
    dtype = np.result_type(spec.dtype, 1j) if image.dtype.kind == "c" else spec.dtype
    return image.spec.replace(dtype=dtype, partial=())


def placed(x: DTensor, spec: DTensorSpec) -> DTensor:
    """Return a new tensor with the values of ``x`` and exactly this spec."""
    return shaped(x, spec.shape).astype(spec.dtype, copy=False).reshard(spec)


def product_in(A: LinearOperator, spec: DTensorSpec) -> Product:
    """Return ``A.matvec`` for vectors of one spec. Its result is valid only until the next product."""

    def product(x: DTensor) -> DTensor:
        y = A.matvec(shaped(x, A.input_shape))
        if y.spec is spec:
            return y
        if y.dtype.kind == "c" != spec.dtype.kind:
            raise TypeError(f"{A!r} gave complex values in a real problem: make A or b complex")
        settle(y)
        y = shaped(y, spec.shape)
        return y if y.spec is spec else placed(y, spec)

    return product


@dataclass
class System:
    """``A @ x == b``, on vectors of one spec. ``x`` is the start, which a method updates in place."""

    A: Product
    #: The preconditioner, if there is one.
    M: Product | None
    #: It may be the caller's own tensor.
    b: DTensor
    x: DTensor
    starts_at_zero: bool
    rtol: float
    atol: float
    maxiter: int
    #: Set by a method that reports success for an ``x`` that is not a solution.
    is_unsolved: bool = False

    def __post_init__(self) -> None:
        self.b_norm = norm(self.b)
        #: The norm of the residual at which to stop.
        self.goal = max(self.atol, self.rtol * self.b_norm)
        self.eps = float(np.finfo(self.b.dtype).eps)

    def residual(self) -> DTensor:
        """Return the residual of the start, as a new tensor."""
        return (
            self.b.copy() if self.starts_at_zero else placed(self.b - self.A(self.x), self.b.spec)
        )

    def precondition(self, r: DTensor) -> DTensor:
        """Apply the preconditioner. The result may be ``r``, or a buffer that is used again."""
        return r if self.M is None else self.M(r)


#: Iterates on a system whose ``b`` is not zero, and returns SciPy's ``info``.
Method = Callable[[System], int]


@dataclass
class Solver:
    """An iterative method with its tolerances, and the methods that solve its adjoint system."""

    name: str
    method: Method
    #: For an adjoint system that is Hermitian (None if ``method`` has no use for that), or is not.
    hermitian: Method | None
    general: Method
    rtol: float
    atol: float
    maxiter: int | None
    #: The default of ``maxiter``, as a multiple of the number of unknowns.
    sweeps: int = 10

    def solve(self, A: Any, b: Any, x0: Any, M: Any) -> tuple[DTensor, int]:
        """Check SciPy's arguments, and return the solution with its history, and ``info``."""
        if self.atol is None or isinstance(self.atol, str) or self.atol < 0:
            raise ValueError(f"{self.name}: atol must be a number from 0, not {self.atol!r}")
        with mesh_for(b, A, x0, M) as mesh:
            A, M = self._operators(A, M)
        b = self._vector(A, as_tensor(b, mesh), "b")
        if isinstance(x0, str) and x0 != "Mb":
            raise ValueError(f"{self.name}: x0 must be a vector or 'Mb', not {x0!r}")
        if x0 is not None and not isinstance(x0, str):
            x0 = self._vector(A, as_tensor(x0, mesh), "x0")
        # Inside a jitted function too, the operator and the callback get vectors that have values.
        with unrecorded(self.name, mesh):
            with no_grad():
                system = self._system(A, M, b, x0)
                info = self.method(system) if system.b_norm else 0
            x, failed = system.x, bool(info) or system.is_unsolved
            loosest = max(system.rtol, 1e-5)
            rtol = min(system.goal / system.b_norm, loosest) if system.b_norm else system.rtol
            rtol, maxiter = max(rtol, 10 * system.eps) if rtol else loosest, system.maxiter

            def adjoint_solver() -> Product:
                return _AdjointSolver(self, A, M, x.spec, rtol, maxiter, failed)

            return with_adjoint(self.name, x, system.A, b, adjoint_solver), info

    def _operators(self, A: Any, M: Any) -> tuple[LinearOperator, LinearOperator | None]:
        given, A = A, aslinearoperator(A)
        if A.shape[0] != A.shape[1]:
            raise ValueError(f"{self.name}: expected a square matrix, not shape {A.shape}")
        if M is None and hasattr(given, "psolve"):
            wrap: Any = LinearOperator
            shape = A.input_shape, A.output_shape
            M = wrap(shape, given.psolve, getattr(given, "rpsolve", None), dtype=A.dtype)
        if M is not None:
            M = aslinearoperator(M)
            for ours, theirs in (A.input_shape, M.output_shape), (A.output_shape, M.input_shape):
                common_shape(ours, theirs, f"{self.name}: the matrix and the preconditioner differ")
        return A, M

    def _vector(self, A: LinearOperator, x: DTensor, name: str) -> DTensor:
        n = A.shape[0]
        if x.shape not in (A.input_shape, (n,), (n, 1)):
            advice = ": for fields, give LinearOperator the shape (b.shape, b.shape)" * (
                x.size == n
            )
            raise ValueError(
                f"{self.name}: A takes shape {A.input_shape}, but {name} has shape {x.shape}{advice}"
            )
        return x if x.shape == A.input_shape else shaped(x, (n,))

    def _system(self, A: LinearOperator, M: LinearOperator | None, b: DTensor, x0: Any) -> System:
        spec = layout_of(A, b.spec.replace(dtype=working_dtype(A.dtype, b.dtype)))
        b = b if b.spec is spec else placed(b, spec)
        maxiter = self.sweeps * b.size if self.maxiter is None else self.maxiter
        products = product_in(A, spec), None if M is None else product_in(M, spec)
        x = zeros(spec.shape, spec.dtype, placements=spec)
        system = System(*products, b, x, True, float(self.rtol), float(self.atol), maxiter)
        if x0 is not None and system.b_norm:
            x[...] = system.precondition(b) if isinstance(x0, str) else shaped(x0, spec.shape)
            system.starts_at_zero = False
        return system


class _AdjointSolver:
    """Solves with the adjoint of an operator as it was when this was made.

    By the time of backward, a loop may have changed what the operator captures. So one product is
    recorded, and each way to multiply by the adjoint has to pass the dot-product test against it.
    """

    def __init__(
        self,
        solver: Solver,
        A: LinearOperator,
        M: LinearOperator | None,
        spec: DTensorSpec,
        rtol: float,
        maxiter: int,
        failed: bool,
    ) -> None:
        self._solver, self._A, self._M, self._spec = solver, A, M, spec
        self._rtol, self._maxiter, self._failed = rtol, maxiter, failed
        self._pullback = Pullback(product_in(A, spec), spec)

    def __call__(self, gradient: DTensor) -> DTensor:
        solver, spec = self._solver, self._spec
        if self._failed:
            raise LinAlgError(
                f"{solver.name} did not converge, so its result has no gradient: raise maxiter, or "
                ".detach() the result"
            )
        with unrecorded(solver.name, spec.mesh):
            g, y = placed(gradient, spec), zeros(spec.shape, spec.dtype, placements=spec)
            if not (size := norm(g)):
                return y
            adjoint, pullback = self._adjoint(), self._pullback
            method = solver.general
            if solver.hermitian is not None:
                gap = norm(adjoint(pullback.vector) - pullback.image)
                if gap <= max(pullback.rounding, self._rtol) * norm(pullback.image):
                    method = solver.hermitian
            # It starts from zero, and so may need more iterations than the forward solve was given.
            maxiter = self._maxiter * (1 if solver.maxiter is None else 10)
            M = self._preconditioner(method is solver.hermitian, g)
            system = System(adjoint, M, g / size, y, True, self._rtol, 0.0, maxiter)
            if (info := method(system)) or system.is_unsolved:
                raise LinAlgError(
                    f"{solver.name}: the adjoint system, which gives the gradient, did not converge "
                    f"to rtol={self._rtol:.3g} (info={info}). It may be singular, or need a higher "
                    "maxiter or a better preconditioner"
                )
            result: DTensor = y * size
            return result

    def _adjoint(self) -> Product:
        """Return the cheapest product that is the adjoint's, or else the nearest."""
        pullback, spec, tried = self._pullback, self._spec, []
        for make in (
            lambda: product_in(self._A, spec),
            lambda: product_in(self._A.H, spec),
            lambda: lambda y: placed(pullback(y), spec),
        ):
            with suppress(NotImplementedError):
                product: Product = make()
                if (mismatch := pullback.mismatch(product)) <= pullback.rounding:
                    return product
                tried.append((mismatch, product))
        mismatch, product = min(tried, key=lambda pair: pair[0])
        if mismatch <= self._rtol:  # As for an operator that itself solves, to a tolerance.
            return product
        raise NotImplementedError(
            f"{self._solver.name}: the gradient needs the adjoint of the operator, and autograd "
            "can't follow matvec. Define a correct rmatvec, and don't change what the operator "
            "captures before backward"
        )

    def _preconditioner(self, hermitian: bool, g: DTensor) -> Product | None:
        """Return ``M.H`` if it is known, and else ``M``, which can only slow convergence."""
        if self._M is None:
            return None
        if not hermitian:
            with suppress(NotImplementedError):
                product = product_in(self._M.H, self._spec)
                product(g)
                return product
        return product_in(self._M, self._spec)
