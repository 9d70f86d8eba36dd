"""PETSc's preconditioners and parallel LU, if petsc4py is installed. It must use mpi4py's MPI.

PETSc works in our vectors' own memory. It keeps a copy of the matrix, since its format holds the
entries in a rank's own columns apart from the others.
"""

import importlib.util
import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.job.runtime import mpi
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.scipy.sparse import lists
from hpctensor.scipy.sparse.algebra import Csr
from hpctensor_kernels import Array

_prefixes = (f"hpctensor{number}_" for number in itertools.count())
#: MUMPS's error codes for a singular matrix, and for work arrays that pivoting has outgrown.
_SINGULAR, _OUTGROWN = (-6, -10), (-8, -9, -14, -15, -17, -20)


def load(mesh: ProcessMesh) -> Any:
    """Return the module ``PETSc``, or raise an ImportError on every rank. Collective."""
    with AxisGroup(mesh).agreement():
        if importlib.util.find_spec("petsc4py") is None:
            raise ImportError("petsc4py is not installed: see docs/solvers.md")
        if "petsc4py.PETSc" not in sys.modules and mesh.size < mpi().COMM_WORLD.size:
            raise ImportError(
                "PETSc starts on all ranks of a job together, and this mesh has only some: put "
                "`from petsc4py import PETSc` at the top of the script"
            )
        import petsc4py
    if "petsc4py.PETSc" not in sys.modules:
        # Its handlers would replace those of ht.watch_signals, and the program's own.
        petsc4py.init([sys.argv[0], "-no_signal_handler"])
    from petsc4py import PETSc

    return PETSc


def obstacle(PETSc: Any, a: Csr) -> str:
    """Return why PETSc can't take a matrix, or nothing if it can. Collective."""
    pattern = a.pattern
    if not np.can_cast(a.data.dtype, PETSc.ScalarType):
        return f"this PETSc was built for {np.dtype(PETSc.ScalarType)}, not {a.data.dtype}"
    if max(pattern.shape[0], pattern.entries.longest) > np.iinfo(PETSc.IntType).max:
        return "this PETSc was built with indices that are too short for the matrix"
    if not pattern.shape[0] or not np.isfinite(a.data).all():
        return "the matrix is empty, or holds NaN or infinity"
    return ""


def matrix_of(PETSc: Any, a: Csr) -> Any:
    """Return PETSc's matrix with the same rows on each rank. Collective."""
    block, comm = a.block(), a.pattern.mesh.comm
    # Freeing PETSc's objects is collective, so petsc4py leaves those that Python drops until now.
    PETSc.garbage_cleanup(comm)
    index = (np.asarray(array, PETSc.IntType) for array in (block.indptr, block.indices))
    arrays, size = (*index, np.asarray(block.data, PETSc.ScalarType)), block.shape
    return PETSc.Mat().createAIJ((size, size), csr=arrays, comm=comm)


def _apply(PETSc: Any, function: Any, comm: Any, extent: int, b: Array, x: Array) -> None:
    """Call a function of two of PETSc's vectors, on our memory."""
    vectors = [PETSc.Vec().createWithArray(array, (len(b), extent), comm=comm) for array in (b, x)]
    function(*vectors)
    for vector in vectors:
        vector.destroy()


class Preconditioner:
    """One of PETSc's, chosen by its options. That of the adjoint is set up when it is first used."""

    def __init__(self, PETSc: Any, a: Csr, options: Mapping[str, Any], given: set[str]) -> None:
        """Raise for any of the options in ``given`` that PETSc doesn't know. Collective."""
        self._PETSc, self._options, self._given = PETSc, options, given
        self._mesh, self._matrix = a.pattern.mesh, matrix_of(PETSc, a)
        self._made = {False: self._set_up(self._matrix)}

    def _set_up(self, matrix: Any) -> Any:
        PETSc, prefix = self._PETSc, next(_prefixes)
        database, pc = PETSc.Options(prefix), PETSc.PC().create(matrix.comm)
        try:
            for name, value in self._options.items():
                database[name] = value
            pc.setOptionsPrefix(prefix)
            pc.setOperators(matrix)
            pc.setFromOptions()
            pc.setUp()
            pc.setUpOnBlocks()
            unused = {name for name in self._given if not database.used(prefix + name)}
        finally:
            for name in self._options:
                del database[name]
        if unused := set.intersection(*AxisGroup(self._mesh).share(unused)):
            raise ValueError(f"PETSc has no use for the options {sorted(unused)}")
        if lists.anywhere(self._mesh, pc.getFailedReason()):
            raise np.linalg.LinAlgError("PETSc could not set up the preconditioner for this matrix")
        return pc

    def __call__(self, b: Array, x: Array, adjoint: bool) -> None:
        matrix = self._matrix
        if adjoint not in self._made:
            self._made[True] = self._set_up(matrix.hermitianTranspose(self._PETSc.Mat()))
        _apply(self._PETSc, self._made[adjoint].apply, matrix.comm, matrix.size[0], b, x)


class ParallelLU:
    """The factors that MUMPS computes. Making them is collective, and raises as SuperLU does."""

    def __init__(self, PETSc: Any, a: Csr) -> None:
        self._PETSc, self._matrix = PETSc, matrix_of(PETSc, a)
        for spare in (50, 200, 1000, 5000):  # Percent of its estimate of the work arrays.
            self._pc = pc = PETSc.PC().create(self._matrix.comm)
            pc.setOperators(self._matrix)
            pc.setType("lu")
            pc.setFactorSolverType("mumps")
            pc.setFactorSetUpSolverType()
            pc.getFactorMatrix().setMumpsIcntl(14, spare)
            pc.setUp()
            if (code := pc.getFactorMatrix().getMumpsInfog(1)) not in _OUTGROWN:
                break
            pc.destroy()
        if code in _SINGULAR:
            raise RuntimeError("Factor is exactly singular")
        if code < 0:
            raise MemoryError(f"MUMPS could not factor the matrix: INFOG(1) is {code}")

    def __call__(self, b: Array, x: Array, adjoint: bool) -> None:
        solve, matrix = self._pc.applyTranspose if adjoint else self._pc.apply, self._matrix
        _apply(self._PETSc, solve, matrix.comm, matrix.size[0], b.conj() if adjoint else b, x)
        if adjoint:
            np.conjugate(x, out=x)
