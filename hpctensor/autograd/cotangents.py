"""Gradients on their way back: through views and writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd.graph import Hop
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply, lay_out
from hpctensor.core.op import Plan, operator
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.core.views import select
from hpctensor.layout.selection import Selection, Walk
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.dtypes import FLOAT32, accumulator, is_float
from hpctensor_kernels.mixed_precision import cast_block

#: Summing this many elements over ranks costs about as little as summing a few.
_SMALL_SIZE = 4096


def spread(value: Any, spec: DTensorSpec) -> DTensor:
    """Return a new tensor with a spec, filled by broadcasting. Each rank makes only its part."""
    result: DTensor = FUNCTIONS["empty"](
        spec.shape, spec.dtype, placements=spec.replace(partial=())
    )
    assign(result, value)
    return result


def fitted(gradient: DTensor, spec: DTensorSpec) -> DTensor:
    """Undo the broadcasting and the cast that an operand with this spec went through."""
    if gradient._spec.shape != spec.shape:
        lead = gradient.ndim - spec.ndim
        if lead > 0:
            gradient, lead = _summed(gradient, tuple(range(lead))), 0
        gradient = gradient[(None,) * -lead] if lead else gradient
        if dims := tuple(d for d, n in enumerate(spec.shape) if n == 1 != gradient.shape[d]):
            gradient = _summed(gradient, dims, keepdims=True)
        if gradient.shape != spec.shape:
            gradient = spread(gradient, spec.replace(dtype=gradient.dtype))
    if gradient._spec.dtype != spec.dtype:
        drops = gradient.dtype.kind == "c" != spec.dtype.kind
        gradient = retyped(gradient.real if drops else gradient, spec.dtype)
    return gradient


def _summed(gradient: DTensor, dims: tuple[int, ...], keepdims: bool = False) -> Any:
    """Sum along some dims. The sum over ranks stays pending, which that of float16 wouldn't."""
    if gradient._spec.dtype.char != "e":
        return gradient.sum(dims, keepdims=keepdims)
    addends = retyped(gradient, FLOAT32) if gradient._spec.partial else gradient
    return retyped(addends.sum(dims, FLOAT32, keepdims=keepdims), gradient.dtype)


@operator("cast of Partial", takes_partial=True)
def _RETYPE(x: DTensorSpec, *, dtype: "np.dtype[Any]") -> Plan:
    """Cast the addends of a pending sum. Those of a half type are float32."""
    result = x.replace(dtype=dtype)
    return Plan(lambda block: cast_block(block, result.block_dtype), result, scalar=False)


_RETYPE.differentiate(x=lambda g: g)
_RETYPE.linear_in("x")


def retyped(tensor: DTensor, dtype: "np.dtype[Any]") -> DTensor:
    """Cast a tensor, if need be. Between real floating types, a pending sum stays pending."""
    spec = tensor._spec
    if spec.dtype == dtype:
        return tensor
    if spec.partial and is_float(spec.dtype) and is_float(dtype):
        return apply(_RETYPE, tensor, dtype=dtype)  # type: ignore[no-any-return]
    return tensor.astype(dtype)


@operator("view of Partial", takes_partial=True)
def _REARRANGE(x: DTensorSpec, *, selection: Selection) -> Plan:
    """Reorder the dims of addends without summing or copying them. Nothing writes to either."""
    spec = selection.spec(x)
    index, order = selection.local_index(x, spec)

    def kernel(block: Any) -> Any:
        return block[index].transpose(order) if block.size else block.reshape(spec.local_shape)

    return Plan(kernel, spec, scalar=False, trusted=True)


_REARRANGE.differentiate(
    x=lambda g, x_spec, selection: unview(g, Hop(selection, x_spec.replace(partial=()), g._spec))[0]
)
_REARRANGE.linear_in("x")


def rearranged(tensor: DTensor, selection: Selection) -> DTensor:
    """Select every element of a gradient once, as a transpose does. A pending sum stays pending."""
    if not selection.shape and tensor.ndim:
        return tensor.sum()  # type: ignore[no-any-return]
    if tensor._spec.partial:
        order = tensor._geometry.select(selection).order
        return lay_out(apply(_REARRANGE, tensor, selection=selection), order)
    view = select(tensor, selection)
    assert view._view is not None and view._base is not None
    undone = view._view.selection == Selection.everything(view._base.shape)
    return view._base if undone else view


