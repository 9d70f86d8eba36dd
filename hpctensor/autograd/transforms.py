"""Autograd as users see it: ``backward``, ``grad``, ``detach``, ``no_grad`` and the transforms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.tape import Edge, Leaf, Track, attach, edge_of, owner_of, set_track, twin
from hpctensor.core.dispatch import settle
from hpctensor.core.operands import SCALARS, as_tensor, mesh_of
from hpctensor.core.state import STATE, WATCHERS, GradMode, need_values, recorder
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, View
from hpctensor.core.trees import leaves, map_leaves
from hpctensor.core.views import viewable


def no_grad() -> GradMode:
    """Stop recording on this thread: ``with ht.no_grad():``, or ``@ht.no_grad()`` on a function."""
    return GradMode(False)


def enable_grad() -> GradMode:
    """Record again inside :func:`no_grad`."""
    return GradMode(True)


def detach(tensor: DTensor) -> DTensor:
    """See :meth:`DTensor.detach`."""
    source = viewable(tensor)
    source._shared().plain = False  # Two tensors now own one buffer.
    return twin(source)


def require_grad(tensor: DTensor, wanted: bool) -> None:
    """See :meth:`DTensor.requires_grad_`."""
    if tensor._local is not None:
        need_values("setting requires_grad")
    tensor = _holder(tensor)
    if not wanted:
        if not tensor.is_leaf:
            raise RuntimeError("only a leaf can stop requiring a gradient: use .detach()")
        tensor._track = None
    elif edge_of(tensor) is None:
        if tensor.dtype.kind not in "fc":
            raise TypeError(
                f"only floating-point and complex tensors have gradients, not {tensor.dtype}"
            )
        if (
            tensor._view is not None
        ):  # A view becomes an owner, of memory that its base still shares.
            tensor._view = View(tensor._view.geometry, writeable=tensor._view.writeable)
            tensor._base = None
        leaf = Leaf(tensor.spec, tensor)
        set_track(tensor, Track(leaf, 0, leaf))


def leaf_of(tensor: DTensor) -> Leaf | None:
    """Return where a tensor's ``grad`` is kept, if it has one."""
    if WATCHERS:
        need_values("using .grad or .backward()")
    leaf: Leaf | None = tensor._track and tensor._track.leaf
    return leaf


def _holder(tensor: DTensor) -> DTensor:
    """Return what has a leaf's track: itself, unless its shape has been set since."""
    return tensor if tensor._view is None or (former := tensor._former) is None else former


def _grad(tensor: DTensor) -> DTensor | None:
    leaf = leaf_of(holder := _holder(tensor))
    if leaf is None or leaf.grad is None:
        return None
    gradient: DTensor = leaf.grad if holder is tensor else leaf.grad.reshape(tensor.shape)
    return gradient


def set_grad(tensor: DTensor, gradient: Any) -> None:
    """See :attr:`DTensor.grad`."""
    leaf = leaf_of(holder := _holder(tensor))
    if gradient is not None:
        if leaf is None:
            raise RuntimeError("only a leaf that requires a gradient has a .grad to set")
        gradient = as_tensor(gradient, tensor.mesh)
        if (gradient.shape, gradient.dtype) != (tensor.shape, tensor.dtype):
            raise ValueError(
                f"a tensor of shape {tensor.shape} and dtype {tensor.dtype} can't have a gradient of "
                f"shape {gradient.shape} and dtype {gradient.dtype}"
            )
        with no_grad():
            gradient = gradient if holder is tensor else gradient.reshape(holder.shape, copy=True)
            fits = (
                gradient.spec is leaf.grad_spec
                and gradient._writeable
                and not gradient._buffer.foreign
            )
            gradient = gradient if fits else gradient.reshard(leaf.grad_spec)
    if leaf is not None:
        leaf.grad = gradient


def _edge(tensor: Any, role: str) -> Edge:
    edge = edge_of(tensor if (active := recorder()) is None else active.adopt(tensor))
    if edge is None:
        raise RuntimeError(
            f"{role} does not require a gradient: it must be, or be computed outside ht.no_grad() "
            "from, a floating-point tensor with requires_grad=True"
        )
    return edge


def run_backward(tensor: DTensor, gradient: Any, retain_graph: bool) -> None:
    """See :meth:`DTensor.backward`."""
    leaf_of(tensor)
    engine.accumulate(
        [engine.seed(tensor, _edge(tensor, "backward: the tensor"), gradient)], retain_graph
    )


