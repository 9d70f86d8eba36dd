"""Look-ups in a table fuse, and a source and receivers wait for the flush. Both check at once."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.index import short_lists
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches
from tests.support.recording import on_cpu, replicated

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("checked_kernels")]


@pytest.mark.parametrize("dtype", "?bfD")
def test_look_ups_are_part_of_the_kernel(line, dtype):
    def blend(table, grid, i, j, w):
        first = table[i]
        table[...] = 0  # Too late to be seen.
        return first * w + grid.T[j, i]

    rng = np.random.default_rng(0)
    arrays = [(rng.random(shape) * 2).astype(int).astype(dtype) for shape in (7, (7, 3))]
    arrays += [rng.integers(-7, 7, 403).astype("i1"), rng.integers(3, size=403, dtype="u8")]
    arrays.append(rng.random(403))
    with ht.profile() as profile:
        result = ht.jit(blend)(*map(replicated, arrays[:2]), *map(ht.asarray, arrays[2:]))
    assert_matches(result, blend(*arrays), exact=dtype != "D")
    assert profile.operators["jit blend"].calls == 1 and "look_up" not in profile.operators


def test_look_ups_in_any_layout_and_in_place(mesh):
    def follow(table, i):
        i[...] = table[i] * 1000
        return table[i // 1000] + 0

    rng = np.random.default_rng(mesh.size)
    for _ in range(3):
        arrays = rng.permutation(5), rng.integers(5, size=(9, 71))
        tensors = [place(x, random_spec(rng, mesh, x.shape, x.dtype)) for x in arrays]
        assert_matches([ht.jit(follow)(*tensors), *tensors], [follow(*arrays), *arrays], exact=True)


def test_a_bad_look_up_raises_where_it_is_made(line):
    @ht.jit
    def guarded(table, i):
        with pytest.raises(IndexError, match="index 5 is out of bounds"):
            table[i + 1]
        return table[i] + 1

    i = np.arange(100) // 99 * 4
    assert_matches(guarded(np.arange(5.0), ht.asarray(i)), i + 1.0)


@on_cpu
def test_a_source_and_receivers_leave_the_temporaries_unstored(line, monkeypatch):
    def steps(u, old, record):
        for it in range(3):
            laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
            old[1:-1, 1:-1] = 0.5 * laplacian - old[1:-1, 1:-1]
            old[source] += u[source] * it
            with pytest.raises(IndexError, match="index 44 is out of bounds"):
                old[source[0], source[1] + 40] = 0
            record[it] = old[receivers]
            u, old = old, u

    monkeypatch.setattr(short_lists, "DEFERRED_POINTS", 0)
    source, receivers = (np.array([3]), np.array([4])), (np.arange(13), np.arange(13) % 5)
    arrays = [*np.random.default_rng(0).random((2, 13, 43)), np.zeros((3, 13))]
    tensors = list(map(ht.asarray, arrays))
    with ht.profile() as profile:
        ht.jit(steps)(*tensors)
    steps(*arrays)
    assert_matches(tensors, arrays, exact=True)
    assert [reason for *_, reason in profile.flushes] == ["the function returns"]
