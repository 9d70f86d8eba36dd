"""Whole jobs: killed while they save, and restarted on other numbers of ranks."""

import json
import zlib

import numpy as np
import pytest

from tests.checkpoint.killed import FIELD
from tests.support.jobs import launch, run_script, succeeds


def test_a_kill_or_a_full_disk_at_any_file_call_leaves_a_whole_checkpoint(tmp_path):
    job = launch(None, "-m", "tests.checkpoint.killed", tmp_path, timeout=180)
    old, new = np.array(succeeds(job).split(), int).reshape(3, 2).T
    assert (old >= [30, 30, 20]).all() and (new > 0).all()


@pytest.mark.parametrize(
    ("rank", "call", "number", "wait", "step"),
    [
        (1, "pwrite", 2, True, 0),
        (1, "pwrite", 2, False, 0),
        (0, "replace", 1, True, 0),
        (0, "unlink", 2, False, 1),
    ],
)
def test_a_killed_rank_leaves_a_checkpoint_that_numpy_reads(
    tmp_path, rank, call, number, wait, step
):
    assert launch(2, "-m", "tests.checkpoint.killed", tmp_path, rank, call, number, wait).returncode
    tmp_path /= "step-00000000"
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["state"]["dict"][0] == ["step", step]
    for entry, array in zip(
        manifest["arrays"], [FIELD + step, FIELD - step, [step] * 3], strict=True
    ):
        assert zlib.crc32((tmp_path / entry["file"]).read_bytes()) == entry["crc32"]
        assert np.array_equal(np.load(tmp_path / entry["file"]), array)


def test_saved_on_2x2_loads_on_1_3_and_5_ranks(tmp_path):
    source = f"""
        from tests.checkpoint.states import assert_is_fixture, fixture_state

        world, square = ht.init_mesh(), ht.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
        if square.rank is not None:
            ht.checkpoint.save({str(tmp_path)!r}, fixture_state(square))
        for size in (5, 3, 1):
            mesh = ht.ProcessMesh(range(5 - size, 5))
            if mesh.rank is not None:
                state = ht.checkpoint.load({str(tmp_path)!r}, mesh)
                assert_is_fixture(state)
                assert state["u"].placements == (ht.Shard(0),) and state["u"].mesh.size == size
    """
    succeeds(run_script(5, source))
