"""What transforms communicate, the layouts that they leave, and that they don't gather."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.fft.lines import _square_modulo
from tests.support.memory import assert_scales
from tests.support.oracle import assert_matches

FIELD = np.random.default_rng(0).random((16, 12, 18))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["fftn", "rfftn"])
def test_one_transpose_for_each_mesh_axis_there_and_back(mesh, name):
    x = ht.asarray(FIELD)
    with ht.profile() as there:
        spectrum = getattr(ht.fft, name)(x)
    with ht.profile() as back:
        again = getattr(ht.fft, "i" + name)(spectrum)
    assert dict(there.collectives) == dict(back.collectives) == {"all_to_all": mesh.ndim}
    assert again.spec.splits == x.spec.splits
    assert_matches(again.real, FIELD)


@pytest.mark.mpi
def test_a_whole_axis_needs_no_message(mesh):
    x = ht.asarray(FIELD)
    with ht.profile() as p:
        ht.fft.irfft(ht.fft.rfft(x))
    assert p.messages == 0


@pytest.mark.mpi
def test_under_jit(mesh):
    def smooth(xp, u, d):
        return xp.fft.irfftn(xp.fft.rfftn(u) * xp.exp(-xp.fft.rfftfreq(18, d)))

    fused = ht.jit(lambda u, d: smooth(ht, u, d))
    for d in (0.5, 2.0):
        assert_matches(fused(ht.asarray(FIELD), d), smooth(np, FIELD, d))


@pytest.mark.mpi
def test_sizes_without_axes_are_deprecated(line):
    with pytest.warns(DeprecationWarning, match="without `axes`"):
        assert_matches(ht.fft.fftn(ht.asarray(FIELD), (4, 5)), np.fft.fft2(FIELD, (4, 5)))


@pytest.mark.mpi(min_size=2)
def test_ranks_outside_the_mesh_take_no_part(line):
    part = ht.ProcessMesh(range(1, line.size))
    for values in (FIELD, FIELD.ravel()):
        spectrum = ht.fft.rfftn(ht.asarray(values, mesh=part))
        assert_matches(spectrum.reshard(mesh=line), np.fft.rfftn(values))


@pytest.mark.mpi(min_size=4)
@pytest.mark.parametrize(
    ("name", "shape"),
    [("fftn", (48, 48, 48)), ("rfftn", (48, 48, 48)), ("fft", 1 << 17), ("fft", 40009)],
)
def test_memory_shrinks_with_more_ranks(name, shape):
    assert_scales(lambda: [ht.ones(shape)], getattr(ht.fft, name))


def test_chirp_phases_of_huge_lengths_do_not_overflow():
    values, modulus = [0, 3, 2**32 + 7, 2**40 - 1], 2**41 - 2
    assert _square_modulo(np.array(values), modulus).tolist() == [v * v % modulus for v in values]
