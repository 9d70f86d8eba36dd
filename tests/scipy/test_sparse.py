"""What SciPy can't check of sparse matrices: their messages, memory, gradients and checkpoints."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse

import hpctensor as ht
from hpctensor.comm.transfer import Transfer
from hpctensor.scipy import sparse
from hpctensor.scipy.sparse import lists
from hpctensor_kernels.cpu import sparse as kernels
from hpctensor_kernels.cpu import threads
from tests.scipy.matrices import laplacian, scattered, uneven
from tests.support.device import DEVICE, on_device
from tests.support.files import shared_folder
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi
RNG = np.random.default_rng(5)
X, VALUES = RNG.normal(size=(9, 2)), RNG.normal(size=14) + 1j * RNG.normal(size=14)
ROW, COL = RNG.integers(0, 9, (2, 14))


def test_a_product_has_scipys_bits_on_any_rows(mesh):
    whole = scattered(9, 9)
    matrix = sparse.csr_array(whole, like=(like := uneven(mesh, 9)))
    x = ht.asarray(X[:, 0]).reshard(like.spec)
    assert (matrix @ x).spec is like.spec is (matrix.T @ x).spec is matrix.diagonal().spec
    assert_matches([matrix @ x, matrix @ ht.asarray(X)], [whole @ X[:, 0], whole @ X], exact=True)
    assert_matches(matrix.T @ x, whole.T @ X[:, 0])
    assert_matches((matrix @ matrix.T + matrix).toarray(), (whole @ whole.T + whole).toarray())


def test_a_product_sends_only_the_entries_that_it_needs(line):
    matrix, x = sparse.csr_array(laplacian(12)), ht.ones(144)
    neighbours = (line.rank > 0) + (line.rank < line.size - 1)
    for operator in (matrix, matrix.T):
        operator @ x
        with ht.profile() as p:
            operator @ x
        assert (p.messages, p.bytes_sent) == (neighbours, neighbours * 12 * 8)


@pytest.mark.skipif(DEVICE != "cpu", reason="watches the CPU's kernel")
def test_rows_that_need_nothing_run_while_the_messages_travel(line, monkeypatch):
    matrix, x, calls = sparse.csr_array(laplacian(12)), ht.ones(144), []
    matrix @ x

    def watch(kind, name):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: (calls.append(name), real(*args))[1])

    for kind, name in (Transfer, "start"), (Transfer, "wait"), (kernels.Product, "__call__"):
        watch(kind, name)
    matrix @ x
    assert calls == ["start", "__call__", "wait", "__call__"]


@pytest.mark.one_rank
def test_threads_share_the_rows(line, monkeypatch):
    monkeypatch.setattr(threads, "count", 3)
    whole, x = laplacian(200), np.sin(np.arange(40000))
    assert_matches(sparse.csr_array(whole) @ x, whole @ x, exact=True)


def test_each_rank_gives_its_own_triplets(mesh):
    mine = slice(0) if mesh.rank == 1 else slice(mesh.rank, None)
    parts = [slice(rank, None) for rank in range(mesh.size) if rank != 1]
    data, *at = (ht.from_local(on_device(x[mine])) for x in (VALUES, ROW, COL))
    expected = sum(scipy.sparse.coo_array((VALUES[s], (ROW[s], COL[s])), (9, 9)) for s in parts)
    assert_matches(sparse.coo_array((data, at), (9, 9)).tocsr().toarray(), expected.toarray())


@pytest.mark.mpi(min_size=2)
def test_triplets_that_differ_between_ranks_are_no_global_arrays(line):
    with pytest.raises(ValueError, match=r"same on every rank.*ht\.from_local"):
        sparse.coo_array(([1.0], ([line.rank], [0])), (9, 9))
    with pytest.raises(ValueError, match=r"same on every rank.*sparse\.from_local"):
        sparse.csr_array(scattered(9, 9, seed=line.rank))


def test_new_values_keep_the_pattern_and_its_plans(line):
    triplets, x = sparse.coo_array((VALUES, (ROW, COL)), (9, 9)), ht.asarray(X)
    first = triplets.tocsr()
    first @ x
    triplets.data = VALUES[::-1]
    second = triplets.tocsr() * 2
    with ht.profile() as p:
        product = second @ x
    assert "metadata" not in str(p) and second._stored.structure is first._stored.structure
    assert_matches(product, 2 * scipy.sparse.coo_array((VALUES[::-1], (ROW, COL)), (9, 9)) @ X)


def test_a_loop_leaves_no_chain_of_patterns(line):
    first, one = sparse.csr_array(laplacian(3)), sparse.eye_array(9)
    for total in first + one, one + first:
        assert total._stored.structure is first._stored.structure
        assert_matches(total.toarray(), laplacian(3).toarray() + np.eye(9))
    later = first
    for _ in range(3):
        later = later.tocsc().tocsr()
    pattern = weakref.ref(later._stored.structure)
    del later
    gc.collect()
    assert pattern() is None


def test_index_arrays_are_made_once_for_each_pattern(line, monkeypatch):
    matrix = sparse.eye_array(5, format="csr")
    assert_matches([matrix.indptr, matrix.indices], [np.arange(6), np.arange(5)])
    with monkeypatch.context() as patch:
        patch.delattr(lists, "listed")
        assert matrix.indices[matrix.indptr[3]] == 3
    matrix[0, 4] = 1
    assert matrix.indices[matrix.indptr[3]] == 3 and matrix.indptr[3] == 4


@pytest.mark.skipif(DEVICE != "cpu", reason="SciPy's rows are on the host")
def test_each_ranks_rows_are_wrapped_without_a_copy(mesh):
    whole = scattered(9, 7) @ scattered(7, 7)  # Its indices are not sorted.
    rows = uneven(mesh, 9).local_slices[0]
    block = whole[rows]
    matrix = sparse.from_local(block)
    block.data *= 2
    assert_matches(
        [matrix @ X[:7], abs(matrix).toarray()], [2 * whole @ X[:7], 2 * whole.toarray()]
    )
    assert matrix.local_slices[0] == rows and matrix.local.shape == block.shape
    assert not block.nnz or np.shares_memory(matrix.local.indices, block.indices)
    assert not block.indices.flags.writeable
    last = mesh.rank == mesh.size - 1
    with pytest.raises(TypeError, match="wraps SciPy's csr_array, not a coo_array"):
        sparse.from_local(block.tocoo() if last else block)
    block = scipy.sparse.csr_array(([1.0], [7 * last], [0, 1]), (1, 7))
    with pytest.raises(ValueError, match="indices must be < 7"):
        sparse.from_local(block)


def test_gradients_are_those_of_the_dense_matrix(mesh):
    def loss(values, x, dense):
        a = sparse.coo_array((values, (ROW, COL)), (9, 9))
        a, kron = (a.toarray(), ht.kron) if dense else (a.tocsr(), sparse.kron)
        diagonal = ht.diag(x[:, 0]) if dense else sparse.diags_array(x[:, 0])
        b = (a @ a.T + diagonal * a - a)[[5, 1, 1, 8]][:, 2:]
        terms = a @ x, a.T @ x[:, 1], b @ x[2:], a.diagonal(1), kron(b, a).sum(0), a[ROW, COL]
        return sum((abs(term) ** 2).sum() for term in terms)

    given = [ht.asarray(x).requires_grad_() for x in (VALUES, X)]
    found, expected = (ht.grad(loss(*given, dense), given) for dense in (False, True))
    assert_matches(found, [x.numpy() for x in expected])


def test_a_jitted_step_sees_new_values(mesh):
    whole, u = laplacian(3), ht.asarray(X[:, 0])
    matrix, expected = sparse.csr_array(whole), X[:, 0].copy()

    @ht.jit
    def step(u):
        matrix.data *= 0.5
        u -= matrix @ (u * u) + 1

    for _ in range(3):
        step(u)
        whole.data *= 0.5
        expected -= whole @ (expected * expected) + 1
    assert_matches(u, expected)
    assert "sparse product" in str(ht.explain(lambda u: matrix @ u, u))


def test_a_checkpoint_holds_sparse_matrices(line, tmp_path):
    folder = shared_folder(tmp_path)
    triplets = sparse.coo_matrix((VALUES, (ROW, COL)), (9, 10))
    state = {"a": [triplets, triplets.tocsc()], "b": sparse.csr_array(scattered(9, 9)), "c": 1}
    ht.checkpoint.save(folder, state)
    assert ht.checkpoint.describe(folder)["version"] == 2
    alone = ht.checkpoint.load(folder, ht.ProcessMesh([0], comm=line.comm.Split(line.rank)))
    for old, new in zip([*state["a"], state["b"]], [*alone["a"], alone["b"]], strict=True):
        assert (type(new), new.nnz, new.mesh.size) == (type(old), old.nnz, 1)
        assert_matches([new.data, new.toarray()], [old.data.numpy(), old.toarray().numpy()])

    like = uneven(line, 9)
    for target in (
        sparse.csr_array(laplacian(3), like=like),
        sparse.csr_array(state["b"], like=like) * 2,
    ):
        values, same = target.data, target.nnz == state["b"].nnz
        assert ht.checkpoint.load(folder, into={"b": target})["b"] is target
        assert (target @ like).spec is like.spec and (target.data is values) == same
        assert_matches(target.toarray(), scattered(9, 9).toarray())
    with pytest.raises(ValueError, match=r"shape \(9, 9\) was saved"):
        ht.checkpoint.load(folder, into={"b": sparse.eye(3)})
    with pytest.raises(TypeError, match="tocsr"):
        ht.checkpoint.save(folder, [sparse.lil_array((2, 2))])


@pytest.mark.few_ranks
@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: a[0], NotImplementedError, r"as A\[\[i\], :\]"),
        (lambda a: (2 * sparse.eye(3)).data[0], NotImplementedError, "setdiag"),
        (lambda a: sparse.eye(3).data.__setitem__((0, 1), 2), NotImplementedError, "setdiag"),
        (lambda a: a == a, NotImplementedError, "fill every entry"),
        (lambda a: a.reshape(1, 81), AttributeError, "not supported"),
        (lambda a: a.astype("f2"), ValueError, "float16"),
        (lambda a: a @ ht.ones((9, 1, 1)), ValueError, "a vector or a matrix"),
        (lambda a: a.indices.fill(0), ValueError, "read-only"),
        (lambda a: setattr(a, "data", [1.0]), ValueError, "entries"),
        (lambda a: sparse.csr_array(a, like=ht.ones(8)), ValueError, "8 rows"),
        (lambda a: sparse.coo_array(([1], ([0.5], [0])), (2, 2)), ValueError, "whole number"),
        (lambda a: sparse.csr_array(([1], [0], [0, 1, 0, 1])), ValueError, "never fall"),
        (lambda a: ht.sum(a), TypeError, r"is sparse.*A\.sum\(\)"),
        (lambda a: ht.abs(a), TypeError, "is sparse"),
        (lambda a: sparse.csr_matrix(a).todense() * a.toarray(), TypeError, "write @"),
        (lambda a: a.toarray() * sparse.csr_matrix(a).todense(), TypeError, "write @"),
        (lambda a: sparse.csgraph, AttributeError, "not supported"),
    ],
)
def test_what_is_refused_says_why(line, call, error, text):
    with pytest.raises(error, match=text):
        call(sparse.csr_array(laplacian(3)))
