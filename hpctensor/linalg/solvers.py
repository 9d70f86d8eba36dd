"""Linear systems, inverses, determinants and Cholesky factors."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from hpctensor.core.op import OPAQUE, Op, Plan, operator, with_steps
from hpctensor.core.operands import as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split, Tiling, box_shape
from hpctensor.linalg.adjoints import H, from_cholesky
from hpctensor.linalg.blocked import RowLayout
from hpctensor.linalg.stacks import (
    in_double,
    is_spread,
    local_plan,
    matrices,
    matrixwise,
    real_of,
    rounded,
    row_split,
)  # fmt: skip
from hpctensor.ops.contract.products import conjugated, summed_matmul
from hpctensor.ops.shape.axes import moveaxis
from hpctensor.ops.shape.diagonals import tril, triu
from hpctensor_kernels import Array
from hpctensor_kernels.cpu import solvers
from hpctensor_kernels.portable import portable


class SlogdetResult(NamedTuple):
    """The sign of a determinant, and the logarithm of its absolute value."""

    sign: DTensor
    logabsdet: DTensor


def _in_panels(*specs: DTensorSpec) -> bool:
    return all(spec.ndim <= 2 for spec in specs) and is_spread(specs[0])


def _axes(*specs: DTensorSpec) -> list[int]:
    return sorted({axis for spec in specs for axis in spec.tiling.axes})


def _as_columns(b: DTensorSpec) -> Tiling:
    return Tiling(b.mesh, (*b.splits, Split.whole(1))[:2])


def _signature(b: DTensorSpec) -> str:
    return "nn,n->n" if b.ndim == 1 else "nn,nC->nC"


def _kept(x: DTensorSpec, panels: Iterable[tuple[slice, Array]], order: Array) -> Array:
    """Pick this rank's block of a solution from its panels, whose rows belong at ``order``."""
    (first, last), columns = box = _as_columns(x).box
    block = x.mesh.backend.empty(box_shape(box), x.dtype)
    for part, values in panels:
        places = order[part]
        held = (first <= places) & (places < last)
        block[places[held] - first] = values[held, slice(*columns)]
    return block.reshape(x.local_shape)


def _lu_solver(rows: RowLayout, a: DTensorSpec, x: DTensorSpec) -> Callable[[Array, Array], Array]:
    """Plan the way from A's block and this rank's rows of B, which are overwritten, to X's block."""
    deal = rows.dealer(a.tiling)

    def solver(block: Array, values: Array) -> Array:
        factors = deal(block)
        order, diagonal, _ = rows.factor_lu(factors)
        if not diagonal.all():
            raise LinAlgError("Singular matrix")
        for _ in rows.substitute(factors, values, lower=True, unit=False):
            pass
        return _kept(x, rows.substitute(factors, values, lower=False, unit=True), order)

    return solver


@operator("solve")
def SOLVE(a: DTensorSpec, b: DTensorSpec) -> Plan:
    """Solve ``a @ x == b``, where both have one dtype. A 1-D ``b`` is a vector."""
    if not _in_panels(a, b):
        return local_plan(_signature(b), [a, b], [a.dtype], np.linalg.solve)
    rows, columns = RowLayout.cyclic(a.mesh, _axes(a, b), a.shape[0]), _as_columns(b)
    solver, deal, shape = _lu_solver(rows, a, b), rows.dealer(columns), box_shape(columns.box)
    return Plan(with_steps(lambda block, x: solver(block, deal(x.reshape(shape))), OPAQUE), b)


@operator("inv")
def INV(a: DTensorSpec) -> Plan:
    """Invert matrices."""
    if not _in_panels(a):
        return local_plan("nn->nn", [a], [a.dtype], np.linalg.inv)
    rows = RowLayout.cyclic(a.mesh, _axes(a), a.shape[0])
    solver = _lu_solver(rows, a, a)

    def kernel(block: Array) -> Array:
        identity = a.mesh.backend.empty((len(rows.mine), rows.extent), a.dtype)
        identity.fill(0)
        identity[np.arange(len(rows.mine)), rows.mine] = 1
        return solver(block, identity)

    return Plan(with_steps(kernel, OPAQUE), a)


