"""Operations between canonical compressed rows. All are collective.

Each works out a pattern on the host, and then makes the values with operators on tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from hpctensor.autograd.tape import wanted
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.tensor import DTensor
from hpctensor.layout.split import Split
from hpctensor.scipy.sparse import lists
from hpctensor.scipy.sparse.pattern import Pattern, Triplets, assemble
from hpctensor_kernels import Array


class Csr(NamedTuple):
    """A pattern, and a value for each of its entries."""

    pattern: Pattern
    data: DTensor

    def block(self) -> Any:
        """Return this rank's rows as a SciPy matrix on the host, which nobody may change."""
        return self.pattern.block(lists.part_of(self.data, self.data.mesh, self.pattern.entries))


def from_parts(
    mesh: ProcessMesh,
    shape: tuple[int, int],
    parts: Sequence[tuple[Array, Array, DTensor]],
    dtype: Any,
    rows: Split | None = None,
) -> Csr:
    """Return the sum of some lists of rows, columns and values."""
    rows = rows or lists.balanced(mesh, shape[0])
    assembly = assemble(mesh, shape, rows, [part[:2] for part in parts])
    return Csr(assembly.pattern, assembly.values(*(part[2] for part in parts), dtype=dtype))


def filtered(a: Csr, keep: Array) -> Csr:
    """Return the entries for which each rank's mask is true. If that is all, return ``a``."""
    old, mesh = a.pattern, a.pattern.mesh
    if not lists.anywhere(mesh, not keep.all()):
        return a
    kept = np.flatnonzero(keep)
    indptr = np.searchsorted(kept, old.indptr)
    new = Pattern.of(mesh, old.rows, old.shape[1], indptr, old.indices[kept], old.canonical)
    return Csr(new, lists.taken(a.data, kept + old.entries.mine(mesh)[0], new.entries))


def sifted(triplets: Triplets, data: DTensor, keep: Array) -> tuple[Triplets, DTensor]:
    """Return the triplets for which each rank's mask is true, and their values."""
    mesh, kept = triplets.mesh, np.flatnonzero(keep)
    entries = lists.following(mesh, len(kept))
    new = Triplets(
        mesh, triplets.shape, entries, triplets.row[kept], triplets.col[kept], triplets.rows
    )
    return new, lists.taken(data, kept + triplets.entries.mine(mesh)[0], entries)


def nonzeros(a: Csr) -> Csr:
    """Return the entries that are not zero."""
    return filtered(a, lists.part_of(a.data != 0, a.data.mesh, a.pattern.entries))


def pruned(a: Csr) -> Csr:
    """Drop a result's zeros, as SciPy does, unless they need their gradients."""
    return a if wanted(a.data) else nonzeros(a)


def combined(function: Callable[[DTensor, DTensor], DTensor], a: Csr, b: Csr) -> Csr:
    """Apply a function that gives zero for two zeros, wherever either matrix has an entry."""
    if a.pattern is b.pattern:
        return pruned(Csr(a.pattern, function(a.data, b.data)))
    union = a.pattern.union(b.pattern)
    return pruned(
        Csr(union.pattern, function(union.values(a.data, None), union.values(None, b.data)))
    )


def transposed(a: Csr) -> Csr:
    """Return the transpose, in which the entries move to the owners of their columns."""
    turned = a.pattern.transposition()
    return Csr(turned.pattern, turned.values(a.data))


def rows_of(a: Csr, chosen: Array, rows: Split | None = None) -> Csr:
    """Return the matrix of the rows that each rank lists, which are then that rank's."""
    rows = rows or lists.following(a.pattern.mesh, len(chosen))
    pattern, positions = a.pattern.select(chosen, rows)
    return Csr(pattern, lists.taken(a.data, positions, pattern.entries))


