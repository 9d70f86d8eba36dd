"""The inverse of a sparse matrix, exact or not, as an operator. Its factors are on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.autograd.transforms import no_grad
from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.contract.products import conjugated
from hpctensor.scipy.parameters import mesh_for
from hpctensor.scipy.sparse import csr_array, lists, product
from hpctensor.scipy.sparse.algebra import Csr
from hpctensor.scipy.sparse.linalg.adjoint import Frozen, with_adjoint
from hpctensor.scipy.sparse.linalg.operator import LinearOperator
from hpctensor_kernels import Array, cpu

#: ``solve(b, x, adjoint)`` fills ``x``. Both are this rank's rows of a vector, dense and on the host.
Solve = Callable[[Array, Array, bool], None]


def square_rows(name: str, A: Any, *others: Any) -> Csr:
    """Return a square matrix's canonical rows, in a floating-point dtype. Collective."""
    if isinstance(A, LinearOperator):
        raise TypeError(f"{name} needs the entries of a matrix, which a LinearOperator lacks")
    matrix = csr_array(A, mesh=mesh_for(A, *others))
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"{name}: the matrix must be square, not of shape {matrix.shape}")
    pattern, data = matrix._csr()
    # Factors are copies anyway, but a gradient needs the values as they are now.
    dtype = np.result_type(data.dtype, np.float32)
    return Csr(pattern, data.astype(dtype, copy=data.requires_grad))


@operator("sparse solve")
def SOLVE(b: DTensorSpec, solve: Any, *, rows: Split, dtype: Any, adjoint: bool) -> Plan:
    """Solve for each column of ``b``, with factors of a dtype whose rows are cut by a split."""
    spec, backend = b.replace(splits=[rows, *map(Split.whole, b.shape[1:])]), b.mesh.backend
    apart = b.dtype.kind == "c" != dtype.kind

    def solved(block: Array, solve: Solve) -> Array:
        if apart and block.dtype.kind == "c":
            x = solved(block.real, solve).astype(np.result_type(dtype, 1j))
            x.imag = solved(block.imag, solve)
            return x
        x = cpu.empty(block.shape[::-1], dtype)
        given = np.ascontiguousarray(block.T, dtype)
        for column, result in zip(np.atleast_2d(given), np.atleast_2d(x), strict=True):
            solve(column, result, adjoint)
        return x.T

    def kernel(block: Array, solve: Solve) -> Array:
        return backend.bring(solved(backend.to_host(block), solve))

    made = spec.replace(dtype=np.result_type(dtype, 1j) if apart else dtype)
    return Plan(with_steps(kernel, AxisGroup(b.mesh)), made, [spec])


class Inverse(LinearOperator):
    """Multiplying by this solves with a matrix as it was when this was made.

    Parameters
    ----------
    name : str
    a : Csr
        The matrix, with values of its own if they need a gradient.
    solve
    rows : Split, optional
        How the factors' rows are cut, if not as the matrix's are.
    dtype : dtype, optional
        That of the factors, if it is not the matrix's.
    exact : bool
        Only then does a solution have a gradient with respect to the matrix.
    """

    def __init__(
        self,
        name: str,
        a: Csr,
        solve: Solve,
        *,
        rows: Split | None = None,
        dtype: Any = None,
        exact: bool,
    ) -> None:
        super().__init__(a.data.dtype, a.pattern.shape)
        self.mesh, self._name, self._exact = a.pattern.mesh, name, exact
        self._solve, self._cut = solve, a.pattern.rows
        self._static = {"rows": rows or self._cut, "dtype": np.dtype(dtype or self.dtype)}
        self._a = a if a.data.requires_grad else None

    def _solved(self, b: DTensor, adjoint: bool) -> DTensor:
        with no_grad():
            x = lists.laid(apply(SOLVE, b, self._solve, adjoint=adjoint, **self._static), self._cut)
            made: DTensor = x.astype(np.result_type(self.dtype, b.dtype), copy=False)
        return made

    def _times(self, x: DTensor, adjoint: bool) -> DTensor:
        a = self._a
        assert a is not None
        return product.multiply(a.pattern, conjugated(a.data) if adjoint else a.data, x, adjoint)

    def _recorded(self, b: DTensor, adjoint: bool) -> DTensor:
        a, frozen = self._a, Frozen(self._solved, self._times)
        times = partial(self._times, adjoint=adjoint) if a is not None and self._exact else None
        x = self._solved(b, adjoint)
        x = with_adjoint(self._name, x, times, b, lambda: frozen, adjoint=adjoint)
        if a is None or self._exact:
            return x
        return without_gradient(f"{self._name} has no gradient for its matrix", x, a.data)

    def _matvec(self, x: DTensor) -> DTensor:
        return self._recorded(x, False)

    def _rmatvec(self, x: DTensor) -> DTensor:
        return self._recorded(x, True)

    _matmat, _rmatmat = _matvec, _rmatvec  # type: ignore[assignment]

    def solve(self, rhs: Any, trans: str = "N") -> DTensor:
        """Solve with the matrix, its transpose ("T") or its conjugate transpose ("H"). Collective."""
        b = as_tensor(rhs, self.mesh)
        if trans not in ("N", "T", "H"):
            raise ValueError(f"{self._name}: trans must be 'N', 'T' or 'H', not {trans!r}")
        if b.ndim not in (1, 2) or len(b) != self.shape[0] or b.mesh is not self.mesh:
            raise ValueError(
                f"{self._name}: a matrix of shape {self.shape} on {self.mesh} doesn't fit a "
                f"right-hand side of shape {b.shape} on {b.mesh}"
            )
        if trans == "T":
            return conjugated(self._recorded(conjugated(b), True))
        return self._recorded(b, trans == "H")
