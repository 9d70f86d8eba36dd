"""Banded and tridiagonal systems along any axis: one operator, its layouts, and its gradient."""

import math
from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.linalg import LinAlgError

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.moves import mover
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, gathers, operator, warn_of_gather, with_steps
from hpctensor.core.operands import as_operands, as_tensor, as_tensors, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.contract.products import conjugated
from hpctensor.ops.create.creation import zeros_like
from hpctensor.ops.shape.padding import pad, roll
from hpctensor.scipy.linalg.elimination import Band, Lines
from hpctensor.scipy.linalg.operands import lapack_dtype, lapack_operands
from hpctensor.sharding import cost
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import broadcast_rule, broadcast_shape
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import is_inexact

#: Lines are made whole if each rank then has at least this many along one dim, which balances them.
_FEWEST_LINES = 4


def _broadcast_in(x: DTensorSpec, layout: DTensorSpec) -> DTensorSpec:
    """Return the spec in which an operand's blocks broadcast against those of a layout."""
    pairs = zip(x.shape, layout.splits, strict=True)
    return x.replace(splits=[split if n == split.extent else Split.whole(1) for n, split in pairs])


def _work_layout(
    home: DTensorSpec, operands: Sequence[DTensorSpec], axis: int, reach: int
) -> DTensorSpec:
    """Return the layout to solve in: with whole lines if there are many, and else with long parts."""
    mesh, split, splits = home.mesh, home.splits[axis], list(home.splits)
    n, parts = split.extent, mesh.parts(split.axes)
    if parts == 1:
        return home
    for dim in sorted(range(home.ndim), key=lambda dim: -home.shape[dim]):
        axes = (*home.splits[dim].axes, *split.axes)
        if dim != axis and home.shape[dim] >= _FEWEST_LINES * mesh.parts(axes):
            turned = splits.copy()
            turned[axis], turned[dim] = Split.whole(n), Split.balanced(mesh, axes, home.shape[dim])
            layout = home.replace(splits=turned)
            if not any(gathers(x, _broadcast_in(x, layout)) for x in operands):
                return layout
    # A part has at least a separator's rows. Every rank gets the reduced systems, so if those are
    # large, there are only so many parts that they are smaller than one.
    most = n // max(reach, 1)
    if reach and home.nbytes // n * parts * reach * (2 * reach + 2) > cost.GATHER_BYTES:
        most = math.isqrt(most)
    used, lengths = max(1, min(parts, most)), split.lengths
    if used < parts or lengths[lengths > 0].min() < reach:
        shares = [(n + part) // used if part < used else 0 for part in range(parts)]
        splits[axis] = Split.from_lengths(split.axes, shares)
    return home.replace(splits=splits)


@operator("solve_banded")
def BANDED(b: DTensorSpec, *diagonals: DTensorSpec, band: Band, axis: int) -> Plan:
    """Solve along an axis. The operands have one dtype and number of dims, and broadcast.

    The diagonals come lowest first, and each has its entries at the index of their row.
    """
    specs, backend = [b, *diagonals], b.mesh.backend
    home = choose(broadcast_rule([x.shape for x in specs]), specs, b.dtype).result
    if b.shape == home.shape and b.tiling.axes:
        home = b
    if not home.size:
        return Plan(lambda *_: backend.empty(home.local_shape, home.dtype), home)
    work = _work_layout(home, specs, axis, band.reach)
    split, back, everyone = (
        work.splits[axis],
        mover(work, home),
        AxisGroup(b.mesh, work.tiling.axes),
    )
    lines = Lines(band, axis, split, AxisGroup(b.mesh, split.axes))
    shared = [d for d in range(b.ndim) if d != axis and all(x.shape[d] == 1 for x in diagonals)]
    # One rank solves alone if the band is too wide to cut.
    crowded = [x for x in specs if x.nbytes > cost.GATHER_BYTES and x.largest_block < x.size]
    crowded = crowded[:1] if work.largest_block == work.size else []

    def kernel(given: Array, *blocks: Array) -> Array:
        for spec in crowded:
            warn_of_gather("solve_banded", spec)
        given = np.broadcast_to(backend.to_host(given), work.local_shape)
        x: Any = lines.solve([backend.to_host(block) for block in blocks], given, shared)
        if everyone.all_gather(np.asarray(x is None), "status").any():
            what = "not positive definite" if band.definite else "singular"
            raise LinAlgError(f"solve_banded: a matrix is {what}")
        return back(backend.bring(x))

    steps = with_steps(kernel, LAUNCH, everyone, back)
    return Plan(steps, home, [_broadcast_in(x, work) for x in specs])


def _rolled(diagonal: DTensor, shift: int, axis: int) -> DTensor:
    return roll(diagonal, shift, axis) if shift and diagonal.shape[axis] > 1 else diagonal


def _from_solution(
    g: DTensor, diagonals: Any, out: DTensor, band: Band, axis: int, needs: Any
) -> list[Any]:
    offsets, n = range(-band.lower, band.upper + 1), out.shape[axis]
    adjoint = [_rolled(conjugated(d), o, axis) for d, o in zip(diagonals, offsets, strict=True)]
    turned = Band(band.upper, band.lower, band.definite)
    y = apply(BANDED, g.astype(out.dtype, copy=False), *adjoint[::-1], band=turned, axis=axis)

    def of_diagonal(offset: int) -> DTensor:
        rows, columns = (
            (*[slice(None)] * axis, slice(max(-o, 0), max(n - o, 0))) for o in (offset, -offset)
        )
        found = zeros_like(y)
        found[rows] = -y[rows] * conjugated(out[columns])
        return found

    return [
        y,
        *(of_diagonal(o) if need else None for o, need in zip(offsets, needs[1:], strict=True)),
    ]


BANDED.differentiate_jointly(_from_solution)
BANDED.linear_in("b")


def _with_dims(x: DTensor, ndim: int) -> DTensor:
    return x if x.ndim == ndim else x[(None,) * (ndim - x.ndim)]


def solve_tridiagonal(lower: Any, diagonal: Any, upper: Any, b: Any, axis: int = -1) -> DTensor:
    """Solve a tridiagonal system along each line of ``b``, with partial pivoting. If the axis is sharded,
    many lines are transposed to whole ones and back, and a few take an all-gather of two rows a rank.

    SciPy has no such function. Along the axis, for each ``i``:
    ``lower[i] * x[i - 1] + diagonal[i] * x[i] + upper[i] * x[i + 1] == b[i]``.
    If any system is singular, every rank raises ``LinAlgError``, which takes a status.

    Parameters
    ----------
    lower, diagonal, upper : tensor, array_like or scalar
        They broadcast against ``b``, by NumPy's rules. The first of ``lower`` and the last of ``upper``
        along the axis are not used, and may be left out.
    b : tensor or array_like
    axis : int, optional

    Returns
    -------
    x : tensor
        In the layout of ``b``, if that is sharded and has the result's shape.
    """
    mesh = mesh_of(b, diagonal, lower, upper)
    values = as_operands(as_tensor(b, mesh), lower, diagonal, upper)
    dtype = lapack_dtype("solve_tridiagonal", *values)
    tensors = [
        x.astype(dtype, copy=False)
        if isinstance(x, DTensor)
        else as_tensor(np.array(x, dtype), mesh)
        for x in values
    ]
    ndim = max(x.ndim for x in tensors)
    axis = normalize_axis_index(axis, ndim, "solve_tridiagonal")
    tensors = [_with_dims(x, ndim) for x in tensors]
    n = tensors[0].shape[axis]
    for at, margins in (1, (1, 0)), (3, (0, 1)):
        if tensors[at].shape[axis] == n - 1 != 1:
            tensors[at] = pad(tensors[at], [margins if d == axis else (0, 0) for d in range(ndim)])
    x: DTensor = apply(BANDED, *tensors, band=Band(1, 1), axis=axis)
    return x


def _diagonals(name: str, ab: DTensor, b: DTensor) -> list[DTensor]:
    """Check SciPy's shapes, and return the rows of ``ab``."""
    if ab.ndim < 2 or not b.ndim or ab.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"{name}: shapes {ab.shape} of ab and {b.shape} of b are not compatible")
    broadcast_shape([ab.shape[:-2], b.shape[:-2]])
    *batch, rows, columns = ab.spec.splits
    if rows.axes:  # As by default. Each diagonal would be whole on one rank.
        columns = Split.balanced(ab.mesh, (*rows.axes, *columns.axes), columns.extent)
        ab = ab.reshard(
            ab.spec.replace(splits=[*batch, Split.whole(rows.extent), columns], partial=())
        )
    return [ab[..., row, :] for row in range(rows.extent)]


