"""A rank's memory for assembly and conjugate gradients falls with the number of ranks."""

from tests.support.jobs import run_script, succeeds

JOB = """
    import resource
    from hpctensor.scipy import sparse
    from hpctensor.scipy.sparse import linalg
    from tests.support.poisson import triplets

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    mesh, n, imported = ht.init_mesh(), {n}, peak()
    b = ht.ones(n**3)
    data, *at = map(ht.from_local, triplets(n, np.arange(n**3)[b.local_slices]))
    A = sparse.coo_array((data, at)).tocsr()
    assert linalg.cg(A, b, maxiter=5, M=linalg.jacobi(A))[1] == 5
    ht.print0(max(mesh.comm.allgather(peak() - imported)))
"""


def test_four_ranks_need_less_than_two():
    succeeds(run_script(1, JOB.format(n=4)))  # The product's kernel is then in the cache.
    on_two, on_four = (int(succeeds(run_script(ranks, JOB.format(n=100)))) for ranks in (2, 4))
    print(f"{on_two >> 10} MiB on 2 ranks, and {on_four >> 10} MiB on 4")
    assert on_four <= 0.65 * on_two
