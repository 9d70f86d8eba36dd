"""IndexTransfer: a reusable exchange of the rows that lists of indices name, like PETSc's star forest.

A ``Transfer`` moves boxes, which follow from specs. These rows depend on data, so their owners are
told once which they are. After that only the rows travel, in either direction.
"""

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.transfer import Transfer
from hpctensor.layout.split import Shape
from hpctensor_kernels import Array, backend_of
from hpctensor_kernels.portable import portable

#: Among this many ranks, a vectorised pass for each beats a search or a sort.
FEW_RANKS = 3


class IndexTransfer:
    """This rank's requests for rows, and the other members' for its own. Making one is collective."""

    def __init__(self, group: AxisGroup, members: Array, offsets: Array) -> None:
        """Request ``k`` is for row ``offsets[k]`` of member ``members[k]``, and is dropped without one."""
        self._group = group
        #: The numbers of this rank's requests, in the order in which their rows travel.
        self.order, self._counts = _grouped(members, group.size)
        #: The offsets of the rows that are asked of this rank, member by member.
        self.asked, self._asked_counts = group.all_to_all(offsets[self.order], self._counts)
        #: How many of those come from the members before this one.
        self.earlier = sum(self._asked_counts[: group.rank])

    def fetch(self, rows: Array) -> Array:
        """Give the rows that are ``asked`` for, and return those of the requests, in ``order``."""
        return self._group.all_to_all(rows, self._asked_counts, self._counts)[0]

    def deliver(self, rows: Array) -> Array:
        """Give a row for each request, in ``order``, and return one for each that is ``asked`` for."""
        return self._group.all_to_all(rows, self._counts, self._asked_counts)[0]

    def planned(self, row: Shape, *, delivers: bool) -> Transfer:
        """Return what ``fetch`` or ``deliver`` does for rows of a shape, to overlap it with work."""
        counts = self._asked_counts, self._counts
        return self._group.row_transfer(counts[delivers], counts[not delivers], row)


def _grouped(members: Array, size: int) -> tuple[Array, list[int]]:
    """Return the requests sorted by member, without the dropped, and how many each member gets."""
    if size <= FEW_RANKS or not members.size:
        groups = [np.flatnonzero(members == member) for member in range(min(size, FEW_RANKS))]
        return np.concatenate(groups), [*map(len, groups), *[0] * (size - len(groups))]
    counts = portable(np.bincount, backend_of(members))(members, minlength=size)[:size].tolist()
    return np.argsort(members, kind="stable")[: sum(counts)], counts
