"""Where a matrix's entries are, as triplets on any ranks or as each rank's compressed rows.

Neither holds values, and neither ever changes. So what is worked out from one, such as where each
triplet goes or which entries a product must fetch, is kept with it, for any values. All ranks hold
the same objects and make the same calls, so they always agree on what is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.index_transfer import IndexTransfer
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.state import need_values
from hpctensor.core.tensor import DTensor
from hpctensor.layout.split import Split
from hpctensor.scipy.sparse import lists
from hpctensor_kernels import Array

#: How many transpositions in a row are kept. A loop that goes on changing a matrix's format would
#: otherwise leave a chain of all its patterns, for as long as the first one lives.
_MOST_TURNS = 4


@dataclass(eq=False)
class Triplets:
    """A row and a column for each entry, in any order and on any rank, with repeats."""

    mesh: ProcessMesh
    shape: tuple[int, int]
    entries: Split
    row: Array
    col: Array
    #: How the rows are cut once they are assembled.
    rows: Split

    @cached_property
    def T(self) -> "Triplets":
        """The same entries in the transposed matrix."""
        rows = columns_for(self.mesh, self.shape, self.rows)
        return Triplets(self.mesh, self.shape[::-1], self.entries, self.col, self.row, rows)

    @cached_property
    def assembly(self) -> "Assembly":
        """These triplets as compressed rows. Collective."""
        return assemble(self.mesh, self.shape, self.rows, [(self.row, self.col)])


@dataclass(eq=False)
class Pattern:
    """This rank's rows in SciPy's CSR arrays, with global column indices."""

    mesh: ProcessMesh
    shape: tuple[int, int]
    rows: Split
    entries: Split
    indptr: Array
    indices: Array
    #: Whether on all ranks each row's columns ascend, without repeats.
    canonical: bool
    #: What products have planned, and the unions with other patterns. A union that is one of the
    #: two has None as its pattern, so that it keeps neither alive.
    products: dict[Any, Any] = field(default_factory=dict)
    unions: "WeakKeyDictionary[Pattern, Any]" = field(default_factory=WeakKeyDictionary)
    #: How many kept transpositions lead to this pattern, and its own.
    turns: int = 0
    _transposition: "Assembly | None" = None

    @classmethod
    def of(
        cls,
        mesh: ProcessMesh,
        rows: Split,
        columns: int,
        indptr: Array,
        indices: Array,
        canonical: bool,
    ) -> "Pattern":
        """Return the pattern of each rank's rows. Collective."""
        entries = lists.following(mesh, len(indices))
        index = lists.index_dtype(columns, rows.longest + 1, entries.longest)
        indptr, indices = (np.ascontiguousarray(array, index).view() for array in (indptr, indices))
        indptr.flags.writeable = indices.flags.writeable = False
        return cls(mesh, (rows.extent, columns), rows, entries, indptr, indices, canonical)

    @property
    def columns(self) -> Split:
        """How the transposed matrix's rows are cut."""
        return columns_for(self.mesh, self.shape, self.rows)

    def triplets(self) -> Triplets:
        """Return the row and the column of each entry."""
        row = np.repeat(lists.numbers(self.mesh, self.rows), np.diff(self.indptr))
        return Triplets(self.mesh, self.shape, self.entries, row, self.indices, self.rows)

    def block(self, values: Array) -> Any:
        """Return this rank's rows as a SciPy matrix, which shares our arrays."""
        shape = len(self.indptr) - 1, self.shape[1]
        block = scipy.sparse.csr_array(shape, dtype=values.dtype)
        block.data, block.indices, block.indptr = values, self.indices, self.indptr
        return block

    def global_indptr(self) -> DTensor:
        """Return where each row of the whole matrix starts, and where the last one ends."""
        first, *others = self.rows.lengths.tolist()
        split = Split.from_lengths(self.rows.axes, [first + 1, *others])
        part = self.indptr[self.mesh.rank != 0 :].astype(np.intp)
        return lists.listed(self.mesh, split, part + lists.start_of(self.mesh, self.entries))

    def transposition(self) -> "Assembly":
        """Return the canonical pattern of the transposed matrix. Collective."""
        made = self._transposition or self.triplets().T.assembly
        if self.turns < _MOST_TURNS:
            self._transposition, made.pattern.turns = made, self.turns + 1
        return made

    @cached_property
    def sorting(self) -> "Assembly":
        """The canonical pattern of this matrix. Collective."""
        return self.triplets().assembly

    def union(self, other: "Pattern") -> "Assembly":
        """Return the pattern that has the entries of two canonical ones, which is one of them if
        that has them all. So ``A = A + B`` in a loop makes no new pattern. Collective."""
        if other not in self.unions:
            parts = [(both.row, both.col) for both in (self.triplets(), other.triplets())]
            made, positions = assemble(self.mesh, self.shape, self.rows, parts)
            is_old = any(x.rows is made.rows and x.entries is made.entries for x in (self, other))
            self.unions[other] = None if is_old else made, positions
        new, positions = self.unions[other]
        return Assembly(new or max(self, other, key=lambda x: x.entries.extent), positions)

    @cached_property
    def _bounds(self) -> DTensor:
        """Each row's first entry, and its number of entries."""
        starts = self.indptr[:-1].astype(np.int64) + lists.start_of(self.mesh, self.entries)
        return lists.listed(
            self.mesh.on("cpu"), self.rows, np.stack([starts, np.diff(self.indptr)], 1)
        )

    def select(self, wanted: Array, rows: Split) -> tuple["Pattern", Array]:
        """Return the pattern of the rows that each rank wants, and their entries' positions. Collective."""
        host = self.mesh.on("cpu")
        starts, counts = lists.part_of(lists.taken(self._bounds, wanted, rows), host, rows).T
        positions = lists.ranges(starts, counts)
        entries = lists.following(host, len(positions))
        indices = lists.taken(lists.listed(host, self.entries, self.indices), positions, entries)
        indptr, indices = np.append(0, counts.cumsum()), lists.part_of(indices, host, entries)
        return Pattern.of(
            self.mesh, rows, self.shape[1], indptr, indices, self.canonical
        ), positions

    @cached_property
    def _numbered(self) -> Any:
        """The block, with each entry's position plus one as its value."""
        return self.block(np.arange(len(self.indices)) + (self.entries.mine(self.mesh)[0] + 1))

    def locate(self, row: Array, col: Array) -> Array:
        """Return the positions of entries in a canonical pattern, or -1 for those it lacks. Collective."""
        way = _to_owners(self.mesh, self.rows, row)
        asked = way.asked - self.rows.mine(self.mesh)[0], way.deliver(col[way.order])
        found = self._numbered[asked] - 1 if len(way.asked) else np.empty(0, np.int64)
        positions = np.empty(len(row), np.int64)
        positions[way.order] = way.fetch(found)
        return positions


