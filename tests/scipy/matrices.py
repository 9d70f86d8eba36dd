"""SciPy matrices to test with."""

import numpy as np
import scipy.sparse

import hpctensor as ht


def laplacian(n):
    """The five-point stencil on a square."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
    return scipy.sparse.kronsum(line, line, "csr")


def scattered(m, n, dtype=float, seed=0):
    """Random entries. A square one has a diagonal that makes it regular."""
    made = scipy.sparse.random_array((m, n), density=0.3, dtype=dtype, rng=seed)
    return scipy.sparse.csr_array(made + 3 * scipy.sparse.eye_array(m, n, dtype=dtype) * (m == n))


def uneven(mesh, count):
    """Return a vector of which the second rank holds nothing, and the last the most."""
    cuts = [0, *[min(2 + 2 * (rank // 2), count) for rank in range(mesh.size - 1)], count]
    block = mesh.backend.bring(np.zeros(cuts[mesh.rank + 1] - cuts[mesh.rank]))
    return ht.from_local(block, mesh)
