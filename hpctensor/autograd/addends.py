"""Adding gradients that are laid out differently, as addends of a pending sum and so without messages."""

from typing import Any

from hpctensor.autograd.table_rows import nests
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import Array


def pending_sum(a: DTensor, b: DTensor) -> DTensor | None:
    """Return ``a + b`` as a new tensor that may be Partial, or None if ranks would have to communicate."""
    spec = _joint_spec(a._spec, b._spec)
    return None if spec is None else _as_addend(a, spec) + _as_addend(b, spec)


def _joint_spec(a: DTensorSpec, b: DTensorSpec) -> DTensorSpec | None:
    """Return a spec in which each rank can add its own blocks of two tensors, if there is one."""
    for outer, inner in ((a, b), (b, a)):
        pending = {*a.partial, *b.partial, *inner.tiling.axes} - {*outer.tiling.axes}
        if all(map(nests, outer.splits, inner.splits)):
            return outer.replace(partial=tuple(sorted(pending)))
    return None


@operator("gradient addend", takes_partial=True)
def _AS_ADDEND(x: DTensorSpec, *, spec: DTensorSpec) -> Plan:
    """Put each rank's block among zeros, as its addend of a pending sum. Of replicas, only one counts."""
    copies = [axis for axis in spec.partial if axis not in (*x.partial, *x.tiling.axes)]
    counts = x.mesh.rank is not None and not x.mesh.part(copies)
    place = tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(x.box, spec.box, strict=True))

    def kernel(block: Array) -> Array:
        addend = x.mesh.backend.xp.zeros(spec.local_shape, spec.block_dtype)
        if counts and block.size:
            addend[place] = block
        return addend

    return Plan(kernel, spec, scalar=False, trusted=True)


_AS_ADDEND.differentiate(x=lambda g: g)
_AS_ADDEND.linear_in("x")


def _as_addend(tensor: DTensor, spec: DTensorSpec) -> Any:
    return tensor if tensor._spec is spec else apply(_AS_ADDEND, tensor, spec=spec)
