"""Saves that are written while the run goes on."""

import errno
import os
import threading

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.checkpoint import Manager, manifest
from tests.checkpoint.killed import state_at, step_of
from tests.support.files import raises_everywhere, shared_folder
from tests.support.jobs import run_script


@pytest.mark.mpi
def test_the_run_goes_on_and_may_change_the_state(mesh, tmp_path, monkeypatch):
    manager, gate, begin = (
        Manager(shared_folder(tmp_path), keep=1),
        threading.Event(),
        manifest.begin,
    )
    manager.save(0, state_at(0))
    monkeypatch.setattr(manifest, "begin", lambda folder: gate.wait(60) and begin(folder))
    state = {**state_at(1), "list": [1]}
    manager.save(1, state, wait=False)
    for name in "uvn":
        state[name] += 5
    state["list"].append(2)
    assert state["u"].sum() == state["v"].sum() + 48 and not manager.path(1).exists()
    mesh.comm.Barrier()
    gate.set()
    while not mesh.comm.bcast((manager.path(1) / "manifest.json").exists()):
        state["u"].reshard([ht.Shard(0)] * mesh.ndim)  # It is committed without any further call.
    assert manager.steps() == [1]
    step, saved = manager.restore()
    assert (step, step_of(saved), saved["list"]) == (1, 1, [1])


@pytest.mark.mpi
@pytest.mark.parametrize("call", [Manager.wait, Manager.restore, lambda m: m.save(2, None)])
def test_its_error_arrives_once_at_the_next_call(line, tmp_path, monkeypatch, call):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    manager = Manager(shared_folder(tmp_path), keep=1)
    manager.save(0, state_at(0))
    with monkeypatch.context() as patch:
        if line.rank == line.size - 1:
            patch.setattr(os, "pwrite", full)
        manager.save(1, state_at(1), wait=False)
        assert manager.steps() == [0]
    with raises_everywhere(OSError, "(?s)No space.*background save to .*step-00000001"):
        call(manager)
    assert step_of(manager.restore()[1]) == 0


@pytest.mark.parametrize(
    ("ending", "status", "saved"),
    [
        ("pass", 0, True),
        ("MPI.Finalize()", 0, True),
        ("x.mesh.rank and MPI.Finalize()", 0, True),
        ("time.sleep(0.15); MPI.Finalize.__wrapped__()", 0, True),  # As compiled code calls it.
        ("assert x.mesh.rank; x.sum()", 1, True),
        ("checksums.of_files = None", 1, False),
    ],
)
def test_it_is_finished_at_exit_or_the_job_fails(tmp_path, ending, status, saved):
    source = f"""
        import time
        from mpi4py import MPI
        from hpctensor.checkpoint import checksums, manifest
        begin, x = manifest.begin, ht.ones((3, 3), placements=[ht.Shard(1)])
        manifest.begin = lambda folder: time.sleep(0.3) or begin(folder)
        ht.checkpoint.Manager({str(tmp_path)!r}).save(1, x, wait=False)
        {ending}
    """
    job = run_script(2, source)
    assert job.returncode == status and Manager(tmp_path).steps() == [1] * saved, job.stderr
    assert all(np.load(file).sum() == 9 for file in tmp_path.rglob("*.npy"))
    assert saved or "in the background save to" in job.stderr
