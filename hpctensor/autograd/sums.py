"""The gradient of one tensor, as its contributions arrive."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from hpctensor.autograd.addends import pending_sum
from hpctensor.autograd.cotangents import (
    as_addend,
    compact,
    follow,
    inverse,
    joins_pending_sum,
    retyped,
    spread,
    unview,
)
from hpctensor.autograd.graph import Hop
from hpctensor.autograd.row_sparse import Gradient, RowSparse
from hpctensor.autograd.stencils import Spares, Term, scaled, split_terms
from hpctensor.core.assign import assign
from hpctensor.core.state import eager
from hpctensor.core.tensor import DTensor
from hpctensor.core.views import select
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.dtypes import FLOAT32, accumulator, is_half

#: Slices wait to be added until they hold this many times the elements of the whole.
_WAITING_SIZES = 32
#: In eager mode, where each of them is stored, only this many.
_STORED_SIZES = 8


class Edit(NamedTuple):
    """What a derivative may return for a gradient that differs from a known one in few elements.

    ``change`` writes those in place, to ``start`` or a copy. Without a ``start`` it only adds to
    them, so it can work on the sum of the other gradients and needs no tensor of its own.
    """

    change: Callable[[DTensor], None]
    start: DTensor | None = None


class Sum:
    """A sum of gradients for a tensor with a spec.

    A tensor is ``owned`` if nothing else refers to its memory, so that it may be added into.
    Gradients of a half type are added in float32, and their sum is rounded once.
    """

    __slots__ = (
        "_defers", "_scaled", "_shared", "_slices", "_spares", "_sparse", "_waiting", "_whole", "spec",
    )  # fmt: skip

    def __init__(
        self, spec: DTensorSpec, spares: Spares | None = None, defers: bool = False
    ) -> None:
        """One that ``defers`` keeps the sums of slices pending too, even if it is sharded."""
        self.spec, self._spares, self._defers = spec, spares, defers
        #: By their Partial axes, so that each kind of pending sum is taken once, at the end.
        self._whole: dict[tuple[int, ...], tuple[DTensor, bool]] = {}
        #: While there is only one gradient of the whole: that, its factor, and whether it is owned.
        self._scaled: tuple[DTensor, float, bool] | None = None
        #: The sums for slices; and by id, the tensors that a stencil may add to further slices.
        self._slices: dict[Selection, tuple[DTensor, bool]] = {}
        self._shared: dict[int, Term] = {}
        self._waiting = 0
        self._sparse: RowSparse | None = None

    @property
    def _wide(self) -> DTensorSpec:
        """The spec in which gradients are added up."""
        return self.spec.replace(dtype=accumulator(self.spec.dtype))

    def add(self, gradient: Gradient, owned: bool, factor: float = 1) -> None:
        """Add a multiple of a gradient of the whole tensor."""
        if isinstance(gradient, RowSparse):
            self._sparse = self._sparse or RowSparse(self.spec)
            self._sparse._addends += (gradient if factor == 1 else gradient * factor)._addends
            return
        if not (self._whole or self._scaled):
            self._scaled = gradient, factor, owned
            return
        self._multiply()
        self._add(scaled(gradient, factor), owned or factor != 1)

    def _multiply(self) -> None:
        if self._scaled is not None:
            (gradient, factor, owned), self._scaled = self._scaled, None
            self._add(scaled(gradient, factor), owned or factor != 1)

    def _add(self, gradient: DTensor, owned: bool) -> None:
        key = gradient._spec.partial
        self._whole[key] = _added(self._whole.get(key), gradient, owned)

    def add_through(
        self, path: Sequence[Hop], gradient: DTensor, owned: bool, factor: float = 1
    ) -> None:
        """Add a multiple of the gradient of a view."""
        how, base, _ = path[0]
        if len(path) == 1 and type(how) is Selection and _is_part(how, base):
            self._add_slice(how, gradient, owned, factor)
            return
        # A few elements of a reshaped view must not cost a sweep of all.
        few = len(path) > 1 and 8 * gradient.size < self.spec.size and not self.spec.is_replicated
        if few and not gradient._spec.partial and (part := self._view(path)) is not None:
            part += scaled(gradient, factor)
            return
        for at in reversed(range(len(path))):
            how, base, view = path[at]
            if not at and type(how) is Selection:
                if how.repeated:
                    gradient, how = compact(gradient, how)
                if inverse(how, base) is None:
                    self._add_slice(how, gradient, owned, factor)
                    return
            gradient, owned = unview(gradient, Hop(how, base, view), owned)
        self.add(gradient, owned, factor)

    def _add_slice(self, where: Selection, gradient: DTensor, owned: bool, factor: float) -> None:
        base = self.spec
        if self._defers and gradient._spec.partial and not gradient._spec.tiling.axes:
            base = DTensorSpec.replicated(base.mesh, base.shape, base.dtype)
        if not where.shape:  # One element of a sharded gradient has no 0-d view.
            where = where._replace(shape=(1,))
        elif joins_pending_sum(gradient, where, base):
            self.add(as_addend(gradient, where, base), True, factor)
            return
        if is_half(gradient.dtype):
            gradient, owned = retyped(gradient, FLOAT32), True
        if not owned and not eager():
            if (term := self._shared.get(id(gradient))) is None:
                self._make_room(gradient.size)
                term = self._shared[id(gradient)] = Term(gradient, {})
            term.factors[where] = term.factors.get(where, 0) + factor
            return
        if where not in self._slices:
            self._make_room(gradient.size)
        made = scaled(gradient, factor)
        self._slices[where] = _added(self._slices.get(where), made, owned or factor != 1)

    def _make_room(self, size: int) -> None:
        if self._waiting + size > (_STORED_SIZES if eager() else _WAITING_SIZES) * self.spec.size:
            self._add_slices()
        self._waiting += size

    def edit(self, path: Sequence[Hop], add: Callable[[DTensor], None]) -> None:
        """Let a function add to the gradient of a view, in place."""
        if (view := self._view(path)) is not None:
            add(view)
        else:
            add(gradient := spread(0, path[-1].view))
            self.add_through(path, gradient, True)

    def _view(self, path: Sequence[Hop]) -> DTensor | None:
        """Return a view of the sum through which it can be added to, if there is one."""
        for how, _, view in path:
            if how != "reshape" and (type(how) is not Selection or how.repeated or not view.ndim):
                return None
        found = follow(total := self._total(), path)
        return found if found._shared().family is total._shared().family else None

    def _total(self) -> DTensor:
        """Return the sum so far of whole gradients, as a tensor in the spec that may be written."""
        self._multiply()
        total, owned = self._whole.get((), (0, False))
        have = total._spec if isinstance(total, DTensor) and owned else None
        if have is None or have.tiling != self.spec.tiling or is_half(have.dtype):
            self._whole[()] = spread(total, self._wide), True
        return self._whole[()][0]

    def settle(self) -> None:
        """Do a stencil's additions now, while what they need may still be pending under jit."""
        if self._shared or len(self._slices) > 1:
            self._add_slices()

    def _add_slices(self) -> None:
        terms = [*self._shared.values(), *(Term(g, {s: 1}) for s, (g, _) in self._slices.items())]
        self._shared, self._slices, self._waiting = {}, {}, 0
        singles, regions = split_terms(self._wide, terms, self._spares)
        if not (self._whole or self._scaled):
            for region, values in regions:  # The first needs no zeros to be added to.
                if region == Selection.everything(self.spec.shape):
                    self._whole[()] = spread(values, self._wide), True
                else:
                    assign(select(self._total(), region), values)
                break
        total = self._total()
        for where, values, factor in singles:
            view = select(total, where)
            view += scaled(values, factor)
        for region, values in regions:
            view = select(total, region)
            view += values

    def factored(self) -> tuple[DTensor, float, bool]:
        """Like ``value``, with a factor that has yet to be applied."""
        if (
            self._scaled
            and not (self._slices or self._shared or self._sparse)
            and self._fits(self._scaled[0]._spec)
        ):
            return self._scaled
        gradient, owned = self.value()
        return gradient, 1, owned

    def gradient(self, *, pending: bool = False) -> tuple[Gradient, bool]:
        """Like ``value``, but a sum of sparse gradients alone stays sparse."""
        if self._sparse and not (self._whole or self._scaled or self._slices or self._shared):
            return self._sparse, True
        return self.value(pending=pending)

    def value(self, *, pending: bool = False) -> tuple[DTensor, bool]:
        """Return the sum, sharded wherever the tensor is, and whether it is owned.

        With ``pending``, a sum over ranks is left untaken even where that needs more room.
        """
        if self._sparse:
            sparse, self._sparse = self._sparse, None
            for addend in sparse._dense_addends():
                self.add(addend, True)
        if self._slices or self._shared:
            self._add_slices()
        self._multiply()
        (total, owned), *others = [
            part if pending and axes else self._placed(*part) for axes, part in self._whole.items()
        ]
        for part, _ in others:
            if is_half(self.spec.dtype):
                total, part = retyped(total, FLOAT32), retyped(part, FLOAT32)
            joint = pending_sum(total, part) if pending else None
            total, owned = total + part if joint is None else joint, True
        if total._spec.dtype is not self.spec.dtype and is_half(self.spec.dtype):
            return retyped(total, self.spec.dtype), True
        return total, owned

    def _fits(self, have: DTensorSpec) -> bool:
        return have is self.spec or _is_as_sharded(have, self.spec)

    def _placed(self, gradient: DTensor, owned: bool) -> tuple[DTensor, bool]:
        """Keep a gradient from taking more room, or more moves further back, than its tensor."""
        have, want = gradient._spec, self.spec
        if self._fits(have):
            return gradient, owned
        pending = [axis for axis in have.partial if axis not in want.tiling.axes]
        return gradient.reshard(want.replace(dtype=have.dtype, partial=pending)), True


@lru_cache(maxsize=1024)
def _is_as_sharded(have: DTensorSpec, want: DTensorSpec) -> bool:
    return all(set(w.axes) <= set(h.axes) for h, w in zip(have.splits, want.splits, strict=True))


@lru_cache(maxsize=1024)
def _is_part(selection: Selection, base: DTensorSpec) -> bool:
    """Tell whether a selection takes some elements and not all, and none twice."""
    return not selection.repeated and inverse(selection, base) is None


def _added(
    before: tuple[DTensor, bool] | None, gradient: DTensor, owned: bool
) -> tuple[DTensor, bool]:
    """Return a sum, made in place if that is possible, and whether it is owned."""
    if before is None:
        return gradient, owned and gradient._writeable
    total, ours = before
    if is_half(total._spec.dtype):
        total, ours = retyped(total, FLOAT32), True
    if is_half(gradient._spec.dtype):
        gradient = retyped(gradient, FLOAT32)
    have, new = total._spec, gradient._spec
    if ours and not (have.partial or new.partial) and have.tiling.axes == new.tiling.axes:
        total += gradient
    else:
        total = total + gradient
    return total, total._writeable
