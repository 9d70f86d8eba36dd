"""Derivatives of functions, as JAX's users know them. They nest in any order."""

import functools
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import (
    SEVERANCES,
    Edge,
    Leaf,
    Node,
    any_severed,
    edge_of,
    serials,
    taped,
)
from hpctensor.autograd.tangents import Level
from hpctensor.autograd.tape import attach
from hpctensor.autograd.transforms import (
    alias_of,
    detach,
    enable_grad,
    grad_of_tensors,
    gradients_or_zeros,
    needed_edge,
)
from hpctensor.core.dispatch import settle
from hpctensor.core.operands import SCALARS, as_tensor, mesh_of
from hpctensor.core.state import STATE, setting, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, map_leaves, unpack
from hpctensor.core.views import viewable
from hpctensor_kernels.dtypes import is_float, is_inexact

#: The graphs of gradients that nobody asked for are kept up to so many bytes a rank, and at least so many.
_UNASKED_BYTES, _UNASKED_GRAPHS = 256 << 20, 4
#: About what a node takes, beside the values that it saves.
_NODE_BYTES = 2048


class _Transforms(threading.local):
    #: Whether the function of a transform is running.
    inside = False

    def __init__(self) -> None:
        #: By mesh, oldest first: the last node of each graph that nobody asked for, its sources and size.
        self.unasked: dict[Any, deque[tuple[Any, int]]] = {}
        self.bytes: dict[Any, int] = {}


_TRANSFORMS = _Transforms()


def _taping() -> bool:
    return STATE.recording and STATE.taping


def _argument(value: Any, mesh: Any) -> DTensor:
    """Return a tensor that stands for an argument alone, apart from other uses of its value."""
    if not isinstance(value, (DTensor, np.ndarray, *SCALARS)):
        raise TypeError(
            f"can't differentiate by a {type(value).__name__}: pass tensors, or containers of them"
        )
    made = alias_of(as_tensor(value, mesh), history=_taping())
    if not is_inexact(made.dtype):
        raise TypeError(f"only floating-point and complex tensors have gradients, not {made.dtype}")
    return made


