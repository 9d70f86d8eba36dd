"""When MPI is trusted with GPU memory, and starting a Cray MPICH that has been told to take it."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from hpctensor.comm.job import cray, gpus
from tests.support.jobs import launch, run_script, succeeds

ON, OFF = b"\1", b"\0"


def is_aware(monkeypatch, version, query, variables):
    monkeypatch.setattr(gpus, "mpi", lambda: SimpleNamespace(Get_library_version=lambda: version))
    monkeypatch.setattr(gpus, "_query", lambda: query)
    monkeypatch.setattr(gpus, "os", SimpleNamespace(environ=variables))
    return gpus.cuda_aware.__wrapped__()[0]


@pytest.mark.parametrize(
    ("version", "query", "variables", "aware"),
    [
        ("Open MPI v5.0.7", 0, {"MV2_USE_CUDA": "1"}, False),
        ("MPICH Version: 4.3.0", 1, {}, True),
        ("MPICH Version: 4.3.0", 1, {"HPCTENSOR_CUDA_AWARE": "0"}, False),
        ("MPICH Version: 3.3", None, {"MPICH_GPU_SUPPORT_ENABLED": "1"}, False),
        ("MPICH Version: 3.3", None, {"HPCTENSOR_CUDA_AWARE": "1"}, True),
        ("MPI VERSION : CRAY MPICH version 8.1", 1, {}, False),
        ("MPI VERSION : CRAY MPICH version 8.1", None, {"MPICH_GPU_SUPPORT_ENABLED": "1"}, True),
        ("MVAPICH2 Version : 2.3.7", None, {"MV2_USE_CUDA": "0"}, False),
        ("MVAPICH2 Version : 2.3.7", None, {"MV2_USE_CUDA": "1"}, True),
    ],
)
def test_mpi_is_cuda_aware_only_on_evidence(monkeypatch, version, query, variables, aware):
    assert is_aware(monkeypatch, version, query, variables) is aware


@pytest.mark.parametrize(
    ("version", "support", "layer", "ucx_has_cuda", "transports", "aware"),
    [
        ("Open MPI v4.1.6", ON, b"ob1", False, None, True),
        ("Open MPI v4.1.6", OFF, b"ob1", False, None, False),
        ("Open MPI v4.1.6", b"", b"ob1", False, None, False),
        ("Open MPI v4.1.6", ON, b"cm", False, None, False),
        ("Open MPI v4.1.6", ON, b"ucx", False, None, False),
        ("Open MPI v4.1.6", ON, b"ucx", True, None, True),
        ("Open MPI v4.1.6", ON, b"ucx", True, "rc,sm", False),
        ("Open MPI v4.1.6", ON, b"ucx", True, "rc,cuda_copy", True),
        ("Open MPI v4.1.6", ON, b"ucx", True, "^cuda", False),
        ("Open MPI v4.1.6", ON, b"ucx", True, "^tcp", True),
        ("Open MPI v5.0.7", b"", b"cm", False, None, True),
        ("Open MPI v5.0.7", ON, b"ucx", False, None, False),
        ("IBM Spectrum MPI 10.4", ON, b"pami", False, None, False),
    ],
)
def test_open_mpis_word_is_not_enough(
    monkeypatch, version, support, layer, ucx_has_cuda, transports, aware
):
    held = {"opal_cuda_support": support, "mca_pml_base_selected_component": bytes(84) + layer}
    monkeypatch.setattr(gpus, "_variable", lambda name, size: held[name])
    monkeypatch.setattr(gpus.libraries, "loaded", lambda name: f"/lib/{name}.so" * ucx_has_cuda)
    assert is_aware(monkeypatch, version, 1, {"UCX_TLS": transports} if transports else {}) is aware


#: Preloaded, this makes the tests' MPI call itself Cray's, and abort as that does.
CRAY = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern "C" int MPI_Get_library_version(char* text, int* length) {
    *length = sprintf(text, "MPI VERSION    : CRAY MPICH version 8.1.28");
    return 0;
}

extern "C" int MPI_Init_thread(int* argc, char*** argv, int wanted, int* given) {
    const char* support = getenv("MPICH_GPU_SUPPORT_ENABLED");
    if (support && !strcmp(support, "1") && !dlsym(RTLD_DEFAULT, "gtl_init")) {
        fputs("GPU_SUPPORT_ENABLED is requested, but GTL library is not linked\n", stderr);
        exit(255);
    }
    void* real = dlopen("libmpi.so.12", RTLD_LAZY | RTLD_NOLOAD);
    return ((decltype(&MPI_Init_thread))dlsym(real, "MPI_Init_thread"))(argc, argv, wanted, given);
}
"""
START = """
from mpi4py import MPI
from hpctensor.comm.job.gpus import cuda_aware
ht.print0(float(ht.ones(4).sum()), *cuda_aware())
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The variables of a Cray site with no GTL in sight, and the folder that has one."""
    root = tmp_path_factory.mktemp("cray")
    (root / "gtl/lib").mkdir(parents=True)
    for name, source in (("cray.so", CRAY), ("gtl/lib/libmpi_gtl_cuda.so", "int gtl_init;")):
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", root / name, "-ldl"]
        subprocess.run(command, input=source, text=True, check=True)
    own = dict.fromkeys(name for name in os.environ if name.startswith(("CRAY_", "PE_MPICH_")))
    return own | {"LD_PRELOAD": str(root / "cray.so"), cray.SWITCH: "1"}, root


@pytest.mark.standin
def test_cray_mpich_gets_its_gtl(site):
    env, root = site
    plain = launch(None, "-c", "from mpi4py import MPI", env=env)
    assert plain.returncode and "GTL library is not linked" in plain.stderr
    for found in ({"CRAY_MPICH_ROOTDIR": root}, {"PE_MPICH_GTL_DIR_nvidia80": f"-L{root}/gtl/lib"}):
        job = run_script(None, START, env=env | found)
        assert (succeeds(job), job.stderr) == (f"4.0 True {cray.SWITCH} is 1\n", "")


@pytest.mark.standin
def test_cray_mpich_starts_without_a_gtl_and_the_cure_is_named_once(site):
    job = run_script(2, START, env=site[0])
    assert succeeds(job) == "4.0 False Cray MPICH has no GTL library\n"
    assert job.stderr.count("set LD_PRELOAD=") == 1
    job = launch(2, "-m", "hpctensor", "doctor", env=site[0])
    assert (succeeds(job).count("LD_PRELOAD="), job.stderr) == (1, "")


def test_other_libraries_keep_crays_variable():
    source = f"import os; print(os.environ[{cray.SWITCH!r}])"
    assert succeeds(run_script(None, source, env={cray.SWITCH: "1"})) == "1\n"
