"""The way from SciPy's arguments, through an iterative method, to a solution with a gradient."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from numpy.linalg import LinAlgError

from hpctensor.autograd.tape import wanted
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import unrecorded
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import zeros, zeros_like
from hpctensor.ops.elementwise.operators import where
from hpctensor.random import Generator
from hpctensor.scipy.parameters import mesh_for
from hpctensor.scipy.sparse.linalg.adjoint import Frozen, with_adjoint
from hpctensor.scipy.sparse.linalg.diagonal import Diagonal
from hpctensor.scipy.sparse.linalg.operator import (
    LinearOperator,
    aslinearoperator,
    common_shape,
    shaped,
)
from hpctensor.scipy.sparse.linalg.pullback import Product, Pullback, random_like
from hpctensor.scipy.sparse.linalg.system import (
    Method,
    System,
    layout_of,
    norm,
    placed,
    product_in,
    vector_for,
    working_dtype,
)


def _like(A: LinearOperator, matvec: Product, rmatvec: Product | None) -> LinearOperator:
    """Return an operator with the shape and dtype of a square one."""
    make: Callable[..., LinearOperator] = LinearOperator
    return make((A.input_shape, A.input_shape), matvec, rmatvec, dtype=A.dtype, mesh=A.mesh)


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
    #: What is subtracted from the diagonal.
    shift: Any = 0

    def solve(self, A: Any, b: Any, x0: Any, M: Any) -> tuple[DTensor, int]:
        """Check SciPy's arguments, and return the solution with its history, and ``info``."""
        if self.atol is None or isinstance(self.atol, str) or self.atol < 0:
            raise ValueError(f"{self.name}: atol must be a number from 0, not {self.atol!r}")
        if self.maxiter is not None and self.maxiter < 1:  # Its info would be 0, for success.
            raise ValueError(f"{self.name}: maxiter must be positive, not {self.maxiter}")
        with mesh_for(b, A, x0, M) as mesh:
            A, M = self._operators(A, M)
        b = vector_for(A, as_tensor(b, mesh), self.name, "b")
        if isinstance(x0, str) and x0 != "Mb":
            raise ValueError(f"{self.name}: x0 must be a vector or 'Mb', not {x0!r}")
        if x0 is not None and not isinstance(x0, str):
            x0 = shaped(vector_for(A, as_tensor(x0, mesh), self.name, "x0"), b.shape)
        # Inside a jitted function too, the operator and the callback get vectors that have values.
        with unrecorded(self.name, mesh):
            with no_grad():
                system = self._system(A, M, b, x0)
                info = self.method(system) if system.b_norm else 0
            x, start = system.x, x0 if isinstance(x0, DTensor) and system.b_norm else 0
            fixed = cache(lambda: _fixed_unknowns(system, start))
            if wanted(start) and fixed() is not None:
                x = placed(where(fixed(), start, x), x.spec)

            def freeze() -> Frozen:
                failed = bool(info) or system.is_unsolved
                solver = _FrozenSolver(self, A, M, system, fixed(), failed)
                return Frozen(solver.solve, solver.times)

            return with_adjoint(self.name, x, system.A, b, freeze), info

    def _operators(self, given: Any, M: Any) -> tuple[LinearOperator, LinearOperator | None]:
        A, shift = aslinearoperator(given), self.shift
        common_shape(A.output_shape, A.input_shape, f"{self.name}: expected a square matrix")
        if M is None and hasattr(given, "psolve"):
            M = _like(A, given.psolve, getattr(given, "rpsolve", None))
        if M is not None:
            M = aslinearoperator(M)
            for side in M.output_shape, M.input_shape:
                common_shape(A.input_shape, side, f"{self.name}: the preconditioner must fit A")
        if isinstance(shift, DTensor) or shift:
            return A + _like(A, lambda x: -shift * x, lambda x: -shift * x), M
        return A, M

    def _system(self, A: LinearOperator, M: LinearOperator | None, b: DTensor, x0: Any) -> System:
        spec = layout_of(A, b.spec.replace(dtype=working_dtype(A.dtype, b.dtype)))
        b = b if b.spec is spec else placed(b, spec)
        maxiter = self.sweeps * b.size if self.maxiter is None else int(self.maxiter)
        products = product_in(A, spec), None if M is None else product_in(M, spec)
        x = zeros(spec.shape, spec.dtype, placements=spec)
        system = System(*products, b, x, True, float(self.rtol), float(self.atol), maxiter)
        if isinstance(M, Diagonal) and M.scale.spec is spec:
            system.scale = M.scale
        if x0 is not None and system.b_norm:
            x[...] = system.precondition(b) if isinstance(x0, str) else x0
            system.starts_at_zero = False
        return system


