"""The tensor itself: local blocks, scalars, printing, ties, profiles and the cache."""

import copy
import pickle

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.elementwise.operators import add
from hpctensor.sharding import cost
from hpctensor.sharding.cache import CACHE
from tests.support.device import on_device
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

S0, S1, R = ht.Shard(0), ht.Shard(1), ht.Replicate()
ARRAY = np.arange(48.0).reshape(12, 4)


def test_blocks_are_shared_without_a_copy(line):
    host = on_device(np.zeros((line.rank + 3, 6)))
    x = ht.from_local(host[1:-1, 1:-1], line, [S0])
    x[...] = 1
    x.reshape(-1)[0] = 5  # Not a view of this block, so it is written through.
    assert line.backend.xp.may_share_memory(x.local, host)
    assert host.sum() == x.local.size + 4 * (line.rank == 0)
    view = x[::-1]
    with ht.profile() as p:
        again = ht.from_local(view.local, spec=view.spec)
    assert again.spec is view.spec and not p.collectives
    assert_matches(again, view.numpy())


def test_shard_tensor_keeps_a_copy(mesh):
    array = ARRAY.copy()
    x = ht.shard_tensor(array, mesh, ht.DistAttr(mesh, [None, "x"]))
    array[...] = 0
    assert_matches(x, ARRAY)
    assert (x.numpy(root=mesh.size - 1) is None) == (mesh.rank != mesh.size - 1)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("odd", "error", "text"),
    [
        (np.zeros((2, 4)), ValueError, "agree on its length"),
        (np.zeros((2, 3), int), ValueError, "agree in dtype"),
        (np.zeros(2), ValueError, "number of dims"),
        ([1, 2], TypeError, "not a list"),
    ],
)
def test_one_bad_block_fails_on_every_rank(line, odd, error, text):
    with pytest.raises(error, match=text):
        block = odd if line.rank == 1 else np.zeros((2, 3))
        ht.from_local(block if isinstance(block, list) else on_device(block), line, [S0])


def test_what_would_deadlock_or_mislead_raises(line):
    x = ht.asarray(ARRAY)
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        np.asarray(x)
    with pytest.raises(ValueError, match=r"\.reshard"):
        _ = x.sum(0).local
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(x)
    with pytest.raises(TypeError, match="out must be a DTensor"):
        ARRAY.copy().__iadd__(x)
    np.testing.assert_array_equal(np.asarray(x.reshard([R])), ARRAY)
    assert_matches(copy.deepcopy({"x": x})["x"], ARRAY)


def test_scalars_act_as_scalars(line):
    total = before = ht.arange(5).sum()
    total += 0.5
    assert (before.item(), total.item()) == (10, 10.5)
    if line.rank == 0:  # Safe on one rank.
        assert (f"{total:.2f} {total}", round(total), list(range(11))[before]) == (
            "10.50 10.5",
            10,
            10,
        )
        assert {before: "found"}[10] == "found" and bool(total > 3)
    cell = alias = ht.zeros(())
    cell += 1
    assert alias.item() == 1


def test_repr_never_communicates(line):
    x = ht.asarray(ARRAY)
    pending = x.sum(0)
    if line.rank == 0:
        for fact in ("shape=(12, 4)", "dtype=float64", "Shard(0)", "[ 0.,  1.,  2.,  3.]"):
            assert fact in repr(x) and fact in str(x)
        assert "pending sum" in repr(pending)


@pytest.mark.parametrize("shape", [(), (0, 3), (1000,), (1001,), (6, 200), (7, 200), (40, 2, 40)])
def test_a_whole_tensor_prints_as_numpys_array(line, shape):
    array = np.random.default_rng(0).normal(size=shape) ** 3
    x = ht.shard_tensor(array, line, [ht.Replicate()])
    for options in ({}, {"edgeitems": 1, "threshold": 0}):
        with np.printoptions(**options):
            assert str(x) == str(array)


def test_a_partial_is_summed_once(line):
    pending = -(ht.asarray(ARRAY).sum(0) + ht.asarray(ARRAY).sum(0))
    with ht.profile() as p:
        results = [pending[1:], pending * 2, pending.max()]
    assert p.collectives == ({"all_reduce": 1} if line.size > 1 else {})
    assert_matches(results[1], -4 * ARRAY.sum(0))


@pytest.mark.mpi(min_size=2)
def test_a_tied_copy_is_never_read_stale(line):
    x = ht.shard_tensor(ARRAY, line, [S1])
    flat = x.reshape(-1)
    flat[5] = -1
    with pytest.raises(RuntimeError, match=r"\.copy\(\)"):
        _ = x.local
    assert "tied copy" in repr(x) and float(x[1, 1]) == -1
    with ht.profile() as p:
        for _ in range(3):
            flat += 1
    # The first write asks whether any rank has written to `x.local`.
    assert p.collectives == {"status": 1} and p.bytes_sent == 1


@pytest.mark.mpi(min_size=4)
def test_reshape_keeps_the_work_spread(line):
    pairs = ht.arange(64).reshape(2, 32)
    assert pairs.local.size == pairs.copy().ravel().local.size == 16
    assert ht.zeros((10, 20, 30)).reshape(200, 30).placements == (S0,)


def test_profile_counts_by_kind_and_by_operator(line):
    x, others = ht.zeros((12, 12)), line.size - 1
    with ht.profile() as p:
        x.reshard([S1])
    assert (p.messages, p.bytes_sent, p.bytes_received) == (
        others,
        *[others * 1152 // line.size**2] * 2,
    )
    assert p.collectives == ({"all_to_all": 1} if others else {})
    with ht.profile() as p:
        x[1:] - x[:-1]
    assert p.bytes_sent <= 96 and "subtract" in p.summary()


@pytest.mark.mpi(min_size=2)
def test_a_large_gather_warns(line, monkeypatch):
    monkeypatch.setattr(cost, "GATHER_BYTES", 1000)
    a, b = ht.ones(1001), ht.ones(131)
    for add_outer in (lambda: a[:, None] + b, ht.jit(lambda: 2 * (a[:, None] + b))):
        with pytest.warns(ht.GatherWarning, match="add .* 1048 bytes") as caught:
            add_outer()
        assert caught[0].filename == __file__


def test_dispatch_goes_through_the_schema(line):
    x = ht.ones((11, 13))
    before = ht.cache_info()
    for rate in (0.1, 0.2, 0.3):
        x + rate
    after = ht.cache_info()
    assert (after.misses - before.misses, after.hits - before.hits) == (1, 2)
    assert ht.OpSchema(add.op, [x.spec, 7.5], {}, add.op.info) in CACHE.plans


def test_a_scalar_is_copied_on_ranks_outside_its_mesh(line):
    total = ht.ones(3, mesh=ht.ProcessMesh([0])).sum()
    made = [total.copy(), total.astype(int), total[None], total.T, total.reshape(1, 1)]
    total[...] = 5
    assert [x.local.size for x in made] == [int(line.rank == 0)] * len(made)
    if line.rank == 0:
        assert [x.item() for x in (*made, total)] == [3, 3, 3, 3, 3, 5]


@pytest.mark.parametrize("axis", range(3))
def test_a_reduction_leaves_a_broadcast_dim_in_its_place_in_memory(line, axis):
    ours, theirs = (xp.broadcast_to(xp.ones((6, 4), order="F"), (2, 6, 4)) for xp in (ht, np))
    assert ours.sum(axis).strides == theirs.sum(axis).strides
