"""Which GPU a rank takes, and whether the MPI library can read its memory."""

import ctypes
import os
import re
from functools import cache
from typing import Any

from hpctensor.comm.job import cray, libraries
from hpctensor.comm.job.runtime import mpi

_LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID", "SLURM_LOCALID",
)  # fmt: skip
#: Spectrum MPI is built on an Open MPI from before version 5.
_OPEN_MPI = r"OPEN MPI V(\d+)|.*SPECTRUM MPI"


def seat(node: Any, *, whole_job: bool) -> int:
    """Return this rank's place among those on its node that see the same GPUs. Collective over ``node``."""
    me, visible = mpi().COMM_WORLD.rank, os.environ.get("CUDA_VISIBLE_DEVICES")
    neighbours = node.allgather((me, visible))
    if not whole_job:  # Only the launcher knows of the node's other ranks.
        for variable in _LOCAL_RANK_VARIABLES:
            if os.environ.get(variable, "").isdigit():
                return int(os.environ[variable])
        return int(me)
    return sum(rank < me and theirs == visible for rank, theirs in neighbours)


@cache
def cuda_aware() -> tuple[bool, str]:
    """Tell whether MPI is known to take GPU buffers, and how that is known. MPI must be running."""
    if setting := os.environ.get("HPCTENSOR_CUDA_AWARE", "").strip():
        if setting not in ("0", "1"):  # A mistyped "off" must not hand MPI a device pointer.
            raise ValueError(f"HPCTENSOR_CUDA_AWARE must be 0 or 1, not {setting!r}")
        return setting == "1", f"HPCTENSOR_CUDA_AWARE={setting}"
    if cray.prepare():
        return False, "Cray MPICH has no GTL library"
    version = mpi().Get_library_version().upper()
    # These have GPU support off unless a variable turns it on.
    for mark, switch in (("CRAY MPICH", cray.SWITCH), ("MVAPICH2", "MV2_USE_CUDA")):
        if mark in version:
            on = os.environ.get(switch, "").strip() == "1"
            return on, f"{switch} is {'1' if on else 'not 1'}"
    answer = _query()
    if answer is None:
        return False, "the library has no MPIX_Query_cuda_support"
    evidence, open_mpi = f"MPIX_Query_cuda_support() is {answer}", re.match(_OPEN_MPI, version)
    if answer == 1 and open_mpi and (doubt := _doubt(int(open_mpi[1] or 0))):
        return False, f"{evidence}, but {doubt}"
    return answer == 1, evidence


def _doubt(major: int) -> str:
    """Return why an Open MPI that claims CUDA support may not take GPU buffers in this job.

    Before version 5, the claim is only about how it was built.
    """
    layer = _pml()
    if major < 5 and _variable("opal_cuda_support", 1) != b"\1":
        return "opal_cuda_support is off"
    if layer == "ucx":  # It gets the pointers as they are, and has a build and settings of its own.
        listed = os.environ.get("UCX_TLS", "all").strip()
        named = not {"all", "cuda", "cuda_copy"}.isdisjoint(listed.removeprefix("^").split(","))
        usable = named != listed.startswith("^") and bool(libraries.loaded("libuct_cuda"))
        return "" if usable else "UCX has no CUDA transport"
    if major < 5 and layer != "ob1":
        return f"its pml is {layer or 'unknown'}, and not ob1 or ucx"
    return ""


def _pml() -> str:
    """Return the messaging layer that Open MPI selected. In its record, versions and two names come first."""
    return _variable("mca_pml_base_selected_component", 84 + 64)[84:].split(b"\0")[0].decode()


def _variable(name: str, size: int) -> bytes:
    """Return a global variable of the MPI library, or nothing if it has none of that name.

    Open MPI keeps an MCA parameter's value in one, whether a file, the environment or mpirun set it.
    """
    try:
        return (ctypes.c_char * size).in_dll(ctypes.CDLL(mpi().__file__), name).raw
    except (ValueError, OSError):
        return b""


def _query() -> int | None:
    """Ask Open MPI, or MPICH 4 and its descendants. mpi4py's module leads to the library in use."""
    try:
        return int(ctypes.CDLL(mpi().__file__).MPIX_Query_cuda_support())
    except (AttributeError, OSError):
        return None
