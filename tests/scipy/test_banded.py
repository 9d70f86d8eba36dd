"""Tridiagonal and banded solves: any axis and layout, what they send, and their gradients."""

import numpy as np
import pytest
import scipy.linalg

import hpctensor as ht
from hpctensor.scipy.linalg import solve_banded, solve_tridiagonal, solveh_banded
from tests.support.layouts import place, specs_for
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi


def by_matrices(xp, lower, diagonal, upper, b, axis):
    *bands, b = (
        xp.moveaxis(xp.broadcast_to(x, b.shape), axis, -1) for x in (lower, diagonal, upper, b)
    )
    matrices = sum(x[..., None] * np.eye(b.shape[-1], k=k) for k, x in enumerate(bands, -1))
    return xp.moveaxis(xp.linalg.solve(matrices, b[..., None])[..., 0], -1, axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_lines_are_solved_with_pivoting_in_the_layout_of_b(mesh, axis):
    rng = np.random.default_rng(axis)
    lower, upper, b = rng.uniform(1, 2, (18, 1)), rng.uniform(1, 2, 66), rng.random((18, 66))
    expected = by_matrices(np, lower, 0.0, upper, b, axis)
    for spec in specs_for(mesh, b)[1 :: mesh.ndim]:
        x = solve_tridiagonal(ht.asarray(lower), 0, upper, place(b, spec), axis)
        assert x.spec is spec
        assert_matches(x, expected)


def test_the_entries_outside_the_matrix_are_ignored_or_left_out(line):
    b, off = ht.arange(9, dtype="f4"), np.arange(8, dtype="f4")
    expected = np.linalg.solve(
        np.diag(off, -1) + np.diag(off, 1) + 20 * np.eye(9, dtype="f4"), b.numpy()
    )
    assert_matches(solve_tridiagonal(off, 20, off, b), expected)
    nan = np.float32([np.nan])
    assert_matches(solve_tridiagonal(np.r_[nan, off], 20, np.r_[off, nan], b), expected)
    with pytest.raises(ValueError, match="could not be broadcast"):
        solve_tridiagonal(off[1:], 20, off, b)


def test_one_singular_line_raises_on_every_rank(line):
    diagonal = ht.ones((70, 1))
    diagonal[69] = 0
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        solve_tridiagonal(1, diagonal, 1, ht.ones((70, 3)))


def test_one_long_system_stays_where_it_is(line):
    b = ht.ones(4000)
    with ht.profile() as profile:
        x = solve_tridiagonal(-1, 2, -1, b)
    i = np.arange(1.0, 4001)
    np.testing.assert_allclose(x.numpy(), i * (4001 - i) / 2, rtol=1e-8)
    assert profile.bytes_sent < 200 and set(profile.collectives) <= {"all_gather", "status"}
    assert "solve_banded" in str(ht.explain(lambda b: solve_tridiagonal(-1, 2, -1, b), b))


def test_gradients_are_those_of_dense_solves(line):
    rng = np.random.default_rng(2)
    given = [
        ht.asarray(rng.random(shape) + 1j * rng.random(shape) + shift).requires_grad_()
        for shape, shift in (((9, 1), 0), ((9, 2), 4), ((), 0), ((9, 2), 0))
    ]
    ours, theirs = (
        ht.grad(abs(x).sum(), given)
        for x in (solve_tridiagonal(*given, 0), by_matrices(ht, *given, 0))
    )
    assert_matches(ours, [g.numpy() for g in theirs])


@pytest.mark.parametrize(
    "solve",
    [lambda ab, b: solve_banded((2, 0), ab, b), lambda ab, b: solveh_banded(ab, b, lower=True)],
)
def test_gradients_of_bands_match_differences(line, solve):
    ab, change = np.random.default_rng(3).random((2, 3, 17)) + np.c_[[5, 0, 0]]

    def loss(ab):
        return (solve(ab, ht.arange(17.0)) ** 2).sum()

    slope = (loss(ab + 1e-6 * change) - loss(ab - 1e-6 * change)) / 2e-6
    assert float((ht.grad(loss)(ht.asarray(ab)) * change).sum()) == pytest.approx(float(slope))


def test_growth_in_the_parallel_order_does_not_spoil_the_solution(line):
    # A boundary-value problem for a pair y, with a growing and a decaying mode: y[k + 1] = M @ y[k].
    ab, b = np.zeros((4, 1600)), np.ones(1600)
    ab[0, 2:] = ab[1, 0] = ab[2, -2] = 1
    ab[2, :-2] = -0.99
    ab[1, 1:-2:2] = ab[3, :-2:2] = -0.29
    x = solve_banded((2, 1), ht.asarray(ab), ht.asarray(b))
    assert_matches(x, scipy.linalg.solve_banded((2, 1), ab, b))