class _Recording:
    """One call of a function on the tape, from some of its positional arguments."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, places: Sequence[int]
    ) -> None:
        values, self.mesh, self.since = list(args), mesh_of(*leaves(args)), next(serials)
        for place in places:
            values[place] = map_leaves(self._start, values[place])
        self._chosen = [values[place] for place in places]
        self._edges = [needed_edge(x, "an argument") for x in leaves(self._chosen)]
        with enable_grad(), setting(_TRANSFORMS, inside=True):
            self.result = function(*values, **kwargs)

    def _start(self, value: Any) -> DTensor:
        made = _argument(value, self.mesh)
        if taped(edge_of(made)) is None:
            leaf = made.requires_grad_()._track.leaf
            leaf.oldest = leaf.serial
        return made

    def sources(self, results: Any) -> list[Edge]:
        """Return what else requires a gradient, and reaches some results or is an argument."""
        if not _taping():
            return []
        found = [edge.node.edges[0] for edge in self._edges if type(edge.node) is not Leaf]
        for edge in filter(None, [taped(edge_of(x)) for x in leaves(results)]):
            found += engine.other_sources(edge, self._edges, self.since)
        return found  # type: ignore[return-value]

    def gradients(self, seeds: Sequence[engine.Seed], retain: bool, create_graph: bool) -> Any:
        """Return a tuple with the gradient of each argument, in its structure."""
        found = iter(gradients_or_zeros(seeds, self._edges, retain, create_graph))
        return tuple(map_leaves(lambda _: next(found), tree) for tree in self._chosen)


def _aliases(tree: Any, *, history: bool) -> Any:
    return map_leaves(lambda x: alias_of(x, history=history) if isinstance(x, DTensor) else x, tree)


def _expiring(tree: Any, call: _Recording, sources: list[Edge]) -> Any:
    """Return results behind a node that lets go of their graph once there are many newer ones.

    A loop such as ``x = x - 0.1 * grad(f)(x)`` would otherwise keep the graph of every turn, if
    ``f`` uses a parameter. Only counts and specs decide, so all ranks let go at once.
    """
    edges = [edge_of(x) for x in leaves(tree) if isinstance(x, DTensor)]
    tree = map_leaves(lambda x: detach(x) if isinstance(x, DTensor) else x, tree)
    results = [x for x in leaves(tree) if isinstance(x, DTensor)]
    attach("grad", results, edges, _unchanged, any_order=True, forward=_unchanged)
    gate = next((edge.node for edge in map(edge_of, results) if edge and edge.node), None)
    if gate is None:  # They are constants, whose own derivatives are zero.
        attach("grad", results, sources, lambda *_: [None] * len(sources), any_order=True)
        return tree
    size, mesh = _bytes_behind(gate, call.since), results[0].mesh
    kept = _TRANSFORMS.unasked.setdefault(mesh, deque())
    gate.edges = [*gate.edges, *sources]  # Backward gives these nothing, but they outlast the rest.
    kept.append(((weakref.ref(gate), len(edges)), size))
    total = _TRANSFORMS.bytes.get(mesh, 0) + size
    while total > _UNASKED_BYTES and len(kept) > _UNASKED_GRAPHS:
        (reference, own), size = kept.popleft()
        total -= size
        if (old := reference()) is not None and old.backward is not None:
            old.edges, old.backward = old.edges[own:], _expired
    _TRANSFORMS.bytes[mesh] = total
    return tree


def _unchanged(*derivatives: Any) -> Sequence[Any]:
    return derivatives


def _expired(*gradients: Any) -> NoReturn:
    raise RuntimeError(
        "backward reached the result of an ht.grad(f) that was followed by many others, and whose "
        "graph has been freed: use ht.grad(f, create_graph=True) to keep it, or .detach() the result"
    )


def _bytes_behind(last: Node, since: int) -> int:
    seen, stack, total = {last}, [last], 0
    while stack:
        node = stack.pop()
        total += _NODE_BYTES + sum(s.spec.largest_block * s.spec.dtype.itemsize for s in node.saved)
        fresh = {edge.node for edge in node.edges if edge and edge.node.serial > since} - seen
        seen |= fresh
        stack += fresh
    return total


def grad(function: Any = None, *args: Any, **options: Any) -> Any:
    """Differentiate a function, or tensors that have been computed. It leaves ``.grad`` alone.

    ``grad(function, argnums=0, *, has_aux=False, create_graph=None)`` returns the function that
    gives the gradient; see :func:`value_and_grad`.
    ``grad(outputs, inputs, grad_outputs=None, retain_graph=False, create_graph=False)`` returns a
    tuple with the gradient of each input, or for a dict of inputs a dict. With ``create_graph`` they
    can be differentiated in turn. An input that the outputs don't use gets zeros, or with
    ``allow_unused=True`` None, unless ``materialize_grads``. With ``allow_unused=False`` it raises.
    Gradients have their tensors' placements, and communicate about as much as the computation did.
    """
    if function is None and not args:
        return grad_of_tensors(**options)
    if not callable(function):
        return grad_of_tensors(function, *args, **options)
    both = value_and_grad(function, *args, **options)

    @functools.wraps(function)
    def gradient(*values: Any, **keywords: Any) -> Any:
        value, found = both(*values, **keywords)
        return (found, value[1]) if options.get("has_aux") else found

    return gradient


def value_and_grad(
    function: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    create_graph: bool | None = None,
) -> Callable[..., Any]:
    """Return a function that gives both a scalar function's value and its gradient.

    It works inside and around ``ht.jit`` and the other transforms.

    Parameters
    ----------
    function : callable
    argnums : int or sequence of int, optional
        The positional arguments to differentiate by. Each may be a tensor, an array, a float, or
        lists, tuples, dicts and dataclasses of them; its gradient has the same structure.
    has_aux : bool, optional
        The function returns a pair, whose second item is passed through. That has a history only
        inside another transform, or with ``create_graph=True``.
    create_graph : bool, optional
        Whether the results have a history, if the arguments or anything else that the function uses
        require a gradient. By default they do, but outside another transform, only the latest
        calls keep theirs: at least 4, and up to 256 MiB a rank. Backward raises at an older one.
    """
    places = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(
                f"argnums={argnums} needs more than the {len(args)} positional arguments given"
            )
        call = _Recording(function, args, kwargs, places)
        value, aux = _split(call.result, has_aux)
        value = as_tensor(value, call.mesh)
        if value.size != 1 or not is_float(value.dtype):
            raise TypeError(
                f"grad needs a function with a real scalar result, not one of shape {value.shape} "
                f"and dtype {value.dtype}: for others, use .backward(gradient) or ht.vjp"
            )
        settle(value)
        _warn_if_severed(value)
        unasked = create_graph is None and not _TRANSFORMS.inside
        if unasked:  # It often holds state for the next call, which must not extend this graph.
            aux = _aliases(aux, history=False)
        sources = [] if create_graph is False else call.sources([value, aux])
        edge, again = taped(edge_of(value)), bool(sources)
        trees = call.gradients([engine.seed(value, edge, None)] if edge else [], again, again)
        if not again:
            value, aux = _aliases([value, aux], history=False)
        elif unasked:
            value, trees = _expiring([value, trees], call, sources)
        return (value, aux) if has_aux else value, trees[0] if isinstance(argnums, int) else trees

    return both


def _warn_if_severed(result: Any) -> None:
    """No pass meets a result that has no history at all, so none would warn of it."""
    if why := any_severed(list(leaves(result))):
        warnings.warn(
            f"the derivatives are zero, since the function's result comes from {SEVERANCES[id(why)]}",
            RuntimeWarning,
            stacklevel=user_frame()[1],
        )


def _split(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) >= 2):
        raise TypeError(
            f"with has_aux=True the function must return a pair, not a {type(result).__name__}"
        )
    return (result[0], result[1]) if has_aux else (result, None)


def _paired(tensors: Any, given: Any, role: str) -> list[tuple[Any, Any]]:
    """Match each leaf of nested containers with what the user gave in its place."""
    if (contents := unpack(tensors)) is None:
        return [(tensors, given)]
    keys, items = unpack(given) or (None, [])
    if keys is not None and isinstance(tensors, dict) and set(keys) == set(tensors):
        keys, items = contents[0], [given[key] for key in contents[0]]
    if keys != contents[0]:
        raise TypeError(
            f"{role} must be nested as its values are: a {type(tensors).__name__} of "
            f"{len(contents[1])} items was given a {type(given).__name__} that doesn't match it"
        )
    return [pair for a, b in zip(contents[1], items, strict=True) for pair in _paired(a, b, role)]


def _as_tensors(tree: Any, mesh: Any) -> Any:
    numbers = (np.ndarray, *SCALARS)
    return map_leaves(lambda x: as_tensor(x, mesh) if isinstance(x, numbers) else x, tree)


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Call a function, and return its result and the product with its Jacobian's adjoint.

    That is a function from a gradient, nested as the result is, to a tuple with the gradient of each
    of the ``primals``. It can be called many times, and communicates about as much as the function did.
    With ``has_aux`` the function returns a pair, whose second item is returned third.
    """
    call = _Recording(function, primals, {}, range(len(primals)))
    result, aux = _split(call.result, has_aux)
    result = _as_tensors(result, call.mesh)
    _warn_if_severed(result)
    depends, call.result = bool(call.sources([result, aux])), None
    edges = [
        taped(edge_of(viewable(x))) if isinstance(x, DTensor) else None for x in leaves(result)
    ]
    result, aux = _aliases([result, aux], history=depends)

    def pullback(gradient: Any) -> Any:
        pairs = zip(edges, _paired(result, gradient, "vjp: the gradient"), strict=True)
        seeds = [
            (edge, engine.matching(x, g, "vjp: the gradient"))
            for edge, (x, g) in pairs
            if edge is not None and g is not None
        ]
        again = _taping() and (depends or any(taped(edge_of(g)) for _, g in seeds))
        return call.gradients(seeds, True, again)

    return (result, pullback, aux) if has_aux else (result, pullback)


