"""Direct solves and preconditioners. ``make test-petsc`` runs these again, with PETSc."""

import importlib.util

import numpy as np
import pytest
import scipy.sparse

import hpctensor as ht
from hpctensor.scipy import sparse
from hpctensor.scipy.sparse import linalg
from hpctensor.sharding import cost
from tests.scipy.matrices import laplacian, scattered, uneven
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi
B = np.random.default_rng(3).normal(size=(9, 2))


@pytest.mark.parametrize("dtype", [float, complex, np.float32])
def test_factors_solve_on_any_rows(mesh, dtype):
    whole = scattered(9, 9, dtype)
    matrix, dense = sparse.csr_array(whole, like=(like := uneven(mesh, 9))), whole.toarray()
    factors, b = linalg.splu(matrix), B.astype(dtype)
    matrix.data[:] = 0  # The factors are those of the matrix as it was.
    for trans, a in ("N", dense), ("T", dense.T), ("H", dense.T.conj()):
        for rhs in b, b[:, 0] * (1 + 2j):
            assert_matches(factors.solve(ht.asarray(rhs), trans), np.linalg.solve(a, rhs))
    assert (factors @ b[:, 0]).spec.splits == like.spec.splits


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_solves_gradient_is_that_of_the_dense_solve(mesh, dtype):
    matrix, b = sparse.csr_array(scattered(9, 9, dtype)), ht.asarray(B).requires_grad_()
    given = [matrix.data.requires_grad_(), b]

    def gradients(x):
        return ht.grad((abs(x + 1j) ** 2 * B[:, 1]).sum(), given)

    expected = [x.numpy() for x in gradients(ht.linalg.solve(matrix.toarray(), b[:, 0]))]
    assert_matches(gradients(linalg.spsolve(matrix, b[:, 0])), expected)
    adjoint = linalg.splu(matrix.T.conj())
    assert_matches(gradients(adjoint.solve(b[:, 0], "H")), expected)
    x, _ = linalg.bicgstab(matrix, b[:, 0], rtol=1e-14, M=linalg.block_ilu(matrix))
    assert_matches(gradients(x), expected)
    with pytest.raises(NotImplementedError, match="block_ilu has no gradient for its matrix"):
        gradients(linalg.block_ilu(matrix) @ b[:, 0])


@pytest.mark.parametrize(
    "dense", [[[1.0, 2, 0], [2, 4, 0], [0, 0, 1]], np.diag([1.0, 1, 0]), np.zeros((3, 3))]
)
def test_a_singular_matrix_says_so_on_every_rank(line, dense):
    with pytest.warns(linalg.MatrixRankWarning):
        assert ht.isnan(linalg.spsolve(sparse.csr_array(dense), ht.ones(3))).all()
    with pytest.raises(RuntimeError, match="singular"):
        linalg.splu(dense)


@pytest.mark.parametrize("name", ["jacobi", "block_ilu", "spilu"])
def test_a_preconditioner_inverts_its_blocks(mesh, name):
    """ILU(0) of a full block is its LU."""
    dense = np.eye(9) * 9 + B @ (B.T + 1j)
    like = uneven(mesh, 9)
    owner = np.repeat(range(mesh.size), like.spec.splits[0].lengths)
    blocks = dense * (np.eye(9) if name == "jacobi" else owner == owner[:, None])
    options = {"drop_tol": 0} if name == "spilu" else {}
    M = getattr(linalg, name)(sparse.csr_array(dense, like=like), **options)
    expected = np.linalg.solve(blocks, B[:, 0]), np.linalg.solve(blocks.T.conj(), B)
    assert_matches((M @ B[:, 0], M.H @ B), expected)


def test_incomplete_factors_speed_up_cg(line):
    matrix, b, counts = sparse.csr_array(laplacian(24)), ht.sin(ht.arange(576.0) ** 2), []
    for M in linalg.jacobi(matrix), linalg.block_ilu(matrix):
        x, info = linalg.cg(matrix, b, rtol=1e-9, M=M, callback=(steps := []).append)
        assert info == 0 and ht.linalg.norm(matrix @ x - b) < 1e-8 * ht.linalg.norm(b)
        counts.append(len(steps))
    assert counts[1] < 0.6 * counts[0]


def test_a_bad_matrix_is_an_error_on_every_rank(line):
    matrix = sparse.diags_array([1.0] * 8 + [0.0])
    with pytest.raises(np.linalg.LinAlgError, match="zero in row 8"):
        linalg.jacobi(matrix)
    with pytest.raises(np.linalg.LinAlgError, match="pivot of row 8"):
        linalg.block_ilu(matrix)
    with pytest.raises(np.linalg.LinAlgError, match="pivot of row 1"):
        linalg.block_ilu(scipy.sparse.block_diag([np.ones((2, 2)), np.eye(7)]))
    with pytest.raises(RuntimeError, match="singular"):
        linalg.spilu(matrix)
    with pytest.raises(TypeError, match="needs the entries"):
        linalg.spsolve(linalg.aslinearoperator(matrix), B)


if importlib.util.find_spec("petsc4py") is None:

    @pytest.mark.mpi(min_size=2)
    def test_without_petsc_a_large_solve_warns_and_multigrid_raises(line, monkeypatch):
        matrix = sparse.csr_array(laplacian(3))
        monkeypatch.setattr(cost, "GATHER_BYTES", 200)
        with pytest.warns(ht.GatherWarning, match="petsc4py is not installed"):
            linalg.spsolve(matrix, B)
        with pytest.raises(ImportError, match="petsc4py is not installed"):
            linalg.multigrid(matrix)
