"""Forward mode: each operator computes its result's tangent at once, from the rules for gradients.

An owner's tangent is a tensor with its layout. Views and writes are repeated on that.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import add
from typing import Any

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import fitted, follow, spread
from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.autograd.derivatives import diagonal, prepared
from hpctensor.autograd.graph import (
    FORWARD,
    SEVERED,
    Edge,
    Hop,
    Leaf,
    Track,
    edge_of,
    new_tuple,
    owner_of,
    serials,
    set_track,
    taped,
)
from hpctensor.autograd.saved import SAVING, Saved
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply, mutate
from hpctensor.core.op import Op
from hpctensor.core.state import STATE, GradMode, setting
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.dtypes import is_float, is_inexact

#: None is zero. An error stands for a tangent that no rule gives, and is raised only if it is asked for.
Tangent = DTensor | Exception | None

_NOTHING: dict[str, Any] = {}


class Level:
    """One call of ``ht.jvp``. Calls nest, and each keeps its tangents apart from the others'."""

    def __init__(self) -> None:
        self.serial, self._outer = next(serials), FORWARD.levels
        #: All that has a tangent, to take it away at the end.
        self.savers = weakref.WeakSet[Saved]()
        self._owners: list[weakref.ref[DTensor]] = []
        self._room = 256

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Carry tangents for a while, also under ``no_grad``, which then only keeps the tape off."""
        taping = STATE.recording and STATE.taping
        levels = (*self._outer, self) if STATE.recording else (self,)
        self._outer = levels[:-1]
        try:
            with (
                setting(FORWARD, depth=FORWARD.depth + 1, levels=levels),
                setting(STATE, recording=True, taping=taping),
            ):
                yield
        finally:
            for reference in self._owners:
                if (
                    (owner := reference()) is not None
                    and (track := owner._track)
                    and track.tangents
                ):
                    left = {k: t for k, t in track.tangents.items() if k is not self} or None
                    owner._track = track._replace(tangents=left) if left or track.node else None
            for saved in list(self.savers):
                (saved.tangents or {}).pop(self, None)

    def tangent(self, edge: Edge | None) -> Tangent:
        """Return an operand's tangent."""
        if edge is None or not edge.tangents:
            return None
        whole = edge.tangents.get(self)
        return follow(whole, edge.path) if edge.path and isinstance(whole, DTensor) else whole

    def give(self, owner: DTensor, tangent: Tangent) -> None:
        """Make a tensor with an owner's shape and dtype its tangent. Writes to the owner will change it."""
        if tangent is not None:
            node, index, leaf, others = owner._track or SEVERED
            tangents = {**others, self: tangent} if others else {self: tangent}
            set_track(owner, new_tuple(Track, (node, index, leaf, tangents)))
            self._owners.append(weakref.ref(owner))
            if len(self._owners) > self._room:
                alive = {
                    id(reference): reference
                    for reference in self._owners
                    if reference() is not None
                }
                self._owners, self._room = list(alive.values()), 2 * len(alive) + 256

    def _working(self, edges: Sequence[Edge | None], work: Callable[..., Any], *args: Any) -> Any:
        """Do work on tangents, which only what encloses this call may differentiate."""
        levels, taping = FORWARD.levels, STATE.taping
        FORWARD.levels, STATE.taping = self._outer, taping and self._seen_outside(edges)
        try:
            return work(*args)
        finally:
            FORWARD.levels, STATE.taping = levels, taping

    def _seen_outside(self, edges: Sequence[Edge | None]) -> bool:
        """Tell whether operands or their tangents have a history that began outside this call."""
        for edge in edges:
            if edge is not None:
                if edge.node is not None and edge.node.oldest < self.serial:
                    return True
                own = taped(edge_of(edge.tangents.get(self))) if edge.tangents else None
                if own is not None and own.node.oldest < self.serial:
                    return True
        return False

    def _carry(
        self,
        results: Sequence[DTensor],
        edges: Sequence[Edge | None],
        rule: Callable[[list[Any]], Sequence[Any]],
    ) -> None:
        """Give new results the tangents that a rule makes of the operands'."""
        given = list(map(self.tangent, edges))
        found = _applied(rule, given, len(results))
        for at, (result, tangent) in enumerate(zip(results, found, strict=True)):
            if is_inexact(result._spec.dtype):
                if isinstance(tangent, DTensor):
                    tangent = owned_like(tangent, result._spec, [*given, *found[:at]])
                self.give(result, tangent)

    def push_operator(
        self,
        op: Op,
        operands: Sequence[Any],
        static: dict[str, Any],
        made: Any,
        edges: Sequence[Edge | None],
    ) -> None:
        """Give an operator's results their tangents."""
        if op.elementwise and self._push_plainly(op, operands, made, edges):
            return
        results = made if type(made) is tuple else (made,)
        rule = partial(_tangents, op, operands, static, made, [x._spec for x in results])
        self._working(edges, self._carry, results, edges, rule)

    def _push_plainly(
        self, op: Op, operands: Sequence[Any], made: DTensor, edges: Sequence[Edge | None]
    ) -> bool:
        """The fast path of real elementwise operators in one dtype, where nothing has a history."""
        given, needed, dtype = [], [], made._spec.dtype
        if not is_float(dtype) or len(FORWARD.levels) > 1:
            return False
        for edge in edges:
            given.append(tangent := edge and self.tangent(edge))
            needed.append(tangent is not None)
            if edge is not None and edge.node is not None:
                return False
            if tangent is not None and (
                type(tangent) is not DTensor
                or tangent._spec.dtype is not dtype
                or (tangent if tangent._base is None else tangent._owner)._track is not None
            ):
                return False
        if (rules := diagonal(op, tuple(needed))) is None:
            return False
        total, values, STATE.recording = None, (*operands, made), False
        try:
            for function, place, sources in rules:
                keywords = {name: values[at] for name, at in sources} if sources else _NOTHING
                if (term := function(given[place], **keywords)) is not None:
                    total = term if total is None else total + term
            if total is not None:
                self.give(made, owned_like(total, made._spec, given))
        finally:
            STATE.recording = True
        return True

    def push(
        self,
        name: str,
        results: Sequence[DTensor],
        edges: Sequence[Edge | None],
        backward: Callable[..., Sequence[Any]] | None,
        forward: Callable[..., Sequence[Any]] | None,
    ) -> None:
        """Give tangents to the results of ``tape.attach``."""

        def rule(given: list[Any]) -> Sequence[Any]:
            if forward is not None:
                return forward(*given)
            if backward is None:
                raise NotImplementedError(f"{name}: forward mode is not supported here")
            return transposed(name, backward, [x._spec for x in results], given)

        self._working(edges, self._carry, results, edges, rule)

    def prepare_write(
        self, op: Op, operands: Sequence[Any], static: dict[str, Any], edges: Sequence[Edge | None]
    ) -> Callable[[], None]:
        """Return what repeats a write on the tangent, to be called once the write itself has run."""
        change = self._working(edges, self._change, op, operands, static, edges)
        return partial(self._working, edges, self._write, operands[0], change)

    def _change(
        self, op: Op, operands: Sequence[Any], static: dict[str, Any], edges: Sequence[Edge | None]
    ) -> Callable[[DTensor], None] | Exception | None:
        """Return the function that changes the target's tangent in place, unless that stays zero."""
        given = list(map(self.tangent, edges))
        present = {at for at, tangent in enumerate(given) if tangent is not None}
        if not present:
            return None
        if op.name == "assign":
            value = given[1]
        else:
            whole = not any(isinstance(tangent, Exception) for tangent in given)
            for places in _linear_groups(op, static) if whole else ():
                if 0 in places and present <= {*places}:
                    others = _replaced(operands, given, places[1:])[1:]
                    return lambda view: mutate(op, view, *others, **static)
            rule = partial(_tangents, op, operands, static, None, [operands[0]._spec])
            (value,) = _applied(rule, given, 1)
        if isinstance(value, Exception):
            return value
        return lambda view: assign(view, 0 if value is None else value)

    def _write(self, target: DTensor, change: Callable[[DTensor], None] | Exception | None) -> None:
        owner, path = owner_of(target)
        whole = self.tangent(edge_of(owner))
        if isinstance(change, Exception):
            self.give(owner, change)
        elif change is not None and not isinstance(whole, Exception):
            if whole is None:
                self.give(owner, whole := spread(0, owner._spec))
            _change_view(whole, path, change)


