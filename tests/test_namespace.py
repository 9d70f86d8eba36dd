"""``import hpctensor as np``: NumPy's names, its dispatch, and what a user is told about the rest."""

import inspect
import pkgutil
import re
import sys

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.core import numpy_names
from hpctensor.core.table import FUNCTIONS
from tests.support.oracle import assert_matches

VALUES = np.linspace(-0.75, 1, 15).reshape(5, 3)


def test_dtypes_and_constants_are_numpys_own():
    assert all(getattr(ht, name) is getattr(np, name) for name in numpy_names.__all__)
    assert not set(numpy_names.__all__) & set(FUNCTIONS)
    assert ht.ndarray is ht.DTensor is ht.ndarray[tuple[int], ht.dtype[ht.float64]].__origin__
    assert all(hasattr(ht, name) for name in ht.__all__)


def test_type_checkers_are_told_of_every_family():
    modules = [found.name for found in pkgutil.walk_packages(ht.ops.__path__, "hpctensor.ops.")]
    public = {name for name in modules if getattr(sys.modules[name], "__all__", ())}
    told = re.findall(r"^    from (hpctensor\.ops\.[\w.]+) import \*$", inspect.getsource(ht), re.M)
    assert set(told) == public


def test_a_missing_name_says_whether_it_is_numpys():
    with pytest.raises(AttributeError, match=r"NumPy's, but is not supported.*t\.numpy\(\)"):
        _ = ht.busday_count
    with pytest.raises(AttributeError, match=r"no attribute 'zeroes'$"):
        _ = ht.zeroes


@pytest.mark.mpi
def test_numpy_dispatches_to_us(mesh):
    t = ht.asarray(VALUES)
    for function in (
        np.sin,
        np.linalg.norm,
        np.nanmean,
        np.add.reduce,
        lambda x: np.concatenate([x, x]),
        lambda x: VALUES * x,
    ):
        result = function(t)
        assert isinstance(result, ht.DTensor)
        assert_matches(result, function(VALUES))
    assert np.result_type(t, 1j) == ht.complex128
    assert np.allclose(t, VALUES) is True
    assert (ht.finfo(t).eps, ht.iinfo(t.astype("i1")).max) == (2**-52, 127)


@pytest.mark.mpi
def test_what_is_unsupported_says_so(mesh):
    t = ht.asarray(VALUES)
    for call in (np.packbits, np.isnat, lambda x: np.subtract.reduceat(x, [0])):
        with pytest.raises(TypeError, match="not supported on distributed tensors"):
            call(t)
    with pytest.raises(TypeError, match=r"\.astype"):
        ht.float32(t)
    with pytest.raises(ValueError, match="use astype"):
        t.view("f4")
    with pytest.raises(AttributeError):
        t.flags.writeable = False
    assert ht.float32(t.max()) == 1


@pytest.mark.mpi
def test_memory_of_the_host_code_is_seen_to_be_shared(line):
    block = np.zeros(2 * (line.rank == 0))
    assert ht.shares_memory(ht.from_local(block), ht.from_local(block)) is True
    assert ht.shares_memory(ht.from_local(block), ht.from_local(block.copy())) is False


@pytest.mark.mpi
def test_composites_run_under_jit(line):
    def f(x, xp=ht):
        y = xp.nan_to_num(xp.sinc(x)) + xp.isclose(x, 0)
        return xp.nanstd(y), xp.nanmax(y, 0), xp.average(y, weights=x * x), xp.subtract.reduce(y, 1)

    assert_matches(ht.jit(lambda x: f(x))(ht.asarray(VALUES)), f(VALUES, np))
