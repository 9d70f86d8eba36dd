"""Indexing by arrays and masks: random indices against NumPy, jit, traffic and memory."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.index import gather
from tests.support.layouts import place, random_spec
from tests.support.memory import assert_scales
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi
TRIALS = 50


def spread(rng, mesh, array):
    return place(array, random_spec(rng, mesh, array.shape, array.dtype))


def some_of(rng, shape):
    """Return a shape that broadcasts to this one."""
    return tuple(n if rng.random() < 0.8 else 1 for n in shape[rng.choice([0, 0, 0, 1, 9]) :])


def random_index(rng, shape):
    """Return an index, which is usually advanced and usually valid."""
    common, items, dim = tuple(rng.choice([0, 1, 2, 3, 5, 5, 9], rng.integers(1, 3))), [], 0
    while dim < len(shape) and (not items or rng.random() < 0.9):
        n, kind = shape[dim], rng.choice(list("aaaaammssinet"))
        if kind == "a":
            reach = max(n, 1) + (rng.random() < 0.05)
            item = rng.integers(-reach, reach, some_of(rng, common) or 1, rng.choice(["i8", "i2"]))
        elif kind == "m":
            item = rng.random(shape[dim : dim + rng.integers(1, 4)]) < 0.6
            dim += item.ndim - 1
        elif kind == "s":
            item = slice(rng.choice([None, 1]), None, rng.choice([1, 2, -1]))
        elif kind == "i":
            item = int(rng.integers(-n, max(n, 1)))
        else:
            item = {"n": None, "e": ..., "t": bool(rng.random() < 0.8)}[kind]
            dim += rng.integers(2) - 1 if kind == "e" else -1
        items.append(item)
        dim += 1
    return tuple(items)


def test_random_indices_match_numpy(mesh, monkeypatch):
    monkeypatch.setattr(gather, "ROUND_BYTES", 100)
    valid = 0
    for seed in range(TRIALS):
        rng = np.random.default_rng([seed, mesh.size, mesh.ndim])
        a = rng.integers(99, size=rng.choice([0, 1, 2, 3, 4, 4, 6, 6, 9, 9], rng.integers(1, 5)))
        x, index = spread(rng, mesh, a), random_index(rng, a.shape)
        if rng.random() < 0.3:
            a, x = a.T.copy().T, spread(rng, mesh, a.T[::-1])[::-1].T
        ours = tuple(
            spread(rng, mesh, i) if isinstance(i, np.ndarray) and rng.random() < 0.7 else i
            for i in index
        )
        note = f"seed {seed}: {x.spec} at {index}"
        try:
            expected = a[index]
        except IndexError:
            with pytest.raises(IndexError):
                x[ours]
            with pytest.raises(IndexError):
                x[ours] = -1
        else:
            valid += 1
            assert_matches(x[ours], expected, note=note)
            for write in (lambda t, *rest: t.__setitem__(*rest), np.add.at, np.maximum.at):
                values = rng.integers(99, size=some_of(rng, expected.shape))
                # NumPy's own `at` misreads some values that it has to broadcast.
                write(a, index, np.broadcast_to(values, expected.shape).copy())
                write(x, ours, spread(rng, mesh, values))
                assert_matches(x, a, note=f"{note}, {write} of {values.shape}")
        assert_matches(x, a, note=note)
    assert valid > TRIALS / 2


def test_ufunc_at_and_flat(mesh):
    def work(x, index):
        np.negative.at(x, (index, 1))
        np.multiply.at(x, index, 1.5)
        np.subtract.at(x, (2, 1), 4)
        np.add.at(x, np.s_[1:], x[0].copy())
        x.flat[index * 3] = [1, 2]
        x.T.flat[::-5] = 7
        x.flat[-1] = 0
        flat = x.T.flat
        return x, flat[2:9], flat[index[None]], flat[4], flat[flat > 5], list(x[:2].flat)

    a, index = np.arange(15).reshape(5, 3), np.array([4, 0, 4, -1, 2, 0])
    x = ht.asarray(a)
    assert_matches(work(x, ht.asarray(index)), work(a, index))
    with pytest.raises(ValueError, match="negative"):
        np.power.at(x, ([0, 4], 0), [1, -1])
    with pytest.raises(TypeError):
        np.bitwise_and.at(x, [0], 1.0)
    with pytest.raises(IndexError):
        x.flat[15]


def test_under_jit(mesh):
    def step(x, index, dt):
        x[x > 8] = dt
        rows = x[index] + x[[0, 1, 0, 1], ::-1]
        x[index, 1] = rows[:, 0] * dt
        np.add.at(x, index, rows)
        x[index.argmin(), 0] = x[index.argmax(), 2]
        return rows, np.take(x, index), np.repeat(x, [1, 0, 2], 1), x[:, [True, False, True]]

    a = np.arange(15.0).reshape(5, 3)
    x, fused = ht.asarray(a), ht.jit(step)
    for dt, index in [(0.5, np.array([4, 0, 4, 1])), (2.0, np.array([1, -1, 3, 3]))]:
        assert_matches((fused(x, ht.asarray(index), dt), x), (step(a, index, dt), a))
    with pytest.raises(IndexError):
        fused(x, ht.asarray(np.array([0, 1, 2, 5])), 1.0)
    assert_matches(ht.jit(lambda x: x[x > 0])(x), x.numpy()[x.numpy() > 0])


def test_a_masked_write_fuses(line):
    @ht.jit
    def floor(x):
        x[x * 2 < 5] = 0

    x = ht.arange(6.0)
    floor(x)
    with ht.profile() as p:
        floor(x)
    assert list(p.operators) == ["jit floor"] and not p.messages
    assert x.tolist() == [0, 0, 0, 3, 4, 5]


def test_what_is_local_stays_local(line):
    x, index = ht.ones((4000, 8)), ht.arange(4000) % 7
    table = ht.ones((7, 8), placements=[ht.Replicate()])
    with ht.profile() as p:
        x[x > 0] = 2
        x[index > 3] = np.arange(8)
        x[:, [1, 1, 5]] = x[:, [0, 2, 3]]
        x[[0, 3999]] = 1
        ht.repeat(x, 2, 0)
    assert not p.messages
    with ht.profile() as p:
        results = table[index], x[x > 1], ht.take_along_axis(x, index[:, None], 1)
        np.add.at(table, index, results[0])
    assert p.bytes_received < 1000
    assert all(result.placements == (ht.Shard(0),) for result in results)


def test_ranks_outside_the_mesh_take_no_part(line):
    with ht.ProcessMesh(range(line.size)[-2:]) as mesh:
        x = ht.arange(6)
        x[[0, 5]] = x[x[::-1]][:2]
        x[x == 2] = 9
        np.add.at(x, [1, 1], 1)
        assert mesh.rank is None or x.tolist() == [5, 3, 9, 3, 4, 4]


def _operands():
    n = 100_000
    return ht.ones((n, 2), placements=[ht.Shard(0)]), ht.arange(n) * 7919 % n


@pytest.mark.mpi(min_size=4)
@pytest.mark.parametrize(
    "work",
    [
        lambda x, index: x[index],
        lambda x, index: x[x > 0],
        lambda x, index: x.T[x.T > 0],
        lambda x, index: x.__setitem__(index, x),
        lambda x, index: np.add.at(x, (index, 0), index),
        lambda x, index: ht.repeat(x, index % 3, 0),
    ],
    ids=["take", "mask", "mask of columns", "scatter", "add.at", "repeat"],
)
def test_memory_shrinks(work):
    assert_scales(_operands, work)
