"""The tape: what dispatch calls to record operators and writes, and to carry their tangents on."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from hpctensor.autograd.derivatives import Factors, factors, prepared
from hpctensor.autograd.graph import (
    FORWARD,
    SEVERED,
    Edge,
    Node,
    Track,
    Write,
    any_severed,
    edge_of,
    new_tuple,
    owner_of,
    set_track,
    sever,
    taped,
)
from hpctensor.core.state import STATE
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor_kernels.dtypes import is_inexact

_spec = attrgetter("_spec")
#: The backward of a write that replaces all of a tensor by one like it.
_REPLACED = Factors((None, 1))


def wanted(*operands: Any) -> bool:
    """Tell whether an operation on these operands would be differentiated, in either mode."""
    return STATE.recording and any(edge_of(x) is not None for x in operands)


def attach(
    name: str,
    results: Sequence[DTensor],
    edges: Sequence[Edge | None],
    backward: Callable[..., Sequence[Any]],
    *,
    any_order: bool = False,
    forward: Callable[..., Sequence[Any]] | None = None,
) -> None:
    """Record that new tensors were computed from the operands behind ``edges``.

    ``backward`` maps the results' gradients to the edges'. Say ``any_order`` only if it computes
    them from tensors that have their history: otherwise, derivatives of it raise.
    ``forward`` maps the edges' tangents, with None for zero, to the results'. By default it is the
    transpose of a ``backward`` of any order, and else tangents raise.
    """
    if (node := _node(name, results, _taped(edges))) is not None:
        node.backward, node.any_order = backward, any_order
    for level in FORWARD.levels:
        level.push(name, results, edges, backward if any_order else None, forward)


def _taped(edges: Sequence[Edge | None]) -> Sequence[Edge | None]:
    return list(map(taped, edges)) if STATE.taping else ()


def _node(name: str, results: Sequence[DTensor], edges: Sequence[Edge | None]) -> Node | None:
    """Make a node the history of some results, if it has any edge."""
    if not any(edges):
        return None
    node = Node(name, edges, list(map(_spec, results)))
    for index, result in enumerate(results):
        if is_inexact(result._spec.dtype):
            set_track(result, new_tuple(Track, (node, index, None, None)))
    return node


def record(op: Any, operands: Sequence[Any], static: dict[str, Any], made: Any) -> None:
    """Record an operator that ran, if any operand has a history or a tangent."""
    results = made if type(made) is tuple else (made,)
    for result in results:
        if is_inexact(result._spec.dtype):
            break
    else:
        return
    given = edges = list(map(edge_of, operands))
    if FORWARD.depth:
        edges = _taped(given)  # type: ignore[assignment]
    node = _node(op.name, results, edges) if any(edges) else None
    for level in FORWARD.levels:  # Before the result is saved, with its tangents.
        level.push_operator(op, operands, static, made, given)
    if node is not None:
        _derive(node, op, operands, static, made)
    elif not all(given) and (why := any_severed(operands)):
        for result in results:
            # A real sign is flat, so no derivative is lost behind it.
            if op.name != "sign" or result._spec.dtype.kind == "c":
                sever(result, why)


def _derive(
    node: Node, op: Any, operands: Sequence[Any], static: dict[str, Any], made: Any
) -> None:
    needed = tuple(map(bool, node.edges))
    node.any_order, node.severed = True, None if all(needed) else any_severed(operands)
    if node.scope and op.elementwise:
        node.backward = factors(op, operands, node.edges, node.specs[0])
    if node.backward is None:
        node.backward = derivatives = prepared(op, operands, needed, static, made)
        node.saved = [*derivatives.sources]


def record_mutation(
    op: Any, operands: Sequence[Any], static: dict[str, Any]
) -> Callable[[], None] | None:
    """Prepare for an operator that changes its first operand. Return what records it, once it has run."""
    target, given = operands[0], list(map(edge_of, operands))
    owner, path = owner_of(target)
    whole = edge_of(owner)
    if whole is None and (not any(given) or not is_inexact(target._spec.dtype)):
        if (why := any_severed(operands[1:])) and not owner._guarded:
            sever(owner, why)
        elif any_severed([owner]) and op.name == "assign" and target.size == owner.size:
            owner._track = None
        return None
    if any(hop.how is None for hop in path):
        raise RuntimeError(
            "a write through a view as another dtype has no gradient: use ht.no_grad()"
        )
    write, edges = None, _taped([*given, whole]) if FORWARD.depth else [*given, whole]
    if any(edges):
        check_writable(owner)
        value = edges[1]
        if op.name != "assign":
            node = Node(op.name, edges[:-1], [target._spec])
            _derive(node, op, operands, static, None)
            value = Edge(node, 0, (), target._spec)
        write = Write("assign", (edges[-1], value), (owner._spec,), _unused)
        write.path, write.any_order = path, True
        if (
            not path
            and value
            and (value.spec.shape, value.spec.dtype) == (owner.shape, owner.dtype)
        ):
            write.backward = _REPLACED
        write.severed = None if edges[-1] and value else any_severed(operands)
    later = [level.prepare_write(op, operands, static, given) for level in FORWARD.levels]

    def commit() -> None:
        if write is not None:
            track = owner._track or SEVERED
            set_track(owner, new_tuple(Track, (write, 0, track.leaf, track.tangents)))
        for write_tangent in later:
            write_tangent()

    return commit


def _unused(gradient: Any) -> Sequence[Any]:
    """The engine undoes a write itself."""
    return ()


def check_writable(owner: DTensor) -> None:
    """Refuse a recorded write to a tensor of a class that only optimizers may change."""
    if owner._guarded and owner._track is not None and owner._track.node is not None:
        raise RuntimeError(
            f"a {type(owner).__name__} that requires a gradient can't be changed in place while "
            "gradients are recorded: do it under ht.no_grad(), or change a copy"
        )


SPECIALS.update({"tape": record, "tape write": record_mutation})
