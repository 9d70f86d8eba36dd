"""Reshaping: a view where no element changes rank, and otherwise a copy tied to its base.

That copy takes one transfer, of the elements that change rank.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from hpctensor.autograd.graph import owner_of
from hpctensor.comm.job.runtime import DEBUG
from hpctensor.comm.moves import kind_of, mover
from hpctensor.comm.transfer import Transfer
from hpctensor.core.dispatch import apply, plan_for, readable
from hpctensor.core.observe.divergence import verify
from hpctensor.core.observe.profile import attributed
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensor
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.views import Alias, alias, as_array, oldest_source, read_only, viewable
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.reshape import GroupRows, detour, reshaped_in_place, resolve_shape
from hpctensor.layout.routes import route
from hpctensor.layout.spec import DTensorSpec, as_ints
from hpctensor.layout.split import Shape, Split, Tiling, box_shape
from hpctensor.ops.elementwise.casts import memory_order
from hpctensor_kernels import Array

__all__ = ["ravel", "reshape"]

#: A view with this many bases behind it is taken afresh, which frees those between.
_LONGEST_CHAIN = 8


def _recut(
    spec: DTensorSpec, layout: list[GroupRows], group: int, new: GroupRows
) -> Callable[[Array], Array]:
    """Plan the change of one group's rows. Blocks have two dims a group: its rows and their parts."""
    mesh, old = spec.mesh, layout[group]
    tiling = Tiling(
        mesh, tuple(s for rows in layout for s in (Split.whole(rows.count), rows.split))
    )
    single, dim = tiling.replace(2 * group, Split.whole(1)), 2 * group + 1
    shape = box_shape(tiling.replace(dim - 1, Split.whole(new.count)).replace(dim, new.split).box)
    before, width, new_width = (slice(None),) * (dim - 1), old.split.extent, new.split.extent
    legs: list[tuple[Transfer, Any, Any]] = []
    for i in range(old.count):
        for j in range(i * width // new_width, -(-(i + 1) * width // new_width)):
            have, want = (
                single.replace(dim, old.split.shifted(i * width)),
                single.replace(dim, new.split.shifted(j * new_width)),
            )
            kind = (
                "" if legs else "all_to_all" if old.count + new.count > 2 else kind_of(have, want)
            )
            carry = Transfer(
                mesh, route(have, want), kind if mesh.parts(new.split.axes) > 1 else None
            )
            legs.append((carry, (*before, slice(i, i + 1)), (*before, slice(j, j + 1))))

    def recut(block: Array) -> Array:
        result = mesh.backend.empty(shape, spec.dtype)
        for carry, given, taken in legs:
            carry(block[given], result[taken])
        return result

    return with_steps(recut, *(carry.step(spec.dtype) for carry, _, _ in legs))


@operator("reshape", takes_partial=True)
def RESHAPE(x: DTensorSpec, *, shape: Shape) -> Plan:
    """Copy a tensor into another shape. A pending sum stays pending if nothing has to move."""
    x = x if shape and reshaped_in_place(x, shape) else x.replace(partial=())
    if (kept := reshaped_in_place(x, shape)) is not None:
        return Plan(lambda block: block.reshape(kept.local_shape), kept, [x], scalar=False)
    if x.size == 1:
        whole, result = (DTensorSpec.replicated(x.mesh, s, x.dtype) for s in (x.shape, shape))
        return Plan(lambda block: block.reshape(shape), result, [whole], scalar=False)
    start, layout, after, end = detour(x, shape)
    grouped = [n for rows in layout for n in (rows.count, *box_shape((rows.split.mine(x.mesh),)))]
    steps = []
    for group, rows in enumerate(after):
        if rows != layout[group]:
            steps.append(_recut(x, layout, group, rows))
            layout[group] = rows

    def kernel(block: Array) -> Array:
        block = block.reshape(grouped)
        for step in steps:
            block = step(block)
        return block.reshape(end.local_shape)

    return Plan(with_steps(kernel, *steps), end, [start], scalar=False)


RESHAPE.differentiate(x=lambda g, x_spec: g.reshape(x_spec.shape))
RESHAPE.linear_in("x")


@lru_cache(maxsize=1024)
def _as_view(
    spec: DTensorSpec, geometry: Geometry, dense: bool, shape: Shape, wanted: Any = None
) -> Alias | None:
    """Plan the reshape for which NumPy gives a view, if it does, perhaps into a ``wanted`` spec."""
    viewed = geometry.reshape(shape)
    if viewed is None:
        return None
    kept = reshaped_in_place(spec, shape)
    # Only adding and dropping dims of extent 1 is sure to work on any block.
    simple = dense or [n for n in shape if n != 1] == [n for n in spec.shape if n != 1]
    if kept is not None and simple and wanted in (None, kept):
        return Alias(
            kept, viewed, lambda block: block.reshape(kept.local_shape, copy=False), "reshape"
        )
    there = plan_for(RESHAPE, [spec], {"shape": shape})
    assert isinstance(there.result, DTensorSpec)
    copied: DTensorSpec = wanted or there.result
    onward = [] if copied is there.result else [mover(there.result, copied, copy=True)]

    def restore(block: Array) -> Array:
        back = plan_for(RESHAPE, [copied], {"shape": spec.shape})
        assert isinstance(back.result, DTensorSpec)
        return mover(back.result, spec)(back.run(block))

    def copy(block: Array) -> Array:
        if DEBUG and kept is None:
            verify("reshape", [spec], {"shape": shape})
        for step in (there.run, *onward):
            block = attributed("reshape", step, block)
        return block

    return Alias(copied, viewed, with_steps(copy, there, *onward), "reshape", restore)


def _retaken(x: DTensor) -> DTensor:
    """Return a view at the end of a long chain as a slice of its flattened owner, if it is one.

    A loop that drops elements and reshapes the rest never comes back to an earlier view.
    """
    owner, path = owner_of(x)
    if len(path) < _LONGEST_CHAIN or x.size < 2 or any(hop.how is None for hop in path):
        return x
    whole, line = owner._geometry, x._geometry.reshape((x.size,))
    dense = whole.phantom().transpose(whole.order).flags.c_contiguous
    if line is None or not line.strides[0] or not dense or x.dtype != owner.dtype:
        return x
    start, step = (line.offset - whole.offset) // x.itemsize, line.strides[0] // x.itemsize
    flat: DTensor = owner.transpose(whole.order).reshape(-1)[start::step][: x.size]
    return flat if x._writeable else read_only(flat)


def _reshaped_view(x: DTensor, how: Alias) -> DTensor:
    """Take a view. A copy of a tied copy is tied to the first, so that a loop builds no chain."""
    source = x if how.restore is None else oldest_source(x, how.geometry)
    if source is not x:
        readable(source, "reshape")
        again = _as_view(
            source.spec, source._geometry, source._buffer.dense, how.spec.shape, how.spec
        )
        assert again is not None
        how = again._replace(geometry=how.geometry)
    return alias(source, how, x)


def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> DTensor:
    """Return the same elements in another shape: a view wherever NumPy gives one.

    It communicates if the ranks' parts don't form whole slabs of the new shape. Such a view is a
    copy tied to its base: after a write to either, the next use of the other communicates again.
    """
    x = as_tensor(a)
    shape = resolve_shape(x.size, as_ints(shape))
    if order not in ("C", None):
        if str(order).upper() == "K":
            raise ValueError("order 'K' is not permitted for reshaping")
        if (x.ndim > 1 and memory_order(x, order)[0]) or str(order).upper() == "F":
            turned: DTensor = reshape(x.T, shape[::-1], copy=copy).T
            return turned
    if type(x) is Scalar and not shape:  # As in NumPy, it stays a scalar.
        return x.copy()
    if not copy:
        x = viewable(as_array(x) if isinstance(x, Scalar) else x)
        x = x if x._base is None or x._base._base is None else _retaken(x)
        if (how := _as_view(x.spec, x._geometry, x._buffer.dense, shape)) is not None:
            return _reshaped_view(x, how)
        if copy is not None:
            raise ValueError(f"reshape: unable to avoid a copy from shape {x.shape} to {shape}")
    result: DTensor = apply(RESHAPE, x, shape=shape)
    return result


def ravel(a: Any, order: str = "C") -> DTensor:
    """Return the elements in one dim: a view if the tensor is contiguous. See :func:`reshape`."""
    x = as_tensor(a)
    x = x.transpose(memory_order(x, order)) if x.ndim > 1 else x
    return reshape(
        x, math.prod(x.shape), copy=None if x._geometry.phantom().flags.c_contiguous else True
    )


def _flatten(x: DTensor, order: str) -> DTensor:
    return reshape(x.transpose(memory_order(x, order)) if x.ndim > 1 else x, x.size, copy=True)


SPECIALS["flatten"] = _flatten
