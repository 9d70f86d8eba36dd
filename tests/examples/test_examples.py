"""The examples run as jobs of their own, and pass or fail by their own checks."""

import pytest

from tests.support.jobs import launch, succeeds


def run(name, ranks, *args):
    return launch(ranks, "-m", f"hpctensor.examples.{name}", *args)


@pytest.mark.parametrize(
    ("name", "ranks", "args"),
    [
        ("heat", None, "--size 33 --steps 20"),
        ("heat", 3, "--size 32 --steps 20"),
        ("inverse_heat", 2, "--size 17 --steps 4 --iterations 80"),
        ("poisson", 1, "--size 24"),
        ("poisson", 4, "--size 23"),
        ("cavity", 3, "--size 24"),
        ("embed", None, "--size 10 --steps 7"),
        ("embed", 2, "--size 10 --steps 7"),
        ("embed", 4, "--size 11 --steps 7"),
    ],
)
def test_an_example_passes_its_own_check(name, ranks, args):
    assert "(limit " in succeeds(run(name, ranks, *args.split()))


def test_cavity_saves_a_picture(tmp_path):
    succeeds(run("cavity", 2, "--size", 33, "--plot", tmp_path / "flow.png"))
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_check_fails_the_job():
    job = run("poisson", 2, "--size", 24, "--iterations", 3)
    assert job.returncode == 1
    assert job.stderr.count("FAILED") == 1


@pytest.mark.parametrize(
    ("name", "args", "text"),
    [("embed", "--size 0", "must be at least 4"), ("cavity", "--plot flow.txt", "must end in")],
)
def test_a_bad_argument_is_reported_once(name, args, text):
    job = run(name, 3, *args.split())
    assert job.returncode == 2
    assert job.stderr.count(text) == 1
    assert "Traceback" not in job.stderr
