"""An operator's backward: which of its declared derivatives a call needs, and what those are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from hpctensor.autograd.graph import Edge, Node
from hpctensor.autograd.saved import Saved, save
from hpctensor.core.derivative import Derivative
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.dtypes import is_inexact

_INTEGERS = (int, np.integer)
_REALS = (float, np.floating, *_INTEGERS)

#: A derivative, the operands that it serves, and its keyword arguments.
Call = tuple[Derivative, Sequence[int], dict[str, Any]]


@dataclass(slots=True)
class Derivatives:
    """A call for each of an operator's derivatives, with the values that it needs."""

    name: str
    operands: int
    several: bool
    #: The operands that need a gradient and have no derivative.
    missing: frozenset[int]
    calls: list[Call]
    #: For each saved value: the operand that it is, or for result ``i`` the number ``~i``.
    sources: dict[Saved, int]

    def __call__(self, *gradients: Any, restore: Callable[[Saved], Any] = Saved.get) -> list[Any]:
        """Return the operands' gradients."""
        self.check()
        found: list[Any] = [None] * self.operands
        for derivative, places, given in self.calls:
            if self.sources:
                given = {name: _restored(value, restore) for name, value in given.items()}
            values = derivative.function(gradients if self.several else gradients[0], **given)
            if not derivative.joint:
                found[places[0]] = values
                continue
            for place, value in zip(places, values, strict=True):
                if place < self.operands:
                    found[place] = value
        return found

    def check(self) -> None:
        """Raise if an operand that needs a gradient has no derivative."""
        if self.missing:
            raise NotImplementedError(
                f"{self.name} has no gradient with respect to operand {min(self.missing)}, as it "
                "was called: .detach() that operand if it is meant to be a constant"
            )

    def serving(self, places: set[int]) -> "Derivatives":
        """Return these without the calls that serve none of some operands."""
        calls = [call for call in self.calls if not places.isdisjoint(call[1])]
        if len(calls) == len(self.calls) and not self.missing:
            return self
        return replace(self, calls=calls, missing=self.missing & places)

    def recorded(self, node: Node, gradients: Sequence[Any]) -> list[Any]:
        """Return the gradients as functions of the operands too, for derivatives of higher order."""
        revived: dict[Saved, DTensor] = {}

        def restore(saved: Saved) -> DTensor:
            if saved not in revived:
                at = self.sources[saved]
                edge = node.edges[at] if at >= 0 else Edge(node, ~at, (), node.specs[~at])
                revived[saved] = saved.revived(edge if is_inexact(saved.spec.dtype) else None)
            return revived[saved]

        return self(*gradients, restore=restore)


class Factors(tuple[float | None, ...]):
    """The backward of a sum of multiples of tensors: a number for each operand, or None for zero.

    Under jit, the engine only multiplies these numbers up. All terms of a stencil with constant
    weights then arrive as one tensor, with a factor for each slice.
    """

    __slots__ = ()

    def __call__(self, gradient: DTensor) -> list[Any]:
        """Return the operands' gradients."""
        return [None if factor is None else gradient * factor for factor in self]


#: Factors stay in this range, in which neither they nor their products overflow a float32.
SMALLEST, LARGEST = 1e-15, 1e15


def factors(
    op: Any, operands: Sequence[Any], edges: Sequence[Edge | None], spec: DTensorSpec
) -> Factors | None:
    """Return an elementwise operator's derivatives as numbers, if they are numbers."""
    if spec.dtype.char not in "fd" or (rules := diagonal(op, tuple(map(bool, edges)))) is None:
        return None
    found: list[float | None] = [None] * len(edges)
    for function, place, sources in rules:
        given, have = {}, edges[place].spec  # type: ignore[union-attr]
        if have.shape != spec.shape or have.dtype is not spec.dtype:
            return None
        for name, at in sources:
            number = operands[at] if at >= 0 else None
            if not (isinstance(number, _REALS) and SMALLEST <= abs(float(number)) <= LARGEST):
                return None
            given[name] = int(number) if isinstance(number, _INTEGERS) else float(number)
        factor = function(1.0, **given)
        if factor is not None and not SMALLEST <= abs(factor) <= LARGEST:
            return None
        found[place] = None if factor is None else float(factor)
    return Factors(found)


@lru_cache(maxsize=1024)
def diagonal(op: Any, needed: tuple[bool, ...]) -> list[tuple[Any, int, Any]] | None:
    """Return an elementwise operator's derivatives, if they need nothing but operands and the result.

    Each comes with its operand, and with the operand for each of its keywords, or -1 for the result.
    """
    missing, recipe = _recipe(op, needed, (), ()) if not op.cases else (needed, [])
    found = []
    for derivative, places, wants in recipe:
        sources = [(name, -1 if at == "out" else at) for name, form, at in wants if form == "value"]
        if derivative.joint or len(sources) < len(derivative.wants):
            return None
        if any(type(at) is not int for _, at in sources):
            return None
        found.append((derivative.function, places[0], sources))
    return None if missing else found


