"""Loop nests: the boxes that a kernel runs over, and where each of its accesses lies in memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from hpctensor_kernels.expr import Kernel


class Place(NamedTuple):
    """An access at loop point ``i`` is element ``start + sum(i[k] * steps[k])`` of an argument.

    ``start`` and each of ``steps`` have one entry for each dim of that array.
    """

    array: int
    start: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]


class Nest(NamedTuple):
    """A box of loop points that is not empty, and the place of each of the kernel's accesses."""

    shape: tuple[int, ...]
    places: tuple[Place, ...]


class Stage(NamedTuple):
    """One of several kernels that run in turn over one frame, and share their arrays and scalars.

    The nest starts at ``corner`` of the frame, and ``params`` numbers the scalars that the kernel
    takes. Every access to an array that some stage writes moves by one index along each loop.
    """

    kernel: Kernel
    nest: Nest
    corner: tuple[int, ...]
    params: tuple[int, ...]


class Tiler(Protocol):
    """What a device offers if it gains by running stages tile by tile, through a cache."""

    def workers(self) -> int:
        """Return how many jobs are worth running at once."""

    def run_all(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Run jobs that don't depend on each other."""

    def bind(
        self, stages: Sequence[Stage], strides: Sequence[tuple[int, ...]], params: Sequence[Any]
    ) -> Callable[[Sequence[Any], Sequence[Any]], None]:
        """Return a function of arrays and scalars that has the effect of the stages in turn.

        The arrays have these strides, and the scalars the dtypes ``params``. Arrays with higher
        numbers are temporaries: the tiler finds room for as much of them as it needs at once.
        """


class Sweep(NamedTuple):
    """A nest in bytes: for each access, its array, its offset, and its stride along each loop."""

    shape: tuple[int, ...]
    arrays: tuple[int, ...]
    offsets: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]

    def part(self, loop: int, start: int, stop: int) -> "Sweep":
        """Return the sweep over a range of one loop."""
        shape = (*self.shape[:loop], stop - start, *self.shape[loop + 1 :])
        offsets = (at + start * by[loop] for at, by in zip(self.offsets, self.strides, strict=True))
        return self._replace(shape=shape, offsets=tuple(offsets))


def sweep(nest: Nest, strides: Sequence[tuple[int, ...]], lead: int) -> Sweep:
    """Resolve a nest for arrays with these strides, with as few and as long loops as possible.

    Loops follow the memory order of access ``lead``, and neighbours that are one run of memory in
    every access are joined. There is always at least one loop.
    """

    def dot(index: tuple[int, ...], place: Place) -> int:
        return sum(i * stride for i, stride in zip(index, strides[place.array], strict=True))

    loops = [(n, [dot(p.steps[k], p) for p in nest.places]) for k, n in enumerate(nest.shape)]
    if all(by[lead] for n, by in loops if n > 1):
        loops.sort(key=lambda loop: -abs(loop[1][lead]))
    # A column keeps its innermost loop of one point, so that it runs the code that rows do.
    last = len(loops) - 1
    loops = [
        (n, by)
        for k, (n, by) in enumerate(loops)
        if n > 1 or (k == last and k and 0 < by[lead] < loops[k - 1][1][lead])
    ]
    joined = loops[:1] or [(1, [0] * len(nest.places))]
    for n, by in loops[1:]:
        if joined[-1][1] == [n * stride for stride in by]:
            joined[-1] = (joined[-1][0] * n, by)
        else:
            joined.append((n, by))
    return Sweep(
        tuple(n for n, _ in joined),
        tuple(place.array for place in nest.places),
        tuple(dot(place.start, place) for place in nest.places),
        tuple(zip(*(by for _, by in joined), strict=True)),
    )
