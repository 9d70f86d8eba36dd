"""Autograd as PyTorch's users know it: ``backward``, ``.grad``, ``detach`` and ``no_grad``."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hpctensor.autograd import backward as engine
from hpctensor.autograd.accumulation import UNSYNCED
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import (
    FORWARD,
    SEVERANCES,
    Edge,
    Leaf,
    Track,
    any_severed,
    edge_of,
    linked,
    owner_of,
    set_track,
    sever,
    taped,
    twin,
)
from hpctensor.autograd.local_tensors import compare_own_losses
from hpctensor.autograd.row_sparse import RowSparse
from hpctensor.autograd.tape import attach
from hpctensor.autograd.uses import check_view, uses
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE, WATCHERS, GradMode, need_values, recorder, setting
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, View
from hpctensor.core.views import viewable
from hpctensor_kernels.dtypes import is_inexact


def no_grad() -> GradMode:
    """Stop recording on this thread: ``with ht.no_grad():``, or ``@ht.no_grad()`` on a function."""
    return GradMode(False)


def enable_grad() -> GradMode:
    """Record again inside :func:`no_grad`."""
    return GradMode(True)


@contextmanager
def no_sync(parameters: DTensor | Iterable[DTensor] | None = None) -> Iterator[None]:
    """Accumulate gradients on each rank, and sum them over ranks only once: ``with ht.no_sync():``.

    A backward pass in the block leaves each ``grad`` a pending sum. The next pass outside it that
    reaches the parameter takes that sum, or else clipping or the optimizer's step does. Until then,
    all ranks must use such a ``grad`` together, and ZeRO keeps it unsharded.

    Parameters
    ----------
    parameters : tensor or iterable of tensors, optional
        By default all. :meth:`Module.no_sync` names those of one module.
    """
    leaves = None
    if parameters is not None:
        found = (leaf_of(_holder(x)) for x in _tensors(parameters, "no_sync: parameters"))
        leaves = set(filter(None, found))
    with setting(UNSYNCED, scopes=(*UNSYNCED.scopes, leaves)):
        yield


def detach(tensor: DTensor) -> DTensor:
    """See :meth:`DTensor.detach`."""
    source = viewable(tensor)
    source._shared().plain = False  # Two tensors now own one buffer.
    return twin(source)


def alias_of(tensor: DTensor, *, history: bool) -> DTensor:
    """Return a new tensor with the same memory and tangents, and if asked for, the same history."""
    edge = edge_of(tensor := viewable(tensor)) if STATE.recording else None
    made = linked(detach(tensor), edge if history else None, "an argument")
    for level in FORWARD.levels:
        level.give(made, level.tangent(edge))
    return made


def require_grad(tensor: DTensor, wanted: bool) -> None:
    """See :meth:`DTensor.requires_grad_`."""
    if tensor._local is not None:
        need_values("setting requires_grad")
    tensor = _holder(tensor)
    if not wanted:
        if not tensor.is_leaf:
            raise RuntimeError("only a leaf can stop requiring a gradient: use .detach()")
        tangents = tensor._track and tensor._track.tangents
        tensor._track = Track(None, 0, None, tangents) if tangents else None
    elif taped(edge := edge_of(tensor)) is None:
        if not is_inexact(tensor.dtype):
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
        for level in (edge and edge.tangents) or ():
            level.give(tensor, level.tangent(edge))


def leaf_of(tensor: DTensor) -> Leaf | None:
    """Return where a tensor's ``grad`` is kept, if it has one."""
    if WATCHERS:
        need_values("using .grad or .backward()")
    leaf: Leaf | None = tensor._track and tensor._track.leaf
    return leaf


def _holder(tensor: DTensor) -> DTensor:
    """Return what has a leaf's track: itself, unless its shape has been set since."""
    return tensor if tensor._view is None or (former := tensor._former) is None else former


def _grad(tensor: DTensor) -> Any:
    leaf = leaf_of(holder := _holder(tensor))
    if leaf is None or leaf.grad is None:
        return None
    return leaf.grad if holder is tensor else leaf.grad.to_dense().reshape(tensor.shape)


def set_grad(tensor: DTensor, gradient: Any) -> None:
    """See :attr:`DTensor.grad`."""
    leaf = leaf_of(holder := _holder(tensor))
    if gradient is not None:
        if leaf is None:
            raise RuntimeError("only a leaf that requires a gradient has a .grad to set")
        if not isinstance(gradient, RowSparse):
            gradient = as_tensor(gradient, tensor.mesh)
        elif holder is not tensor or gradient.mesh is not tensor.mesh:
            gradient = gradient.to_dense()
        if (gradient.shape, gradient.dtype) != (tensor.shape, tensor.dtype):
            raise ValueError(
                f"a tensor of shape {tensor.shape} and dtype {tensor.dtype} can't have a gradient of "
                f"shape {gradient.shape} and dtype {gradient.dtype}"
            )
        if isinstance(gradient, RowSparse):
            fits = gradient.spec is leaf.grad_spec
            leaf.grad = gradient if fits else gradient._placed(leaf.grad_spec).coalesce()
            return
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


