"""Changing what a tensor object stands for: its shape, its size, its flags, or a scalar's value.

Each of these first finishes the recorded work on the tensor, since a log knows it by identity.
"""

import gc
import math
import sys
import weakref
from dataclasses import replace
from typing import Any

from hpctensor.core.buffer import UNSHARED, Buffer
from hpctensor.core.dispatch import refresh
from hpctensor.core.state import STATE
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, Former, Scalar, View, wrap
from hpctensor.core.views import as_array, viewable
from hpctensor.layout.reshape import resolve_shape
from hpctensor.layout.spec import as_ints, as_shape
from hpctensor.ops.create.creation import zeros


def _take_over(x: DTensor, other: DTensor) -> None:
    """Make one object stand for what another does."""
    other._require_values("changing a tensor in place", write=True)
    x._local, x._spec, x._buffer = other._local, other._spec, other._buffer
    x._view, x._base, x._track = other._view, other._base, other._track


def _may_have_views(x: DTensor) -> bool:
    """Tell whether anything but a tensor and its bases refers to its buffer, as each view does."""
    if x._buffer is UNSHARED:
        return False
    sole, known, base = wrap(None, x._spec, DTensor, Buffer()), 0, x
    while base._base is not None:
        base = base._base
        known += base._buffer is x._buffer
    return sys.getrefcount(x._buffer) > sys.getrefcount(sole._buffer) + known


def _retired(x: DTensor) -> Former:
    """Return a new object for a tensor as it is now, and make that the base of its views.

    A view refers to its base, and not the reverse, which keeps making one cheap. So the views are
    found through the garbage collector. Ranks may find different ones, since nothing else follows.
    """
    viewable(x)._require_values("setting a tensor's shape", write=True)
    viewed = _may_have_views(x)
    former: Any = wrap(x._local, x._spec, Former, x._buffer, x._view, x._base)
    former._track = x._track
    found = gc.get_referrers(x, x._buffer) if viewed else [x]
    # The search skips what `gc.freeze` has frozen. Views are younger than their base.
    if not any(referrer is x for referrer in found):
        gc.unfreeze()
        found = gc.get_referrers(x)
    for view in found:
        if isinstance(view, DTensor) and view._base is x:
            view._base = former
    return former  # type: ignore[no-any-return]


def _require_array(x: DTensor) -> None:
    if type(x) is not DTensor:
        raise AttributeError(f"the shape of a {type(x).__name__} can't be changed: use .reshape")


def _set_shape(x: DTensor, shape: Any) -> None:
    """Do ``x.shape = shape``, after which ``x`` is a reshaped view of what it was."""
    _require_array(x)
    shape = resolve_shape(x.size, as_ints(shape))
    if shape == x.shape:
        return
    if x._geometry.reshape(shape) is None:
        raise AttributeError(
            f"incompatible shape {shape} for in-place modification of a tensor with shape {x.shape} "
            f"and strides {x.strides}: use .reshape to make a copy"
        )
    former = _retired(x)
    former._successor = weakref.ref(x)
    _take_over(x, former.reshape(shape, copy=False))
    refresh(x)


def _resize(x: DTensor, shape: Any) -> None:
    """Do ``x.resize(shape)``, which keeps the order of the elements in memory."""
    _require_array(x)
    shape, flags = as_shape(shape), x.flags
    if not (flags.c_contiguous or flags.f_contiguous):
        raise ValueError("resize only works on single-segment arrays")
    size = math.prod(shape)
    if size == x.size and flags.c_contiguous:
        _set_shape(x, shape)
        return
    if size != x.size and (not flags.owndata or x._buffer.family.foreign):
        raise ValueError("cannot resize this array: it does not own its data")
    if x.requires_grad:
        raise ValueError("cannot resize a tensor that requires a gradient: use ht.resize")
    former = _retired(x)
    flat = (former if flags.c_contiguous else former.T).reshape(-1)
    if size != x.size:
        kept, flat = flat[:size], zeros(size, x.dtype, mesh=x.mesh)
        flat[: kept.size] = kept
    made = flat.reshape(shape) if flags.c_contiguous else flat.reshape(shape[::-1]).T
    if size == x.size:
        former._successor = weakref.ref(x)
    _take_over(x, made if size == x.size else made.copy("K"))


def _set_writeable(x: DTensor, writeable: bool) -> None:
    if writeable == x._writeable:
        return
    x._require_values("setting a tensor's flags", write=True)
    # A detached view has no base, but its elements may still overlap, or be copies.
    layout, buffer = x._owner._geometry, x._owner._buffer
    own = layout.phantom().transpose(layout.order).flags.c_contiguous and not (
        buffer.parent or buffer.foreign
    )
    if writeable and (x.base is not None or type(x) is Scalar or not own):
        raise ValueError(
            "cannot make a read-only view, a scalar or the host code's array writeable: use .copy()"
        )
    x._view = replace(x._view or View(x._geometry), writeable=writeable)
    if writeable and not getattr(x._local.flags, "writeable", True):
        x._local = x._local.view()
        x._local.flags.writeable = True


def _set_scalar(x: Scalar, index: Any, value: Any) -> None:
    """Do ``x[index] = value`` on a copy, and take that over. What has the old block keeps it."""
    x._require_values("assigning to a scalar", write=True)
    changed, track = as_array(x), x._track
    changed[index] = value
    _take_over(x, changed)
    if track is not None:  # As for an array: a leaf stays one, and only recorded writes count.
        recorded = STATE.recording and x._track is not None
        x._track = x._track._replace(leaf=track.leaf) if recorded else track
        x._shared().plain = False


SPECIALS.update({
    "set shape": _set_shape, "resize": _resize, "set writeable": _set_writeable,
    "set scalar": _set_scalar,
})  # fmt: skip
