"""The geometry of a mesh as one rank sees it. A bare grid lets one process plan for thousands."""

import math
import operator
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise


class Grid:
    """Rank ids arranged in row-major order over named axes, and the id ``me`` of the viewer."""

    def __init__(
        self,
        shape: Sequence[int],
        dim_names: Sequence[str] | None = None,
        *,
        ids: Sequence[int] | None = None,
        me: int = 0,
    ) -> None:
        self.shape = tuple(shape)
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.dim_names = axis_names(dim_names, self.ndim)
        self.ids = tuple(range(self.size) if ids is None else ids)
        self.me = me
        self.strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))
        self._offsets: dict[tuple[int, ...], tuple[int, ...]] = {}
        self.positions = {rank: position for position, rank in enumerate(self.ids)}
        #: This rank's row-major position in the mesh, or None outside it.
        self.rank = self.positions.get(me)
        #: This rank's index along each axis, or None outside the mesh.
        self.coordinate = None if self.rank is None else self.coordinate_of(self.rank)

    def coordinate_of(self, position: int) -> tuple[int, ...]:
        """Return the coordinate at a row-major position."""
        return tuple(position // s % n for s, n in zip(self.strides, self.shape, strict=True))

    def axis_index(self, axis: int | str) -> int:
        """Return the index of an axis that is given by name or by index."""
        if isinstance(axis, str):
            if axis not in self.dim_names:
                raise ValueError(f"unknown mesh axis {axis!r}: the mesh has {self.dim_names}")
            return self.dim_names.index(axis)
        index = operator.index(axis)
        if not -self.ndim <= index < self.ndim:
            raise ValueError(f"mesh axis {index} is out of range for a mesh of shape {self.shape}")
        return index % self.ndim

    def parts(self, axes: Iterable[int]) -> int:
        """Return how many parts these axes cut a dim into."""
        return math.prod(self.shape[axis] for axis in axes)

    def part(self, axes: Iterable[int], coordinate: Sequence[int] | None = None) -> int:
        """Return which of those parts a coordinate (by default this rank's) holds."""
        coordinate = self.coordinate if coordinate is None else coordinate
        assert coordinate is not None
        part = 0
        for axis in axes:
            part = part * self.shape[axis] + coordinate[axis]
        return part

    def offsets(self, axes: Iterable[int]) -> tuple[int, ...]:
        """Return, for each part over these axes, what it adds to a row-major position."""
        axes = tuple(axes)
        if axes not in self._offsets:
            offsets = [0]
            for axis in axes:
                stride = self.strides[axis]
                offsets = [base + i * stride for base in offsets for i in range(self.shape[axis])]
            self._offsets[axes] = tuple(offsets)
        return self._offsets[axes]

    def offset(self, axes: Iterable[int], position: int) -> int:
        """Return the share of a row-major position that these axes contribute."""
        return sum(position // self.strides[a] % self.shape[a] * self.strides[a] for a in axes)

    def group(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Return the ids of the ranks that differ from this one only along these axes."""
        assert self.rank is not None
        base = self.rank - self.offset(axes, self.rank)
        return tuple([self.ids[base + offset] for offset in self.offsets(axes)])

    def __repr__(self) -> str:
        axes = ", ".join(f"{a}={n}" for a, n in zip(self.dim_names, self.shape, strict=True))
        ranks = "" if self.ids == tuple(range(self.size)) else f", ranks={list(self.ids)}"
        return f"{type(self).__name__}({axes}{ranks})"


def rank_list(ranks: Iterable[int], most: int = 8) -> str:
    """Name ranks briefly, as in ``0-3, 7`` or ``1, 5, ..., 61``, with at most ``most`` entries."""
    ids = sorted(ranks)
    if len(ids) > 4 and len(steps := {b - a for a, b in pairwise(ids)}) == 1 and steps != {1}:
        return f"{ids[0]}, {ids[1]}, ..., {ids[-1]}"
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ids), lambda p: p[1] - p[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(texts) > most:
        texts = [*texts[: most - 1], "...", f"{texts[-1]} ({len(ids)} in all)"]
    return ", ".join(texts)


def axis_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    """Check the names of a mesh's axes, or make the default ones: d0, d1 and so on."""
    if names is None:
        return tuple(f"d{axis}" for axis in range(ndim))
    names = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"dim_names must be strings, not {names!r}")
    if len(names) != ndim or len(set(names)) != ndim:
        raise ValueError(f"a mesh with {ndim} axes needs {ndim} distinct dim_names, not {names}")
    return names
