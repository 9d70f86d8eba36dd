"""A real two-node Slurm in a network namespace of its own, and its client commands."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.jobs import ROOT, succeeds

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
PATIENCE = 60


class Cluster:
    """Runs commands in the cluster's namespace, from a folder that both nodes see."""

    def __init__(self, pid, folder, env):
        self.enter, self.folder, self.env = ["nsenter", "--net", f"--target={pid}"], folder, env

    def run(self, *command, env=None):
        return subprocess.run(
            [*self.enter, *map(str, command)],
            env={**self.env, **(env or {})},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def submit(self, script, *args, options="--ntasks-per-node=1", env=None):
        """Submit a shipped script as it is, with fewer ranks than it asks for."""
        path = ROOT / "slurm" / f"{script}.sbatch"
        job = self.run("sbatch", "--parsable", *options.split(), path, *args, env=env)
        return Job(self, succeeds(job).strip())


class Job:
    """A submitted job."""

    def __init__(self, cluster, number):
        self.cluster, self.id = cluster, number

    def __getitem__(self, field):
        text = succeeds(self.cluster.run("scontrol", "show", "job", self.id))
        return re.search(rf"\b{field}=(\S*)", text)[1]

    @property
    def output(self):
        path = self.cluster.folder / f"hpctensor-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while True:
            hopeless = self.ended() or time.monotonic() > deadline
            if condition():
                return
            assert not hopeless, f"job {self.id} is {self['JobState']}:\n{self.output}"
            time.sleep(0.1)

    def finish(self, state="COMPLETED"):
        """Wait for the job to end in this state, and return its output."""
        self.wait_until(self.ended)
        assert self["JobState"] == state, self.output + errors(self.cluster.folder)
        return self.output


def errors(folder):
    """Return the errors in the daemons' logs."""
    lines = (line for log in folder.glob("*.log") for line in log.read_text().splitlines())
    return "\n".join(line for line in lines if re.search("error|fatal", line, re.IGNORECASE))


@contextlib.contextmanager
def running():
    """Start the cluster, and stop it afterwards."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    missing = [program for program in PROGRAMS if not shutil.which(program, path=path)]
    assert not missing, f"{missing} not found: install the packages that .ci/run lists"
    assert os.geteuid() == 0, "a network namespace and slurmd need root"
    # Not pytest's folder: a socket's path must be short, and munged wants it open to everyone.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        # Nothing may lead the clients to a real cluster that the tests happen to run on.
        env = {k: v for k, v in os.environ.items() if not re.match("SLURM|SBATCH|SRUN", k)}
        env.update(PATH=path, SLURM_CONF=str(folder / "slurm.conf"))
        command = ["unshare", "--net", "bash", Path(__file__).with_suffix(".sh"), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # In its own session it survives a signal to ours, and so can stop the daemons.
        with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as keeper:
            ready = keeper.stdout.readline() == b"ready\n"
            assert ready, errors(folder)
            yield Cluster(keeper.pid, folder, env)
