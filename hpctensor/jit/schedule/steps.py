"""What a segment consists of: steps, and the parts of arrays that they read and write."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpctensor.core.assign import as_element
from hpctensor.core.op import Op, Plan
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Box, Shape, Tiling
from hpctensor.sharding.cost import LATENCY, traffic

#: The blocks and scalars of one run of a segment, by slot.
Slots = list[Any]


class Base(NamedTuple):
    """A whole array of a segment: an input, or the result of a step."""

    slot: int
    spec: DTensorSpec
    geometry: Geometry
    #: The first slot that has the same memory, in which geometries can be compared.
    buffer: int
    #: Whether the host code owns the memory, and so may have wrapped it twice.
    foreign: bool = False


class Param(NamedTuple):
    """A scalar operand, whose value is read from its slot on each run."""

    slot: int
    kind: type

    def converter(self, dtype: "np.dtype[Any]") -> Callable[[Any], Any] | None:
        """Return what makes the value fit a kernel's parameter, unless it does as it is."""
        if self.kind in (float, np.float64) and dtype.kind in "fc":
            return None
        if self.kind is int and dtype.kind == "f":
            return float
        return lambda value: as_element(value, dtype).item()


@dataclass(frozen=True, eq=False)
class Access:
    """A tensor as a step sees it: an array, or a view of one."""

    base: Base
    selection: Selection | None = None
    #: For a load: how far back it reads along each dim, wrapping around.
    shifts: tuple[int, ...] = ()
    #: For a load that only some points of a statement make: their box, which is what it selects.
    window: Box | None = None

    @cached_property
    def slot(self) -> int:
        """The array's slot."""
        return self.base.slot

    @cached_property
    def mapping(self) -> Selection:
        """The selection, which may be that of everything."""
        return self.selection or Selection.everything(self.base.spec.shape)

    @cached_property
    def spec(self) -> DTensorSpec:
        """The spec of what is accessed."""
        return self.selection.spec(self.base.spec) if self.selection else self.base.spec

    @cached_property
    def geometry(self) -> Geometry:
        """Where it lies in the buffer, in a form that is equal for equal elements in equal order."""
        return _walked(self.base.geometry, self.mapping)

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for accesses that touch the same element at every point."""
        return self.base.buffer, self.geometry, self.base.spec.dtype, self.shifts, self.window

    def wanted(self, space: Tiling) -> Tiling:
        """Return what each rank reads of it, to do its share of a space. Indices may wrap around."""
        splits = space.splits
        if self.window:
            pairs = zip(splits, self.window, strict=True)
            splits = tuple(split.shifted(-low).clipped(high - low) for split, (low, high) in pairs)
        elif self.shifts:
            splits = tuple(
                split.shifted(-by) for split, by in zip(splits, self.shifts, strict=True)
            )
        return Tiling(space.mesh, splits)

    def broadcast(self, shape: Shape) -> "Access":
        """Return the access that repeats this one to fill a shape."""
        if self.mapping.shape == shape:
            return self
        return Access(self.base, self.mapping.then(Selection.broadcast(self.mapping.shape, shape)))

    def overlaps(self, other: "Access") -> bool:
        """Tell whether a write to one may change the other."""
        return self.base.buffer == other.base.buffer and self.geometry.overlaps(other.geometry)


@lru_cache(maxsize=1024)
def _walked(base: Geometry, mapping: Selection) -> Geometry:
    found = base.select(mapping)
    return found._replace(
        strides=tuple(s * (n > 1) for s, n in zip(found.strides, found.shape, strict=True))
    )


@dataclass(eq=False)
class Step:
    """One recorded operator. It makes a new array in its own slot, or writes to its first operand."""

    op: Op
    plan: Plan
    static: dict[str, Any]
    operands: list[Access | Param]
    #: Until the step runs, this holds NumPy's error state as it was at the call, or None.
    slot: int
    results: list[Access]

    @cached_property
    def reads(self) -> list[Access]:
        """The tensors among the operands."""
        return [x for x in self.operands if isinstance(x, Access)]

    @property
    def writes(self) -> list[Access]:
        """What it makes or changes."""
        return self.results or self.reads[:1]


class Unit(Protocol):
    """A step, or a run of them."""

    @property
    def reads(self) -> list[Access]: ...
    @property
    def writes(self) -> list[Access]: ...
    @property
    def results(self) -> list[Access]: ...


def must_precede(first: Unit, second: Unit) -> bool:
    """Tell whether two units, recorded in this order, would give another result in the other."""

    def meet(writes: Iterable[Access], others: list[Access]) -> bool:
        buffers = {other.base.buffer for other in others}
        near = (write for write in writes if write.base.buffer in buffers)
        return any(write.overlaps(other) for write in near for other in others)

    touched = second.reads + second.writes
    defined = {result.slot for result in first.results}
    return (
        any(a.slot in defined for a in touched)
        or meet(first.writes, touched)
        or meet(second.writes, first.reads)
    )


def are_near(have: Tiling, want: Tiling) -> bool:
    """Tell whether moving from one layout to another sends little more than a halo."""
    largest = math.prod(split.longest for split in have.splits)
    return traffic(have, want).elements <= max(LATENCY, largest // 4)
