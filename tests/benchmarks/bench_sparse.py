"""Seven-point Poisson on a cube, from triplets, against PETSc. Both sides run in PETSc's environment."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, close, ours, peer, row
from tests.support.poisson import triplets

N, ITERATIONS, TOLERANCE = 100, 50, 1e-8
SIZE = N**3
MULTIGRID = {
    "pc_type": "hypre",
    "pc_hypre_boomeramg_coarsen_type": "HMIS",
    "pc_hypre_boomeramg_interp_type": "ext+i",
    "pc_hypre_boomeramg_agg_nl": 1,
}


def my_rows():
    return np.arange(SIZE * COMM.rank // 2, SIZE * (COMM.rank + 1) // 2)


def given(anywhere):
    """This rank's triplets: those of its own rows, or of every other row."""
    rows = np.arange(COMM.rank, SIZE, 2) if anywhere else my_rows()
    return triplets(N, rows.astype(np.int32))  # PETSc's type of index.


def vector():
    return 1 + np.sin(my_rows())


def our_matrix(values, rows, columns):
    data, *at = map(ht.from_local, (values, rows, columns))
    return ht.scipy.sparse.coo_array((data, at), shape=(SIZE, SIZE)).tocsr()


def their_matrix(values, rows, columns):
    from petsc4py import PETSc

    matrix = PETSc.Mat().create(COMM)
    matrix.setSizes(SIZE)
    matrix.setType("aij")
    matrix.setPreallocationCOO(rows.copy(), columns.copy())  # It may overwrite these.
    matrix.setValuesCOO(values)
    return matrix


def their_vectors(matrix):
    x, y = matrix.createVecs()
    x.array[:] = vector()
    return x, y


# Assembly ends with a product, since that is when we plan its messages.
def our_assembly(anywhere):
    arrays, x = given(anywhere), ht.from_local(vector())

    def step():
        return our_matrix(*arrays) @ x

    return step, step().local


def their_assembly(anywhere):
    arrays = given(anywhere)
    x, y = their_vectors(their_matrix(*arrays))

    def step():
        matrix = their_matrix(*arrays)
        matrix.mult(x, y)
        matrix.destroy()

    step()
    return step, y.array


def our_product():
    matrix, x = our_matrix(*given(False)), ht.from_local(vector())
    return lambda: matrix @ x, (matrix @ x).local


def their_product():
    matrix = their_matrix(*given(False))
    x, y = their_vectors(matrix)
    matrix.mult(x, y)
    return lambda: matrix.mult(x, y), y.array


def our_solve(multigrid):
    matrix, b, linalg = our_matrix(*given(False)), ht.from_local(vector()), ht.scipy.sparse.linalg
    jacobi = linalg.jacobi(matrix)

    def step():
        if multigrid:
            return linalg.cg(matrix, b, rtol=TOLERANCE, M=linalg.multigrid(matrix, MULTIGRID))[0]
        return linalg.cg(matrix, b, rtol=0, maxiter=ITERATIONS, M=jacobi)[0]

    return step, step().local


def their_solve(multigrid):
    from petsc4py import PETSc

    matrix = their_matrix(*given(False))
    b, x = their_vectors(matrix)
    for name, value in (MULTIGRID if multigrid else {"pc_type": "jacobi"}).items():
        PETSc.Options()[name] = value

    def solver():
        ksp = PETSc.KSP().create(COMM)
        ksp.setOperators(matrix)
        ksp.setType("cg")
        ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)  # SciPy's rule for stopping.
        ksp.setTolerances(rtol=TOLERANCE * multigrid, max_it=1000 if multigrid else ITERATIONS)
        ksp.setFromOptions()
        return ksp

    kept = solver()

    def step():
        ksp = solver() if multigrid else kept
        ksp.solve(b, x)
        if multigrid:
            ksp.destroy()

    step()
    return step, x.array


for work, our_side, their_side, arguments, target in [
    ("sparse product", our_product, their_product, (), 1.1),
    ("sparse assembly from each rank's own triplets", our_assembly, their_assembly, [False], 1.0),
    ("sparse assembly from triplets on any rank", our_assembly, their_assembly, [True], 1.0),
    (f"sparse CG with Jacobi, {ITERATIONS} iterations", our_solve, their_solve, [False], 1.0),
    ("sparse CG with multigrid, set-up and solve", our_solve, their_solve, [True], 1.1),
]:
    row(
        f"{work}, Poisson on {N}³",
        ours(our_side, *arguments, petsc=True),
        peer("PETSc", their_side, *arguments, target=target, petsc=True),
        check=close(1e-6, 1e-9),
    )
