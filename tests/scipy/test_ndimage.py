"""What the table can't show of filters and interpolation: messages, gradients, jit, and SciPy's slips."""

import numpy as np
import pytest
import scipy

import hpctensor as ht
from hpctensor.scipy import interpolate, ndimage, sampling
from tests.support.memory import assert_scales
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

RNG = np.random.default_rng(3)
FIELD, TAPS, POINTS = RNG.random((5, 4)), RNG.random((4, 2)), RNG.uniform(-2, 6, (2, 9))
GRID = [0, 1, 2.5, 3, 5], [4, 2, 1, 0]

DIFFERENTIABLE = [
    (lambda sp, a, w: sp.ndimage.convolve(a, w, mode="mirror", origin=(1, 0)), FIELD, TAPS * 1j),
    (lambda sp, a, w: sp.ndimage.correlate1d(a, w, 0, None, "constant", 2), FIELD, TAPS[:, 0]),
    (lambda sp, a: sp.ndimage.gaussian_filter(a, 2, 1, mode=["reflect", "wrap"]), FIELD),
    (lambda sp, a: sp.ndimage.uniform_filter1d(a, 4, 0, mode="nearest"), FIELD),
    (lambda sp, a, p: sp.ndimage.map_coordinates(a, p, None, 1, "reflect"), FIELD, POINTS),
    (lambda sp, a, p: sp.ndimage.map_coordinates(a, p, None, 1, "grid-constant", 2), FIELD, POINTS),
    (lambda sp, a, p: sp.interpolate.interpn(GRID, a, p.T, "linear", False, 0), FIELD, POINTS),
]


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=range(len(DIFFERENTIABLE)))
def test_gradients_match_differences_of_scipy(line, row):
    function, *arrays = row
    tensors = [ht.shard_tensor(x, placements=[ht.Shard(0)], requires_grad=True) for x in arrays]
    (abs(function(ht.scipy, *tensors) + 1) ** 2).sum().backward()
    for place, (array, tensor) in enumerate(zip(arrays, tensors, strict=True)):
        step = 1e-7 * array * np.random.default_rng(place).normal(size=array.shape)
        moved = ([*arrays[:place], array + by, *arrays[place + 1 :]] for by in (step, -step))
        above, below = ((abs(function(scipy, *given) + 1) ** 2).sum() for given in moved)
        slope = np.vdot(tensor.grad.numpy(), step).real
        assert slope == pytest.approx((above - below) / 2, rel=1e-5)


def test_a_gradient_that_is_missing_raises(line):
    x = ht.shard_tensor(FIELD, requires_grad=True)
    for function in (
        lambda: ndimage.median_filter(x, 3),
        lambda: ndimage.map_coordinates(x, POINTS),
        lambda: ndimage.gaussian_filter(FIELD, x[0, 0]),
        lambda: interpolate.CubicSpline(GRID[0], x)(x.detach()),
        lambda: interpolate.CubicSpline(GRID[0], FIELD)(x),
    ):
        with pytest.raises(NotImplementedError, match="gradient"):
            function().sum().backward()


def test_a_filter_receives_only_its_halo(line):
    x = ht.ones((8 * line.size, 10))
    with ht.profile() as p:
        assert ndimage.gaussian_filter(x, 1, radius=3).spec is x.spec
    assert p.collectives == ({"halo": 1} if line.size > 1 else {})
    assert p.bytes_received == 3 * 10 * 8 * ((line.rank > 0) + (line.rank < line.size - 1))


def test_points_near_their_own_nodes_send_only_edges(line):
    x = ht.ones((64 * line.size, 80))
    with ht.profile() as p:  # Many replicated points are shared out as the field is.
        made = ndimage.map_coordinates(x, np.indices(x.shape) - 0.5, order=1, mode="grid-wrap")
    assert made.spec is x.spec
    # Two rows of halo, a row of points and one of values, and the counts.
    assert p.bytes_received <= 5 * 80 * 8 + 8 * line.size
    assert_matches(made, np.ones(x.shape))


@pytest.mark.mpi(min_size=4)
def test_a_rank_makes_only_its_own_points_for_a_zoom():
    assert_scales(lambda: [ht.ones(100_000)], lambda x: ndimage.zoom(x, 2, order=1))


def test_a_replicated_field_sends_nothing(line):
    points = ht.shard_tensor(POINTS, placements=[ht.Shard(1)])
    with ht.profile() as p:
        ndimage.map_coordinates(FIELD, points)
        interpolate.interpn(GRID, FIELD, points.T, bounds_error=False)
        interpolate.CubicSpline(GRID[0], FIELD)(points)
    assert not p.collectives


def test_points_travel_in_rounds(mesh, monkeypatch):
    monkeypatch.setattr(sampling, "ROUND_POINTS", 2)
    made = ndimage.map_coordinates(ht.asarray(FIELD), ht.asarray(POINTS), mode="mirror")
    assert_matches(made, scipy.ndimage.map_coordinates(FIELD, POINTS, mode="mirror"))


def test_jit_and_explain(line):
    def step(sp, u, points):
        smooth = sp.ndimage.maximum_filter(sp.ndimage.laplace(u * 2), 2) + u
        moved = sp.ndimage.map_coordinates(smooth, points - 0.5, mode="nearest")
        return moved + sp.interpolate.interpn(
            GRID, u, points.T, bounds_error=False, fill_value=None
        )

    jitted = ht.jit(lambda u, points: step(ht.scipy, u, points))
    for k in range(3):
        tensors = ht.asarray(FIELD + k), ht.asarray(POINTS * k)
        assert_matches(jitted(*tensors), step(scipy, FIELD + k, POINTS * k))
    with ht.profile() as p:
        assert "correlate" in str(ht.explain(jitted, *tensors))
    assert not p.messages


def test_the_answer_is_right_where_scipy_slips(line):
    """Each expected value is SciPy's by another road."""
    row, holes = np.array([5, 1, 9, 3, 7, 2, 8.0]), [1, 0, 0, 1, 1]
    expected = scipy.ndimage.median_filter(row[None], footprint=[holes])[0]
    assert_matches(ndimage.median_filter(ht.asarray(row), footprint=holes), expected)
    expected = scipy.ndimage.median_filter(row, 3).astype("f4")
    assert_matches(ndimage.median_filter(ht.asarray(row), 3, output="f4"), expected)
    x = ht.asarray(FIELD)
    assert_matches(ndimage.laplace(x, output=x), scipy.ndimage.laplace(FIELD))
    row[1] = np.nan
    expected = scipy.ndimage.correlate1d(row, np.ones(3) / 3)
    assert_matches(ndimage.uniform_filter(ht.asarray(row)), expected)
