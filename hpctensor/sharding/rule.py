"""Rules label the dims of operands and result with factors, as einsum does."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from hpctensor.layout.split import Shape

#: One factor for each dim. None marks a dim of extent 1 that is broadcast, or new in the result.
Labels = tuple[Hashable, ...]


class Rule(NamedTuple):
    """Which dims of an operator go together.

    A factor in the result is free: it may be sharded, in the same way wherever it occurs. One that
    the result lacks is reduced: sharding it leaves a partial result. One in ``whole`` is never
    sharded. ``linear`` says that the operator is linear in all its operands together.
    """

    operands: tuple[Labels, ...]
    result: Labels
    whole: frozenset[Hashable] = frozenset()
    linear: bool = False

    @staticmethod
    def parse(text: str, whole: Iterable[str] = ()) -> "Rule":
        """Read a rule such as ``"mk,kn->mn"``."""
        left, arrow, right = text.replace(" ", "").partition("->")
        if not arrow:
            raise ValueError(f"a rule looks like 'mk,kn->mn', not {text!r}")
        return Rule(tuple(map(tuple, left.split(","))), tuple(right), frozenset(whole))

    def extents(self, shapes: Sequence[Shape]) -> dict[Hashable, int]:
        """Return the extent of each factor, checking that the operands agree on it."""
        extents: dict[Hashable, int] = {}
        for labels, shape in zip(self.operands, shapes, strict=True):
            for label, extent in zip(labels, shape, strict=True):
                if label is not None and extents.setdefault(label, extent) != extent:
                    raise ValueError(
                        f"shapes {' and '.join(map(str, shapes))} do not line up: "
                        f"size {extents[label]} is different from {extent}"
                    )
        return extents


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the shape that these broadcast to, or raise NumPy's ValueError."""
    ndim = max(map(len, shapes), default=0)
    result = [1] * ndim
    for shape in shapes:
        for dim, extent in enumerate(shape, ndim - len(shape)):
            if result[dim] == 1:
                result[dim] = extent
            elif extent not in (1, result[dim]):
                listed = " ".join(map(str, shapes))
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def broadcast_labels(shape: Shape, result: Shape) -> Labels:
    """Label the dims of an operand with the dims of the result that it is broadcast to."""
    lead = len(result) - len(shape)
    return tuple(dim if n == result[dim] else None for dim, n in enumerate(shape, lead))


def broadcast_rule(shapes: Sequence[Shape], *, linear: bool = False) -> Rule:
    """Return the rule of an elementwise operator."""
    result = broadcast_shape(shapes)
    operands = tuple(broadcast_labels(shape, result) for shape in shapes)
    return Rule(operands, tuple(range(len(result))), linear=linear)
