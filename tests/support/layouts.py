"""Layouts to test over: every placement, and ranges that are uneven, empty or out of order."""

import itertools

import numpy as np

import hpctensor as ht
from hpctensor.layout.split import Split


def all_placements(mesh, ndim, partial=False):
    """Return every list of placements for a tensor with this many dims."""
    one = [ht.Replicate(), *map(ht.Shard, range(ndim)), *[ht.Partial()] * partial]
    return [list(choice) for choice in itertools.product(one, repeat=mesh.ndim)]


def ragged_split(rng, grid, axes, extent):
    """Cut a dim at random points, and sometimes deal the parts out of order."""
    cuts = np.sort(rng.integers(0, extent + 1, grid.parts(axes) - 1)).tolist()
    ranges = list(itertools.pairwise([0, *cuts, extent]))
    order = rng.permutation(len(ranges)) if rng.random() < 0.3 else range(len(ranges))
    return Split(axes, [ranges[i] for i in order])


def ragged(rng, spec):
    """Return a spec with the same placements, but random ranges and nesting order."""
    splits = [
        ragged_split(rng, spec.mesh, rng.permutation(s.axes).tolist(), s.extent)
        for s in spec.splits
    ]
    return spec.replace(splits=splits)


def random_spec(rng, mesh, shape, dtype, partial=False):
    """Return any spec at all, half of the time with ragged ranges."""
    choices = all_placements(mesh, len(shape), partial)
    spec = ht.DTensorSpec(mesh, choices[rng.integers(len(choices))], shape, dtype)
    return ragged(rng, spec) if rng.random() < 0.5 else spec


def place(array, spec):
    """Return a new tensor with this value and spec. Partial addends differ, and sum exactly."""
    array = np.asarray(array)
    if not spec.partial:
        return ht.shard_tensor(array, placements=spec)
    parts, part = spec.mesh.parts(spec.partial), spec.mesh.part(spec.partial)
    owner = np.arange(array.size).reshape(array.shape) % parts
    addend = np.where(owner == part, array, np.zeros((), array.dtype))
    block = spec.mesh.backend.bring(np.array(addend[(*spec.local_slices, ...)]))
    return ht.from_local(block, spec=spec).reshard(spec)


def specs_for(mesh, array, seed=0):
    """Return a balanced spec for every placement, and a ragged one for each sharded dim."""
    rng = np.random.default_rng(seed)
    array = np.asarray(array)
    balanced = [
        ht.DTensorSpec(mesh, p, array.shape, array.dtype) for p in all_placements(mesh, array.ndim)
    ]
    nested = [s for s in balanced if any(len(x.axes) == mesh.ndim for x in s.splits)]
    return balanced + [ragged(rng, spec) for spec in nested]