def _change_view(whole: DTensor, path: Sequence[Hop], change: Callable[[DTensor], None]) -> None:
    if not path:
        change(whole)
        return
    view = follow(whole, path[:1])
    if view._buffer.family is whole._shared().family:
        _change_view(view, path[1:], change)
        return
    # The tangent's memory order may differ from its owner's, and then a reshape copies.
    _change_view(view := spread(view, view._spec), path[1:], change)
    assign(whole, view.reshape(whole.shape))


def _applied(rule: Callable[[list[Any]], Sequence[Any]], given: list[Any], n: int) -> Sequence[Any]:
    """Apply a rule to tangents, unless all are zero or one is an error."""
    zero = True
    for tangent in given:
        if isinstance(tangent, Exception):
            return [tangent] * n
        zero = zero and tangent is None
    try:
        return [None] * n if zero else rule(given)
    except NotImplementedError as error:
        return [error.with_traceback(None)] * n


def owned_like(tangent: DTensor, spec: DTensorSpec, others: Sequence[Any]) -> DTensor:
    """Return a tangent in the layout of a spec, in memory that can be written and no other has."""
    have = tangent._spec
    if have is not spec and (have.tiling != spec.tiling or have.dtype != spec.dtype):
        return spread(tangent if spec.dtype.kind == "c" else tangent.real, spec)
    if type(tangent) is not DTensor or tangent._base is not None or not tangent._writeable:
        return spread(tangent, spec)
    buffer = tangent._shared()
    for other in others:
        if isinstance(other, DTensor) and other._buffer is buffer:
            return spread(tangent, spec)
    return tangent


