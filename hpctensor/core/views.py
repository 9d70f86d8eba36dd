"""Views: tensors that share a buffer. Making one never moves an element, but for a tied copy."""

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import readable, settle
from hpctensor.core.state import STATE, WATCHERS, recorder
from hpctensor.core.tensor import DTensor, Scalar, View, wrap
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.sharding.cache import VIEWS
from hpctensor_kernels import Array

_new_tuple, _plans = tuple.__new__, VIEWS.plans


class _ViewPlan(NamedTuple):
    spec: DTensorSpec
    geometry: Geometry
    selection: Selection
    permuted: bool
    block: Callable[[Array], Array]


def viewable(tensor: DTensor) -> DTensor:
    """Return the tensor that a view would really be taken of: a stand-in if need be, and not Partial."""
    if WATCHERS and (active := STATE.recorder) is not None and active.dry:
        tensor = active.adopt(tensor)
    if tensor._spec.partial:
        settle(tensor)
    return tensor


def select(tensor: DTensor, selection: Selection) -> DTensor:
    """Return a view by a selection, which must have a dim unless the tensor is replicated."""
    return select_by(tensor, selection, lambda: selection)


def select_by(tensor: DTensor, key: Hashable, make: Callable[[], Selection]) -> DTensor:
    """Like ``select``, making the selection only if the cache has none for the tensor and ``key``."""
    tensor = viewable(tensor)
    if type(tensor) is Scalar:
        tensor = as_array(tensor)
    view = tensor._view
    base, outer = (
        (view.base, view.selection)
        if view and view.base is not None and view.selection
        else (tensor, None)
    )
    assert base is not None
    full_key = (base._spec, base._view and base._view.geometry, outer, key)
    plan = VIEWS.find(full_key)
    if plan is None:
        plan = VIEWS.make(full_key, lambda: _plan(base, outer.then(make()) if outer else make()))
    buffer = base._shared()
    if plan.permuted:
        buffer.plain = False
    described = plan.geometry, base, plan.selection, view is None or view.writeable, None
    return derived(base, plan.block, plan.spec, _new_tuple(View, described))


def known_view(tensor: DTensor, key: Hashable) -> DTensor | None:
    """The fast path of ``select_by``: the view, if the tensor is no view itself and the cache has it."""
    plan = _plans.get((tensor._spec, None, None, key))
    if plan is None or tensor._view is not None or plan.permuted or type(tensor) is not DTensor:
        return None
    if (whole := tensor._local) is None or (WATCHERS and STATE.recorder and STATE.recorder.dry):
        return select_by(tensor, key, lambda: plan.selection)
    VIEWS.hits += 1
    view = _new_tuple(View, (plan.geometry, tensor, plan.selection, True, None))
    return wrap(plan.block(whole), plan.spec, DTensor, tensor._shared(), view)


def derived(
    source: DTensor,
    block: Callable[[Array], Array],
    spec: DTensorSpec,
    view: View | None,
    kind: type[DTensor] = DTensor,
) -> DTensor:
    """Return a tensor in another's buffer, whose block is ``block`` of that one's, once it has one."""
    whole, buffer = source._local, source._shared()
    made = wrap(None if whole is None else block(whole), spec, kind, buffer, view)
    if whole is None and buffer.result is not None:
        buffer.log.derive(made, source, block)
    return made


def as_array(scalar: DTensor) -> DTensor:
    """Return a scalar's value as a new 0-d array."""
    copy = scalar.copy()
    copy.__class__ = DTensor
    return copy


def read_only(view: DTensor) -> DTensor:
    """Forbid writes through a tensor that nobody else has seen yet."""
    view._view = (view._view or View(view._geometry))._replace(writeable=False)
    if isinstance(view._local, np.ndarray):  # CuPy has no read-only arrays.
        view._local = view._local.view()
        view._local.flags.writeable = False
    return view


def _plan(base: DTensor, selection: Selection) -> _ViewPlan:
    spec, geometry = selection.spec(base._spec), base._geometry.select(selection)
    return _ViewPlan(spec, geometry, selection, geometry.permuted, selector(base._spec, selection))


def selector(base: DTensorSpec, selection: Selection) -> Callable[[Array], Array]:
    """Return the function that gives a view's block, from that of its base."""
    spec = selection.spec(base)
    shape, dtype, empty = spec.local_shape, spec.dtype, spec.mesh.backend.empty
    index, order = selection.local_index(base, spec)

    def arranged(whole: Array) -> Array:
        turned = whole[index].transpose(order)
        return turned if turned.shape == shape else spec.mesh.backend.xp.broadcast_to(turned, shape)

    simple = order == sorted(order) and all(shape[dim] == 1 for dim in selection.repeated)
    return (
        (lambda _: empty(shape, dtype)) if 0 in shape else itemgetter(index) if simple else arranged
    )


class Alias(NamedTuple):
    """A view that is no selection: its spec and geometry, and its block given the source's.

    With ``restore``, which computes the source's block from the view's, it is a tied copy.
    """

    spec: DTensorSpec
    geometry: Geometry
    block: Callable[[Array], Array]
    #: For gradients: "reshape"; or a function and its further arguments, which take this view of
    #: any tensor, writable; or None if the view has no gradient.
    again: str | tuple[Any, ...] | None
    restore: Callable[[Array], Array] | None = None


def alias(source: DTensor, how: Alias) -> DTensor:
    """Return a view of a tensor that ``viewable`` gave."""
    origin = source._shared()
    # A tied copy keeps the geometry of NumPy's view, which its own blocks need not follow.
    contiguous = how.restore is None or how.geometry.phantom().flags.c_contiguous
    buffer = origin if how.restore is None else Buffer(dense=contiguous)
    if how.geometry.permuted:
        buffer.plain = False
    view = View(how.geometry, source, None, source._writeable, how.again)
    make, restore = how.block, how.restore
    source.mesh.backend.activate()
    if restore is None:
        return derived(source, make, how.spec, view)
    if (active := recorder()) is not None and active.dry:
        active.pretend("reshape", source, how.spec, make)
        buffer.tie(origin, lambda: None, lambda: None)
        return wrap(None, how.spec, DTensor, buffer, view)
    whole = readable(source, "reshape")
    block: Any = make(whole)
    copyto = source.mesh.backend.on_device(source.mesh.backend.xp.copyto)
    buffer.tie(origin, lambda: copyto(block, make(whole)), lambda: copyto(whole, restore(block)))
    return wrap(block, how.spec, DTensor, buffer, view)
