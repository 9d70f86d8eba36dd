"""Autograd as PyTorch's users know it: ``backward``, ``.grad``, ``detach`` and ``no_grad``."""

from collections.abc import Sequence
from typing import Any

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import (
    Edge,
    Leaf,
    Track,
    any_severed,
    edge_of,
    owner_of,
    set_track,
    sever,
    taped,
    twin,
)
from hpctensor.autograd.tape import attach
from hpctensor.autograd.uses import check_view, uses
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE, WATCHERS, GradMode, need_values, recorder
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, View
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
        tangents = tensor._track and tensor._track.tangents
        tensor._track = Track(None, 0, None, tangents) if tangents else None
    elif taped(edge := edge_of(tensor)) is None:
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


def needed_edge(tensor: Any, role: str) -> Edge:
    """Return a tensor's edge on the tape, or raise."""
    edge = taped(edge_of(tensor if (active := recorder()) is None else active.adopt(tensor)))
    if edge is None and any_severed([tensor]):
        raise RuntimeError(
            f"{role} does not require a gradient: it comes from a gradient that was taken without "
            "create_graph=True"
        )
    if edge is None:
        raise RuntimeError(
            f"{role} does not require a gradient: it must be, or be computed outside ht.no_grad() "
            "from, a floating-point tensor with requires_grad=True"
        )
    return edge


def run_backward(tensor: DTensor, gradient: Any, retain_graph: bool, create_graph: bool) -> None:
    """See :meth:`DTensor.backward`."""
    leaf_of(tensor)
    seed = engine.seed(tensor, needed_edge(tensor, "backward: the tensor"), gradient)
    engine.accumulate([seed], retain_graph or create_graph, create_graph)


def grad_of_tensors(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> tuple[DTensor, ...]:
    """See :func:`hpctensor.grad`."""
    if isinstance(outputs, DTensor):
        if not (isinstance(grad_outputs, list | tuple) and _is_one_tensor(grad_outputs, outputs)):
            grad_outputs = [grad_outputs]
        outputs = [outputs]
    inputs = [inputs] if isinstance(inputs, DTensor) else list(inputs)
    given = zip(outputs, grad_outputs or [None] * len(outputs), strict=True)
    seeds = [engine.seed(tensor, needed_edge(tensor, "grad: an output"), g) for tensor, g in given]
    edges = [needed_edge(tensor, "grad: an input") for tensor in inputs]
    if any(edge.path for edge in edges):
        for edge, used in zip(edges, uses([start for start, _ in seeds], edges), strict=True):
            check_view(edge.path, used)
    retain = retain_graph or create_graph
    found = gradients_or_zeros(seeds, edges, retain, create_graph)
    for at, gradient in enumerate(found):
        if create_graph and edge_of(gradient) is None:
            # A linear function's gradient is constant, and the next derivative is zero, not an error.
            found[at] = detach(gradient)
            with enable_grad():
                attach("grad", [found[at]], [edges[at]], lambda g: [None], any_order=True)
        elif STATE.recording:
            sever(gradient)
    return tuple(found)


def _is_one_tensor(items: Sequence[Any], like: DTensor) -> bool:
    return len(items) == 1 and isinstance(items[0], DTensor) and items[0].shape == like.shape


def gradients_or_zeros(
    seeds: Sequence[engine.Seed], edges: Sequence[Edge], retain: bool, create_graph: bool
) -> list[DTensor]:
    """Return the gradient of each input, which is zero if the seeds don't depend on it."""
    found = engine.gradients(seeds, edges, retain, create_graph=create_graph)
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
