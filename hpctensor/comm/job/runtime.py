"""Loading MPI on first use, and what the launcher says about the job."""

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from hpctensor.comm.job import cray

#: Where launchers put the job's size and the process's rank, most trustworthy first. SLURM_NTASKS
#: is not among them: it is also set for a plain `python` inside a batch script.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


def enabled(variable: str, *, default: bool = True) -> bool:
    """Tell whether a switch in the environment is on."""
    value = os.environ.get(variable, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default


def seconds(variable: str, default: float) -> float:
    """Return a time that the environment sets."""
    text = os.environ.get(variable, "").strip() or default
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{variable} must be a positive number of seconds, or inf, not {text!r}")


#: Whether ranks compare their calls. It must be the same on all of them.
DEBUG = enabled("HPCTENSOR_DEBUG", default=False)

#: Held for the MPI calls of our own threads, and of the thread that stops them. MPICH turns its
#: locks off as MPI_Finalize begins, which is before ``on_finalize`` hears of it.
BACKGROUND = threading.RLock()

#: Threads whose work would be lost, such as a checkpoint's: a rank waits for them before it aborts.
FINISHING: set[threading.Thread] = set()

# Now, because the program's next line may import mpi4py.MPI, which initialises MPI.
cray.prepare()


def launched_size() -> tuple[str, int]:
    """Return the launcher's variable for the size of the job, and its value."""
    for variable in _LAUNCHERS:
        if os.environ.get(variable, "").isdigit():
            return variable, int(os.environ[variable])
    return "", 1


def launched_rank() -> int:
    """Return this process's rank according to the launcher, which needs no working MPI."""
    rank = os.environ.get(_LAUNCHERS.get(launched_size()[0], ""), "")
    return int(rank) if rank.isdigit() else 0


@cache
def mpi() -> Any:
    """Return ``mpi4py.MPI``. Importing it initialises MPI, unless the host code chose otherwise."""
    if (fault := cray.prepare()) and not launched_rank():
        warnings.warn(fault, RuntimeWarning, stacklevel=2)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise ImportError(
            "hpctensor found no MPI library. Either load your site's MPI (such as `module load "
            "openmpi`, or set MPI4PY_LIBMPI to the path of libmpi), or install the extra that "
            'brings one: `pip install ".[mpich]"` in the hpctensor source folder.'
        ) from error
    return MPI


def mpi_is_running() -> bool:
    """Tell whether MPI has been initialised and not finalised, without loading it."""
    module = sys.modules.get("mpi4py.MPI")
    if module is None or getattr(module.__spec__, "_initializing", False):
        return False
    return bool(module.Is_initialized() and not module.Is_finalized())


@cache
def threads_allowed() -> bool:
    """Tell whether any thread may call MPI at any time. It must be running."""
    return bool(mpi().Query_thread() == mpi().THREAD_MULTIPLE)


def before_finalize(callback: Callable[[], None]) -> None:
    """Have a function called when Python exits, and before that if a host code finalises MPI.

    It may be called again, and must then do nothing. ``MPI.Finalize`` is wrapped to call it first:
    MPICH turns its locks off as it enters, so a thread that is inside a call just then never
    releases its lock, and MPICH aborts when it destroys that.
    """
    atexit.register(callback)
    on_finalize(callback)  # For a host code that goes around the wrapper.
    finalize = mpi().Finalize

    @wraps(finalize)
    def after_callback() -> None:
        callback()
        finalize()

    mpi().Finalize = after_callback


def on_finalize(callback: Callable[[], None]) -> None:
    """Have a function called as MPI_Finalize begins, if Python still runs then."""
    module = mpi()
    module.COMM_SELF.Set_attr(module.Comm.Create_keyval(delete_fn=lambda *_: callback()), True)


def after_atexit(callback: Callable[[], None]) -> None:
    """Have a function called after every ``atexit`` function, which is when Python drops them."""

    class Last:
        def __del__(self) -> None:
            callback()

    atexit.register(id, Last())


def unstarted_mpi() -> Any:
    """Return ``mpi4py.MPI``, leaving ``Init_thread`` to the caller if this is what loads it."""
    import mpi4py

    mpi4py.rc(initialize=False, finalize=True)
    return mpi()


def running_mpi() -> Any:
    """Return ``mpi4py.MPI`` after checking that it is running, in the job that was launched."""
    module = mpi()
    if not module.Is_initialized() or module.Is_finalized():
        raise RuntimeError("hpctensor can only be used between MPI_Init and MPI_Finalize")
    variable, size = launched_size()
    if size > 1 and module.COMM_WORLD.size == 1 and enabled("HPCTENSOR_CHECK_LAUNCHER"):
        raise RuntimeError(
            f"The launcher started {size} processes ({variable}={size}), but each is alone in its "
            f"MPI world: the launcher does not match the MPI library, {module.get_vendor()[0]}. "
            "Launch with that library's own mpirun, or with `srun --mpi=pmi2` for MPICH or `srun "
            "--mpi=pmix` for Open MPI. MPI4PY_LIBMPI selects another library. If the processes "
            "are meant to be independent, set HPCTENSOR_CHECK_LAUNCHER=0."
        )
    return module