def grad(function: Any, *args: Any, **options: Any) -> Any:
    """Differentiate a function, or tensors that have been computed. It leaves ``.grad`` alone.

    ``grad(function, argnums=0, *, has_aux=False)`` returns the function that gives the gradient;
    see :func:`value_and_grad`. ``grad(outputs, inputs, grad_outputs=None, retain_graph=False)``
    returns a tuple with the gradient of each input. Gradients have their tensors' placements, and
    communicate about as much as the computation did.
    """
    if not callable(function):
        return _grad_of_tensors(function, *args, **options)
    both = value_and_grad(function, *args, **options)

    @functools.wraps(function)
    def gradient(*values: Any, **keywords: Any) -> Any:
        value, found = both(*values, **keywords)
        return (found, value[1]) if options.get("has_aux") else found

    return gradient


def _grad_of_tensors(
    outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: bool = False
) -> tuple[DTensor, ...]:
    if isinstance(outputs, DTensor):
        outputs, grad_outputs = [outputs], [grad_outputs]
    inputs = [inputs] if isinstance(inputs, DTensor) else list(inputs)
    given = zip(outputs, grad_outputs or [None] * len(outputs), strict=True)
    seeds = [engine.seed(tensor, _edge(tensor, "grad: an output"), g) for tensor, g in given]
    return tuple(
        _gradients(seeds, [_edge(tensor, "grad: an input") for tensor in inputs], retain_graph)
    )


def _gradients(seeds: Sequence[engine.Seed], edges: Sequence[Edge], retain: bool) -> list[DTensor]:
    found = engine.gradients(seeds, edges, retain)
    return [spread(0, edge.spec) if g is None else g for g, edge in zip(found, edges, strict=True)]


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives both a scalar function's value and its gradient.

    It works inside and around ``ht.jit``. Second derivatives are not supported, and raise.

    Parameters
    ----------
    function : callable
    argnums : int or sequence of int, optional
        The positional arguments to differentiate by. Each may be a tensor, an array, a float, or
        lists, tuples, dicts and dataclasses of them; its gradient has the same structure.
    has_aux : bool, optional
        The function returns a pair, whose second item is passed through.
    """
    places = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(
                f"argnums={argnums} needs more than the {len(args)} positional arguments given"
            )
        values, mesh = list(args), mesh_of(*leaves(args))
        outer = [edge_of(x) for place in places for x in leaves(args[place])]

        def as_leaf(value: Any) -> DTensor:
            if not isinstance(value, (DTensor, np.ndarray, *SCALARS)):
                raise TypeError(
                    f"can't differentiate by a {type(value).__name__}: pass tensors, or containers of them"
                )
            return detach(as_tensor(value, mesh)).requires_grad_()

        for place in places:
            values[place] = map_leaves(as_leaf, values[place])
        chosen = [values[place] for place in places]
        edges = [_edge(x, "an argument") for x in leaves(chosen)]
        with enable_grad():
            result = function(*values, **kwargs)
        value = as_tensor(result[0] if has_aux else result, mesh)
        if value.size != 1 or value.dtype.kind != "f":
            raise TypeError(
                f"grad needs a function with a real scalar result, not one of shape {value.shape} "
                f"and dtype {value.dtype}: for others, use .backward(gradient)"
            )
        settle(value)
        edge = edge_of(value)
        if edge is not None and edges and STATE.recording:
            # The results also depend on whatever else the function used that requires a gradient.
            outer += engine.other_sources(edge, edges, edges[0].node.serial)
        found = _gradients([] if edge is None else [engine.seed(value, edge, None)], edges, False)
        value = detach(value)
        if STATE.recording and any(outer):
            attach("grad", [value, *found], outer, _second_derivative)
        ordered = iter(found)
        trees = tuple(map_leaves(lambda _: next(ordered), tree) for tree in chosen)
        if has_aux:
            value = (
                value,
                map_leaves(lambda x: detach(x) if isinstance(x, DTensor) else x, result[1]),
            )  # type: ignore[assignment]
        return value, trees[0] if isinstance(argnums, int) else trees

    return both


def _second_derivative(*gradients: Any) -> Any:
    raise NotImplementedError(
        "the results of ht.grad can't be differentiated again: .detach() them"
    )


def _is_leaf(tensor: DTensor) -> bool:
    track = owner_of(tensor)[0]._track
    return track is None or (track is _holder(tensor)._track and track.leaf is not None)


SPECIALS.update({
    "backward": run_backward, "detach": detach, "require grad": require_grad, "set grad": set_grad,
    "grad": _grad, "is leaf": _is_leaf,
    "requires grad": lambda tensor: edge_of(tensor) is not None,
})  # fmt: skip
