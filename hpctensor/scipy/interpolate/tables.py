"""Evaluating one of SciPy's interpolants, of which every rank has a copy, on each block of points."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape, Split
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Rule
from hpctensor_kernels import Array


@operator("interpolate_table")
def LOOK_UP(
    function: type,
    points: DTensorSpec,
    *,
    vectors: bool,
    before: Shape,
    after: Shape,
    dtype: "np.dtype[Any]",
    checked: bool,
) -> Plan:
    """Call a function of host arrays, whose result has dims ``before`` and ``after`` the points'.

    With ``vectors``, a point's coordinates lie along the last dim. If the function may raise on some
    points, ``checked`` has every rank raise.
    """
    labels, backend = tuple(range(points.ndim)), points.mesh.backend
    rule = Rule((labels,), labels, frozenset(labels[-1:] if vectors else ()))
    (points,) = choose(rule, [points], dtype).operands
    kept = points.splits[: points.ndim - vectors]
    splits = (*map(Split.whole, before), *kept, *map(Split.whole, after))
    result = DTensorSpec.of(points.mesh, splits, dtype)
    group = AxisGroup(points.mesh, points.tiling.axes if checked else ())

    def kernel(function: Callable[[Array], Array], block: Array) -> Array:
        with group.agreement():
            values = function(backend.to_host(block)) if block.size else ()
        return backend.bring(np.asarray(values, dtype).reshape(result.local_shape))

    return Plan(with_steps(kernel, group), result, (points,), scalar=False)
