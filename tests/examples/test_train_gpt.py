"""train_gpt as a job. That its model learns is tested in tests/parallel, which is quicker."""

from tests.support.jobs import launch


def test_a_model_that_has_not_learnt_fails_its_check():
    job = launch(2, "-m", "hpctensor.examples.train_gpt", "--steps", 2, "--data", 2, "--sequence")
    assert "2 x 1 ranks, 2 steps" in job.stdout
    assert (job.returncode, job.stderr.count("FAILED")) == (1, 1)