def product(a: Csr, b: Csr) -> Csr:
    """Return the matrix product. Each rank fetches the rows of ``b`` that its columns name."""
    left, mesh = a.pattern, a.pattern.mesh
    shape, dtype = (left.shape[0], b.pattern.shape[1]), np.result_type(a.data.dtype, b.data.dtype)
    if wanted(a.data, b.data):
        # A triplet for every term, so that the operators on the values are recorded.
        right, values = rows_of(b, left.indices, left.entries)
        term = right.triplets().row
        row = left.triplets().row[term - left.entries.mine(mesh)[0]]
        values = lists.taken(a.data, term, right.entries) * values
        return from_parts(mesh, shape, [(row, right.indices, values)], dtype, left.rows)
    # SciPy's work space is as long as a row, so both blocks keep only the columns that they use.
    needed, first = _narrowed(a.block())
    columns, second = _narrowed(rows_of(b, needed).block())
    block = first @ second
    block.sort_indices()
    pattern = Pattern.of(mesh, left.rows, shape[1], block.indptr, columns[block.indices], True)
    return Csr(pattern, lists.listed(mesh, pattern.entries, block.data.astype(dtype, copy=False)))


def _narrowed(block: Any) -> tuple[Array, Any]:
    """Return the columns of a SciPy block that have entries, and the block with only those."""
    low, high = (block.indices.min(), block.indices.max() + 1) if block.nnz else (0, 0)
    if high - low <= 4 * block.nnz:  # Marking them takes a fraction of the time of a sort.
        used = np.zeros(high - low, bool)
        used[offsets := block.indices - low] = True
        columns, indices = (
            np.flatnonzero(used) + low,
            (used.cumsum(dtype=offsets.dtype) - 1)[offsets],
        )
    else:
        columns, indices = np.unique(block.indices, return_inverse=True)
    shape = block.shape[0], len(columns)
    return columns, scipy.sparse.csr_array((block.data, indices, block.indptr), shape=shape)


def kronecker(a: Csr, b: Csr) -> Csr:
    """Return the Kronecker product. Each rank fetches the rows of both that its own are made of."""
    mesh, (m, n), (p, q) = a.pattern.mesh, a.pattern.shape, b.pattern.shape
    rows = lists.balanced(mesh, m * p)
    factors = []
    for factor, row in zip((a, b), np.divmod(lists.numbers(mesh, rows), max(p, 1)), strict=True):
        needed, which = np.unique(row, return_inverse=True)
        fetched = rows_of(factor, needed)
        indptr = fetched.pattern.indptr.astype(np.int64)
        factors.append((fetched, indptr[which], np.diff(indptr)[which]))
    (a, a_starts, a_counts), (b, b_starts, b_counts) = factors
    # Each entry in a's row is followed by all of b's row.
    repeats = np.repeat(b_counts, a_counts)
    from_a = np.repeat(lists.ranges(a_starts, a_counts), repeats)
    from_b = lists.ranges(np.repeat(b_starts, a_counts), repeats)
    indices = a.pattern.indices.astype(lists.index_dtype(n * q, q))[from_a] * q
    indices += b.pattern.indices[from_b]
    indptr = np.append(0, (a_counts * b_counts).cumsum())
    pattern = Pattern.of(mesh, rows, n * q, indptr, indices, True)
    left, right = (
        lists.taken(x.data, np.add(at, x.pattern.entries.mine(mesh)[0], out=at), pattern.entries)
        for x, at in ((a, from_a), (b, from_b))
    )
    return Csr(pattern, left * right)


def diagonal(a: Csr, k: int) -> DTensor:
    """Return a diagonal. A square matrix's main one is cut as its rows are, and nothing is sent."""
    triplets, mesh, (m, n) = a.pattern.triplets(), a.pattern.mesh, a.pattern.shape
    length = max(min(m + k, n - k, m, n), 0)
    on = np.flatnonzero(triplets.col - triplets.row == k) if length else np.empty(0, int)
    values = lists.taken(
        a.data, on + triplets.entries.mine(mesh)[0], lists.following(mesh, len(on))
    )
    split = a.pattern.rows if length == m else lists.balanced(mesh, length)
    at = (triplets.row if k >= 0 else triplets.col)[on]
    return lists.summed(mesh, split, values.dtype, [(at, values)])
