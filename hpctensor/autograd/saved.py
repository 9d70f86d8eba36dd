"""The values that nodes keep for backward, and how writes treat them."""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from hpctensor.autograd.graph import FORWARD, Edge, edge_of, linked, taped, twin
from hpctensor.core.buffer import Buffer
from hpctensor.core.snapshot import same_bits
from hpctensor.core.state import STATE
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, View, wrap
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection

#: Weak references, in order. Each removes itself.
Bucket = dict[weakref.ref["Saved"], None]
#: Up to this many saved values of one array, a write simply looks at them all.
_FEW = 8


class Saved:
    """A value kept for backward. A recorded write copies it first; any other write spoils it."""

    __slots__ = (
        "__weakref__",
        "_bucket",
        "always_copy",
        "read",
        "redo",
        "remake",
        "spec",
        "tangents",
        "tensor",
    )

    def __init__(self, tensor: DTensor, *, always_copy: bool = False, own: bool = False) -> None:
        """Nothing else refers to an ``own`` tensor, so no write can reach it."""
        self.always_copy, self.spec = always_copy, tensor._spec
        #: Whether backward has had the values.
        self.read = False
        #: For a value that was dropped: the call that brings it back.
        self.redo: Callable[[], None] | None = None
        #: For a value that was brought back cheaply: the call that can do so again.
        self.remake: Callable[[], None] | None = None
        #: None once it is spoilt or dropped.
        self.tensor: DTensor | None = None
        #: Inside ``ht.jvp``, by level: its tangent and that one's history, or the error that it has none.
        self.tangents: dict[Any, tuple[Saved, Edge | None] | Exception] | None = None
        self._bucket: Bucket = {}
        if own:
            self.tensor = tensor
        else:
            self.hold(tensor)

    def hold(self, tensor: DTensor) -> None:
        """Keep a tensor's values without its history, which would make a reference cycle."""
        self.tensor = twin(tensor)
        buffer = tensor._shared()
        buffer.plain = False
        index = _index(family := buffer.family)
        index.kept = index.kept or tensor.size * 2 > tensor._owner.size
        self._bucket = index.bucket_for(tensor)
        self._bucket[weakref.ref(self, self._bucket.pop)] = None
        if buffer.log is not None:
            buffer.log.saved.add(family)

    def drop(self, redo: Callable[[], None]) -> None:
        """Let go of the values. Before they are needed, ``redo`` is called, to ``hold`` them again."""
        self._leave()
        self.tensor, self.redo = None, redo

    def _leave(self) -> None:
        self._bucket.pop(weakref.ref(self), None)

    def get(self) -> DTensor:
        """Return the values as they were."""
        if self.redo is not None:
            self.redo()
        assert self.tensor is not None
        self.read = True
        return self.tensor

    def revived(self, edge: Edge | None) -> DTensor:
        """Return the values with the tangents that they had, and the history behind an edge."""
        values = twin(self.get())
        if STATE.taping:
            linked(values, edge, "a saved value")
        for level in FORWARD.levels if self.tangents else ():
            if (kept := self.tangents.get(level)) is not None:  # type: ignore[union-attr]
                level.give(
                    values, kept if isinstance(kept, Exception) else kept[0].revived(kept[1])
                )
        return values


class _Index:
    """The saved values of one family of buffers, sorted by where they lie.

    A loop that saves a row and writes the next would otherwise look at all earlier rows each time.
    Slices are hashed along the dim in which they are thinnest, into cells as wide as they are.
    """

    def __init__(self) -> None:
        self._rest: Bucket = {}
        #: Whether keeping the present values for another node would likely take no more memory.
        self.kept = False
        #: Those that ``stand_in`` made.
        self.stand_ins: Bucket = {}
        self._copy: weakref.ref[DTensor] | None = None
        #: By a base's buffer and geometry, a dim, and the logarithm of the cells' width.
        self._grids: dict[tuple[int, Geometry, int, int], dict[int, Bucket]] = {}

    def copy_of(self, tensor: DTensor) -> DTensor:
        """Return a copy, which is the last one if that has the same values, as a loop's constant does."""
        copy, block = None if self._copy is None else self._copy(), tensor._local
        comparable = copy is not None and block is not None and copy._spec is tensor._spec
        if copy is None or not (comparable and same_bits(copy._local, block)):
            self._copy = weakref.ref(copy := _snapshot(tensor))
        return copy

    def bucket_for(self, tensor: DTensor) -> Bucket:
        """Return the set to which a tensor's ``Saved`` belongs."""
        view, base = tensor._view, tensor._base
        if view is None or not view.selection or base is None or len(self._rest) < _FEW:
            return self._rest
        spans = list(_spans(view.selection))
        if not spans or not base.size:
            return self._rest
        dim = min(range(base.ndim), key=lambda d: (spans[d][1] - spans[d][0] + 1) / base.shape[d])
        low, high = spans[dim]
        bits = (high - low).bit_length()
        grid = self._grids.setdefault((id(tensor._buffer), base._geometry, dim, bits), {})
        return grid.setdefault(low >> bits, {})

    def near(self, target: DTensor | None) -> list[Bucket]:
        """Return the sets that hold all that a write to a tensor, or else to everything, may change."""
        found, base, selection = [self._rest], None, None
        if self._grids and target is not None and target._view and target._base is not None:
            base, selection = (id(target._buffer), target._base._geometry), target._view.selection
        for (buffer, geometry, dim, bits), grid in list(self._grids.items()):
            cells: Any = grid
            if selection and base == (buffer, geometry):
                low, high = list(_spans(selection))[dim]
                cells = min(range((low >> bits) - 1, (high >> bits) + 1), grid, key=len)
            found += [grid[cell] for cell in list(cells) if cell in grid]
        return found


