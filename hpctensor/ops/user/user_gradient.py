"""Calling a user's ``gradient=`` function: what it must return, and whether it can be differentiated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from hpctensor.autograd.backward import other_sources
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import FORWARD, Edge, edge_of
from hpctensor.autograd.tape import attach
from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE, explaining, setting
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves
from hpctensor.layout.spec import DTensorSpec


def checked_gradient(gradient: Any, caller: str) -> Any:
    """Return a ``gradient=`` argument, if it is a function or None."""
    if gradient is not None and not callable(gradient):
        raise TypeError(f"{caller}: gradient must be a function, not a {type(gradient).__name__}")
    return gradient


def gradients(
    name: str, function: Any, g: Any, out: Any, operands: Sequence[Any], options: dict[str, Any]
) -> list[DTensor | None]:
    """Call a user's gradient, check what it returns, and copy that, since the user may keep it."""
    if function is None:
        raise NotImplementedError(f"{name} has no gradient: declare one with gradient=")
    if isinstance(out, tuple):
        g = tuple(
            np.zeros_like(y) if part is None else part for part, y in zip(g, out, strict=True)
        )
    call, inputs = partial(function, g, out, *operands, **options), [out, *operands]
    made, lost = _watched(call, leaves(g), leaves(inputs)) if STATE.recording else (call(), [])
    parts = made if isinstance(made, tuple | list) else [made]
    if len(parts) != len(operands):
        raise ValueError(
            f"the gradient of {name} returned {len(parts)} values for {len(operands)} operands"
        )
    found: list[DTensor | None] = []
    for place, (part, x) in enumerate(zip(parts, operands, strict=True)):
        if part is None or not isinstance(x, DTensor):
            found.append(None)
            continue
        tensor = as_tensor(part, x.mesh)
        pairs = zip(x.shape[::-1], tensor.shape[::-1], strict=False)
        if (
            tensor.mesh is not x.mesh
            or tensor.ndim < x.ndim
            or any(n not in (1, m) for n, m in pairs)
        ):
            raise ValueError(
                f"the gradient of {name} returned shape {tensor.shape} on {tensor.mesh} for operand "
                f"{place}, which has shape {x.shape} on {x.mesh}"
            )
        found.append(_refusing(name, tensor, lost) if lost else tensor.reshard(tensor.spec))
    return found


def _watched(call: Callable[[], Any], g: list[Any], inputs: list[Any]) -> tuple[Any, list[Any]]:
    """Return a gradient function's result, and the arguments whose derivatives it may have lost.

    It loses them by reading values as plain numbers. If none of those came from the gradient ``g``,
    forward mode is still right, since that differentiates by ``g`` alone.
    """
    with setting(STATE, reads=[]):
        made, reads = call(), STATE.reads or []
    edges = [edge for edge in map(edge_of, reads) if edge is not None]
    starts = [edge for edge in map(edge_of, g) if edge is not None]
    flags = np.array([bool(edges), any(_may_follow(x, y) for x in edges for y in starts)])
    if not explaining():  # Some ranks may have read nothing.
        flags = AxisGroup(g[0].mesh).all_gather(flags, "status").any(0)
    return made, [*inputs, *(g if flags[1] else ())] if flags[0] else []


def _may_follow(edge: Edge, start: Edge) -> bool:
    """Tell whether a value may have been computed from another."""
    if any(level.tangent(edge) is not None is not level.tangent(start) for level in FORWARD.levels):
        return True
    if edge.node is None or start.node is None:
        return False
    return any(x.node is start.node for x in other_sources(edge, [], start.node.serial + 1))


def _refusing(name: str, gradient: DTensor, lost: list[Any]) -> DTensor:
    """Multiply a gradient by one, so that its derivatives by some tensors raise."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            f"the gradient of {name} reads values as plain numbers, as .local and .numpy() do, so "
            "it can't be differentiated: write it in operators on tensors"
        )

    one = spread(1, DTensorSpec.replicated(gradient.mesh, (), gradient.dtype))
    attach(name, [one], list(map(edge_of, lost)), refuse, forward=refuse)
    total: DTensor = gradient * one
    return total
