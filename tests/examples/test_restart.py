"""The restart example. `make test-slurm` also runs it as a job that is preempted."""

from tests.support.jobs import launch, succeeds


def restart(ranks, *args):
    return launch(ranks, "-m", "hpctensor.examples.restart", *args)


def test_a_signal_to_one_rank_stops_all_and_they_resume():
    output = succeeds(restart(2, "--size", 32, "--steps", 20, "--every", 7))
    assert "SIGUSR1: stopped at step 10\nstarting at step 10\n" in output
    assert "uninterrupted run: 0.000e+00" in output


def test_another_runs_checkpoint_is_refused(tmp_path):
    succeeds(restart(None, "--folder", tmp_path, "--size", 32, "--steps", 4, "--every", 3))
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoints", "field.npy"}
    job = restart(None, "--folder", tmp_path, "--size", 16)
    assert job.returncode == 2 and "step 3 of a run with --size 32" in job.stderr
