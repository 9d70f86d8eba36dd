"""Where CuPy differs from NumPy, the operators don't; and their data stays on the GPU."""

import itertools

import cupy
import numpy as np
import pytest

import hpctensor as ht
from hpctensor.core.op import Op
from hpctensor.ops.elementwise import operators
from hpctensor.ops.elementwise.ufunc import Ufunc
from hpctensor_kernels import cuda
from hpctensor_kernels.cuda import compiler
from tests.support.cases import bools, case, floats, ints
from tests.support.oracle import assert_matches
from tests.support.table import check

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

UFUNCS = sorted(
    {u.__name__ for u in vars(operators).values() if isinstance(u, Ufunc) and u._native}
)
REALS = [0.0, -0.0, 0.1, 1, -1, 2.5, -7, 1e4, np.inf, -np.inf, np.nan]
EDGES = [
    np.array([False, True]),
    np.array([0, 1, 2, 5, -1, -3, 127, -128], "i1"),
    np.array([0, 1, 3, 10, 2**63 + 1, 2**64 - 1], "u8"),
    np.array([0, 1, 10, -1, -7, 2**53 + 1, -(2**62) - 3], "i8"),
    *(np.array(REALS, dtype) for dtype in ("f2", "f4", "f8")),
    np.array([0, 1j, 2 - 1j, -3], "c8"),
]
SCALARS = [True, 3, -2, 300, 10**20, 0.1, np.float32(0.1), np.int8(-3)]


