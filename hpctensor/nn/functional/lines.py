"""Lines: a tensor seen as runs along some dims, about which the ranks that share them pool statistics."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.steps import Planned, with_steps
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array
from hpctensor_kernels.rows import RowFormula, Share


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
        self.group, self._reducers = AxisGroup(spec.mesh, self.axes), dict[Any, Any]()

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

    def local(self, formula: RowFormula, *operands: Any) -> Any:
        """Run a formula on this rank's blocks, as if they held whole lines."""
        return formula(self.spec.mesh.backend, *operands, dims=self.dims)

    def pooled(self, formula: RowFormula, *operands: Any) -> Any:
        """Run a formula on whole lines. If they are cut, each of its folding passes has an all-reduce."""
        spec, share = self.spec, None
        if self.group.size > 1:
            length = math.prod(spec.shape[dim] for dim in self.dims)
            share = Share(spec.box[self.dims[0]][0], length, self._pool)
        return formula(spec.mesh.backend, *operands, dims=self.dims, share=share)

    def kernel(self, formula: RowFormula) -> Planned:
        """Return the kernel that runs a formula on whole lines."""
        return with_steps(partial(self.pooled, formula), self.group)

    def _pool(self, totals: Array, how: str) -> Array:
        key = totals.shape, totals.dtype, how
        if key not in self._reducers:
            self._reducers[key] = self.group.all_reducer(*key[:2], getattr(np, how))
        return self._reducers[key](totals)