def jvp(
    function: Callable[..., Any], primals: Any, tangents: Any, *, has_aux: bool = False
) -> tuple[Any, ...]:
    """Return a function's value, and its derivative in a direction, by forward mode.

    It keeps no tape, so its memory doesn't grow with the steps of a loop. It communicates about
    twice as much as the function does.

    Parameters
    ----------
    function : callable
    primals : tuple or list
        The function's arguments: tensors, arrays, floats, or containers of them. Anything else
        is its only argument.
    tangents : tuple or list
        The direction, nested as ``primals`` is. None stands for zero.
    has_aux : bool, optional
        The function returns a pair, whose second item is returned third.
    """
    if not isinstance(primals, tuple | list):
        primals, tangents = [primals], [tangents]
    mesh, level = mesh_of(*leaves(primals), *leaves(tangents)), Level()
    pairs = iter(_paired(primals, tangents, "jvp: the tangents"))

    def dual(value: Any) -> Any:
        if (given := next(pairs)[1]) is None:
            return value
        made = _argument(value, mesh)
        tangent = engine.matching(made, given, "jvp: a tangent")
        if tangent.dtype.kind == "c" != made.dtype.kind:
            raise TypeError(f"jvp: a {made.dtype} argument can't have a complex tangent")
        duals.append((made, spread(tangent, made.spec)))
        return made

    def tangent_of(x: Any) -> Any:
        if not isinstance(x, DTensor):
            return None
        if isinstance(found := level.tangent(edge_of(viewable(x))), Exception):
            raise found
        fits = found is not None and found._base is None and found._spec is x._spec
        if fits and id(found) not in returned and x.ndim:
            returned.add(id(found))
            return found
        return spread(0 if found is None else found, x._spec)

    duals, returned = list[tuple[DTensor, DTensor]](), set[int]()
    arguments = map_leaves(dual, primals)
    with level.opened(), setting(_TRANSFORMS, inside=True):
        while duals:
            level.give(*duals.pop())
        result, aux = _split(function(*arguments), has_aux)
        result = _as_tensors(result, mesh)
        slopes = map_leaves(tangent_of, result)
    return (result, slopes, aux) if has_aux else (result, slopes)


def hvp(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Return a real scalar function's value, and the product of its Hessian with a direction.

    It takes the arguments of :func:`jvp`, and the product is nested as ``primals`` is. The work and
    the communication are those of two or three gradients.
    """
    several = isinstance(primals, tuple | list)
    given, direction = (primals, tangents) if several else ([primals], [tangents])
    pairs = zip(given, direction, strict=False) if isinstance(direction, tuple | list) else ()
    places = [at for at, (_, tangent) in enumerate(pairs) if tangent is not None]
    both = value_and_grad(function, places)

    def gradients(*args: Any) -> Any:
        value, found = both(*args)
        return tuple(
            dict(zip(places, found, strict=True)).get(at) for at in range(len(args))
        ), value

    _, products, value = jvp(gradients, given, direction, has_aux=True)
    return value, products if several else products[0]
