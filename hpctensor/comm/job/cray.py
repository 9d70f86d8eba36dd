"""Keeps Cray MPICH from aborting in MPI_Init for lack of its GPU transport layer (GTL).

It does so if MPICH_GPU_SUPPORT_ENABLED=1, as many sites set for all jobs, and the GTL is not in the
process. Cray's compilers link it into a program, but nothing links it into Python or mpi4py's wheel.
"""

import ctypes
import importlib.util
import os
import sys
from contextlib import suppress

from hpctensor.comm.job import libraries

SWITCH = "MPICH_GPU_SUPPORT_ENABLED"
_GTL = "libmpi_gtl_cuda.so"
_VERSION_BYTES = 8192  # MPICH's MPI_MAX_LIBRARY_VERSION_STRING, which is more than Open MPI's.

_fault = ""


def prepare() -> str:
    """Load the GTL if it is needed. Failing that, turn GPU support off, and return why and the cure."""
    global _fault
    if os.environ.get(SWITCH, "").strip() == "1" and not (_has_gtl() or _is_too_late()):
        _fault = _load_or_turn_off()
    return _fault


def _load_or_turn_off() -> str:
    faults = []
    # This comes before MPI's library is loaded, as it would with LD_PRELOAD.
    for path in _candidates():
        try:
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            faults.append(str(error))
        else:
            return ""
    # An mpi4py that Cray's compilers built brings the GTL with it.
    if "CRAY MPICH" not in _library_version().upper() or _has_gtl():
        return ""
    os.environ[SWITCH] = "0"
    return (
        f"{SWITCH}=1 makes Cray MPICH abort without its GTL library, which did not load "
        f"({faults[0]}), so hpctensor has set it to 0, and MPI takes no GPU memory. Load the CUDA "
        f"and craype-accel modules, or set LD_PRELOAD=$CRAY_MPICH_ROOTDIR/gtl/lib/{_GTL}. To stay "
        f"with messages through host memory, set {SWITCH}=0."
    )


def _has_gtl() -> bool:
    return bool(libraries.loaded("libmpi_gtl_"))  # Other makers' GPUs have a GTL of their own.


def _is_too_late() -> bool:
    module = sys.modules.get("mpi4py.MPI")
    return module is not None and bool(module.Is_initialized())


def _candidates() -> list[str]:
    """Return where the loaded modules say that the GTL is, and then its name for the linker to find."""
    folders = [
        flag.strip().removeprefix("-L")
        for variable, flag in sorted(os.environ.items())
        if variable.startswith("PE_MPICH_GTL_DIR_nvidia")
    ]
    if root := os.environ.get("CRAY_MPICH_ROOTDIR"):
        folders.append(os.path.join(root, "gtl", "lib"))
    return [*(os.path.join(folder, _GTL) for folder in folders if folder), _GTL]


def _library_version() -> str:
    """Ask the library that mpi4py will use. Importing ``mpi4py.MPI`` would initialise it."""
    text, length = ctypes.create_string_buffer(_VERSION_BYTES), ctypes.c_int()
    # If there is no library, the import says so later.
    with suppress(ImportError, RuntimeError, OSError, AttributeError):
        library = ctypes.CDLL(None)  # A host code's own MPI, or one that was preloaded.
        if not hasattr(library, "MPI_Get_library_version"):
            spec = importlib.util.find_spec("mpi4py.MPI")
            library = ctypes.CDLL(spec.origin if spec else None)
        library.MPI_Get_library_version(text, ctypes.byref(length))
    return text.value.decode(errors="replace")
