"""Inputs that broke other distributed array libraries. Each stands for a kind of fault."""

import numpy as np
import pytest

import hpctensor as ht
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

S0, S1, R = ht.Shard(0), ht.Shard(1), ht.Replicate()


def rows(array):
    return ht.shard_tensor(array, None, [S0])


def columns(array):
    return ht.shard_tensor(array, None, [S1])


VALUES = {
    "mean of uneven shards": (lambda: rows(np.arange(10.0).reshape(5, 2)).mean(), 4.5),
    "empty shards have no identity": (lambda: rows(-np.arange(1, 7).reshape(2, 3)).max(axis=0), [-1, -2, -3]),
    "scalar added to Partial": (lambda: rows(np.ones((4, 2))).sum(axis=0) + 7, [11.0, 11.0]),
    "max of Partial": (lambda: rows([[5, 0], [0, 4]]).sum(axis=0).max(), 5),
    "scalar rounded to float32": (lambda: ht.ones(3) * 0.1, [0.1] * 3),
    "argmax with ties": (lambda: columns([[0, 1, 9, 2], [9, 3, 9, 4]]).argmax(), 2),
    "flatten of uneven shards": (lambda: rows(np.arange(12).reshape(6, 2)).reshape(-1), list(range(12))),
    "halo wider than a shard": (lambda: sum(ht.roll(ht.arange(5) ** 2, k) for k in (3, -3)),
                                [13, 25, 16, 1, 5]),
    "depends on rank count": (lambda: ht.median(rows(np.arange(1.0, 21).reshape(10, 2)), axis=0), [10.0, 11]),
    "shifted slices": (lambda: (x := ht.arange(7) ** 2)[1:] - x[:-1], [1, 3, 5, 7, 9, 11]),
}  # fmt: skip


@pytest.mark.parametrize("kind", VALUES)
def test_value(line, kind):
    compute, expected = VALUES[kind]
    assert_matches(compute(), np.array(expected), exact=True)


def test_shape_is_not_guessed_from_one_block(line):
    lengths = [[1, 4, 0, 2][rank % 4] for rank in range(line.size)]
    block = np.arange(lengths[line.rank]) + sum(lengths[: line.rank])
    assert_matches(ht.from_local(block, line, [S0]), np.arange(sum(lengths)))


def test_out_with_an_empty_shard(line):
    out = ht.zeros(2)
    assert ht.sqrt(rows([4.0, 9.0]), out=out) is out
    assert out.tolist() == [2, 3]


@pytest.mark.parametrize("target", [S0, S1])
def test_indivisible_reduce_scatter(line, target):
    a, b = np.arange(8.0).reshape(4, 2), np.arange(10.0).reshape(2, 5)
    product = columns(a) @ rows(b)
    assert product.placements == (ht.Partial(),)
    assert_matches(product.reshard([target]), a @ b)


def test_partial_read_as_a_number(line):
    assert float(ht.arange(9.0).sum()) == ht.arange(9.0).sum().item() == 36
    assert ht.arange(9.0).sum(keepdims=True).item() == 36


def test_in_place_on_partial(line):
    alias = total = ht.ones((4, 2)).sum(axis=0)
    ht.clip(total, None, 3, out=total)
    assert alias.tolist() == [3, 3]


def test_nan_is_not_lost_between_ranks(line):
    for shift in range(4):
        x = rows(np.roll([1.0, np.nan, 7.0, 3.0], shift))
        assert np.isnan(x.max().local) and np.isnan(x.min().local)


@pytest.mark.parametrize("target", [[R, S0], [S0, R], [R, R]])
@pytest.mark.square
def test_nested_uneven_shards(line, target):
    mesh = ht.init_mesh((2, -1) if line.size % 2 == 0 else (1, -1))
    assert_matches(ht.shard_tensor(np.arange(5), mesh, [S0, S0]).reshard(target), np.arange(5))


@pytest.mark.square
def test_scan_across_shards(line):
    mesh = ht.init_mesh((2, -1) if line.size % 2 == 0 else (1, -1))
    x = ht.ones((2, 6), np.int32, mesh=mesh, placements=[S0, S1])
    assert_matches(ht.cumsum(x, axis=1), np.array([range(1, 7)] * 2))


def test_mask_order(line):
    array = np.sin(np.arange(35.0)).reshape(7, 5)
    x = columns(array)
    assert_matches(x[x > 0], array[array > 0], exact=True)


def test_write_through_a_view(line):
    x = ht.ones(6)
    view = x[1:4]
    view[...] = 0
    assert x.tolist() == [1, 0, 0, 0, 1, 1]


def test_value_and_target_do_not_line_up(line):
    x, value = np.zeros((6, 3)), np.arange(4.0).reshape(4, 1)
    tensor = rows(x)
    tensor[1:-1, 1:-1], x[1:-1, 1:-1] = rows(value), value
    assert_matches(tensor, x)


def test_negative_steps(line):
    x = ht.arange(7)
    x[-9:-5:-2] = -1
    assert (x.tolist(), x[5::-2].tolist()) == (list(range(7)), [5, 3, 1])


def test_no_stale_plan(line):
    x = ht.ones((4, 2), int)
    found = [x.sum(0, dtype=np.float32), x.sum(0, dtype=np.float64), x * 2, x * 2.0]
    assert [t.dtype for t in found] == [t.numpy().dtype for t in found] == ["f4", "f8", "i8", "f8"]


def test_cache_stays_flat(line):
    x = ht.zeros(5)
    x += 0.0
    size = ht.cache_info().size
    for k in range(10_000):
        x += float(k)
    assert ht.cache_info().size == size
    assert x.tolist() == [sum(range(10_000))] * 5


@pytest.mark.parametrize("length", [3, 40_000])  # Short and long blocks are reduced differently.
@pytest.mark.parametrize("dtype", ["f2", "?", "i1", "i2", "u8", "c8"])
def test_dtypes_that_mpi_lacks(line, dtype, length):
    array = (np.arange(4 * length).reshape(4, length) * 37 % 113 - 5).astype(dtype)
    x = rows(array)
    assert_matches(x.sum(0, dtype=dtype), array.sum(0, dtype=dtype), exact=True)
    assert_matches(x.max(0), array.max(0), exact=True)
    assert_matches(x.reshard([S1]), array, exact=True)


@pytest.mark.square
def test_communicators_do_not_run_out(line):
    shape = (2, -1) if line.size % 2 == 0 else (1, -1)
    meshes = {ht.init_mesh(shape) for _ in range(3000)}
    assert len(meshes) == 1 and float(ht.ones((3, 3)).sum()) == 9
