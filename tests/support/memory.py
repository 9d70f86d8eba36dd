"""Checking that an algorithm is really distributed: a rank needs less memory among more ranks."""

import gc
import tracemalloc
from contextlib import contextmanager

import hpctensor as ht
from hpctensor_kernels.cpu.pool import POOL
from tests.support.device import BACKEND, DEVICE


@contextmanager
def gpu_usage():
    """List the bytes of CuPy's pool that are in use, now and after each allocation. None on the CPU."""
    if DEVICE == "cpu":
        yield None
        return
    pool, cuda = BACKEND.xp.get_default_memory_pool(), BACKEND.xp.cuda
    used = [pool.used_bytes()]

    class Watch(cuda.MemoryHook):
        name = "usage"

        def malloc_postprocess(self, **facts):
            used.append(pool.used_bytes())

    with Watch():
        yield used


def usage(comm, make, work):
    """Return the busiest rank's peak memory above its start, and the bytes that it received."""
    with ht.ProcessMesh(range(comm.size), comm=comm):
        operands = make()
        work(*operands)  # Plans, compiles and imports.
        gc.collect()
        POOL.clear()
        tracemalloc.start()
        with ht.profile() as p, gpu_usage() as used:
            work(*operands)
        peak = max(used) - used[0] if used else tracemalloc.get_traced_memory()[1]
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
