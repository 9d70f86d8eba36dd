"""Launching a script as an MPI job of its own, always under a timeout."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
MPIRUN = shlex.split(os.environ.get("MPIRUN", "")) or [
    str(Path(sys.executable).with_name("mpirun"))
]


def launch(ranks, *args, env=None, timeout=60, cwd=ROOT):
    """Run Python on some ranks, or without a launcher if ``ranks`` is None."""
    command = [
        *([] if ranks is None else [*MPIRUN, "-n", str(ranks)]),
        sys.executable,
        *map(str, args),
    ]
    variables = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=variables, cwd=cwd, text=True, start_new_session=True, **pipes
    ) as job:
        try:
            out, err = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)  # The launcher then ends its ranks.
            raise AssertionError(f"{command} hung: {job.communicate(timeout=20)}") from None
    return subprocess.CompletedProcess(command, job.returncode, out, err)


def run_script(ranks, source, **options):
    """Run source text as a job, after the usual imports."""
    prelude = "import sys\nimport numpy as np\nimport hpctensor as ht\n"
    if os.environ.get("HPCTENSOR_TEST_DEVICE"):
        prelude += f"sys.path.append({str(ROOT)!r})\nimport tests.support.device\n"
    return launch(ranks, "-c", prelude + textwrap.dedent(source), **options)


def succeeds(job):
    """Check that a job ended well, and return what it printed."""
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout
