"""``hpctensor pmi``: the value of ``srun --mpi`` that suits the MPI library and the site."""

import os
import re
import subprocess
import sys

from hpctensor.cli import survey
from hpctensor.cli.output import show
from hpctensor.comm.job.runtime import unstarted_mpi


def run() -> int:
    """Print the plugin's name, and return the exit status."""
    try:
        show(os.environ.get("SLURM_MPI_TYPE") or _plugin())
    except (ImportError, OSError, subprocess.SubprocessError) as error:
        print(f"hpctensor pmi: {error}", file=sys.stderr)
        return 1
    return 0


def _plugin() -> str:
    unstarted_mpi()
    library = survey.library()
    if library.wheel == "mpich":  # It aborts under PMIx.
        return "pmi2"
    found = re.search(r"^MpiDefault\s*=\s*(\w+)", _output("scontrol", "show", "config"), re.M)
    default = found[1] if found else "none"  # Newer versions write "(null)".
    if library.name.startswith("Open MPI") and not default.startswith("pmix"):
        # A site without PMIx may have built Open MPI 4 for its own default.
        return "pmix" if default == "none" or "pmix" in _output("srun", "--mpi=list") else default
    return "pmi2" if default == "none" else default


def _output(*command: str) -> str:
    # Older versions of srun list their plugins on stderr.
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=60)