def _index(family: Buffer) -> _Index:
    if family.saved is None:
        family.saved, family.plain = _Index(), False
    return family.saved  # type: ignore[no-any-return]


def _spans(selection: Selection) -> Iterator[tuple[int, int]]:
    """Yield the least and the greatest index that a selection takes along each dim of its base."""
    for start, step, dim in selection.walks:
        last = start if dim is None else start + step * max(selection.shape[dim] - 1, 0)
        yield min(start, last), max(start, last)


class _Saving(threading.local):
    #: Who is told of each saved value, while ht.recompute runs a function.
    keeper: Callable[[Saved], None] | None = None
    #: Whether other threads may step the weights before this one's backward, as in an rpc context.
    contended = False


SAVING = _Saving()


def save(tensor: DTensor) -> Saved:
    """Keep a tensor for a node's backward, with its tangents."""
    buffer = tensor._buffer
    # The user may refill a NumPy operand before backward, and nothing would tell us.
    exposed = buffer.foreign and not buffer.dense and tensor._spec.is_replicated
    if exposed and tensor._local is not None and edge_of(tensor) is None:
        saved = Saved(tensor := _snapshot(tensor), own=True)
    else:
        saved = Saved(tensor, always_copy=SAVING.contended)
    if SAVING.keeper is not None:
        SAVING.keeper(saved)
    elif buffer.result is not None:  # Under jit, it may be better computed again than stored.
        where = tensor._view and tensor._view.selection
        if buffer.result() is (tensor._base if where else tensor) and STATE.recorder is not None:
            STATE.recorder.saving = True
            buffer.log.temporaries.append((saved, buffer.slot, where))
    if FORWARD.levels:
        _save_tangents(saved, edge_of(tensor))
    return saved


def _save_tangents(saved: Saved, edge: Edge | None) -> None:
    saved.tangents = {}
    for level in FORWARD.levels:
        if (tangent := level.tangent(edge)) is not None:
            kept = isinstance(tangent, DTensor)
            saved.tangents[level] = (save(tangent), taped(edge_of(tangent))) if kept else tangent
            level.savers.add(saved)


def is_kept(tensor: DTensor) -> bool:
    """Tell whether a tensor's present values are saved already, or are those of a constant."""
    index = tensor._buffer.family.saved
    return index is not None and bool(index.kept)


def note_reuse(tensor: DTensor) -> None:
    """Count a tensor as a constant of a loop if it comes again, unless it is written meanwhile."""
    _index(tensor._shared().family).kept = True


def stand_in(tensor: DTensor, log: Any) -> Saved:
    """Keep a tensor in place of values that were computed from it, in a recorder's log.

    The user need not know that, so no write may spoil it, not even one to its block.
    """
    saved, buffer = Saved(tensor, always_copy=True), tensor._buffer
    stand_ins = buffer.family.saved.stand_ins
    stand_ins[weakref.ref(saved, stand_ins.pop)] = None
    if buffer.exposed:
        log.exposed.append(buffer)
    return saved


def shield(buffer: Buffer) -> None:
    """Copy what ``stand_in`` keeps of a buffer whose block the user has, on this rank."""
    index = buffer.family.saved
    while index is not None and index.stand_ins:
        saved = index.stand_ins.popitem()[0]()
        if saved is not None and saved.tensor._buffer.family is buffer.family:
            saved._leave()
            saved.tensor = index.copy_of(saved.tensor)


def protect(buffer: Buffer, target: DTensor | None, recorded: bool) -> None:
    """Copy, or else mark as spoilt, the saved values that a write is about to change.

    It goes to a tensor in the buffer, or else to all of it. Which saved values are still alive may
    differ between ranks, so this never communicates.
    """
    if (index := buffer.family.saved) is None:
        return
    index.kept = False
    region = None if target is None else target._geometry
    copies: dict[Any, DTensor] = {}
    for bucket in index.near(target):
        # Another thread may save meanwhile, and only this way of listing is atomic.
        for saved in filter(None, [ref() for ref in list(bucket)]):
            if (tensor := saved.tensor) is not None:
                apart = tensor._buffer is buffer and region is not None
                if apart and not region.overlaps(tensor._geometry):  # type: ignore[union-attr]
                    continue
                key = (tensor._buffer, tensor._spec, tensor._geometry)
                if not (recorded or saved.always_copy):
                    saved.tensor = None
                elif key in copies:
                    saved.tensor = copies[key]
                else:
                    saved.tensor = copies[key] = _snapshot(tensor)
            saved._leave()


def _snapshot(tensor: DTensor) -> DTensor:
    if tensor._local is None:
        return wrap(None, tensor._spec)
    if tensor._spec.ndim < 2:
        return wrap(tensor._local.copy(), tensor._spec)
    order = tensor._geometry.order if tensor.mesh.rank is not None else range(tensor._local.ndim)
    turned = tensor._local.transpose(order)
    block = tensor.mesh.backend.empty(turned.shape, turned.dtype)
    block[...] = turned
    geometry = Geometry.dense(tensor.shape, tensor.itemsize, tensor._geometry.order)
    copy = wrap(block.transpose(sorted(range(block.ndim), key=order.__getitem__)), tensor._spec)
    if geometry.permuted:
        copy._view = View(geometry)
    return copy


SPECIALS.update(protect=protect, shield=shield)
