"""``hpctensor doctor``: its rules on made-up clusters, and its report on real jobs."""

import os
import re
from dataclasses import replace

import pytest

from hpctensor.cli import survey
from hpctensor.cli.diagnosis import diagnose, spans
from hpctensor.cli.survey import Library, Rank
from hpctensor.comm.job import libraries
from tests.support.jobs import launch, run_script, succeeds

SITE = Library("Open MPI 5.0.0", "/opt/mpi/lib/libmpi.so.40")
ALL = range(4)


def cluster(masks, threads=1, nodes=1):
    """Nodes of four cores, with a rank for each mask."""
    size = len(masks)
    return [
        Rank(n * size + i, n * size, f"n{n}", 4, frozenset(mask), 1, threads, "v1", "/cache")
        for n in range(nodes)
        for i, mask in enumerate(masks)
    ]


def doctor(ranks, *args, **env):
    return launch(ranks, "-m", "hpctensor", "doctor", *args, env=env)


def flat(report):
    return " ".join(report.split())


@pytest.mark.parametrize(
    ("masks", "threads"),
    [([ALL], 4), ([ALL] * 4, 1), ([[0], [1], [2]], 1), ([[0, 1], [2, 3]], 2), ([[0, 1]] * 2, 1)],
)
def test_sound_layouts_pass(masks, threads):
    assert diagnose(SITE, cluster(masks, threads, nodes=2)) == []


@pytest.mark.parametrize(
    ("masks", "threads", "problem", "fix"),
    [
        ([ALL] * 5, 1, "5 ranks on 4 cores", "--ntasks-per-node"),
        ([[0]] * 3, 1, "Ranks 0-2 on n0 are all bound to core 0,", "--cpu-bind"),
        ([[2], ALL, [2]], 1, "Ranks 0,2 on n0 are all bound to core 2,", "--cpu-bind"),
        ([[0], [1]], 2, "2 threads, but is bound to 1 core.", "--cpus-per-task"),
        ([ALL] * 2, 4, "8 threads on 4 cores", "OMP_NUM_THREADS"),
        ([ALL], 5, "5 threads on 4 cores", "OMP_NUM_THREADS"),
    ],
)
def test_a_fault_of_all_nodes_is_reported_once(masks, threads, problem, fix):
    [finding] = diagnose(SITE, cluster(masks, threads, nodes=3))
    assert problem in finding.problem and "2 more nodes" in finding.problem and fix in finding.fix


def test_a_cpu_quota_below_the_threads_is_a_warning():
    ranks = cluster([ALL] * 2, 2)
    assert diagnose(SITE, [replace(rank, cpu_quota=4.0) for rank in ranks]) == []
    [finding] = diagnose(SITE, [replace(rank, cpu_quota=1.5) for rank in ranks])
    assert "4 threads" in finding.problem and "1.5 CPUs" in finding.problem


def test_mixed_versions_are_an_error():
    first, second = cluster([ALL], nodes=2)
    [finding] = diagnose(SITE, [first, replace(second, software="v2")])
    assert finding.level == "error" and "Rank 1 on n1" in finding.problem


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_reader_may_leave_as_head_does(ranks):
    script = """
        import os
        from hpctensor.cli import main
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        sys.exit(main(["doctor"]))
    """
    job = run_script(ranks, script)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


def test_crays_transport_layer_is_not_taken_for_the_library(monkeypatch):
    maps = "".join(
        f"0-1 r--p 0 0:0 0  /lib/{name}\n" for name in ("libmpi_gtl_cuda.so", "libmpi.so.12")
    )
    monkeypatch.setattr(libraries.Path, "read_text", lambda *_, **__: maps)
    assert libraries.loaded(survey._LIBMPI) == "/lib/libmpi.so.12"


def test_spans():
    assert spans({8, 0, 1, 2, 3, 10, 11}) == "0-3,8,10-11"


def test_a_parallel_job_is_reported_once(tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho Mock GPU; echo Mock GPU\n")
    smi.chmod(0o755)
    report = succeeds(doctor(2, PATH=f"{tmp_path}:{os.environ['PATH']}", CUDA_VISIBLE_DEVICES="1"))
    assert report.count("2 ranks on 1 node") == 1 and "2 x Mock GPU" in report
    assert re.search(r"rank 1: .*for BLAS; CUDA_VISIBLE_DEVICES=1", report)
    assert re.search(r"latency [\d.]+ us, bandwidth [\d.]+ GB/s", report)


def test_warnings_fail_a_strict_check(tmp_path):
    (tmp_path / "libmpi.so.40").touch()
    cache = tmp_path / "libmpi.so.40" / "cache"
    job = doctor(None, "--strict", LD_LIBRARY_PATH=str(tmp_path), HPCTENSOR_CACHE_DIR=str(cache))
    assert job.returncode == 1 and "error:" not in job.stdout and not job.stderr
    assert f"shadows the site's MPI ({tmp_path}/libmpi.so.40)" in flat(job.stdout)
    assert f"{cache} is not writable" in flat(job.stdout)


def test_no_mpi_is_reported_once():
    job = doctor(2, MPI4PY_LIBMPI="libnone.so")
    assert job.returncode == 1 and "Traceback" not in job.stderr
    assert job.stdout.count("[mpich]") == 1 and "libnone.so" in job.stdout


def test_a_mismatched_launcher_is_an_error():
    job = doctor(None, SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="0")
    assert job.returncode == 1 and "--mpi=pmi2" in job.stdout and not job.stderr