def _linear_groups(op: Op, static: dict[str, Any]) -> Iterator[tuple[int, ...]]:
    for places, case in op.linear:
        if all(static.get(name) == value for name, value in case.items()):
            yield places


def _replaced(operands: Sequence[Any], given: list[Any], places: Sequence[int]) -> list[Any]:
    """Return operands with tangents at some places."""
    found = list(operands)
    for at in places:
        if given[at] is not None:
            found[at] = given[at]
        elif (x := operands[at]) is not None:
            found[at] = spread(0, x._spec) if isinstance(x, DTensor) else type(x)(0)
    return found


def _tangents(
    op: Op,
    operands: Sequence[Any],
    static: dict[str, Any],
    made: Any,
    specs: Sequence[DTensorSpec],
    given: list[Any],
) -> Sequence[Any]:
    """Return the tangents of an operator's results, each operand's share by the cheapest rule."""
    if op.tangents is not None:
        return op.tangents(given, made, *operands, **static)
    if op.elementwise and all(x is None or is_float(x._spec.dtype) for x in (made, *given)):
        return [_diagonal(op, operands, static, made, given)]
    shares, rest = list[Sequence[Any]](), list(given)
    for places in _linear_groups(op, static) if made is not None else ():
        places = tuple([at for at in places if at < len(given)])
        if any(rest[at] is not None for at in places):
            share = apply(op, *_replaced(operands, rest, places), **static)
            shares.append(share if type(share) is tuple else (share,))
            rest = [None if at in places else tangent for at, tangent in enumerate(rest)]
    if any(needed := tuple([tangent is not None for tangent in rest])):
        backward = prepared(op, operands, needed, static, made, saving=False)
        try:
            shares.append(transposed(op.name, backward, specs, rest))
        except NotImplementedError as error:
            if not (found := op.last_resort and op.last_resort(backward, specs, rest, static)):
                raise
            shares.append([without_gradient(str(error), x, operands, rest) for x in found])
    return [_total(terms) for terms in zip(*shares, strict=True)]


def _diagonal(
    op: Op, operands: Sequence[Any], static: dict[str, Any], made: DTensor, given: list[Any]
) -> Any:
    needed = tuple([tangent is not None for tangent in given])
    backward = prepared(op, operands, needed, static, made, saving=False)
    backward.check()
    terms, dtype = [], made._spec.dtype
    for derivative, places, values in backward.calls:
        if derivative.joint:
            raise NotImplementedError(
                f"{op.name} is elementwise, but has one rule for all operands"
            )
        tangent = given[places[0]]
        narrow = tangent._spec.dtype.itemsize < dtype.itemsize
        terms.append(derivative.function(tangent.astype(dtype) if narrow else tangent, **values))
    return _total(terms)


def _total(terms: Sequence[Any]) -> Any:
    present = [term for term in terms if term is not None]
    return reduce(add, present) if present else None


def transposed(
    name: str,
    backward: Callable[..., Sequence[Any]],
    specs: Sequence[DTensorSpec],
    given: Sequence[DTensor | None],
) -> list[DTensor | None]:
    """Multiply tangents by a Jacobian, given only the ``backward`` that multiplies by its adjoint.

    That function is linear, so its own gradient, at any point, is the product with the Jacobian.
    """
    create_graph = STATE.taping
    unknown = f"{name} has no forward derivative, since autograd can't follow its gradient"
    # Unless that is recorded, the tape made here ends here, and is nothing to ht.recompute.
    with setting(SAVING, keeper=SAVING.keeper if create_graph else None):
        probes: list[Any] = [spread(0, s) if is_inexact(s.dtype) else None for s in specs]
        for probe in probes:
            if probe is not None:
                set_track(probe, Track(Leaf(probe._spec)))
        seeds = []
        with GradMode(True):
            for gradient, tangent in zip(backward(*probes), given, strict=False):
                if gradient is None or tangent is None:
                    continue
                if (edge := taped(edge_of(fitted(gradient, tangent._spec)))) is None:
                    raise NotImplementedError(unknown)
                seeds.append((edge, tangent))
        ends = [edge for edge in map(edge_of, probes) if edge is not None]
        try:
            found = engine.gradients(seeds, ends, True, settled=False, create_graph=create_graph)
        except NotImplementedError as error:
            raise NotImplementedError(f"{unknown}: {error}") from None
    if seeds and all(tangent is None for tangent in found):
        raise NotImplementedError(unknown)
    return [None if probe is None else found.pop(0) for probe in probes]