def assert_same(function, *operands):
    """Check a function of a namespace, or that it raises NumPy's error."""
    tensors = [ht.asarray(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        expected = function(np, *operands)
    except (TypeError, ValueError, OverflowError) as error:
        with pytest.raises(
            next(k for k in (TypeError, ValueError, OverflowError) if isinstance(error, k))
        ):
            function(ht, *tensors)
    else:
        assert_matches(function(ht, *tensors), expected, note=repr(operands))


@pytest.mark.one_rank
@pytest.mark.parametrize("name", UFUNCS)
def test_ufuncs_at_the_edges(line, name):
    def call(xp, *operands):
        return getattr(xp, name)(*operands)

    for a in EDGES:
        if getattr(np, name).nin == 1:
            assert_same(call, a)
            continue
        for b in (a[:, None], EDGES[1][:, None], *SCALARS):
            assert_same(call, a, b)


def wrapped(xp, number, array):
    """Our ``where`` still wraps an integer around, which NumPy's refuses to do from 2.5 on."""
    refuses = xp is np and np.lib.NumpyVersion(np.__version__) >= "2.5.0"
    if refuses and type(number) is int and array.dtype.kind in "iu":
        return np.asarray(number).astype(array.dtype)
    return number


@pytest.mark.one_rank
@pytest.mark.filterwarnings("ignore:where.*wraps around:DeprecationWarning")
@pytest.mark.parametrize(
    "text",
    [
        "xp.clip(a, b, 5), xp.clip(a, None, b), xp.clip(a, np.nan, b)",
        "xp.where(a, a, wrapped(xp, b, a)), xp.where(a, b, 1)",
        "xp.isclose(a, b), xp.isclose(b, a, 0.5, 1, True)",
        "xp.round(a, 1), xp.round(a, -1), xp.nan_to_num(a, nan=2, neginf=-5)",
        "xp.add(a, b, dtype='c16'), xp.less(a, b, dtype=bool)",
    ],
)
def test_functions_at_the_edges(line, text):
    for a, b in itertools.product(EDGES[:-1], SCALARS[:4] + SCALARS[5:]):
        assert_same(eval(f"lambda xp, a, b: ({text})"), a, b)


def at(name, table, values):
    index = ints(40, low=-4, high=4)
    return case(f"xp.{name}.at(a, b, c), xp.{name}.at(a[:, 0], b, c[0, 0])", table, index, values)


ROWS = [
    *(
        at("add", ints(5, 3, dtype=t), ints(40, 3, dtype=t))
        for t in ("?", "i1", "i8", "f2", "f8", "c8")
    ),
    *(at(name, floats(5, 3), floats(40, 3)) for name in ("subtract", "maximum", "multiply")),
    at("maximum", floats(5, 3), np.where(floats(40, 3) > 1.8, np.nan, 0)),
    case(
        "put(a, b, c), put(a, (b, b % 2), c[:, 0])",
        floats(5, 3),
        ints(40, low=-5, high=5),
        floats(40, 3),
    ),
    case(
        "xp.maximum.accumulate(a), xp.subtract.accumulate(a, 1), xp.add.accumulate(b, 0, bool)",
        floats(9, 5),
        bools(9),
    ),
    case(
        "xp.hypot.reduce(a, None), xp.fmin.reduce(a, 1), xp.divide.reduce(a, initial=2, where=b)",
        floats(7, 5),
        bools(7, 5),
    ),
    case(
        "xp.convolve(a, b), xp.correlate(a, a[:-2]), xp.convolve(a, b, 'same')",
        np.r_[np.nan, floats(300)],
        floats(70),
    ),
    case(
        "xp.fft.irfft(a), xp.fft.irfft(a, 7, 0), xp.fft.hfft(a, 3), xp.fft.irfft(a, 1)",
        floats(6, 5, dtype="c16"),
    ),
    case("xp.linalg.svd(a)", np.full((3, 3), np.nan), raises=np.linalg.LinAlgError),
    case("xp.linalg.eigvals(a)", np.full((3, 3), np.inf), raises=np.linalg.LinAlgError),
    case("a + 300", ints(1, dtype="i1"), raises=OverflowError),
]


@pytest.mark.parametrize("seed", range(len(ROWS)))
def test_what_cupy_lacks(line, seed):
    check(line, ROWS[seed], seed)


RESIDENT = """
    a % 0.3; ht.where(a > 0, a, 0); ht.add(a, 1, out=a.copy(), where=a > 0); ht.clip(a, 0, 1)
    ht.zeros_like(a); ht.arange(a.size); ht.linspace(0, 1, a.size); ht.eye(len(a)); ht.triu(a)
    a.sum(); a.var(0); a.argmax(); ht.nanmax(a, 0); ht.hypot.reduce(a); ht.subtract.reduce(a[:9])
    a.cumsum(); ht.maximum.accumulate(a); ht.sort(v); ht.argsort(v); ht.median(v); ht.unique(i)
    v[i]; a[a > 0]; ht.put(v.copy(), i, v); ht.add.at(v.copy(), i, v); ht.repeat(v, i % 3)
    ht.searchsorted(ht.sort(v), v); ht.bincount(i % 9, v); ht.histogram(v); ht.interp(v, [0, 1], [2, 3])
    ht.convolve(v, v[:5]); ht.pad(a, 2, "reflect"); ht.roll(a, 1, 0); a.T.reshape(-1); ht.gradient(a)
    a @ a; ht.einsum("ij,ij->i", a, a); ht.fft.irfft2(ht.fft.rfft2(a)); ht.fft.fft(v); ht.fft.fft(v[1:])
    ht.linalg.solve(a, a); ht.linalg.cholesky(a @ a.T); ht.linalg.qr(a[:, :40]); ht.linalg.eigh(a)
    repr(a); ht.local_map(lambda u: u[2:, 2:], a, halo=1, boundary="edge")
    ht.jit(lambda x: (2 * x).sum(0))(a); F.gelu(a); F.softmax(a, 0); F.layer_norm(a, len(a)); F.dropout(a)
    F.cross_entropy(a, i[: len(a)] % 9); F.embedding(i % 9, a); ht.random.default_rng(0).normal(a, 1)
    ht.random.default_rng(0).permutation(v); ht.grad(lambda x: (x @ x)[1:].max(0).sum())(a)
"""
TEXTS = [text.strip() for text in RESIDENT.strip().replace("\n", ";").split(";")]


def names_of(n):
    arrays = {"a": floats(n, n), "v": floats(n * n), "i": ints(n * n, low=0, high=n * n)}
    return {"ht": ht, "F": ht.nn.functional, **{k: ht.asarray(x) for k, x in arrays.items()}}


@pytest.mark.standin
def test_only_messages_and_metadata_visit_the_host(line):
    names, state = names_of(192), cupy.standin

    def excess(text):
        before = state.to_host + state.to_device
        with ht.profile() as p:
            eval(text, names)
        return state.to_host + state.to_device - before - p.bytes_sent - p.bytes_received

    limit = names["a"].local.nbytes // 8
    assert {text: found for text in TEXTS if (found := excess(text)) > limit} == {}
    assert excess("ht.vectorize(abs)(a)") > limit  # A function of Python's scalars needs the host.


@pytest.mark.mpi(min_size=2)
def test_planning_uses_only_the_ranks_gpu(line, monkeypatch):
    """Any operator may be a thread's first, on GPU 0. CuPy allocates and loads code on the current GPU."""
    names, devices, runtime, plan = names_of(44), set(), cupy.cuda.runtime, Op.plan
    weight = ht.nn.Parameter(names["a"].astype("f2"))
    weight.grad, optimizer = ht.ones_like(weight), ht.optim.SGD([weight], 0.1, maximize=True)
    names |= {"optimizer": optimizer, "stack": names["a"][None]}

    def noting(function):
        return lambda *args: devices.add(runtime.getDevice()) or function(*args)

    def strays(text):
        devices.clear()
        runtime.setDevice(0)
        with cupy.cuda.using_allocator(noting(cupy.cuda.get_allocator())):
            eval(text, names)
        return devices - {cuda.gpu}

    monkeypatch.setattr(compiler, "build", noting(compiler.build))
    monkeypatch.setattr(Op, "plan", lambda *args: runtime.setDevice(0) or plan(*args))
    texts = [
        *TEXTS,
        "F.scaled_dot_product_attention(*[stack] * 3, is_causal=True)",
        "optimizer.step()",
    ]
    assert list(filter(strays, texts)) == [] and devices == {cuda.gpu}
