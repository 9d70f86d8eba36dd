"""A load that comes from many ranks is gathered into one ghost buffer, and cuts no block into cells."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.inspection import simulated_mesh
from hpctensor.jit.schedule import halos
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("checked_kernels")]


@pytest.fixture
def gathers(patch):
    """List the loads that are gathered, and keep their plans from other tests."""
    found, gather = [], halos.Halos._gather
    patch(halos.Halos, "_gather", lambda *args: found.append(args[1]) or gather(*args))
    return found


def mixed(x, y, v):
    z = x * v[::-2] + y.T[::-1] - y[2][:, None]
    y[...] = y[::-1] + z.T[1]
    return z + 1, (z * v[1::2]).sum(1), y


@pytest.mark.mpi(min_size=2)
def test_gathered_loads_in_any_layout(mesh, gathers, monkeypatch):
    monkeypatch.setattr(halos, "MOST_SOURCES", 0)
    rng = np.random.default_rng(mesh.size)
    for trial in range(4):
        monkeypatch.setattr(mesh.context, "one_node", trial % 2)
        arrays = [rng.integers(-9, 9, shape) for shape in ((5, 7), (7, 5), 14)]
        tensors = [place(x, random_spec(rng, mesh, x.shape, x.dtype)) for x in arrays]
        assert_matches(ht.jit(mixed)(*tensors), mixed(*arrays), exact=True)
    assert gathers


@pytest.mark.one_rank
@pytest.mark.parametrize(("ranks", "gathered"), [(9, 0), (10, 1)])
def test_only_a_load_from_many_ranks_is_gathered(gathers, ranks, gathered):
    specs = [ht.DTensorSpec(simulated_mesh(ranks), None, shape) for shape in ((900, 900), 900)]
    (stage,) = ht.explain(ht.jit(lambda x, v: x * v + 1), *specs, show=False).stages
    assert (stage.operators, len(gathers)) == (["multiply", "add"], gathered)
    assert stage.transfers[0].messages == (1 if gathered else ranks - 1)
