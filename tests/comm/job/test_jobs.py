"""How whole jobs start and fail."""

import os

import pytest

from tests.support.jobs import launch, run_script, succeeds

BUFFERED = {"PYTHONUNBUFFERED": None}
NO_THREAD_SETTINGS = dict.fromkeys(
    f"{lib}_NUM_THREADS" for lib in ("OMP", "OPENBLAS", "MKL", "NUMBA")
)


@pytest.mark.parametrize(
    ("failure", "shown"),
    [
        ("raise KeyError('lost key')", "KeyError: 'lost key'"),
        ("sys.exit(3)", "line 10"),
        ("raise SystemExit('gave up')", "gave up"),
    ],
)
def test_one_failing_rank_ends_the_job(failure, shown):
    source = f"""
        import threading, time
        x = ht.ones(4)
        threading.Thread(target=time.sleep, args=(600,)).start()
        if x.mesh.rank == 1:
            print("last words")
            {failure}
        x.sum()
    """
    job = run_script(2, source, env=BUFFERED)
    assert job.returncode != 0
    assert "last words" in job.stdout and shown in job.stderr and "rank 1 is ending" in job.stderr


def test_a_rank_that_fails_before_mpi_starts_ends_the_job():
    source = """
        import os
        assert "1" not in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")), "early"
        ht.ones(4).sum()
    """
    job = run_script(2, source)
    assert job.returncode != 0 and "early" in job.stderr


def test_caught_and_clean_exits_end_nothing():
    source = """
        x = ht.ones(4)
        try:
            sys.exit(3)
        except SystemExit as error:
            assert error.code == 3
        ht.print0("sum", x.sum())
        sys.exit(0)
    """
    assert succeeds(run_script(2, source)) == "sum 4.0\n"


def test_ranks_that_all_fail_shut_down_in_order():
    job = run_script(2, "import atexit; atexit.register(print, 'saved'); ht.ones(2); sys.exit(5)")
    assert (job.returncode, job.stdout.count("saved")) == (5, 2)


def test_a_host_code_can_keep_its_own_error_handling():
    source = "ht.ones(2); ht.print0(sys.excepthook is sys.__excepthook__, type(sys.exit).__name__)"
    job = run_script(2, source, env={"HPCTENSOR_ABORT": "0"})
    assert succeeds(job) == "True builtin_function_or_method\n"


def test_a_mismatched_launcher_is_an_error():
    env = {"SLURM_STEP_NUM_TASKS": "4"}
    job = run_script(None, "ht.ones(2)", env=env)
    assert (
        job.returncode == 1
        and "SLURM_STEP_NUM_TASKS=4" in job.stderr
        and "--mpi=pmi2" in job.stderr
    )
    succeeds(run_script(None, "ht.ones(2)", env={**env, "HPCTENSOR_CHECK_LAUNCHER": "0"}))


def test_no_mpi_names_both_remedies():
    job = run_script(None, "ht.ones(2)", env={"MPI4PY_LIBMPI": "libnone.so"})
    assert "site's MPI" in job.stderr and "[mpich]" in job.stderr


def test_importing_loads_nothing_heavy():
    source = "print({'numba', 'cupy', 'scipy', 'mpi4py.MPI'} & set(sys.modules))"
    assert succeeds(run_script(None, source)) == "set()\n"


@pytest.mark.parametrize("setting", [None, "2"])
def test_threads_default_to_a_ranks_share(setting):
    source = f"""if True:
        import os
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[:2]})
        import hpctensor as ht
        ht.init_mesh()
        import numba, scipy.linalg, threadpoolctl
        from hpctensor_kernels.cpu import threads
        blas = [i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"]
        ht.print0({{*blas, threads.count, numba.config.NUMBA_NUM_THREADS}})
    """
    job = launch(2, "-c", source, env={**NO_THREAD_SETTINGS, "OMP_NUM_THREADS": setting})
    assert succeeds(job) == f"{{{setting or 1}}}\n"


def test_a_test_that_fails_on_one_rank_is_reported(tmp_path):
    (tmp_path / "test_one.py").write_text(
        "import pytest\npytestmark = pytest.mark.mpi\n"
        "def test_alone(line):\n    assert line.rank == 0, 'only here'\n"
        "def test_stuck(line):\n    assert line.rank == 0, 'others wait'\n    line.comm.Barrier()\n"
    )
    args = [
        "-m",
        "pytest",
        "--only-mpi",
        "-p",
        "tests.conftest",
        "-p",
        "no:cacheprovider",
        "-v",
        "--color=no",
        tmp_path,
    ]
    job = launch(2, *args, env={"HPCTENSOR_TEST_PATIENCE": "0.5"})
    assert job.returncode != 0
    assert "test_alone FAILED" in job.stdout and "others wait" in job.stderr