@operator("slogdet")
def SLOGDET(a: DTensorSpec) -> Plan:
    """Return the signs of determinants, and the logarithms of their sizes."""
    dtypes = [a.dtype, real_of(a.dtype)]
    if not _in_panels(a):
        return local_plan("nn->,", [a], dtypes, np.linalg.slogdet)
    rows = RowLayout.cyclic(a.mesh, _axes(a), a.shape[0])
    deal = rows.dealer(a.tiling)

    def kernel(block: Array) -> tuple[Array, Array]:
        _, diagonal, swaps = rows.factor_lu(deal(block))
        if not diagonal.all():
            return np.zeros((), a.dtype), np.array(-np.inf, dtypes[1])
        signs = np.sign(diagonal) if a.dtype.kind == "c" else np.where(diagonal < 0, -1.0, 1.0)
        return (-1) ** swaps * signs.prod(), np.log(abs(diagonal)).sum()

    with_steps(kernel, OPAQUE)
    return Plan(kernel, tuple(DTensorSpec.replicated(a.mesh, (), dtype) for dtype in dtypes))


@operator("cholesky")
def CHOLESKY(a: DTensorSpec, *, upper: bool) -> Plan:
    """Factorise Hermitian matrices, reading only the triangle that the factor fills."""
    if not _in_panels(a):
        return local_plan("nn->nn", [a], [a.dtype], np.linalg.cholesky, upper=upper)
    # The lower factor is the transpose of the upper factor of the transpose.
    rows, turn = RowLayout.cyclic(a.mesh, _axes(a), a.shape[0]), (0, 1) if upper else (1, 0)
    tiling = Tiling(a.mesh, tuple(a.splits[dim] for dim in turn))
    deal, collect = rows.dealer(tiling), rows.collector(tiling)

    def kernel(block: Array) -> Array:
        factor = deal(block.transpose(turn))
        rows.factor_cholesky(factor)
        result = a.mesh.backend.empty(a.local_shape, a.dtype)
        collect(factor, result.transpose(turn))
        return result

    return Plan(with_steps(kernel, OPAQUE), a)


@operator("solve_triangular")
def SOLVE_TRIANGULAR(
    a: DTensorSpec, b: DTensorSpec, *, lower: bool, unit: bool, finite: bool
) -> Plan:
    """Solve ``a @ x == b``, reading one triangle of ``a``. ``finite`` refuses NaN and infinity."""

    def check(diagonal: Array, *blocks: Array) -> None:
        if finite and not all(np.isfinite(block).all() for block in blocks):
            raise ValueError("solve_triangular: the arrays must not contain infs or NaNs")
        if not unit and not diagonal.all():
            raise LinAlgError("solve_triangular: singular matrix, with a zero on its diagonal")

    def locally(stack: Array, given: Array) -> Array:
        solve = portable(solvers.solve_triangular, a.mesh.backend)
        check(stack.diagonal(0, -2, -1), stack, given)
        core = given.shape[-2:]
        batch = np.broadcast_shapes(stack.shape[:-2], given.shape[:-2])
        stack = np.broadcast_to(stack, (*batch, *stack.shape[-2:]))
        result = np.broadcast_to(given, (*batch, *core)).copy()
        for at in np.ndindex(batch) if result.size else ():
            result[at] = solve(stack[at], result[at], "N", lower, unit)
        return result

    if not _in_panels(a, b):
        return local_plan(_signature(b), [a, b], [a.dtype], locally)
    split, columns = row_split(a, _axes(a, b)), _as_columns(b)
    rows, shape = RowLayout(a.mesh, [split]), box_shape(columns.box)
    deal = rows.dealer(columns)

    def kernel(block: Array, given: Array) -> Array:
        with rows.group.agreement():
            check(block.diagonal(split.mine(a.mesh)[0]), block, given)
        panels = rows.substitute(block, deal(given.reshape(shape)), lower=lower, unit=unit)
        return _kept(b, panels, np.arange(rows.extent))

    with_steps(kernel, OPAQUE)
    return Plan(kernel, b, [a.replace(splits=[split, Split.whole(a.shape[1])]), b])


