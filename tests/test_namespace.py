"""``import hpctensor as np``: NumPy's names, its dispatch, and what a user is told about the rest."""

import inspect
import operator
import pkgutil
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.core import numpy_names
from hpctensor.core.table import FUNCTIONS, TAKE_LIKE
from tests.support.jobs import ROOT
from tests.support.oracle import assert_matches

VALUES = np.linspace(-0.75, 1, 15).reshape(5, 3)


def test_dtypes_and_constants_are_numpys_own():
    assert all(getattr(ht, name) is getattr(np, name) for name in numpy_names.__all__)
    assert not set(numpy_names.__all__) & set(FUNCTIONS)
    assert isinstance(ht.add, ht.ufunc) and (ht.add.nargs, ht.add.types) == (3, np.add.types)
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
    with pytest.raises(AttributeError, match=r"call numpy\.genfromtxt.*hpctensor\.asarray"):
        _ = ht.genfromtxt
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
    for call in (np.is_busday, np.isnat, lambda x: np.subtract.reduceat(x, [0])):
        with pytest.raises(TypeError, match="not supported on distributed tensors"):
            call(t)
    with pytest.raises(TypeError, match=r"Call hpctensor\.save on every rank"):
        np.save("never.npy", t)
    with pytest.raises(TypeError, match=r"\.astype"):
        ht.float32(t)
    with pytest.raises(ValueError, match="use astype"):
        t.view("f4")
    with pytest.raises(AttributeError):
        t.flags.owndata = False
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


CREATORS = {
    "arange": (5,), "array": ([1, 2],), "asanyarray": (VALUES,), "asarray": (VALUES,),
    "ascontiguousarray": (VALUES,), "asfortranarray": (VALUES,), "empty": (0,), "eye": (3,),
    "frombuffer": (bytes(16),), "fromfunction": (lambda i: i * 2, (5,)), "fromiter": ([1, 2], int),
    "fromstring": ("1 2",), "full": (3, 2.5), "identity": (3,), "ones": (3,), "require": (VALUES,),
    "tri": (3,), "zeros": ((3, 2),),
}  # fmt: skip


def test_every_function_with_like_is_known():
    documented = {
        f
        for f in vars(np).values()
        if callable(f) and " like : " in f" {f.__doc__}".replace("\n", " ")
    }
    assert documented == TAKE_LIKE
    assert {f.__name__ for f in documented} - set(CREATORS) == {"fromfile", "genfromtxt", "loadtxt"}


@pytest.mark.mpi
def test_like_names_the_mesh(line):
    model = ht.ones(3, mesh=ht.ProcessMesh(list(range(line.size))[::-1], ["back"]))
    for name, args in CREATORS.items():
        options = {"sep": " "} if name == "fromstring" else {}
        for xp in np, ht:
            made = getattr(xp, name)(*args, **options, like=model)
            assert made.mesh is model.mesh, name
            assert_matches(made, getattr(np, name)(*args, **options), note=name)
    assert (
        np.asarray(ht.ones(2), like=model).mesh
        is ht.array(ht.ones(2), like=model).mesh
        is model.mesh
    )
    with pytest.raises(ValueError, match="like is on"):
        ht.zeros(3, like=model, mesh=line)


@pytest.mark.mpi
def test_ndarray_can_be_called(mesh):
    for make in ht.ndarray, ht.jit(lambda shape, dtype: ht.ndarray(shape, dtype) + 0):
        x = make((3, 4), dtype="i2")
        assert isinstance(x, ht.ndarray) and x.spec is ht.empty((3, 4), "i2").spec
    with pytest.raises(TypeError, match="not one buffer"):
        ht.ndarray(2, buffer=x)


def test_submodules_load_on_first_use():
    source = """
        import sys
        assert not {"hpctensor.lib", "hpctensor.typing", "scipy"} & set(sys.modules)
        import hpctensor.lib.stride_tricks
        from hpctensor.emath import sqrt
        from hpctensor.lib.array_utils import normalize_axis_index
        from hpctensor.polynomial.legendre import leggauss
        assert leggauss is sys.modules["numpy"].polynomial.legendre.leggauss
        from hpctensor.typing import ArrayLike, DTypeLike, NDArray
        assert (NDArray[ht.float64] | None).__args__[0].__origin__ is ht.ndarray
        assert ht.ndarray in ArrayLike.__args__ and sqrt(-1) == 1j
    """
    command = [sys.executable, "-c", "import hpctensor as ht\n" + textwrap.dedent(source)]
    subprocess.run(command, check=True, timeout=60)


if sys.version_info >= (3, 15):

    def test_our_own_imports_are_never_lazy():
        source = "import hpctensor.core.table as table; assert 'tape write' in table.SPECIALS"
        subprocess.run(
            [sys.executable, "-X", "lazy_imports=all", "-c", source], check=True, timeout=60
        )


#: NumPy's namespaces by the prefix that docs/differences.md gives their names, each with ours.
NAMESPACES = {
    "": lambda xp: xp,
    "ndarray.": lambda xp: xp.ndarray,
    "ufunc.": lambda xp: xp.add,
    **{
        f"{name}.": operator.attrgetter(name)
        for name in (
            "emath", "fft", "lib", "lib.array_utils", "lib.scimath", "lib.stride_tricks", "linalg",
            "polynomial", "random", "random.Generator", "random.RandomState", "testing", "typing",
        )
    },
}  # fmt: skip


def test_every_name_of_numpys_is_there_or_has_a_reason():
    page = (ROOT / "docs" / "differences.md").read_text().partition("## What is left out")[2]
    rows = re.findall(r"^\| (`.*`) \| \w.{15,} \|$", page.partition("\n## ")[0], re.M)
    listed = set(re.findall(r"`([\w.]+)`", " ".join(rows)))
    missing, known = set(), set()
    for prefix, find in NAMESPACES.items():
        theirs, ours = find(np), find(ht)
        names = [name for name in getattr(theirs, "__all__", dir(theirs)) if name[0] != "_"]
        if prefix == "testing.":  # The rest is the machinery of NumPy's own test suite.
            names = [name for name in names if name.startswith("assert")]
        missing |= {prefix + name for name in names if not hasattr(ours, name)}
        known |= {prefix + name for name in names}
    missing -= {"fromfile", "loadtxt", "savetxt", "savez", "savez_compressed"}  # See tests/io.
    assert missing - listed == set(), "implement these, or give a reason in docs/differences.md"
    assert (listed & known) - missing == set(), "these are no longer left out"
