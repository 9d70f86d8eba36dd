"""Putting finished gradients in their final layout. Small pending sums share one all-reduce."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import Array

#: A block above the first size gains nothing from company, and a bucket is full at the second.
ALONE_BYTES, BUCKET_BYTES = 1 << 20, 16 << 20

Store = Callable[[DTensor], None]


@operator("gradient bucket", takes_partial=True)
def _SUM_TOGETHER(*specs: DTensorSpec) -> Plan:
    """Take the pending sums of several tensors with one all-reduce."""
    first, stops = specs[0], list(accumulate(math.prod(spec.local_shape) for spec in specs))
    spans = [slice(a, b) for a, b in zip([0, *stops], stops, strict=False)]
    reduce = AxisGroup(first.mesh, first.partial).all_reducer((stops[-1],), first.dtype, np.add)

    def kernel(*blocks: Array) -> list[Array]:
        flat = first.mesh.backend.empty((stops[-1],), first.block_dtype)
        for span, block in zip(spans, blocks, strict=True):
            flat[span].reshape(block.shape)[...] = block
        flat = reduce(flat)
        return [flat[span].reshape(block.shape) for span, block in zip(spans, blocks, strict=True)]

    results = tuple(spec.replace(partial=()) for spec in specs)
    return Plan(with_steps(kernel, LAUNCH, reduce), results, scalar=False, trusted=True)


_SUM_TOGETHER.differentiate_jointly(lambda gradients: gradients)


class Buckets:
    """Gradients that wait for an all-reduce. Only specs decide what goes together."""

    def __init__(self) -> None:
        self._waiting: dict[Any, list[tuple[DTensor, Store]]] = {}

    def deliver(self, gradient: DTensor, owned: bool, spec: DTensorSpec, store: Store) -> None:
        """Call ``store``, now or in ``flush``, with a plain, unshared gradient of this spec."""
        have = gradient._spec
        if have.partial and have.tiling == spec.tiling and _bytes(have) <= ALONE_BYTES:
            key = (have.mesh, have.partial, have.dtype)
            bucket = self._waiting.setdefault(key, [])
            bucket.append((gradient, store))
            if sum(_bytes(tensor._spec) for tensor, _ in bucket) >= BUCKET_BYTES:
                self._reduce(self._waiting.pop(key))
        elif owned and have is spec and gradient._view is None and type(gradient) is DTensor:
            store(gradient)
        else:
            store(gradient.reshard(spec))

    def flush(self) -> None:
        """Finish everything that waits."""
        while self._waiting:
            self._reduce(self._waiting.pop(next(iter(self._waiting))))

    @staticmethod
    def _reduce(bucket: list[tuple[DTensor, Store]]) -> None:
        # One tensor may be the gradient of two leaves, or have been summed for another use since.
        pending = [(tensor, store) for tensor, store in bucket if tensor._spec.partial]
        for tensor, store in bucket:
            if not tensor._spec.partial:
                store(tensor.reshard(tensor._spec))
        if pending:
            for total, (_, store) in zip(
                apply(_SUM_TOGETHER, *(t for t, _ in pending)), pending, strict=True
            ):
                store(total)


def _bytes(spec: DTensorSpec) -> int:
    return spec.largest_block * spec.block_dtype.itemsize
