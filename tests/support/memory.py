"""Checking that an algorithm is really distributed: a rank needs less memory among more ranks."""

import gc
import tracemalloc

import hpctensor as ht
from hpctensor_kernels.cpu.pool import POOL
from tests.support.device import BACKEND, DEVICE


def usage(comm, make, work):
    """Return the busiest rank's peak memory above its start, and the bytes that it received."""
    with ht.ProcessMesh(range(comm.size), comm=comm):
        operands = make()
        work(*operands)  # Plans, compiles and imports.
        gc.collect()
        POOL.clear()
        if DEVICE == "cuda":  # The pool's growth is the peak, as it gives nothing back.
            gpu = BACKEND.xp.get_default_memory_pool()
            gpu.free_all_blocks()
            before = gpu.total_bytes()
        tracemalloc.start()
        with ht.profile() as p:
            work(*operands)
        peak = tracemalloc.get_traced_memory()[1] if DEVICE == "cpu" else gpu.total_bytes() - before
        tracemalloc.stop()
    return max(comm.allgather(peak)), max(comm.allgather(p.bytes_received))


def assert_scales(make, work):
    """On 4 ranks, check that ``work(*make())`` peaks at no more than 0.65 of what it does on 2.

    Both run on the default mesh. Return the most bytes that one of the 4 received. Only memory
    that NumPy allocates is seen, so compiled kernels must take their scratch as arguments.
    """
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    pair = world.Split(world.rank // 2)
    on_two = world.bcast(usage(pair, make, work)[0] if world.rank < 2 else None)
    pair.Free()
    on_four, received = usage(world, make, work)
    assert on_four <= 0.65 * on_two, f"the peak is {on_four} bytes on 4 ranks, and {on_two} on 2"
    return received