def _solved(op: Op, a: DTensor, b: DTensor, **static: Any) -> DTensor:
    n = a.shape[-1]
    if not b.ndim or b.shape[-min(b.ndim, 2)] != n:
        raise ValueError(f"{op.name}: shapes {a.shape} and {b.shape} do not line up")
    if b.ndim > 2 and _in_panels(a.spec):  # One factorisation serves all the right-hand sides.
        b = moveaxis(b, -2, 0)
        x = matrixwise(op, a, b.reshape(n, b.size // n), **static)
        return moveaxis(x.reshape(b.shape), 0, -2).copy()
    solution: DTensor = matrixwise(op, a, b, **static)
    return solution


def solve(a: Any, b: Any, /) -> DTensor:
    """Solve ``a @ x == b`` by blocked LU with partial pivoting, broadcasting one panel at a time."""
    a, b = as_tensors(a, b)
    (a, b), dtype = in_double("solve", matrices(a, "solve", square=True), b)
    return rounded(_solved(SOLVE, a, b), dtype)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> DTensor:
    """Solve a triangular system, as SciPy does. The solution is broadcast, one panel at a time.

    A matrix that is sharded by rows (by columns, with ``trans``) stays in place. ``b`` is never overwritten.
    """
    a, b = as_tensors(a, b)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"solve_triangular: expected a square matrix, not shape {a.shape}")
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"solve_triangular: trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    dtype = np.result_type(a.dtype, b.dtype, np.float32)
    if dtype.char in "gG":
        raise TypeError(f"solve_triangular: array type {dtype} is unsupported in linalg")
    a, b = (x.astype(dtype, copy=False) for x in (a, b))
    if trans not in (0, "N"):
        a, lower = (conjugated(a) if trans in (2, "C") else a).mT, not lower
    return _solved(
        SOLVE_TRIANGULAR,
        a,
        b,
        lower=bool(lower),
        unit=bool(unit_diagonal),
        finite=bool(check_finite),
    )


def inv(a: Any, /) -> DTensor:
    """Invert matrices. It communicates as :func:`solve` does."""
    (x,), dtype = in_double("inv", matrices(a, "inv", square=True))
    return rounded(matrixwise(INV, x), dtype)


def slogdet(a: Any, /) -> SlogdetResult:
    """Return the determinant's sign and logarithm. It communicates as :func:`solve` does."""
    (x,), dtype = in_double("slogdet", matrices(a, "slogdet", square=True))
    return SlogdetResult(*(rounded(part, dtype) for part in matrixwise(SLOGDET, x)))


def det(a: Any, /) -> DTensor:
    """Return the determinant. It communicates as :func:`solve` does."""
    (x,), dtype = in_double("det", matrices(a, "det", square=True))
    sign, logarithm = matrixwise(SLOGDET, x)
    return rounded(sign * np.exp(logarithm), dtype)


def cholesky(a: Any, /, *, upper: bool = False) -> DTensor:
    """Return the Cholesky factor, by a blocked algorithm that broadcasts one panel at a time."""
    (x,), dtype = in_double("cholesky", matrices(a, "cholesky", square=True))
    return rounded(matrixwise(CHOLESKY, x, upper=bool(upper)), dtype)


def _from_solution(
    solver: Callable[[Any], Any], g: Any, a: DTensor, x: Any, vector: bool, needs: Any
) -> Any:
    """Return the gradients of ``a`` and ``b``, given what solves the adjoint system."""
    gb = solver(g[..., None] if vector else g)
    ga = summed_matmul(-gb, H(x[..., None] if vector else x), a.shape) if needs[0] else None
    return ga, gb[..., 0] if vector else gb


def _from_solve(g: DTensor, a: DTensor, out: DTensor, b_spec: DTensorSpec, needs: Any) -> Any:
    return _from_solution(partial(solve, H(a)), g, a, out, b_spec.ndim == 1, needs)


def _from_triangular(
    g: DTensor, a: DTensor, out: DTensor, b_spec: DTensorSpec, needs: Any, lower: bool, unit: bool
) -> Any:
    solver = partial(
        solve_triangular, a, trans="C", lower=lower, unit_diagonal=unit, check_finite=False
    )
    ga, gb = _from_solution(solver, g, a, out, b_spec.ndim == 1, needs)
    return None if ga is None else tril(ga, -int(unit)) if lower else triu(ga, int(unit)), gb


def _from_slogdet(g: Any, a: DTensor, out: Any) -> Any:
    """Only a complex sign changes smoothly."""
    factor = g[1]
    if g[0] is not None and a.dtype.kind == "c":
        factor = 1j * (g[0] * out[0].conj()).imag + (0 if factor is None else factor)
    return None if factor is None else factor[..., None, None] * H(inv(a))


SOLVE.differentiate_jointly(_from_solve)
SOLVE_TRIANGULAR.differentiate_jointly(_from_triangular)
SOLVE.linear_in("b")
SOLVE_TRIANGULAR.linear_in("b")
INV.differentiate(a=lambda g, out: -H(out) @ g @ H(out))
SLOGDET.differentiate(a=_from_slogdet)
CHOLESKY.differentiate(a=from_cholesky)
