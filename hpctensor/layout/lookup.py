"""The layouts in which a table is read or written at positions that index tensors give.

The *selected* tensor is what a gather returns and what a scatter is given. Each dim of the table
is either *indexed*, by one index tensor, or *kept* as a dim of the selected tensor. The other dims
of that are *listed*: they only run over the indices.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape, Split

#: For each dim of the table, the dim of the selected tensor that it is kept as, or None.
Kept = tuple[int | None, ...]


class Lookup(NamedTuple):
    """The roles of the dims, and the selected shape. Index tensors have as many dims as that."""

    kept: Kept
    shape: Shape
    #: The selected dims along which positions differ: the listed, and those kept that an index spans.
    varying: tuple[int, ...]

    @staticmethod
    def of(table: Shape, kept: Kept, indices: Shape) -> "Lookup":
        """Describe a lookup by indices that broadcast to the shape ``indices``."""
        shape = tuple(table[kept.index(r)] if r in kept else n for r, n in enumerate(indices))
        varying = tuple(r for r, n in enumerate(indices) if r not in kept or n != 1)
        return Lookup(kept, shape, varying)

    @property
    def indexed(self) -> list[int]:
        """The table's dims that have an index."""
        return [dim for dim, r in enumerate(self.kept) if r is None]

    @property
    def listed(self) -> list[int]:
        """The selected dims that are no dim of the table."""
        return [r for r in self.varying if r not in self.kept]

    @property
    def carried(self) -> list[int]:
        """The selected dims that travel whole with each position, as a row."""
        return [r for r in range(len(self.shape)) if r not in self.varying]

    @property
    def positions(self) -> int:
        """The number of positions."""
        return math.prod(self.shape[r] for r in self.varying)

    def owners(self, table: DTensorSpec) -> list[int]:
        """Return the mesh axes along which a position decides who holds its row."""
        return [axis for dim in self.indexed for axis in table.splits[dim].axes]

    def deepened(self, table: DTensorSpec, axes: Sequence[int]) -> DTensorSpec:
        """Return the table's spec with these mesh axes cutting its longest indexed dim."""
        if not axes:
            return table
        splits = [
            Split.balanced(table.mesh, [a for a in split.axes if a not in axes], split.extent)
            if set(split.axes) & set(axes)
            else split
            for split in table.splits
        ]
        dim = max(self.indexed, key=table.shape.__getitem__)
        splits[dim] = Split.balanced(table.mesh, [*splits[dim].axes, *axes], table.shape[dim])
        return table.replace(splits=splits)

    def clashes(self, table: DTensorSpec, indices: Sequence[DTensorSpec]) -> list[int]:
        """Return the mesh axes that cut both a kept dim of the table and the list of positions."""
        cutting = {a for index in indices for r in self.listed for a in index.splits[r].axes}
        return sorted(cutting & set(table.tiling.axes) - set(self.owners(table)))

    def selected(
        self, table: DTensorSpec, others: Sequence[DTensorSpec], axes: Sequence[int]
    ) -> DTensorSpec:
        """Lay out the selected tensor: kept dims as in the table, and the list over ``axes``.

        The list keeps the ranges that one of ``others`` has, where it can.
        """
        splits = [
            table.splits[self.kept.index(r)] if r in self.kept else Split.whole(n)
            for r, n in enumerate(self.shape)
        ]
        free = [a for a in dict.fromkeys(axes) if all(a not in split.axes for split in splits)]
        for other in sorted(others, key=lambda spec: -spec.nbytes):
            for r in self.listed:
                split = other.splits[r]
                if (
                    split.extent == self.shape[r]
                    and not splits[r].axes
                    and {*split.axes} <= {*free}
                ):
                    splits[r], free = split, [a for a in free if a not in split.axes]
        if free and self.listed:
            # The first dim that is long enough, since ranks then hold the list in its own order.
            enough = 4 * table.mesh.parts(free)
            r = max(self.listed, key=lambda r: min(splits[r].longest, enough))
            splits[r] = Split.balanced(table.mesh, [*splits[r].axes, *free], self.shape[r])
        return table.replace(splits=splits)


def aligned(operand: DTensorSpec, selected: DTensorSpec) -> DTensorSpec:
    """Return the spec in which an index or the values broadcast to blocks of the selected tensor."""
    pairs = zip(operand.shape, selected.splits, strict=True)
    return operand.replace(splits=[Split.whole(1) if n == 1 else split for n, split in pairs])