@operator("slice of Partial", takes_partial=True)
def _AS_ADDEND(g: DTensorSpec, *, selection: Selection, base: DTensorSpec) -> Plan:
    """Put each rank's block of a slice's gradient among zeros, as its addend of a replicated base's."""
    index, order = selection.local_index(base, selection.spec(base))

    def kernel(block: Any) -> Any:
        total = base.mesh.backend.empty(base.shape, accumulator(g.dtype))
        total.fill(0)
        if block.size:
            total[index].transpose(order)[g.local_slices] = block
        return total

    return Plan(kernel, base.replace(dtype=g.dtype, partial=[*g.partial, *g.tiling.axes]))


_AS_ADDEND.differentiate(g=lambda total, selection: select(total, selection))
_AS_ADDEND.linear_in("g")


def joins_pending_sum(gradient: DTensor, selection: Selection, base: DTensorSpec) -> bool:
    """Slices of a parameter would each communicate. Tell whether one should become an addend instead."""
    sharded = base.is_replicated and not gradient._spec.is_replicated and selection.shape
    return bool(sharded) and base.size <= max(_SMALL_SIZE, 4 * gradient.size)


def as_addend(gradient: DTensor, selection: Selection, base: DTensorSpec) -> DTensor:
    """Return a replicated base's gradient as a pending sum, given a slice's."""
    return apply(_AS_ADDEND, gradient, selection=selection, base=base)  # type: ignore[no-any-return]


def compact(gradient: DTensor, selection: Selection) -> tuple[DTensor, Selection]:
    """Sum over the dims along which a selection repeats its base."""
    dims = tuple(dim for dim in selection.repeated if selection.shape[dim] != 1)
    if not dims:
        return gradient, selection
    gradient = _summed(gradient, dims, keepdims=True)
    return gradient, selection._replace(shape=gradient.shape)


def inverse(selection: Selection, base: DTensorSpec) -> Selection | None:
    """Return the selection that undoes one which takes every element once, or else None."""
    if math.prod(selection.shape) != base.size or not base.size:
        return None
    walks = [Walk(0)] * len(selection.shape)
    for dim, (start, step, walked) in enumerate(selection.walks):
        if walked is not None and base.shape[dim] > 1:
            walks[walked] = Walk(start, step, dim)
        elif walked is not None:
            walks[walked] = Walk(0, 1, dim)
    return Selection(base.shape, tuple(walks))


class Overlapping(NamedTuple):
    """The ``Alias.again`` of a read-only view in which an element of the base may come many times."""

    take: Callable[[DTensor], DTensor]
    #: The base's gradient as a new tensor, given the view's gradient and the base's spec.
    adjoint: Callable[[DTensor, DTensorSpec], DTensor]


def follow(tensor: DTensor, path: Sequence[Hop]) -> DTensor:
    """Take the views of a path, of a tensor shaped like its owner."""
    for how, _, view in path:
        if isinstance(how, Selection):
            tensor = select(tensor, how) if how.shape else tensor[tuple(w.start for w in how.walks)]
        elif isinstance(how, Overlapping):
            tensor = how.take(tensor)
        else:
            tensor = tensor.reshape(view.shape) if how == "reshape" else how[0](tensor, *how[1:])
    return tensor


def unwrite(gradient: DTensor, owned: bool, path: Sequence[Hop]) -> tuple[DTensor | None, DTensor]:
    """Divide the gradient of an owner between its values before a write, and the view that was written.

    The first may be the given tensor, changed, if the caller ``owned`` it.
    """
    if not path:
        return None, gradient
    (how, base, _), rest = path[0], path[1:]
    if how == "reshape" or (isinstance(how, Selection) and inverse(how, base)):
        before, part = unwrite(follow(gradient, path[:1]), owned, rest)
        return None if before is None else unview(before, path[0])[0], part
    view = follow(gradient, path[:1])
    before, part = unwrite(view.copy() if owned else view, owned, rest)
    gradient = gradient if owned else spread(gradient, base)
    assign(follow(gradient, path[:1]), 0 if before is None else before)
    return gradient, part


def unview(gradient: DTensor, hop: Hop, owned: bool = False) -> tuple[DTensor, bool]:
    """Return a base's gradient, given only that of one view of it, and whether it is owned."""
    how, base, _ = hop
    if isinstance(how, Overlapping):
        return how.adjoint(gradient, base), True
    if how == "reshape":
        return gradient.reshape(base.shape, copy=True if gradient._spec.partial else None), owned
    if isinstance(how, Selection):
        gradient, how = compact(gradient, how)
        if (undone := inverse(how, base)) is not None:
            return rearranged(gradient, undone), owned
        if joins_pending_sum(gradient, how, base):
            return as_addend(gradient, how, base), True
        # One element of a sharded gradient has no 0-d view.
        hop = hop._replace(how=how if how.shape else how._replace(shape=(1,)))
    whole = spread(0, base)
    assign(follow(whole, [hop]), gradient)
    return whole, True