def needed_edge(tensor: Any, role: str) -> Edge:
    """Return a tensor's edge on the tape, or raise."""
    edge = taped(edge_of(tensor if (active := recorder()) is None else active.adopt(tensor)))
    if edge is None and (why := any_severed([tensor])):
        raise RuntimeError(
            f"{role} does not require a gradient: it comes from {SEVERANCES[id(why)]}"
        )
    if edge is None:
        raise RuntimeError(
            f"{role} does not require a gradient: it must be, or be computed outside ht.no_grad() "
            "from, a floating-point tensor with requires_grad=True"
        )
    return edge


def run_backward(
    tensor: DTensor, gradient: Any, retain_graph: bool | None, create_graph: bool, inputs: Any
) -> None:
    """See :meth:`DTensor.backward`."""
    leaf_of(tensor)
    seed = engine.seed(tensor, needed_edge(tensor, "backward: the tensor"), gradient)
    wanted = None
    if inputs is not None:
        ends = [leaf_of(_holder(x)) for x in _tensors(inputs, "backward: inputs")]
        wanted = [leaf for leaf in ends if leaf is not None]
        if not ends or len(wanted) < len(ends):
            raise RuntimeError(
                "backward: inputs must be one or more leaves that require a gradient: for other "
                "tensors, use ht.grad"
            )
    compare_own_losses(seed[0])
    engine.accumulate([seed], retain_graph or create_graph, create_graph, wanted)


def grad_of_tensors(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = False,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> Any:
    """See :func:`hpctensor.grad`."""
    if not only_inputs:
        raise ValueError("grad leaves .grad alone, so only_inputs must be True: use .backward()")
    if isinstance(outputs, DTensor) and not _is_one_tensor(grad_outputs, outputs):
        grad_outputs = [grad_outputs]
    outputs = _tensors(outputs, "grad: outputs")
    if grad_outputs is None:
        grad_outputs = [None] * len(outputs)
    grad_outputs = [grad_outputs] if isinstance(grad_outputs, DTensor) else list(grad_outputs)
    if len(grad_outputs) != len(outputs):
        raise ValueError(
            f"grad: {len(outputs)} outputs were given {len(grad_outputs)} grad_outputs"
        )
    given = zip(outputs, grad_outputs, strict=True)
    seeds = [engine.seed(tensor, needed_edge(tensor, "grad: an output"), g) for tensor, g in given]
    edges = [needed_edge(tensor, "grad: an input") for tensor in _tensors(inputs, "grad: inputs")]
    unused = []
    if allow_unused is not None or any(edge.path for edge in edges):
        for at, used in enumerate(uses([start for start, _ in seeds], edges)):
            check_view(edges[at].path, used)
            unused += [] if used else [at]
    if unused and allow_unused is False:
        raise RuntimeError(
            f"grad: the outputs were not computed from input {unused[0]}, and allow_unused is False"
        )
    retain = retain_graph or create_graph
    found: list[Any] = gradients_or_zeros(seeds, edges, retain, create_graph, sparse=True)
    for at, gradient in enumerate(found):
        if at in unused and allow_unused and not materialize_grads:
            found[at] = None
        elif create_graph and edge_of(gradient) is None:
            # A linear function's gradient is constant, and the next derivative is zero, not an error.
            found[at] = detach(gradient)
            with enable_grad():
                attach("grad", [found[at]], [edges[at]], lambda g: [None], any_order=True)
        elif STATE.recording and not gradient.is_sparse:
            sever(gradient)
    return dict(zip(inputs, found, strict=True)) if isinstance(inputs, Mapping) else tuple(found)


def _tensors(given: Any, role: str) -> list[DTensor]:
    """Return a tensor, or those of a dict or an iterable, as a list."""
    items = given.values() if isinstance(given, Mapping) else given
    found = list(items) if isinstance(items, Iterable) and not hasattr(items, "shape") else [items]
    for item in found:
        if not isinstance(item, DTensor):
            raise TypeError(f"{role} must be tensors, not a {type(item).__name__}")
    return found


def _is_one_tensor(items: Any, like: DTensor) -> bool:
    if not isinstance(items, list | tuple):
        return False
    return len(items) == 1 and isinstance(items[0], DTensor) and items[0].shape == like.shape


def gradients_or_zeros(
    seeds: Sequence[engine.Seed],
    edges: Sequence[Edge],
    retain: bool,
    create_graph: bool,
    *,
    sparse: bool = False,
) -> list[DTensor]:
    """Return the gradient of each input, which is zero if the seeds don't depend on it."""
    found = engine.gradients(seeds, edges, retain, create_graph=create_graph, sparse=sparse)
    return [spread(0, edge.spec) if g is None else g for g, edge in zip(found, edges, strict=True)]


def _is_leaf(tensor: DTensor) -> bool:
    track = owner_of(tensor)[0]._track
    if track is None or track.node is None:
        return True
    return track is _holder(tensor)._track and track.leaf is not None


SPECIALS.update({
    "backward": run_backward, "detach": detach, "require grad": require_grad, "set grad": set_grad,
    "grad": _grad, "is leaf": _is_leaf,
    "requires grad": lambda tensor: edge_of(tensor) is not None,
})  # fmt: skip