def _solved(diagonals: Sequence[DTensor], b: DTensor, band: Band) -> DTensor:
    """Solve for a vector, or for the columns of a stack of matrices."""
    if b.ndim > 1:
        diagonals = [diagonal[..., None] for diagonal in diagonals]
    ndim = max(b.ndim, diagonals[0].ndim)
    operands = [_with_dims(x, ndim) for x in (b, *diagonals)]
    x: DTensor = apply(BANDED, *operands, band=band, axis=ndim - min(b.ndim, 2))
    return x


def solve_banded(
    l_and_u: tuple[int, int],
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> DTensor:
    """Solve banded systems, with partial pivoting. The diagonals are shifted across ranks. Many
    systems or right-hand sides are then transposed to whole lines, and a few take an all-gather of
    ``l + u`` rows a rank.

    Parameters
    ----------
    l_and_u : pair of int
        The numbers of diagonals below and above the main one.
    ab : tensor or array_like, of shape (..., l + u + 1, n)
        ``ab[u + i - j, j]`` is the entry in row ``i`` and column ``j``.
    b : tensor or array_like, of shape (n,) or (..., n, k)
    overwrite_ab, overwrite_b : bool, optional
        Nothing is ever overwritten.
    check_finite : bool, optional
    """
    lower, upper = map(index, l_and_u)
    inexact = (x if is_inexact(x.dtype) else x.astype(float) for x in as_tensors(ab, b))
    ab, b = lapack_operands("solve_banded", check_finite, *inexact)
    rows = _diagonals("solve_banded", ab, b)
    if min(lower, upper) < 0 or len(rows) != lower + upper + 1:
        raise ValueError(
            f"solve_banded: l and u are {lower} and {upper}, but ab has {len(rows)} diagonals"
        )
    diagonals = [_rolled(rows[upper - o], -o, -1) for o in range(-lower, upper + 1)]
    return _solved(diagonals, b, Band(lower, upper))


def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> DTensor:
    """Solve banded systems that are Hermitian and positive definite. It communicates as
    :func:`solve_banded` does.

    ``ab`` has the main diagonal last, after those above it, or with ``lower`` first, before those below.
    """
    ab, b = lapack_operands("solveh_banded", check_finite, ab, b)
    if not (rows := _diagonals("solveh_banded", ab, b)):
        raise ValueError("solveh_banded: ab has no diagonals")
    main, *others = rows if lower else rows[::-1]
    # A row of ab is one diagonal by its columns, and so the conjugate of the opposite one by its rows.
    mirrored = [conjugated(row) for row in others]
    given = [_rolled(row, k if lower else -k, -1) for k, row in enumerate(others, 1)]
    below, above = (given, mirrored) if lower else (mirrored, given)
    diagonals = [*below[::-1], main.real.astype(ab.dtype, copy=False), *above]
    return _solved(diagonals, b, Band(len(others), len(others), definite=True))
