"""Windows hold a halo, follow their base, and have gradients. The operator table has their values."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.lib.stride_tricks import as_strided, sliding_window_view
from tests.support.layouts import place, specs_for
from tests.support.memory import usage
from tests.support.oracle import assert_matches

A = np.random.default_rng(0).normal(size=(7, 4))
pytestmark = pytest.mark.mpi


def test_memory_and_traffic_are_those_of_a_halo(line):
    n, width = 120_000, 200
    peak, received = usage(
        line.comm, lambda: [ht.ones(n)], lambda x: sliding_window_view(x, width).sum(-1)
    )
    assert peak < 3 * 8 * n / line.size
    assert received == 8 * (width - 1) * (line.size > 1)


@pytest.mark.mpi(min_size=2)
def test_a_stale_block_is_refused_and_one_exchange_renews_it(line):
    x = ht.arange(12.0)
    windows = sliding_window_view(x, 3)
    x += 1
    with pytest.raises(RuntimeError, match="tied"):
        _ = windows.local
    with ht.profile() as p:
        windows.sum(-1), windows.max(-1)
    assert p.bytes_received <= 16
    assert_matches(windows, np.lib.stride_tricks.sliding_window_view(np.arange(1.0, 13), 3))


@pytest.mark.parametrize(
    "view",
    [
        lambda x, tricks: tricks.sliding_window_view(x, (3, 2)),
        lambda x, tricks: tricks.sliding_window_view(x[::-1], (5, 2), (0, 0))[:, 1:],
        lambda x, tricks: tricks.as_strided(x, (3, 5, 2), (24, 16, 0)),
    ],
)
def test_gradients_add_up_where_windows_overlap(mesh, view):
    places = view(np.arange(A.size).reshape(A.shape), np.lib.stride_tricks)
    weights = np.random.default_rng(1).normal(size=places.shape)
    expected = np.bincount(places.ravel(), weights.ravel(), A.size).reshape(A.shape)
    for spec in specs_for(mesh, A)[:: mesh.ndim]:
        x = place(A, spec).requires_grad_()
        y = x * 1
        windows = view(y, ht.lib.stride_tricks)
        y *= 3  # The windows see this write, and so must their gradient.
        (windows * weights).sum().backward()
        assert_matches(x.grad, 3 * expected)


def test_windows_follow_writes_under_jit(mesh):
    def smooth(u):
        windows = np.lib.stride_tricks.sliding_window_view(u, 3, 0)
        for _ in range(2):
            u[1:-1] = windows[..., 0] + windows.sum(-1)
        return np.lib.stride_tricks.sliding_window_view(u * 2, 2, 1) + 1

    u, expected, jitted = ht.asarray(A), A.copy(), ht.jit(smooth)
    assert ht.explain(smooth, u).stages
    for _ in range(3):
        assert_matches((jitted(u), u), (smooth(expected), expected))


def test_ranks_outside_the_mesh_and_what_is_refused(line):
    x = ht.arange(9, mesh=ht.ProcessMesh(range(max(line.size - 1, 1))))
    windows = sliding_window_view(x, 3)
    x[4] = 0
    totals = windows.sum(-1).reshard([ht.Shard(0)], line)
    assert totals.tolist() == [3, 6, 5, 8, 11, 18, 21]
    with pytest.raises(ValueError, match="can't be writeable"):
        sliding_window_view(x, 2, writeable=True)
    with pytest.raises(ValueError, match="read-only view"):
        windows.detach().setflags(write=True)
    for shape, strides in ((10,), (8,)), ((2,), (4,)), ((2,), (-8,)):
        with pytest.raises(ValueError, match="don't walk forwards"):
            as_strided(x, shape, strides)
