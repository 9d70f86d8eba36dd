"""Sources and receivers: indexing by short index arrays that every rank has."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.comm.job.runtime import DEBUG
from hpctensor.ops.index import short_lists
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches
from tests.support.recording import on_cpu, replicated

pytestmark = [pytest.mark.mpi, on_cpu]

FIELD = np.random.default_rng(3).standard_normal((7, 3, 2))
ROWS, COLUMNS, LAYERS = np.array([[6, 0, -1, 3, 6], [2, 1, 2, -3, 2], [1, 0, 1, 1, 1]])


@pytest.mark.parametrize("dtype", ["?", "f2", "c16"])
def test_any_layout_gives_numpys_bits(mesh, dtype):
    rng = np.random.default_rng(mesh.size)

    def put(array):
        return place(array, random_spec(rng, mesh, array.shape, array.dtype))

    for index in [
        (ROWS, COLUMNS, LAYERS),
        (ROWS[:, None], COLUMNS[:2].astype("u1"), 1),
        (ROWS, slice(1, None), LAYERS),
        (..., COLUMNS, LAYERS),
    ]:
        array = np.where(FIELD > 1, -0.0, FIELD * 3).astype(dtype)
        x, values = put(array), array[index][::-1].copy()
        assert x[index].numpy().tobytes() == array[index].tobytes()
        x[index] += values[0]
        array[index] += values[0]
        np.add.at(x, index, put(values)), np.add.at(array, index, values)
        assert_matches(x, array)
        x[index], array[index] = put(values), values
        assert_matches(x[index], array[index], exact=True)


@pytest.mark.parametrize("form", [np.array, replicated])
def test_positions_are_found_once_and_rows_take_one_all_reduce(line, form):
    u, array, index = ht.asarray(FIELD), FIELD.copy(), tuple(map(form, (ROWS, COLUMNS, LAYERS)))
    short_lists._share.cache_clear()
    with ht.profile() as p:
        u[index] += 1.5  # One all-reduce reads, and one writes.
        np.add.at(u, index, 2.0)
        seen = u[index]
    assert p.collectives == ({"all_reduce": 3} if line.size > 1 else {})
    assert short_lists._share.cache_info().misses == 1
    array[ROWS, COLUMNS, LAYERS] += 1.5
    np.add.at(array, (ROWS, COLUMNS, LAYERS), 2.0)
    assert_matches([seen, u], [array[ROWS, COLUMNS, LAYERS], array], exact=True)
    index[0][...] = 2
    assert_matches(u[index], array[2, COLUMNS, LAYERS], exact=True)


@pytest.mark.parametrize("bad", [7, -8])
def test_an_index_out_of_range_raises_everywhere_and_writes_nothing(line, bad):
    u, index = ht.asarray(FIELD), ([0, bad], [0, 0], [1, 1])
    for use in (
        u.__getitem__,
        lambda i: u.__setitem__(i, 1),
        lambda i: u.__setitem__(i, u[:2, 0, 0]),
    ):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            use(index)
    assert_matches(u, FIELD, exact=True)


@pytest.mark.skipif(DEBUG, reason="debugging reports the difference")
def test_indices_that_differ_between_ranks_do_not_hang(line):
    """That breaks the rules, as an unseeded sample does. Each rank's part follows its own indices."""
    index = np.random.default_rng(line.rank).integers(0, 40, 9)
    sample = ht.arange(40)[index]
    np.testing.assert_array_equal(sample.local, index[sample.local_slices])
