"""The three things that a mesh axis can do with a tensor."""

import operator
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Shard:
    """The mesh axis splits tensor dim ``dim``, which may be negative."""

    dim: int

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "dim", operator.index(self.dim))
        except TypeError:
            raise TypeError(f"Shard takes an integer tensor dim, not {self.dim!r}") from None

    def __repr__(self) -> str:
        return f"Shard({self.dim})"


@dataclass(frozen=True)
class Replicate:
    """Every rank along the mesh axis holds the same values."""


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum, still to be taken, of the blocks along the mesh axis."""


Placement = Shard | Replicate | Partial


class PlacementList(tuple[Placement, ...]):
    """A tensor's placements. They are given as lists, so this tuple also equals a list."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__
