"""Iterative solvers and eigsh on stencils: fields, callbacks, messages, gradients and failures."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import hpctensor as ht
from hpctensor.scipy.sparse import linalg
from hpctensor.scipy.sparse.linalg import LinearOperator
from tests.scipy.matrices import laplacian, uneven

pytestmark = pytest.mark.mpi

SHAPE = 3, 4
RNG = np.random.default_rng(0)
B, WEIGHTS = RNG.uniform(1, 2, (2, *SHAPE))
SOLVERS = ["cg", "minres", "bicgstab", "gmres"]


def stencil(u, k=4 + B, wind=0.0):
    return k * u - (1 + wind) * np.roll(u, 1, 0) - np.roll(u, -1, 0)


def dense(function):
    return np.stack([function(e.reshape(SHAPE)).ravel() for e in np.eye(B.size)], 1)


def exact(function, b=B):
    return np.linalg.solve(dense(function), b.ravel()).reshape(SHAPE)


def on_fields(function, rmatvec=None):
    return LinearOperator((SHAPE, SHAPE), function, rmatvec, dtype=float)


def close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("name", SOLVERS)
def test_fields_are_solved_inside_jit_with_one_reused_buffer(mesh, name):
    buffer, solve, fused = ht.empty(SHAPE), getattr(linalg, name), ht.jit(stencil)

    def product(u):
        assert u.local.shape == buffer.local.shape
        buffer[...] = fused(u)
        return buffer

    def halved(r):
        return np.multiply(r, 0.5, out=buffer)

    @ht.jit
    def step(b):
        return solve(on_fields(product), 2 * b, b, M=on_fields(halved), rtol=1e-10)

    x, info = step(ht.asarray(B))
    assert info == 0
    close(x, 2 * exact(stencil))


@pytest.mark.parametrize("name", SOLVERS)
def test_an_operator_may_return_its_argument(line, name):
    identity = on_fields(lambda u: u)
    close(getattr(linalg, name)(identity, ht.asarray(B), M=identity)[0], B)


@pytest.mark.parametrize(
    "name, options",
    [*((name, {}) for name in SOLVERS[:3]), ("gmres", {"restart": 2, "callback_type": "pr_norm"})],
)
def test_callbacks_are_scipys_for_a_matvec_that_reshapes(line, name, options):
    def history(module, b):
        A = module.LinearOperator((B.size,) * 2, lambda x: stencil(x.reshape(SHAPE)).ravel())
        seen = []
        getattr(module, name)(A, b, callback=lambda x: seen.append(float(np.sum(x))), **options)
        return seen

    ours = history(linalg, ht.asarray(B.ravel()))
    np.testing.assert_allclose(ours, history(scipy.sparse.linalg, B.ravel()), rtol=1e-6)


@pytest.mark.parametrize("name, each", [("cg", 2), ("minres", 3), ("gmres", 2)])
def test_an_iteration_sends_only_its_all_reduces(line, name, each):
    d = uneven(line, 12)
    d[...] = np.arange(1.0, 13)
    A, counts = LinearOperator((12, 12), lambda x: d * x.reshard(d.spec)), []
    for steps in 2, 3:
        options = {"restart": steps, "maxiter": 1} if name == "gmres" else {"maxiter": steps}
        with ht.profile() as profile:
            getattr(linalg, name)(A, ht.ones(12), **options)
        counts.append(profile.collectives)
    assert counts[1] - counts[0] == ({"all_reduce": each} if line.size > 1 else {})


def test_cg_fuses_the_jacobi_preconditioner(line):
    matrix = laplacian(3) + scipy.sparse.diags_array(np.arange(9.0))
    A, b = ht.scipy.sparse.csr_array(matrix), np.ones(9)
    M = linalg.jacobi(A)
    with ht.profile() as profile:
        x, _ = linalg.cg(A, b, M=M, maxiter=3)
    close(x, scipy.sparse.linalg.cg(matrix, b, M=np.diag(1 / matrix.diagonal()), maxiter=3)[0])
    assert profile.operators["multiply"].calls == 1


def test_a_nan_ends_the_iteration_as_a_failure(line):
    calls = []
    A = on_fields(lambda u: calls.append(0) or u * np.nan)
    assert [getattr(linalg, name)(A, ht.asarray(B), maxiter=99)[1] for name in SOLVERS] == [99] * 4
    assert len(calls) < 20


def test_subclasses_combine_with_matrices_and_get_an_adjoint_from_autograd(line):
    class Wind(LinearOperator):
        def __init__(self):
            super().__init__(float, (SHAPE, SHAPE))

        def _matvec(self, u):
            return stencil(u, wind=1.0)

    matrix, b = dense(lambda u: stencil(u, wind=1.0)), ht.asarray(B)
    A = Wind().H @ linalg.aslinearoperator(matrix) + Wind()
    close(A @ b, ((matrix.T @ matrix + matrix) @ B.ravel()).reshape(SHAPE))
    close(Wind() @ b.reshape(-1, 1), matrix @ B.reshape(-1, 1))
    with pytest.raises(ValueError, match=r"give LinearOperator the shape \(b.shape, b.shape\)"):
        linalg.cg(matrix, b)


def hidden(u):
    """Add a term that autograd can't see."""
    return stencil(u) + ht.from_local(u.local.copy(), spec=u.spec)


