"""What needs petsc4py. ``make test-petsc`` runs it."""

import signal
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.linalg

import hpctensor as ht
from hpctensor.scipy import sparse
from hpctensor.scipy.sparse import linalg
from hpctensor.scipy.sparse.linalg import petsc
from hpctensor.sharding import cost
from tests.scipy.matrices import laplacian, uneven
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi
WHOLE, B = laplacian(40), np.sin(np.arange(1600.0) ** 2)


def test_spsolve_gathers_nothing(mesh, monkeypatch):
    matrix, b = sparse.csr_array(WHOLE), ht.asarray(B)
    monkeypatch.setattr(cost, "GATHER_BYTES", 1000)  # A GatherWarning is an error here.
    with ht.profile() as p:
        x = linalg.spsolve(matrix, b)
    assert p.bytes_received < 1000
    assert_matches(x, scipy.sparse.linalg.spsolve(WHOLE, B))


@pytest.mark.parametrize("options", [None, {"-pc_type": "gamg", "pc_gamg_threshold": 0.01}])
def test_multigrid_takes_few_iterations(mesh, options):
    for like in None, uneven(mesh, 1600):
        matrix = sparse.csr_array(WHOLE, like=like)
        M = linalg.multigrid(matrix, options)
        x, info = linalg.cg(matrix, B, rtol=1e-13, M=M, callback=(steps := []).append)
        assert info == 0 and len(steps) < 30
        assert_matches(x, scipy.sparse.linalg.spsolve(WHOLE, B))


def test_the_adjoint_system_has_a_cycle_of_its_own(line):
    whole = WHOLE + scipy.sparse.diags_array([-3.0, 3.0], offsets=[-1, 0], shape=WHOLE.shape)
    matrix, b = sparse.csr_array(whole), ht.asarray(B).requires_grad_()
    x, info = linalg.bicgstab(matrix, b, rtol=1e-13, maxiter=30, M=linalg.multigrid(matrix))
    assert info == 0
    assert_matches(ht.grad(x @ B, [b])[0], scipy.sparse.linalg.spsolve(whole.T.tocsr(), B))


def test_petsc_works_in_our_memory(line, monkeypatch):
    M, b, seen, real = linalg.multigrid(sparse.csr_array(WHOLE)), ht.asarray(B), [], petsc._apply

    def watched(PETSc, function, *rest):
        def note(*vectors):
            seen.extend(vector.array.ctypes.data for vector in vectors)
            function(*vectors)

        real(PETSc, note, *rest)

    monkeypatch.setattr(petsc, "_apply", watched)
    x = M @ b
    assert seen == [b.local.ctypes.data, x.local.ctypes.data]


def test_each_row_of_a_mesh_solves_its_own_system(mesh):
    petsc.load(mesh)
    scale = 1 + mesh.coordinate[0] * (mesh.ndim - 1)
    matrix = sparse.csr_array(WHOLE * scale, mesh=mesh[mesh.ndim - 1])
    assert_matches(linalg.spsolve(matrix, B), scipy.sparse.linalg.spsolve(WHOLE, B) / scale)


def test_petsc_leaves_signals_alone(line):
    petsc.load(line)
    status = dict(
        entry.split(":\t") for entry in Path("/proc/self/status").read_text().splitlines()
    )
    assert not int(status["SigCgt"], 16) >> (signal.SIGTERM - 1) & 1


def test_bad_input_is_an_error_on_every_rank(line):
    matrix = sparse.csr_array(WHOLE)
    with pytest.raises(ValueError, match=r"no use for the options \['pc_gamg_treshold'\]"):
        linalg.multigrid(matrix, {"pc_gamg_treshold": 0.1})
    with pytest.raises(RuntimeError, match="multigird"):
        linalg.multigrid(matrix, {"pc_type": "multigird"})
    with pytest.raises(ValueError, match="built for float64, not complex128"):
        linalg.multigrid(matrix * 1j)
    matrix[1599, 1598] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        linalg.multigrid(matrix)
