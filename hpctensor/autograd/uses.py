"""How some outputs use the inputs of ``ht.grad``: not at all, or through views that share elements."""

import warnings
from collections.abc import Sequence

from hpctensor.autograd.graph import Edge, Hop, Node
from hpctensor.core.state import user_frame
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection

Path = tuple[Hop, ...]


def uses(outputs: Sequence[Edge], inputs: Sequence[Edge]) -> list[set[Path]]:
    """Return for each input the paths of all the views through which the outputs use its owner."""
    found = {(edge.node, edge.index): set[Path]() for edge in inputs}
    first = min([edge.node.serial for edge in inputs], default=0)
    seen, stack = set[Node](), list(outputs)
    while stack:
        node, index, path, *_ = stack.pop()
        if (node, index) in found:
            found[node, index].add(path)
        if node not in seen and node.serial > first:
            seen.add(node)
            stack += filter(None, node.edges)
    return [found[edge.node, edge.index] for edge in inputs]


def check_view(path: Path, used: set[Path]) -> None:
    """Object to an input whose gradient would hold more than what came through that view.

    A view has no history of its own, so its gradient is a view of its owner's.
    """
    for how, _, _ in path:
        if type(how) is Selection and any(how.shape[dim] > 1 for dim in how.repeated):
            raise ValueError(
                "grad: an input is a broadcast view, whose repeated elements have only one gradient: "
                ".copy() it before it is used, or differentiate by the tensor that was broadcast"
            )
    if path in used and any(_reaches_into(other, path) for other in used):
        warnings.warn(
            "grad: an input is a view, and its elements are also used through its base or an "
            "overlapping view. Its gradient includes those uses, unlike PyTorch's. To leave them out, "
            ".copy() the view before it is used. To include them, differentiate by the base",
            RuntimeWarning,
            stacklevel=user_frame()[1],
        )


def _reaches_into(other: Path, path: Path) -> bool:
    """Tell whether another view shares elements with the one at ``path``, and wasn't taken from it."""
    at = next((i for i, hop in enumerate(path) if other[i : i + 1] != (hop,)), None)
    if at is None or at == len(other):
        return at is not None
    mine, theirs = path[at].how, other[at].how
    if type(mine) is not Selection or type(theirs) is not Selection:
        return False
    whole = Geometry.dense(path[at].base.shape, 1)
    return whole.select(mine).overlaps(whole.select(theirs)) and not all(
        index in own
        for its, own in zip(_indices(theirs), _indices(mine), strict=True)
        for index in (*its[:2], its[-1])
    )


def _indices(selection: Selection) -> list[range]:
    """Return what a selection visits of each dim of its base."""
    return [
        range(start, start + 1)
        if dim is None or not step
        else range(start, start + step * selection.shape[dim], step)
        for start, step, dim in selection.walks
    ]
