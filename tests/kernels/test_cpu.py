"""The buffer pool, and the kernels' cache on disk."""

import numpy as np

from hpctensor_kernels.cpu.pool import Pool
from tests.support.jobs import run_script, succeeds

MIB = 1 << 20
COMPILE = """
    from hpctensor_kernels.cpu import compiler
    x = ht.jit(lambda x: x * 3 + 1)(ht.arange(16.0))
    assert x.tolist() == list(range(1, 49, 3))
    ht.print0(x.mesh.comm.allreduce(compiler.compiled))
"""


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    pool = Pool(8 * MIB)
    first = pool.empty((MIB,), "u1")
    address, view = first.ctypes.data, first[5:].reshape(-1, 1).T
    del first
    second = pool.empty((MIB,), "u1")
    assert not np.shares_memory(second, view)
    del view
    assert pool.empty((MIB // 8,), "f8").ctypes.data == address


def test_idle_memory_is_bounded():
    pool = Pool(3 * MIB)
    arrays = [pool.empty((MIB,), "u1") for _ in range(5)]
    del arrays
    assert pool.idle_bytes == 3 * MIB
    pool = Pool(100 * MIB)
    for size in range(1, 9):
        pool.empty((size * MIB,), "u1")
    assert pool.idle_bytes <= 10 * MIB


def test_ranks_race_for_the_kernel_cache(tmp_path):
    env = {"HPCTENSOR_CACHE_DIR": str(tmp_path / "new")}
    assert int(succeeds(run_script(8, COMPILE, env=env, timeout=120))) >= 1
    assert int(succeeds(run_script(8, COMPILE, env=env, timeout=120))) == 0
    entry = max((tmp_path / "new").iterdir())
    entry.write_bytes(entry.read_bytes()[:-9])
    assert int(succeeds(run_script(None, COMPILE, env=env))) == 1


def test_a_warm_cache_needs_no_numba(tmp_path):
    script = """
        import sys
        def steps(u):
            for _ in range(4):
                u[1:-1] = u[:-2] + u[2:] + ht.sin(u[1:-1])
        ht.jit(steps)(ht.ones(1 << 22))
        print("numba" in sys.modules, ht.random.default_rng(0).random())
        from hpctensor_kernels.cpu.brackets import sorted_within
        assert sorted_within(np.array([3.0, 2, 1]), [1.0], [3.0]).tolist() == [1, 2, 3]
        print("numba" in sys.modules)
    """
    env = {"HPCTENSOR_CACHE_DIR": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    cold, warm = (succeeds(run_script(None, script, env=env)).split() for _ in range(2))
    assert cold[::2] == ["False", "True"] and warm == ["False", cold[1], "False"]


def test_an_unknown_processor_is_refused():
    job = run_script(None, COMPILE, env={"HPCTENSOR_CPU": "avx9"})
    assert "HPCTENSOR_CPU is 'avx9': set it to sse2 or avx2" in job.stderr


def test_large_buffers_start_in_different_cache_sets():
    starts = [Pool(0).empty((4 * MIB,), "u1").ctypes.data for _ in range(20)]
    assert not any(start % 64 for start in starts)
    assert len({start % 4096 for start in starts}) == 20


def test_an_unwritable_cache_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    env = {"HPCTENSOR_CACHE_DIR": str(tmp_path / "file" / "folder")}
    assert int(succeeds(run_script(None, COMPILE, env=env))) == 2  # With the trampoline.