@no_grad()
def _fixed_unknowns(system: System, start: Any) -> DTensor | None:
    """Return the mask of the unknowns that have no equation and kept their start, if there are any.

    A stencil that leaves the boundary of its result zero is singular, and solves for the interior.
    """
    empty, rng = system.b == 0, Generator(4)
    for _ in range(2):  # One product could cancel by chance.
        if not empty.any():
            return None
        empty &= system.A(random_like(system.x.spec, rng)) == 0
    return empty if empty.any() and not (empty & (system.x != start)).any() else None


class _FrozenSolver:
    """Solves with an operator, or its adjoint, as it was when this was made.

    By the time of backward, a loop may have changed what the operator captures. So one product is
    recorded, and each way to multiply has to agree with it: for the adjoint, by the dot-product test.
    """

    def __init__(
        self,
        solver: Solver,
        A: LinearOperator,
        M: LinearOperator | None,
        system: System,
        fixed: DTensor | None,
        failed: bool,
    ) -> None:
        def free_part(x: DTensor) -> Any:
            return x if fixed is None else where(shaped(fixed, x.shape), 0, x)

        self._whole = Pullback(system.A, system.x.spec)
        if fixed is not None:
            free = _like(A, free_part, free_part)
            A, M = free @ A @ free, M and free @ M @ free
        self._solver, self._A, self._M, self._free_part = solver, A, M, free_part
        self._spec, self._failed = system.x.spec, failed
        self._pullback = (
            self._whole if fixed is None else Pullback(product_in(A, self._spec), self._spec)
        )
        # The relative accuracy of the forward solve. It is capped, since `atol` is in b's units.
        loosest = max(system.rtol, 1e-5)
        reached = system.goal / system.b_norm if system.b_norm else system.rtol or loosest
        self._rtol = max(min(reached, loosest), 10 * system.eps)
        # The forward solve's limit may have counted on a good start.
        self._maxiter = system.maxiter * (1 if solver.maxiter is None else 10)

    def times(self, x: DTensor, adjoint: bool) -> DTensor:
        """See :attr:`Frozen.times`."""
        return placed(self._whole(x) if adjoint else self._whole.forward(x), self._spec)

    def solve(self, b: DTensor, adjoint: bool) -> DTensor:
        """See :attr:`Frozen.solve`."""
        solver, pullback = self._solver, self._pullback
        if self._failed:
            raise LinAlgError(
                f"{solver.name} did not converge to a solution, so its result has no gradient: "
                "raise maxiter, or .detach() the result"
            )
        with unrecorded(solver.name, self._spec.mesh):
            g = placed(self._free_part(b), self._spec)
            if not (size := norm(g)):
                return g
            g /= size
            product, method = self._adjoint() if adjoint else self._forward(), solver.general
            if solver.hermitian is not None:
                other = product if adjoint else self._adjoint()
                gap = norm(other(pullback.vector) - pullback.image)
                if gap <= max(pullback.rounding, self._rtol) * norm(pullback.image):
                    method = solver.hermitian
            M = self._preconditioner(adjoint and method is not solver.hermitian, g)
            system = System(product, M, g, zeros_like(g), True, self._rtol, 0.0, self._maxiter)
            # A residual that is updated by a recurrence may shrink although the true one doesn't.
            if (info := method(system)) or not norm(g - product(system.x)) < max(0.1, self._rtol):
                kind = "adjoint system" if adjoint else "system for the tangent"
                raise LinAlgError(
                    f"{solver.name}: the {kind}, which gives the derivative, did not converge "
                    f"to rtol={self._rtol:.3g} (info={info}). It may be singular, or need a higher "
                    "maxiter or a better preconditioner"
                )
            result: DTensor = system.x * size
            return result

    def _forward(self) -> Product:
        """Return the operator's own product, unless that has changed."""
        pullback, product = self._pullback, product_in(self._A, self._spec)
        gap = norm(product(pullback.vector) - pullback.image)
        if gap <= pullback.rounding * norm(pullback.image):
            return product
        self._adjoint()  # This raises if autograd can't follow matvec.
        return lambda x: placed(pullback.forward(x), self._spec)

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

    def _preconditioner(self, adjoint: bool, g: DTensor) -> Product | None:
        """Return ``M.H`` if it is wanted and known, and else ``M``, which can only slow convergence."""
        if self._M is None:
            return None
        if adjoint:
            with suppress(NotImplementedError):
                product = product_in(self._M.H, self._spec)
                product(g)
                return product
        return product_in(self._M, self._spec)