def prepared(
    op: Any,
    operands: Sequence[Any],
    needed: tuple[bool, ...],
    static: dict[str, Any],
    made: Any,
    *,
    saving: bool = True,
) -> Derivatives:
    """Return the derivatives for the ``needed`` operands. Unless ``saving``, they must run at once."""
    cases = tuple(map(static.get, op.cases))
    missing, recipe = _recipe(op, needed, tuple(static), cases)
    saved: dict[int, Saved] = {}
    calls: list[Call] = []
    for derivative, places, wants in recipe:
        given = {}
        for name, form, source in wants:
            if form == "static":
                given[name] = static[name]
            elif form == "constant":
                given[name] = source
            else:
                value = made if source == "out" else _source(source, operands, made)
                if form == "value":
                    given[name] = _kept(value, saved) if saving else value
                else:
                    given[name] = _spec_of(value) if form == "spec" else value._geometry.order
        calls.append((derivative, places, given))
    sources, several = dict[Saved, int](), type(made) is tuple
    if saved:
        for at, x in enumerate(operands):
            if id(x) in saved:
                sources.setdefault(saved[id(x)], at)
        for at, x in enumerate(made if several else (made,)):
            if id(x) in saved:
                sources[saved[id(x)]] = ~at
    return Derivatives(op.name, len(needed), several, missing, calls, sources)


def _source(source: Any, operands: Sequence[Any], made: Any) -> Any:
    if type(source) is int:
        return operands[source]
    if source == "extras":
        return made[1:] if type(made) is tuple else ()
    return tuple(operands[source])


@lru_cache(maxsize=4096)
def _recipe(
    op: Any, needed: tuple[bool, ...], static: tuple[str, ...], cases: tuple[Any, ...]
) -> tuple[frozenset[int], list[tuple[Derivative, Sequence[int], list[tuple[str, str, Any]]]]]:
    """Return the operands that lack a derivative, and for each one that applies what it is given."""
    sources: dict[str, Any] = {name: at for at, name in enumerate(op.operand_names[: len(needed)])}
    sources |= {**op.rest, "operands": slice(None), "out": "out", "extras": "extras"}
    missing, recipe = {at for at, need in enumerate(needed) if need}, []
    for derivative in op.derivatives:
        places = derivative.places or range(len(needed))
        fits = all(cases[op.cases.index(k)] == v for k, v in derivative.case.items())
        if missing.isdisjoint(places) or not fits:
            continue
        wants: list[tuple[str, str, Any]] = []
        for name in derivative.wants:
            stem, _, form = name.rpartition("_")
            if name in static:
                wants.append((name, "static", None))
            elif name in sources:
                wants.append((name, "value", sources[name]))
            elif form in ("spec", "order") and stem in sources:
                wants.append((name, form, sources[stem]))
            elif name == "needs":
                wants.append((name, "constant", tuple(at in missing for at in places)))
        recipe.append((derivative, places, wants))
        missing.difference_update(places)
    return frozenset(missing), recipe


def split_off(node: Node, urgent: set[int]) -> Node | None:
    """Move the derivatives that serve none of these operands to a new node, if there are any."""
    whole = node.backward
    if not isinstance(whole, Derivatives):
        return None
    if not (later := [call for call in whole.calls if urgent.isdisjoint(call[1])]):
        return None
    node.backward = replace(whole, calls=[c for c in whole.calls if not urgent.isdisjoint(c[1])])
    saved = [x for x in leaves([given for _, _, given in later]) if type(x) is Saved]
    edges = [None if place in urgent else edge for place, edge in enumerate(node.edges)]
    return Node(node.name, edges, node.specs, replace(whole, calls=later), saved)


# Not closures: one that calls itself is a cycle, which would keep saved values until a collection.
def _kept(value: Any, saved: dict[int, Saved]) -> Any:
    if type(value) is tuple:
        return tuple(_kept(item, saved) for item in value)
    if not isinstance(value, DTensor):
        return value
    return saved[id(value)] if id(value) in saved else saved.setdefault(id(value), save(value))


def _spec_of(value: Any) -> Any:
    return tuple(map(_spec_of, value)) if type(value) is tuple else getattr(value, "_spec", None)


def _restored(value: Any, restore: Callable[[Saved], Any]) -> Any:
    if type(value) is Saved:
        return restore(value)
    return tuple([_restored(item, restore) for item in value]) if type(value) is tuple else value
