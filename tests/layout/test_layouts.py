"""Specs, routes and selections, with every rank of a mesh simulated in one process."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.layout.grid import Grid
from hpctensor.layout.routes import route
from hpctensor.layout.split import Split, Tiling, box_shape
from hpctensor.layout.streams import Panels, Stream
from hpctensor.sharding.cost import traffic
from tests.support.layouts import random_spec

SHAPES = [(1,), (5,), (2, 3), (3, 1), (2, 2, 2), (2, 1, 3, 2)]


def viewers(shape, ids=None, world=None):
    ids = range(int(np.prod(shape))) if ids is None else ids
    return [Grid(shape, ids=ids, me=me) for me in range(world or len(ids))]


def deliver(routes, blocks, shapes):
    """Carry out all ranks' routes, adding what arrives, and check that nothing is left over."""
    mail = {}
    for me, found in enumerate(routes):
        for peer, index in found.sends:
            mail.setdefault((me, peer), []).append(blocks[me][index])
    results = [np.zeros(shape, int) for shape in shapes]
    for me, found in enumerate(routes):
        for peer, index in found.receives:
            piece = mail[peer, me].pop(0)
            assert piece.shape == results[me][index].shape and piece.size
            results[me][index] += piece
    assert not any(mail.values())
    return results


def part(array, box):
    return array[tuple(slice(*bounds) for bounds in box)]


def random_array(rng):
    return rng.integers(1, 1000, rng.integers(0, 8, rng.integers(1, 4)))


def check_move(array, have, want):
    routes = [route(a.tiling, b.tiling, summed=a.partial) for a, b in zip(have, want, strict=True)]
    found = deliver(routes, [part(array, a.box) for a in have], [b.local_shape for b in want])
    for block, spec in zip(found, want, strict=True):
        np.testing.assert_array_equal(
            block, part(array, spec.box) * have[0].mesh.parts(have[0].partial)
        )
    return [
        sum(found[me][i].size for peer, i in r.receives if peer != me)
        for me, r in enumerate(routes)
    ]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_spec_moves_to_any_other(shape):
    grids = viewers(shape)
    for seed in range(60):
        array = random_array(np.random.default_rng(seed))
        have = [
            random_spec(np.random.default_rng([seed, 1]), g, array.shape, int, True) for g in grids
        ]
        want = [random_spec(np.random.default_rng([seed, 2]), g, array.shape, int) for g in grids]
        received = check_move(array, have, want)
        assert have[0].partial or traffic(have[0].tiling, want[0].tiling).elements == max(received)


def test_moves_between_meshes():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        array, shapes = random_array(rng), [SHAPES[i] for i in rng.integers(5, size=2)]
        have, want = (
            [
                random_spec(np.random.default_rng([seed, k]), grid, array.shape, int)
                for grid in viewers(shape, rng.permutation(9)[: np.prod(shape)].tolist(), 9)
            ]
            for k, shape in enumerate(shapes)
        )
        check_move(array, have, want)


@pytest.mark.parametrize("shape", SHAPES[:5], ids=str)
def test_periodic_halos_of_any_width(shape):
    grids = viewers(shape)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        array, (before, after) = (
            rng.integers(1, 1000, rng.integers(1, 6, 2)),
            rng.integers(0, 9, 2).tolist(),
        )
        have = [random_spec(np.random.default_rng(seed), g, array.shape, int).tiling for g in grids]
        want = [Tiling(t.mesh, tuple(s.widened(before, after) for s in t.splits)) for t in have]
        routes = [
            route(a, b, periods=dict(enumerate(array.shape)))
            for a, b in zip(have, want, strict=True)
        ]
        found = deliver(
            routes, [part(array, t.box) for t in have], [box_shape(t.box) for t in want]
        )
        for block, tiling in zip(found, want, strict=True):
            index = [
                np.arange(*bounds) % n for bounds, n in zip(tiling.box, array.shape, strict=True)
            ]
            np.testing.assert_array_equal(block, array[np.ix_(*index)])


def test_a_halo_has_two_peers_among_thousands():
    have = ht.DTensorSpec(Grid([4096], me=77), None, (10**5, 8)).tiling
    found = route(have, have.replace(0, have.splits[0].widened(1, 1)))
    assert [peer for peer, _ in found.sends] == [peer for peer, _ in found.receives] == [76, 77, 78]


