"""Which GPU a rank takes, and whether the MPI library can read its memory."""

import ctypes
import os
from functools import cache
from typing import Any

from hpctensor.comm.job.runtime import mpi

_LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID", "SLURM_LOCALID",
)  # fmt: skip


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
    version = mpi().Get_library_version().upper()
    # These have GPU support off unless a variable turns it on.
    for mark, switch in (("CRAY MPICH", "MPICH_GPU_SUPPORT_ENABLED"), ("MVAPICH2", "MV2_USE_CUDA")):
        if mark in version:
            on = os.environ.get(switch, "").strip() == "1"
            return on, f"{switch} is {'1' if on else 'not 1'}"
    answer = _query()
    if answer is None:
        return False, "the library has no MPIX_Query_cuda_support"
    return answer == 1, f"MPIX_Query_cuda_support() is {answer}"


def _query() -> int | None:
    """Ask Open MPI, or MPICH 4 and its descendants. mpi4py's module leads to the library in use."""
    try:
        return int(ctypes.CDLL(mpi().__file__).MPIX_Query_cuda_support())
    except (AttributeError, OSError):
        return None
