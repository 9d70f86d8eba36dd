"""Views: tensors that share a buffer. Making one never moves an element, but for a tied copy."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.halo import Halo
from hpctensor.core.buffer import Buffer, Tie
from hpctensor.core.dispatch import readable, settle
from hpctensor.core.snapshot import Snapshot
from hpctensor.core.state import STATE, WATCHERS, recorder
from hpctensor.core.tensor import DTensor, Scalar, View, wrap
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape
from hpctensor.sharding.cache import VIEWS
from hpctensor_kernels import Array

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class ViewPlan:
    """All that the views by one key, of tensors that are laid out alike, have in common."""

    spec: DTensorSpec
    view: View
    #: The view's block, given its base's.
    block: Callable[[Array], Array]


#: By a spec and a key. For a tensor with a ``View``, the geometry and any selection follow.
KNOWN_VIEWS: dict[Any, ViewPlan] = VIEWS.plans


def viewable(tensor: DTensor) -> DTensor:
    """Return the tensor that a view would really be taken of: a stand-in if need be, and not Partial."""
    if WATCHERS and (active := STATE.recorder) is not None and active.dry:
        tensor = active.adopt(tensor)
    if tensor._spec.partial:
        settle(tensor)
    return tensor


def select(tensor: DTensor, selection: Selection) -> DTensor:
    """Return a view by a selection, which must have a dim unless the tensor is replicated."""
    return select_by(tensor, selection, lambda shape, selection: selection)


def select_by(tensor: DTensor, key: Key, make: Callable[[Shape, Key], Selection]) -> DTensor:
    """Like ``select``, calling ``make(tensor.shape, key)`` only if the cache has no such view."""
    if WATCHERS and (active := STATE.recorder) is not None and active.dry:
        tensor = active.adopt(tensor)
    if type(tensor) is Scalar:
        tensor = as_array(tensor)
    base: Any = tensor
    full: tuple[Any, ...]
    if (outer := tensor._view) is None:
        full = tensor._spec, key
    elif outer.selection is None:
        full = tensor._spec, key, outer.geometry
    else:
        base = tensor._base
        full = base._spec, key, base._view and base._view.geometry, outer.selection
    if (plan := KNOWN_VIEWS.get(full)) is not None:
        VIEWS.hits += 1
    elif tensor._spec.partial:
        settle(tensor)
        return select_by(tensor, key, make)
    else:
        plan = _plan(full, base, outer and outer.selection, make(tensor.shape, key))

    view = plan.view if outer is None or outer.writeable else replace(plan.view, writeable=False)
    return derived(base, plan.block, plan.spec, view, DTensor, base)


def derived(
    source: DTensor,
    block: Callable[[Array], Array],
    spec: DTensorSpec,
    view: View | None,
    kind: type[DTensor] = DTensor,
    base: DTensor | None = None,
) -> DTensor:
    """Return a tensor in another's buffer, whose block is ``block`` of that one's, once it has one."""
    whole, buffer = source._local, source._shared()
    made = wrap(None if whole is None else block(whole), spec, kind, buffer, view, base)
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
    view._view = replace(view._view or View(view._geometry), writeable=False)
    if isinstance(view._local, np.ndarray):  # CuPy has no read-only arrays.
        view._local = view._local.view()
        view._local.flags.writeable = False
    return view


def _plan(key: Hashable, base: DTensor, outer: Selection | None, inner: Selection) -> ViewPlan:
    selection = outer.then(inner) if outer else inner
    spec, geometry = selection.spec(base._spec), base._geometry.select(selection)
    plan = ViewPlan(spec, View(geometry, selection), selector(base._spec, selection))
    VIEWS.make(key, lambda: plan)
    return plan


def selector(base: DTensorSpec, selection: Selection) -> Callable[[Array], Array]:
    """Return the function that gives a view's block, from that of its base."""
    spec = selection.spec(base)
    shape, dtype, empty = spec.local_shape, spec.dtype, spec.mesh.backend.empty
    index, order = selection.local_index(base, spec)

    def arranged(whole: Array) -> Array:
        turned = whole[index].transpose(order)
        return turned if turned.shape == shape else spec.mesh.backend.xp.broadcast_to(turned, shape)

    if 0 in shape:
        return lambda _: empty(shape, dtype)
    if any(shape[dim] != 1 for dim in selection.repeated):
        return arranged
    if order == sorted(order):
        return itemgetter(index)
    whole = (
        selection == Selection.transposed(base.shape, order) if len(order) == base.ndim else False
    )
    return methodcaller("transpose", order) if whole else arranged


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


