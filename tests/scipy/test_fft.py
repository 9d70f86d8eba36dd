"""Cosine and sine transforms: what they send, long sharded lines, and gradients."""

import numpy as np
import pytest
import scipy.fft

import hpctensor as ht
from hpctensor.scipy import fft
from tests.support.oracle import assert_matches

RNG = np.random.default_rng(0)
FIELD, LINE = RNG.random((8, 12, 8)), RNG.random(2100)


@pytest.mark.mpi(min_size=2)
def test_one_transpose_for_each_mesh_axis_there_and_back(mesh):
    x = ht.asarray(FIELD)
    with ht.profile() as p:
        again = ht.jit(lambda u: fft.idctn(fft.dctn(u) * 2))(x)
    assert dict(p.collectives) == {"all_to_all": 2 * mesh.ndim}
    assert again.spec is x.spec
    assert_matches(again, 2 * FIELD)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["dct", "idst"])
def test_a_long_line_is_not_gathered(line, name):
    for type, values, options in [
        (1, LINE, {}),
        (2, LINE, {"norm": "ortho", "n": 2053}),
        (3, LINE.astype("f4"), {"n": 2200}),
        (4, LINE + 1j * LINE[::-1], {"norm": "forward"}),
    ]:
        with ht.profile() as p:
            made = getattr(fft, name)(ht.asarray(values), type, **options)
        assert "all_gather" not in p.collectives and made.placements == (ht.Shard(0),)
        assert_matches(made, getattr(scipy.fft, name)(values, type, **options))


@pytest.mark.mpi
@pytest.mark.few_ranks
@pytest.mark.parametrize("name", ["dctn", "idstn"])
def test_the_gradient_is_the_transposed_transform(line, name):
    values, weights = FIELD[:5, :4, 0], FIELD[:3, :6, 1]
    units = np.eye(values.size).reshape(-1, *values.shape)
    for type in (1, 2, 3, 4):
        for options in ({}, {"norm": "ortho"}):
            x = ht.asarray(values).requires_grad_()
            (getattr(fft, name)(x, type, weights.shape, **options) * weights).sum().backward()
            columns = getattr(scipy.fft, name)(units, type, weights.shape, **options)
            assert_matches(x.grad, (columns * weights).sum((1, 2)).reshape(values.shape))


@pytest.mark.mpi
@pytest.mark.one_rank
def test_orthogonalize_on_complex_input_warns(line):
    with pytest.warns(UserWarning, match="no effect on complex input"):
        made = fft.dct(ht.asarray(LINE * 1j), orthogonalize=True)
    assert_matches(made, scipy.fft.dct(LINE * 1j))
