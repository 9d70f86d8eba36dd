"""What a trace consists of: steps, and the parts of buffers that they read and write."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from hpctensor.core.buffer import Buffer
from hpctensor.core.op import Plan
from hpctensor.core.tensor import DTensor
from hpctensor.core.views import select
from hpctensor.jit.symbols import TracedScalar
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape

#: The values of one replay, by slot.
Slots = list[Any]
Action = Callable[[Slots], None]


@dataclass(frozen=True, eq=False)
class Access:
    """A tensor as a step sees it: the stand-in in ``slot``, which then had ``base_spec``, or a view of it."""

    slot: int
    base: DTensor
    base_spec: DTensorSpec
    selection: Selection | None = None
    #: For a load: how far back it reads along each dim, wrapping around.
    shifts: tuple[int, ...] = ()

    @property
    def buffer(self) -> Buffer:
        """The stand-in's buffer."""
        return self.base._shared()

    @cached_property
    def mapping(self) -> Selection:
        """The selection, which may be that of everything."""
        return self.selection or Selection.everything(self.base_spec.shape)

    @cached_property
    def spec(self) -> DTensorSpec:
        """The spec of what is accessed."""
        return self.selection.spec(self.base_spec) if self.selection else self.base_spec

    @cached_property
    def geometry(self) -> Geometry:
        """Where it lies in the buffer, in a form that is equal for equal elements in equal order."""
        found = self.base._geometry.select(self.mapping)
        return found._replace(
            strides=tuple(s * (n > 1) for s, n in zip(found.strides, found.shape, strict=True))
        )

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for accesses that touch the same element at every point."""
        return self.buffer, self.geometry, self.base_spec.dtype, self.shifts

    def broadcast(self, shape: Shape) -> "Access":
        """Return the access that repeats this one to fill a shape."""
        if self.mapping.shape == shape:
            return self
        wide = self.mapping.then(Selection.broadcast(self.mapping.shape, shape))
        return Access(self.slot, self.base, self.base_spec, wide)

    def overlaps(self, other: "Access") -> bool:
        """Tell whether a write to one may change the other."""
        if self.buffer is other.buffer:
            return self.geometry.overlaps(other.geometry)
        return self.buffer.family is other.buffer.family


@dataclass(eq=False)
class Step:
    """One recorded call: ``function(*args, **static)``, whose results go to the slots of ``results``.

    ``writes`` includes the results.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    static: dict[str, Any] = field(default_factory=dict)
    results: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    plan: Plan | None = None
    #: Whether gradients were being recorded, which decides what a write does to saved values.
    recorded: bool = True

    @property
    def reads(self) -> list[Access]:
        """The tensors among the arguments."""
        return [arg for arg in self.args if isinstance(arg, Access)]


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
        return any(write.overlaps(other) for write in writes for other in others)

    touched = second.reads + second.writes
    defined = {result.slot for result in first.results}
    return (
        any(a.slot in defined for a in touched)
        or meet(first.writes, touched)
        or meet(second.writes, first.reads)
    )


def shared(units: Iterable[Unit], outputs: Iterable[Buffer]) -> set[Buffer]:
    """Return the buffers that are outputs, or that more than one of some units touches."""
    users = Counter(b for u in units for b in {a.buffer for a in u.reads + u.writes + u.results})
    return {*outputs, *(buffer for buffer, count in users.items() if count > 1)}


def fetcher(arg: Any) -> Callable[[Slots], Any]:
    """Return the function that gives an argument's real value in a replay."""
    if not isinstance(arg, Access | TracedScalar):
        return lambda slots: arg
    slot, selection = arg.slot, getattr(arg, "selection", None)
    return (
        (lambda slots: slots[slot])
        if selection is None
        else (lambda slots: select(slots[slot], selection))
    )
