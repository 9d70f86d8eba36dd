"""Gradients on their way back: through views and writes, and into sums."""

import math
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from hpctensor.autograd.graph import Hop
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply, lay_out
from hpctensor.core.op import Plan, operator
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.core.views import select
from hpctensor.layout.selection import Selection, Walk
from hpctensor.layout.spec import DTensorSpec

#: Slices wait to be added until they hold this many times the elements of the whole.
_WAITING_SIZES = 8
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
            gradient, lead = gradient.sum(tuple(range(lead))), 0
        gradient = gradient[(None,) * -lead] if lead else gradient
        if dims := tuple(d for d, n in enumerate(spec.shape) if n == 1 != gradient.shape[d]):
            gradient = gradient.sum(dims, keepdims=True)
        if gradient.shape != spec.shape:
            gradient = spread(gradient, spec.replace(dtype=gradient.dtype))
    if gradient._spec.dtype != spec.dtype:
        gradient = (gradient if spec.dtype.kind == "c" else gradient.real).astype(spec.dtype)
    return gradient


@operator("view of Partial", takes_partial=True)
def _REARRANGE(x: DTensorSpec, *, selection: Selection) -> Plan:
    """Reorder the dims of addends without summing or copying them. Nothing writes to either."""
    spec = selection.spec(x)
    index, order = selection.local_index(x, spec)

    def kernel(block: Any) -> Any:
        return block[index].transpose(order) if block.size else block.reshape(spec.local_shape)

    return Plan(kernel, spec, scalar=False, trusted=True)


_REARRANGE.differentiate(
    x=lambda g, x_spec, selection: _unview(g, Hop(selection, x_spec.replace(partial=()), g._spec))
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
        total = base.mesh.backend.empty(base.shape, g.dtype)
        total.fill(0)
        if block.size:
            total[index].transpose(order)[g.local_slices] = block
        return total

    return Plan(kernel, base.replace(dtype=g.dtype, partial=[*g.partial, *g.tiling.axes]))


_AS_ADDEND.differentiate(g=lambda total, selection: select(total, selection))
_AS_ADDEND.linear_in("g")


def _compact(gradient: DTensor, selection: Selection) -> tuple[DTensor, Selection]:
    """Sum over the dims along which a selection repeats its base."""
    dims = tuple(dim for dim in selection.repeated if selection.shape[dim] != 1)
    if not dims:
        return gradient, selection
    gradient = gradient.sum(dims, keepdims=True)
    return gradient, selection._replace(shape=gradient.shape)


def _inverse(selection: Selection, base: DTensorSpec) -> Selection | None:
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
    if how == "reshape" or (isinstance(how, Selection) and _inverse(how, base)):
        before, part = unwrite(follow(gradient, path[:1]), False, rest)
        return None if before is None else _unview(before, path[0]), part
    view = follow(gradient, path[:1])
    before, part = unwrite(view.copy() if owned else view, owned, rest)
    gradient = gradient if owned else spread(gradient, base)
    assign(follow(gradient, path[:1]), 0 if before is None else before)
    return gradient, part


def _unview(gradient: DTensor, hop: Hop) -> DTensor:
    total = Sum(hop.base)
    total.add_through((hop,), gradient, False)
    return total.value()[0]


class Sum:
    """The gradient of one tensor, as its contributions arrive.

    A tensor is ``owned`` if nothing else refers to its memory, so that it may be added into.
    """

    __slots__ = ("_slices", "_waiting", "_whole", "spec")

    def __init__(self, spec: DTensorSpec) -> None:
        self.spec = spec
        #: By their Partial axes, so that each kind of pending sum is taken once, at the end.
        self._whole: dict[tuple[int, ...], tuple[DTensor, bool]] = {}
        self._slices: dict[Selection, DTensor] = {}
        self._waiting = 0

    def add(self, gradient: DTensor, owned: bool) -> None:
        """Add a gradient of the whole tensor."""
        key = gradient._spec.partial
        if key in self._whole:
            total, ours = self._whole[key]
            if ours and not key and total._spec.tiling.axes == gradient._spec.tiling.axes:
                total += gradient
            else:
                total = total + gradient
            gradient, owned = total, True
        self._whole[key] = gradient, owned and gradient._writeable

    def add_through(self, path: Sequence[Hop], gradient: DTensor, owned: bool) -> None:
        """Add the gradient of a view."""
        if not path:
            self.add(gradient, owned)
            return
        *before, hop = path
        how, base, _ = hop
        if isinstance(how, Overlapping):
            gradient, owned = how.adjoint(gradient, base), True
        elif not isinstance(how, Selection):
            if how == "reshape":
                gradient = gradient.reshape(
                    base.shape, copy=True if gradient._spec.partial else None
                )
            else:
                part, gradient, owned = gradient, spread(0, base), True
                assign(follow(gradient, [hop]), part)
        else:
            gradient, how = _compact(gradient, how)
            if (inverse := _inverse(how, base)) is not None:
                gradient = rearranged(gradient, inverse)
            elif before:
                gradient, owned = _unview(gradient, Hop(how, base, gradient._spec)), True
            else:
                self._add_slice(how, gradient)
                return
        self.add_through(before, gradient, owned)

    def _add_slice(self, selection: Selection, gradient: DTensor) -> None:
        if not selection.shape:  # One element of a sharded gradient has no 0-d view.
            selection = selection._replace(shape=(1,))
        elif (
            self.spec.is_replicated
            and not gradient._spec.is_replicated
            and self.spec.size <= max(_SMALL_SIZE, 4 * gradient.size)
        ):  # Slices of a parameter would each communicate. So they join its one pending sum.
            self.add(apply(_AS_ADDEND, gradient, selection=selection, base=self.spec), True)
            return
        if selection in self._slices:
            self._slices[selection] = self._slices[selection] + gradient
        else:
            self._slices[selection] = gradient
            self._waiting += gradient.size
            if self._waiting > _WAITING_SIZES * self.spec.size:
                self._add_slices()

    def _add_slices(self) -> None:
        total, owned = self._whole.get((), (0, False))
        if not (isinstance(total, DTensor) and owned and total._spec.tiling == self.spec.tiling):
            total = spread(total, self.spec)
        for selection, gradient in self._slices.items():
            view = select(total, selection)
            view += gradient
        self._whole[()], self._slices, self._waiting = (total, True), {}, 0

    def value(self) -> tuple[DTensor, bool]:
        """Return the sum, sharded wherever the tensor is, and whether it is owned."""
        if self._slices:
            self._add_slices()
        (total, owned), *others = starmap(self._placed, self._whole.values())
        for part, _ in others:
            total, owned = total + part, True
        return total, owned

    def _placed(self, gradient: DTensor, owned: bool) -> tuple[DTensor, bool]:
        """Keep a gradient from taking more room, or more moves further back, than its tensor."""
        have, want = gradient._spec, self.spec
        if have is want or all(
            set(w.axes) <= set(h.axes) for h, w in zip(have.splits, want.splits, strict=True)
        ):
            return gradient, owned
        pending = [axis for axis in have.partial if axis not in want.tiling.axes]
        return gradient.reshard(want.replace(partial=pending)), True