def alias(source: DTensor, how: Alias, viewed: DTensor | None = None) -> DTensor:
    """Return a view of a tensor that ``viewable`` gave.

    If it is a view of ``viewed``, the source is one with the same elements, from which it takes blocks.
    """
    viewed = source if viewed is None else viewed
    view, base = View(how.geometry, None, viewed._writeable, how.again), _base_for(viewed, how)
    make, restore, backend = how.block, how.restore, source.mesh.backend
    backend.activate()
    if restore is None:
        return derived(source, make, how.spec, view, DTensor, base)
    # A tied copy keeps the geometry of NumPy's view, which its own blocks need not follow.
    buffer = Buffer(dense=how.geometry.phantom().flags.c_contiguous)
    if _pretended("reshape", source, how, make, buffer):
        return wrap(None, how.spec, DTensor, buffer, view, base)
    whole = readable(source, "reshape")
    block, copyto = make(whole), backend.on_device(backend.xp.copyto)
    _tie(buffer, source, lambda: copyto(block, make(whole)), lambda: copyto(whole, restore(block)))
    return wrap(block, how.spec, DTensor, buffer, view, base)


def alias_with_halo(source: DTensor, how: Alias, halo: Halo) -> DTensor:
    """Return a read-only view whose block is ``how.block`` of the source's block with a halo.

    That is a tied copy which only ever follows its base. The source is one that ``viewable`` gave.
    """
    buffer, view = Buffer(dense=False), View(how.geometry, None, False, how.again)
    if _pretended("halo", source, how, halo, buffer):
        return wrap(None, how.spec, DTensor, buffer, view, source)
    whole = readable(source, "a halo exchange")
    on_device = source.mesh.backend.on_device
    padded = on_device(halo)(whole)
    _tie(buffer, source, on_device(lambda: halo.carry(whole, padded)), lambda: None)
    return read_only(wrap(how.block(padded), how.spec, DTensor, buffer, view, source))


def _base_for(viewed: DTensor, how: Alias) -> DTensor:
    """Return the oldest tensor that an alias may as well be a view of, so that loops build no chains."""
    if how.again is None:
        return viewed._owner
    base = older = viewed
    while how.again == "reshape" and (view := older._view) and older._base is not None:
        if view.selection is None and view.again != "reshape":
            break
        older = older._base
        base = older if older._geometry.reshapes_to(how.geometry) else base
    return base


def oldest_source(tensor: DTensor, geometry: Geometry) -> DTensor:
    """Return the first in a chain of tied copies that has a geometry's elements, in their order."""
    found, buffer = tensor, tensor._buffer
    while (source := buffer.link.source) is not None:
        if source.dtype == tensor.dtype and source._geometry.reshapes_to(geometry):
            found = source
        buffer = source._buffer
    return found


def _pretended(name: str, source: DTensor, how: Alias, make: Any, buffer: Buffer) -> bool:
    """Under ``ht.explain``, note the making of a tied copy, and return True."""
    if (active := recorder()) is None or not active.dry:
        return False
    active.pretend(name, source, how.spec, make)
    buffer.tie(source._shared(), Tie())
    return True


def _tie(buffer: Buffer, source: DTensor, pull: Callable[[], Any], push: Callable[[], Any]) -> None:
    """Tie a new buffer to the tensor that it was just copied from."""
    origin, whole, spec = source._shared(), source._local, source._spec
    # The parent keeps the functions that copy, so they must not keep the parent.
    parent, snapshots = weakref.ref(origin), list[Snapshot]()
    group = AxisGroup(spec.mesh, () if spec.is_replicated else None)

    def is_raw() -> bool:
        return (found := parent()) is not None and (found.foreign or found.exposed)

    def noting(copy: Callable[[], Any]) -> None:
        copy()
        snapshots[:] = [Snapshot(whole)] if is_raw() else []

    def touched() -> bool:
        here = is_raw() and not (snapshots and snapshots[0].matches(whole))
        return bool(group.union(here, 1))

    noting(lambda: None)
    bare = wrap(whole, spec, DTensor, origin, View(source._geometry))
    buffer.tie(origin, Tie(partial(noting, pull), partial(noting, push), touched, bare))