def test_default_splits_are_balanced_and_recursive():
    assert Split.balanced(Grid([2, 2]), [0, 1], 10).ranges == ((0, 3), (3, 5), (5, 8), (8, 10))


def test_specs_are_interned_and_immutable():
    grid = Grid([2])
    spec = ht.DTensorSpec(grid, [ht.Shard(-1)], (3, 4), "f4")
    assert spec is ht.DTensorSpec(grid, [ht.Shard(1)], [3, 4], np.float32)
    assert spec is not ht.DTensorSpec(Grid([2]), [ht.Shard(1)], (3, 4), "f4")
    with pytest.raises(AttributeError, match="immutable"):
        spec.shape = (4, 3)


def test_both_spellings_agree():
    grid = Grid([2, 3], ["x", "y"], me=1)
    attr = ht.DistAttr(grid, sharding_specs=[None, "y", "x"])
    assert (attr.dims_mapping, attr.multi_dims_mapping) == ([-1, 1, 0], [[], [1], [0]])
    for mapping in (attr.dims_mapping, attr.multi_dims_mapping):
        assert ht.dims_mapping_to_placements(mapping, grid) == [ht.Shard(2), ht.Shard(1)]
    assert ht.DTensorSpec(grid, attr, (2, 3, 4)) is ht.DTensorSpec(grid, attr.placements, (2, 3, 4))
    nested = [
        ht.DTensorSpec(grid, ht.DistAttr(grid, [axes]), 6).box for axes in (("x", "y"), ("y", "x"))
    ]
    assert nested == [((1, 2),), ((2, 3),)]
    assert ht.dims_mapping_to_placements([0], grid, partial=["y"]) == [ht.Shard(0), ht.Partial()]


GRID = Grid([2, 2], ["x", "y"])


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: ht.DistAttr(GRID, ["z"]), ValueError, "unknown mesh axis 'z'"),
        (lambda: ht.DistAttr(GRID, ["x", ("y", "x")]), ValueError, "used twice"),
        (lambda: ht.DistAttr(GRID, "x"), TypeError, "per tensor dim"),
        (lambda: ht.dims_mapping_to_placements([2], GRID), ValueError, "out of range"),
        (lambda: ht.dims_mapping_to_placements([0], GRID, [0]), ValueError, "sharded and partial"),
        (lambda: ht.DTensorSpec(GRID, ht.DistAttr(GRID, ["x"]), (2, 2)), ValueError, "2 dims"),
        (lambda: ht.DTensorSpec(GRID, [ht.Shard(0)], 4), ValueError, "each of the 2 axes"),
        (
            lambda: ht.DTensorSpec(GRID, [ht.Shard(1)] * 2, 4),
            ValueError,
            r"Shard\(1\) is out of range",
        ),
        (lambda: ht.DTensorSpec(GRID, ["x", ht.Replicate], 4), TypeError, "placements must be"),
        (lambda: ht.DTensorSpec(GRID, None, 4, "U3"), TypeError, "not dtype <U3"),
        (lambda: ht.Shard("x"), TypeError, "integer"),
    ],
)
def test_bad_layouts_name_their_cause(make, error, text):
    with pytest.raises(error, match=text):
        make()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_stream_delivers_each_panel_once(shape):
    grids = viewers(shape)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        array = random_array(rng)
        have, want = (
            [
                random_spec(np.random.default_rng([seed, k]), grid, array.shape, int)
                for grid in grids
            ]
            for k in range(2)
        )
        dim, count = rng.integers(array.ndim), int(rng.integers(1, 6))
        ring = [axis for axis in range(len(shape)) if axis not in want[0].tiling.axes]
        panels = [Panels(grid, count, ring) for grid in grids]
        streams = [
            Stream(a.tiling, b.tiling, dim, p) for a, b, p in zip(have, want, panels, strict=True)
        ]
        taken = [[] for _ in grids]
        for step in range(count):
            expected = []
            for spec, mine, indices in zip(want, panels, taken, strict=True):
                span = range(*mine.span(step, spec.local_shape[dim]))
                expected.append(part(array, spec.box).take(span, dim))
                indices += span
            blocks, shapes = [part(array, a.box) for a in have], [e.shape for e in expected]
            found = deliver([stream.route(step) for stream in streams], blocks, shapes)
            assert all(map(np.array_equal, found, expected))
        assert [sorted(t) for t in taken] == [list(range(b.local_shape[dim])) for b in want]
