"""Lines: a tensor seen as runs along some dims, about which the ranks that share them pool statistics."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hpctensor.comm.collectives import Team
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array
from hpctensor_kernels.formula import Formula


class Lines:
    """The part of a plan that works along ``dims`` of a tensor, which stays where it is."""

    def __init__(self, spec: DTensorSpec, dims: Iterable[int]) -> None:
        self.spec, self.dims = spec, tuple(dims)
        #: The mesh axes that cut the lines.
        self.axes = [axis for dim in self.dims for axis in spec.splits[dim].axes]
        #: The spec of one value for each line, with the dims kept, and with them dropped.
        self.kept = spec.replace(
            splits=[Split.whole(1) if d in self.dims else s for d, s in enumerate(spec.splits)]
        )
        self.dropped = spec.replace(
            splits=[s for d, s in enumerate(spec.splits) if d not in self.dims]
        )
        self._team, self._reducers = Team(spec.mesh, self.axes), dict[Any, Any]()

    def aligned(self, *operands: Any) -> list[DTensorSpec]:
        """Return the specs in which operands broadcast against the tensor's blocks. Others are skipped."""
        return [
            other.replace(
                splits=[
                    split if n == split.extent else Split.whole(1)
                    for n, split in zip(
                        other.shape, self.spec.splits[self.spec.ndim - other.ndim :], strict=True
                    )
                ]
            )
            for other in operands
            if isinstance(other, DTensorSpec)
        ]

    def local(self, formula: Formula, *operands: Any) -> Any:
        """Run a formula on this rank's blocks."""
        return formula(self.spec.mesh.backend, *operands, dims=self.dims)

    def pooled(self, formula: Formula, *operands: Any) -> Array:
        """Reduce whole lines, with one all-reduce if they are cut. Several totals come stacked."""
        totals = np.asarray(self.local(formula, *operands))
        if formula not in self._reducers:
            combine = getattr(np, str(formula.folds[0]))
            self._reducers[formula] = self._team.all_reducer(totals.shape, totals.dtype, combine)
        return self._reducers[formula](totals)