def test_an_adjoint_that_autograd_sees_only_in_part_is_refused(line):
    with pytest.raises(NotImplementedError, match="rmatvec is not defined"):
        on_fields(hidden).rmatvec(ht.asarray(B))


@pytest.mark.parametrize(
    "name, wind", [("cg", 0.0), ("minres", 0.0), ("bicgstab", 0.5), ("gmres", 0.5)]
)
def test_gradients_use_each_operator_as_it_was(line, name, wind):
    k, b = ht.asarray(4 + B).requires_grad_(), ht.asarray(B).requires_grad_()
    x = b
    for scale in 1.0, 2.0:  # By backward, both operators see the last scale.
        A = on_fields(lambda u: stencil(u, scale * k, wind))  # noqa: B023
        x, _ = getattr(linalg, name)(A, x, rtol=1e-11)
    (x * WEIGHTS).sum().backward()
    first, second = (dense(lambda u, s=s: stencil(u, s * (4 + B), wind)) for s in (1, 2))
    x1 = np.linalg.solve(first, B.ravel())
    y2 = np.linalg.solve(second.T, WEIGHTS.ravel())
    y1 = np.linalg.solve(first.T, y2)
    close(b.grad, y1.reshape(SHAPE))
    close(k.grad, (-y1 * x1 - 2 * y2 * np.linalg.solve(second, x1)).reshape(SHAPE))


def test_boundary_values_without_equations_get_their_gradient_through_x0(line):
    def interior(u):
        result = ht.zeros_like(u)
        result[1:-1] = 2 * u[1:-1] - u[2:] - u[:-2]
        return result

    x0 = ht.zeros(5).requires_grad_()
    b = ht.asarray([0.0, 1, 1, 1, 0]).requires_grad_()
    linalg.cg(LinearOperator((5, 5), interior), b, x0, rtol=1e-10)[0].sum().backward()
    close(b.grad, [0, 1.5, 2, 1.5, 0])
    close(x0.grad, [2.5, 0, 0, 0, 2.5])


def test_a_gradient_that_cannot_be_found_raises(line):
    b = ht.asarray(B - B.mean(0)).requires_grad_()
    with pytest.raises(np.linalg.LinAlgError, match="did not converge to a solution"):
        linalg.cg(on_fields(lambda u: B * u), b, maxiter=1)[0].sum().backward()
    singular = on_fields(lambda u: stencil(u, 2.0))
    with pytest.raises(np.linalg.LinAlgError, match="the adjoint system"):
        linalg.minres(singular, b)[0].sum().backward()
    with pytest.raises(NotImplementedError, match="Define a correct rmatvec"):
        linalg.gmres(on_fields(lambda u: hidden(u) + np.roll(u, 1, 1)), b)[0].sum().backward()


def test_eigsh_finds_every_copy_of_an_eigenvalue_on_any_number_of_ranks(line):
    def found(mesh):
        d = ht.asarray(np.array([9.0, 9, 9, 8, *np.linspace(0, 1, 20)]).reshape(6, 4), mesh=mesh)
        return linalg.eigsh(LinearOperator((d.shape, d.shape), d.__mul__, mesh=mesh), 4, ncv=8)

    w, v = found(line)
    close(w, [8, 9, 9, 9])
    assert v.shape == (6, 4, 4)
    close(v, found(line.alone())[1].numpy())


@pytest.mark.parametrize("form", ["sparse", "operator"])
def test_eigsh_inverts_by_itself(line, form):
    A = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(5, 5))
    w, _ = linalg.eigsh(A if form == "sparse" else linalg.aslinearoperator(A), 2, sigma=1.9)
    close(w, [1, 2])


def test_eigsh_gives_what_converged_when_it_fails(line):
    d = ht.asarray([1e9, *np.linspace(0, 1, 20)])
    with pytest.raises(linalg.ArpackNoConvergence, match="1/2 eigenvectors") as caught:
        linalg.eigsh(LinearOperator((21, 21), d.__mul__), 2, ncv=5, maxiter=1)
    close(caught.value.eigenvalues, [1e9])
    assert caught.value.eigenvectors.shape == (21, 1)


def test_eigenvalues_have_a_gradient_and_eigenvectors_refuse(line):
    d, m = (ht.asarray(x).requires_grad_() for x in ([1.0, 6, 3], [1.0, 2, 2]))
    w, v = linalg.eigsh(ht.diag(d), 1, ht.diag(m))
    gradients = ht.grad(w.sum(), [d, m], retain_graph=True)
    close(ht.stack(gradients), [[0, 0.5, 0], [0, -1.5, 0]])
    with pytest.raises(NotImplementedError, match="eigenvectors have no gradient"):
        v.sum().backward()