class Assembly(NamedTuple):
    """A canonical pattern, and for each list of triplets that made it, their entries' positions."""

    pattern: Pattern
    positions: list[Array]

    def values(self, *parts: DTensor | None, dtype: Any = None) -> DTensor:
        """Return the entries' values, given those of each list. Repeats are summed. Collective."""
        given = [(at, x) for at, x in zip(self.positions, parts, strict=True) if x is not None]
        dtype = np.result_type(*(x.dtype for _, x in given)) if dtype is None else dtype
        return lists.summed(self.pattern.mesh, self.pattern.entries, dtype, given)


def columns_for(mesh: ProcessMesh, shape: tuple[int, int], rows: Split) -> Split:
    """Return how a matrix's columns are cut: in a square one, as its rows are."""
    return rows if shape[0] == shape[1] else lists.balanced(mesh, shape[1])


def assemble(
    mesh: ProcessMesh, shape: tuple[int, int], rows: Split, parts: Sequence[tuple[Array, Array]]
) -> Assembly:
    """Send the rows and columns in some lists of triplets to their rows' owners. Collective."""
    index = lists.index_dtype(*shape)
    row, col = (_joined([part[k] for part in parts], index) for k in (0, 1))
    start, stop = rows.mine(mesh)
    away = np.flatnonzero((row < start) | (row >= stop))
    way = _to_owners(mesh, rows, row[away])
    away = away[way.order]
    # Those that have left count as one more row, which is then dropped.
    given, row = len(row), np.concatenate([row, way.asked])
    row -= start
    row[away] = stop - start
    col = _joined([col, way.deliver(col[away])], index)
    indptr, indices, positions = _compress(row, col, (stop - start, shape[1]))
    del row, col
    pattern = Pattern.of(mesh, rows, shape[1], indptr, indices, True)
    positions = positions.astype(lists.index_dtype(pattern.entries.extent), copy=False)
    positions += pattern.entries.mine(mesh)[0]
    positions[away] = way.fetch(positions[given:])
    cuts = np.cumsum([len(part[0]) for part in parts], dtype=int)
    return Assembly(pattern, np.split(positions, cuts)[:-1])


def _joined(parts: Sequence[Array], dtype: Any) -> Array:
    parts = [part for part in parts if len(part)] or [np.empty(0, dtype)]
    return np.concatenate(parts, dtype=dtype) if len(parts) > 1 else np.asarray(parts[0], dtype)


def _to_owners(mesh: ProcessMesh, rows: Split, row: Array) -> IndexTransfer:
    """Tell the owners of some rows which they are. Collective."""
    need_values("building a sparse matrix")
    owners = np.searchsorted(rows.lengths.cumsum().astype(row.dtype), row, "right")
    return IndexTransfer(AxisGroup(mesh), owners.astype(np.min_scalar_type(mesh.size)), row)


def _compress(row: Array, col: Array, shape: tuple[int, int]) -> tuple[Array, Array, Array]:
    """Return canonical CSR arrays, and the entry of each triplet. Those after the last row have none."""
    count = len(row)
    # With a column for each triplet, SciPy's change of format sorts the triplets' numbers by row.
    index = lists.index_dtype(count, shape[0] + 1)
    spread = col, row, np.arange(count + 1, dtype=index)
    by_row = scipy.sparse.csc_array(spread, shape=(shape[0] + 1, count)).tocsr()
    del spread
    kept = int(by_row.indptr[-2])
    arrays = by_row.indices[:kept], by_row.data[:kept], by_row.indptr[:-1]
    block = scipy.sparse.csr_array(arrays, shape=shape)
    block.sort_indices()
    new = np.ones(kept + 1, bool)
    np.not_equal(block.indices[1:], block.indices[:-1], out=new[1:-1])
    new[block.indptr] = True
    entry = np.cumsum(new, dtype=index)
    entry -= 1
    positions = np.zeros(count, index)
    positions[block.data] = entry[:-1]
    indices = block.indices if entry[-1] == kept == count else block.indices[new[:-1]]
    return entry[block.indptr], indices, positions
