"""Planning a product of two tensors, which streams in panels what it would otherwise assemble.

The contracted dim is cut into panels. While one is multiplied the next is on its way, and the two
together are no larger than a rank's own block.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.transfer import Transfer
from hpctensor.core.op import Plan, planned
from hpctensor.layout.routes import route
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split, box_shape
from hpctensor.sharding import cost
from hpctensor.sharding.planner import Layouts, choose
from hpctensor.sharding.rule import Rule
from hpctensor_kernels import Array
from hpctensor_kernels.cpu.blas import add_product
from hpctensor_kernels.cpu.pool import POOLED_BYTES
from hpctensor_kernels.portable import portable

#: Views two blocks as stacks of matrices whose product, reshaped, is the block of the result.
AsMatrices = Callable[[Array, Array], tuple[Array, Array]]
#: Starts fetching an operand's panel from its block. Calling the result waits for the panel.
Fetch = Callable[[Array], Callable[[], Array]]


def product_plan(
    rule: Rule,
    specs: Sequence[DTensorSpec],
    as_matrices: AsMatrices,
    direct: Callable[[Array, Array], Array] | None = None,
) -> Plan:
    """Plan a product under a rule. ``direct`` is a quicker kernel for small results."""
    layouts = choose(rule, specs, np.result_type(*(spec.dtype for spec in specs)))
    result, parts = layouts.result, layouts.result.mesh.parts
    shape, empty = result.local_shape, result.mesh.backend.empty

    matmul, add = (portable(f, result.mesh.backend) for f in (np.matmul, add_product))

    def begin(a: Array, b: Array, dtype: Any) -> Array:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        total = empty((*stack, a.shape[-2], b.shape[-1]), dtype)
        return matmul(a, b, out=total, dtype=dtype)

    def whole(a: Array, b: Array) -> Array:
        return begin(*as_matrices(a, b), result.dtype).reshape(shape)

    growth = [
        -(-parts(have.tiling.axes) // parts(want.tiling.axes))
        if have.nbytes > cost.GATHER_BYTES
        else 1
        for have, want in zip(specs, layouts.operands, strict=True)
    ]
    left = dict(zip(rule.operands[0], layouts.operands[0].splits, strict=True))
    summed = {
        label: s for label, s in left.items() if label is not None and label not in rule.result
    }
    if max(growth) == 1 or not summed:
        small = math.prod(shape) * result.dtype.itemsize < POOLED_BYTES
        return planned(
            layouts, portable(direct, result.mesh.backend) if direct and small else whole
        )

    label = max(summed, key=lambda label: summed[label].longest)
    steps = _steps(rule, specs, layouts.operands, growth, label)
    # NumPy accumulates half precision in single.
    work = np.float32 if result.dtype == np.float16 else result.dtype

    def streamed(*blocks: Array) -> Array:
        def start(step: Sequence[Fetch]) -> list[Callable[[], Array]]:
            return [fetch(block) for fetch, block in zip(step, blocks, strict=True)]

        total, coming = None, start(steps[0])
        for step in [*steps[1:], None]:
            a, b = as_matrices(*[wait() for wait in coming])
            coming = start(step) if step else []
            if total is None:
                total = begin(a, b, work)
            else:
                add(total, a, b)
        assert total is not None
        return total.reshape(shape).astype(result.dtype, copy=False)

    kept = (a if n > 1 else b for a, b, n in zip(specs, layouts.operands, growth, strict=True))
    return planned(Layouts(tuple(kept), result), streamed)


def _steps(
    rule: Rule,
    specs: Sequence[DTensorSpec],
    wanted: Sequence[DTensorSpec],
    growth: Sequence[int],
    label: Hashable,
) -> list[list[Fetch]]:
    """Return, for each panel of the factor ``label``, how each operand gets it."""
    mesh, dims = specs[0].mesh, [labels.index(label) for labels in rule.operands]
    split = wanted[0].splits[dims[0]]
    streams = [i for i, n in enumerate(growth) if n > 1]
    # Panels far below the size of a gather would only add messages.
    worthwhile = 8 * max(specs[i].nbytes for i in streams) // max(cost.GATHER_BYTES, 1)
    count = max(1, min(2 * max(growth), split.longest, worthwhile))
    # With one stream, ranks start at different panels, as in a ring, so that all send at once.
    # Two streams must meet in the same panel, so those go in one order everywhere.
    held, asked = specs[streams[0]].tiling.axes, wanted[streams[0]].tiling.axes
    ring = [axis for axis in held if axis not in asked and len(streams) == 1]
    leads = [seat * count // mesh.parts(ring) for seat in range(mesh.parts(ring))]

    def panels(step: int) -> Split:
        turns = [(step + lead) % count for lead in leads]
        ranges = [
            (a + (b - a) * turn // count, a + (b - a) * (turn + 1) // count)
            for a, b in split.ranges
            for turn in turns
        ]
        return Split((*split.axes, *ring), ranges)

    return [
        [
            _received(have, want, dim, cut) if n > 1 else _sliced(want, dim, cut)
            for have, want, dim, n in zip(specs, wanted, dims, growth, strict=True)
        ]
        for cut in map(panels, range(count))
    ]


def _received(have: DTensorSpec, want: DTensorSpec, dim: int, cut: Split) -> Fetch:
    panel, mesh = want.tiling.replace(dim, cut), have.mesh
    carry, shape = Transfer(mesh, route(have.tiling, panel), "panel"), box_shape(panel.box)

    def fetch(block: Array) -> Callable[[], Array]:
        target = mesh.backend.empty(shape, have.dtype)
        pending = carry.start(block, target)

        def wait() -> Array:
            carry.wait(pending)
            return target

        return wait

    return fetch


def _sliced(spec: DTensorSpec, dim: int, cut: Split) -> Fetch:
    (start, stop), origin = cut.mine(spec.mesh), spec.box[dim][0]
    index = (*[slice(None)] * dim, slice(start - origin, stop - origin))
    return lambda block: lambda: block[index]
