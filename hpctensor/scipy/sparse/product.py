"""The product of compressed rows, or of their transpose, with a vector or a dense matrix.

A rank needs its own rows of the operand and some *ghosts*: the other ranks' rows that its columns
name. Only those travel, and meanwhile it multiplies the rows that need none.
"""

from typing import Any

import numpy as np
import scipy.sparse

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.index_transfer import IndexTransfer
from hpctensor.comm.transfer import Transfer
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape, Split
from hpctensor.scipy.sparse import lists
from hpctensor.scipy.sparse.pattern import Pattern
from hpctensor_kernels import Array
from hpctensor_kernels.cpu import sparse
from hpctensor_kernels.portable import portable

#: The most layouts of an operand for which a pattern keeps its ghosts.
_MOST_KEPT = 4


class _Ghosted:
    """A pattern's product for one split of its columns. Making one is collective."""

    def __init__(self, pattern: Pattern, columns: Split, transposed: bool) -> None:
        mesh, indptr = pattern.mesh, pattern.indptr
        self._backend, self._transposed = mesh.backend, transposed
        start, stop = columns.mine(mesh)
        self._owned, self._count = stop - start, len(indptr) - 1
        # Columns are numbered anew: this rank's own, and then its ghosts in the order that they arrive.
        indices = pattern.indices - indptr.dtype.type(start)
        outside = np.flatnonzero(indices.view(f"u{indices.itemsize}") >= self._owned)
        ghosts, which = np.unique(pattern.indices[outside].astype(np.int64), return_inverse=True)
        parts, starts, _ = columns.search
        near = np.searchsorted(starts, ghosts, "right") - 1
        group = AxisGroup(mesh, columns.axes)
        self._way = IndexTransfer(group, parts[near], ghosts - starts[near])
        indices[outside] = self._owned + np.argsort(self._way.order)[which]
        self._ghosts, self._asked = len(ghosts), mesh.backend.bring(self._way.asked)
        self._transfers: dict[Shape, Transfer] = {}
        places = None
        if transposed:
            numbers = np.arange(len(indices), dtype=indices.dtype)
            extent = self._owned + self._ghosts
            turned = scipy.sparse.csr_array(
                (numbers, indices, indptr), (self._count, extent)
            ).tocsc()
            arrays = turned.indptr, turned.indices, turned.data
            indptr, indices, places = (np.asarray(array, indptr.dtype) for array in arrays)
            inner, outer = np.array([[[0, self._owned]], [[self._owned, extent]]])
        else:
            needy = np.zeros(self._count + 2, bool)
            needy[np.searchsorted(indptr, outside.astype(indptr.dtype), "right")] = True
            edges = np.flatnonzero(needy[1:] != needy[:-1])
            inner, outer = np.array([0, *edges, self._count]).reshape(-1, 2), edges.reshape(-1, 2)
        self._product = portable(sparse.Product, mesh.backend)(
            indptr, indices, places, [inner, outer]
        )

    def __call__(self, data: Array, x: Array) -> Array:
        empty, row = self._backend.empty, x.shape[1:]
        if (transfer := self._transfers.get(row)) is None:
            transfer = self._transfers[row] = self._way.planned(row, delivers=self._transposed)
        if not self._transposed:
            out, ghosts = (empty((n, *row), x.dtype) for n in (self._count, self._ghosts))
            pending = transfer.start(x.take(self._asked, 0), ghosts)
            self._product(0, data, x, None, out)
            transfer.wait(pending)
            self._product(1, data, x, ghosts, out)
            return out
        # Here the ghosts are addends of other ranks' rows, so they are made first.
        out = empty((self._owned + self._ghosts, *row), x.dtype)
        arrived = empty((len(self._asked), *row), x.dtype)
        self._product(1, data, x, None, out)
        pending = transfer.start(out[self._owned :], arrived)
        self._product(0, data, x, None, out)
        transfer.wait(pending)
        if arrived.size:
            portable(np.add, self._backend).at(out, (self._asked,), arrived)
        return out[: self._owned]


@operator("sparse product")
def PRODUCT(
    data: DTensorSpec,
    x: DTensorSpec,
    pattern: Any,
    *,
    rows: Split,
    columns: Split,
    transposed: bool,
) -> Plan:
    """Multiply by the matrix that has these values on a pattern, or by its transpose."""
    mesh, dtype = (
        x.mesh,
        np.result_type(data.dtype, x.dtype, np.float32 if x.dtype == "e" else bool),
    )
    if dtype.char in "gG":
        raise TypeError(f"dtype {dtype} is not supported: use .astype")
    rest = [Split.whole(extent) for extent in x.shape[1:]]
    given, made = (rows, columns) if transposed else (columns, rows)
    dense, summed = mesh.backend.xp.ascontiguousarray, np.int64 if dtype.kind == "b" else dtype

    def kernel(values: Array, block: Array, pattern: Pattern) -> Array:
        if (product := pattern.products.get((columns, transposed))) is None:
            if len(pattern.products) >= _MOST_KEPT:
                pattern.products.clear()
            product = pattern.products[columns, transposed] = _Ghosted(pattern, columns, transposed)
        return product(dense(values), dense(block, summed)).astype(dtype, copy=False)

    with_steps(kernel, AxisGroup(mesh) if columns.axes else LAUNCH)
    result = DTensorSpec.of(mesh, [made, *rest], dtype)
    return Plan(kernel, result, [data, x.replace(splits=[given, *rest])], trusted=True)


def multiply(pattern: Pattern, data: DTensor, x: DTensor, transposed: bool) -> DTensor:
    """Return the product with a tensor of one or two dims. Collective."""
    columns = x.spec.splits[0]
    # An operand stays where it is if every rank has all of it, or its own rows of it.
    if transposed or not (x.spec.is_replicated or columns.axes == pattern.rows.axes):
        columns = pattern.columns
    made: DTensor = apply(
        PRODUCT, data, x, pattern, rows=pattern.rows, columns=columns, transposed=transposed
    )
    return made


def _to_values(g: DTensor, x: DTensor, pattern: Pattern, transposed: bool) -> DTensor:
    """The outer product of the gradient and the operand, at the entries only."""
    triplets, factors = pattern.triplets(), (g, x.conj())
    left = lists.taken(factors[transposed], triplets.row, pattern.entries)
    terms: DTensor = left * lists.taken(factors[not transposed], triplets.col, pattern.entries)
    return terms if terms.ndim == 1 else terms.sum(1)


PRODUCT.differentiate(
    data=_to_values,
    x=lambda g, data, pattern, transposed: multiply(pattern, data.conj(), g, not transposed),
)
PRODUCT.linear_in("data")
PRODUCT.linear_in("x")
