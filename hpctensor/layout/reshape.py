"""How ranges map through a reshape, and the layouts to pass through when they don't."""

import math
from functools import lru_cache
from typing import NamedTuple

from hpctensor.layout.selection import owned_by
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape, Split

_MOST_ROWS = 64


class Group(NamedTuple):
    """Neighbouring dims of the old shape and of the new one that hold the same elements."""

    old: range
    new: range


class GroupRows(NamedTuple):
    """One side of a group as ``count`` rows that every rank shares in, each cut by ``split``."""

    count: int  # type: ignore[assignment]
    split: Split


class Detour(NamedTuple):
    """A reshape that communicates: move to ``start``, recut each group's rows, arrive at ``end``."""

    start: DTensorSpec
    before: list[GroupRows]
    after: list[GroupRows]
    end: DTensorSpec


@lru_cache(maxsize=1024)
def resolve_shape(size: int, shape: Shape) -> Shape:
    """Fill in an unknown extent, and check that the shape holds ``size`` elements."""
    unknown = sum(extent < 0 for extent in shape)
    if unknown > 1:
        raise ValueError("can only specify one unknown dimension")
    known = math.prod(extent for extent in shape if extent >= 0)
    if (not known or size % known) if unknown else known != size:
        raise ValueError(f"cannot reshape array of size {size} into shape {shape}")
    return tuple(size // known if extent < 0 else extent for extent in shape)


def reshaped_in_place(spec: DTensorSpec, shape: Shape) -> DTensorSpec | None:
    """Return the reshaped spec in which no element changes rank, if there is one."""
    if shape == spec.shape:
        return spec
    splits = [Split.whole(extent) for extent in shape]
    if not shape:
        return None if spec.tiling.axes else spec.replace(splits=())
    if not spec.size:
        splits[0] = Split.balanced(spec.mesh, spec.tiling.axes, shape[0])
        return spec.replace(splits=splits)
    for group in _groups(spec.shape, shape):
        split = _carried(spec, shape, group)
        if split is None:
            return None
        splits[group.new[0]] = split
    for extent, split in zip(spec.shape, spec.splits, strict=True):
        if extent == 1 and split.axes:
            splits[0] = owned_by(split, 0, splits[0])
    return spec.replace(splits=splits)


def detour(spec: DTensorSpec, shape: Shape) -> Detour:
    """Plan a reshape that moves elements, keeping both ends spread over the same mesh axes."""
    start = [Split.whole(extent) for extent in spec.shape]
    end = [Split.whole(extent) for extent in shape]
    loose = [
        a for n, split in zip(spec.shape, spec.splits, strict=True) if n == 1 for a in split.axes
    ]
    before, after = [], []
    for group in _groups(spec.shape, shape):
        axes = [
            a for dim in group.old if spec.shape[dim] > 1 for a in spec.splits[dim].axes
        ] + loose
        carried = None if loose else _carried(spec, shape, group)
        loose = []
        if carried is not None:
            old, new = group.old[0], group.new[0]
            start[old], end[new] = spec.splits[old], carried
        else:
            old = _pivot(spec.shape, group.old, spec.mesh.parts(axes))
            new = _pivot(shape, group.new, spec.mesh.parts(axes))
            kept = spec.splits[old].axes == tuple(axes)
            start[old] = (
                spec.splits[old] if kept else Split.balanced(spec.mesh, axes, spec.shape[old])
            )
            end[new] = Split.balanced(spec.mesh, axes, shape[new])
        before.append(_rows(spec.shape, group.old, old, start[old]))
        after.append(_rows(shape, group.new, new, end[new]))
    return Detour(spec.replace(splits=start), before, after, spec.replace(splits=end))


def _groups(old: Shape, new: Shape) -> list[Group]:
    """Pair off the shortest runs of dims with equal sizes. No run starts with an extent of 1."""
    groups: list[Group] = []
    i = j = 0
    while True:
        while i < len(old) and old[i] == 1:
            i += 1
        while j < len(new) and new[j] == 1:
            j += 1
        if i == len(old):
            return groups
        first, sizes = (i, j), [old[i], new[j]]
        i, j = i + 1, j + 1
        while sizes[0] != sizes[1]:
            if sizes[0] < sizes[1]:
                sizes[0], i = sizes[0] * old[i], i + 1
            else:
                sizes[1], j = sizes[1] * new[j], j + 1
        groups.append(Group(range(first[0], i), range(first[1], j)))


def _carried(spec: DTensorSpec, shape: Shape, group: Group) -> Split | None:
    """Return the split of a group's first new dim, if each rank's elements form whole slabs of it."""
    if any(spec.splits[dim].axes and spec.shape[dim] > 1 for dim in group.old[1:]):
        return None
    split = spec.splits[group.old[0]]
    old = math.prod(spec.shape[dim] for dim in group.old[1:])
    new = math.prod(shape[dim] for dim in group.new[1:])
    if (split.table[:, 0] * old % new).any():
        return None
    return split.scaled(old, new)


def _pivot(shape: Shape, dims: range, parts: int) -> int:
    """Choose the dim to shard: the first that gives every rank a share, after few enough rows."""
    near = [dim for dim in dims if math.prod(shape[dims[0] : dim]) <= _MOST_ROWS]
    return max(near, key=lambda dim: min(shape[dim], parts))


def _rows(shape: Shape, dims: range, pivot: int, split: Split) -> GroupRows:
    return GroupRows(
        math.prod(shape[dims[0] : pivot]), split.scaled(math.prod(shape[pivot + 1 : dims.stop]))
    )
