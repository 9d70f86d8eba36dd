"""local_map hands out what numpy.pad would, in any layout, and fails alike on all ranks."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor_kernels import backend_of
from tests.support.device import BACKEND, DEVICE
from tests.support.layouts import place, random_spec, specs_for
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

FIELD = np.arange(35.0).reshape(7, 5) ** 2


def padded(array, halo, periodic, boundary):
    mode = {"mode": boundary} if isinstance(boundary, str) else {"constant_values": boundary}
    for dim, (widths, wraps) in enumerate(zip(halo, periodic, strict=True)):
        pairs = [widths if d == dim else (0, 0) for d in range(array.ndim)]
        array = np.pad(array, pairs, **({"mode": "wrap"} if wraps else mode))
    return array


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


@pytest.mark.parametrize("boundary", [-3, "edge", "reflect", "symmetric"])
def test_every_point_of_any_halo_is_right(mesh, boundary):
    rng = np.random.default_rng(len(str(boundary)))
    for _ in range(25):
        shape = tuple(rng.integers(1, 7, rng.integers(1, 4)).tolist())
        halo = rng.choice([0, 0, 1, 2, 8], (len(shape), 2)).tolist()
        periodic = (rng.random(len(shape)) < 0.4).tolist()
        weights = rng.integers(1, 1000, [1 + sum(pair) for pair in halo])
        arrays = [rng.integers(0, 1000, shape) for _ in range(2)]

        def correlate(a, b, weights=weights):
            xp = backend_of(a).xp
            windows = xp.lib.stride_tricks.sliding_window_view(a - 2 * b, weights.shape)
            return xp.tensordot(windows, xp.asarray(weights), a.ndim)

        tensors = [place(a, random_spec(rng, mesh, shape, a.dtype, partial=True)) for a in arrays]
        result = ht.local_map(correlate, *tensors, halo=halo, periodic=periodic, boundary=boundary)
        expected = correlate(*(padded(a, halo, periodic, boundary) for a in arrays))
        assert_matches(result, expected, note=f"{shape} {halo} {periodic} {tensors[0].spec}")


def test_several_results_broadcasting_and_scalars(mesh):
    @ht.local_map(halo=1, periodic=True, dtype=(np.float32, bool))
    def both(u, column, k, top):
        assert u.shape == column.shape and np.isscalar(top)
        return k * laplacian(u), u + column > top / 2  # The second still has its halos.

    column = np.arange(7.0)[:, None]
    expected = (
        (0.5 * laplacian(np.pad(FIELD, 1, "wrap"))).astype(np.float32),
        FIELD + column > FIELD.max() / 2,
    )
    for spec in specs_for(mesh, FIELD):
        u = place(FIELD, spec)
        assert_matches(both(u, column, 0.5, u.max()), expected)
    assert_matches(ht.local_map(np.negative, u.max()), -FIELD.max())
    assert_matches(ht.local_map(laplacian, u[:0], halo=1, periodic=True), FIELD[:0])


def test_numba_kernel_under_jit():
    import numba

    ht.init_mesh(device="cpu")

    @ht.local_map(halo=[(1, 0)], periodic=True)
    @numba.njit
    def upwind(u, c):
        out = np.empty(len(u) - 1)
        for i in range(len(out)):
            out[i] = u[i + 1] - c * (u[i + 1] - u[i])
        return out

    step = ht.jit(lambda u, c: upwind(u, c / 2))
    u = FIELD[:, 0]
    for c in (0.5, 1.5):
        assert_matches(step(ht.asarray(u), c), u - c / 2 * (u - np.roll(u, 1)))


def test_only_halos_travel_and_lambdas_share_a_plan(line):
    u, sizes = ht.ones((16, 10)), set()
    for k in range(4):
        with ht.profile() as p:
            ht.local_map(lambda b, k=k: b * k, u, halo=[(2, 0), 1], boundary=k + 0.5)
        sizes.add(ht.cache_info().size)
        assert p.bytes_received == 2 * 10 * 8 * (line.rank > 0) + line.size - 1
        assert p.collectives == ({"halo": 1, "status": 1} if line.size > 1 else {})
    assert len(sizes) == 1


def test_results_are_their_own_memory(line):
    u = ht.ones(8)
    scratch = BACKEND.xp.zeros(u.local.shape)
    first = ht.local_map(lambda b: np.add(b, 1, out=scratch), u)
    ht.local_map(lambda b: np.add(b, 5, out=scratch), u)
    ht.local_map(lambda b: b, u)[...] = 9
    assert_matches([first, u], [np.full(8, 2.0), np.ones(8)])


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [
        (lambda b: {}["key"], KeyError, "key"),
        (lambda b: b[1:], ValueError, "returned a block of shape"),
        (lambda b: b > 0, TypeError, "dtype="),
        (lambda b: None, TypeError, "not NoneType"),
        (lambda b: (b, b), ValueError, "returned 2 values"),
        (lambda b: b.fill(0), ValueError, "read-only")
        if DEVICE == "cpu"
        else (lambda b: b.get(), TypeError, "must return CuPy arrays, not numpy.ndarray"),
    ],
)
def test_a_fault_on_one_rank_is_raised_on_all(mesh, fault, error, text):
    last = mesh.size - 1
    with pytest.raises(error, match=text) as caught:
        ht.local_map(fault if mesh.rank == last else np.negative, ht.ones((8, 4)))
    assert f"on rank {last}" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"halo": -1}, ValueError),
        ({"halo": (1, 0)}, ValueError),
        ({"halo": [(1, 2, 3)]}, ValueError),
        ({"halo": 1.5}, TypeError),
        ({"periodic": [0]}, TypeError),
        ({"boundary": "wrap"}, ValueError),
        ({"halo": 1, "boundary": float("nan")}, ValueError),
        ({"dtype": str}, TypeError),
    ],
)
def test_bad_arguments(line, options, error):
    with pytest.raises(error):
        ht.local_map(np.negative, ht.arange(8), **options)


@pytest.mark.mpi(min_size=2)
def test_ranks_outside_the_mesh_do_nothing(line):
    part = ht.ProcessMesh(list(range(1, line.size)))
    result = ht.local_map(laplacian, ht.shard_tensor(FIELD, part), halo=1, boundary="reflect")
    assert_matches(result.reshard(mesh=line), laplacian(np.pad(FIELD, 1, "reflect")))
