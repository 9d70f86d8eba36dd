"""ht.visualize draws each kind of layout."""

import textwrap

import pytest

import hpctensor as ht
from hpctensor import Partial, Replicate, Shard
from hpctensor.inspection import simulated_mesh

pytestmark = pytest.mark.mpi

PICTURES = [
    ((2, 2), [Shard(1), Shard(0)], (5, 3), """
              0:2   2:3
            +-----+-----+
        0:3 |  0  |  2  |
            +-----+-----+
        3:5 |  1  |  3  |
            +-----+-----+"""),
    ((2, 2), [Shard(0), Shard(0)], (3,), """
           0:1   1:2   2:3
         +-----+-----+-----+
         |  0  |  1  |  2  |
         +-----+-----+-----+
        empty blocks: 3"""),
    ((2, 2), [Partial(), Replicate()], (), """
         +---------------+
         | (0-1) + (2-3) |
         +---------------+"""),
    ((2,), [Shard(0)], (0, 3), "\nempty blocks: 0-1"),
    ((2, 1, 2), [Shard(0), Shard(1), Shard(3)], (2, 1, 9, 4), """
        [0:1, rows, :, columns]
              0:2   2:4
            +-----+-----+
        0:1 |  0  |  1  |
            +-----+-----+
        [1:2, rows, :, columns]
              0:2   2:4
            +-----+-----+
        0:1 |  2  |  3  |
            +-----+-----+"""),
    ((64, 64), [Shard(0), Replicate()], (64,), """
           0:1     1:2       2:3     ...     63:64
         +------+--------+---------+-----+-----------+
         | 0-63 | 64-127 | 128-191 | ... | 4032-4095 |
         +------+--------+---------+-----+-----------+"""),
]  # fmt: skip


@pytest.mark.one_rank
@pytest.mark.parametrize(("extents", "placements", "shape", "picture"), PICTURES)
def test_picture(extents, placements, shape, picture, capsys):
    text = ht.visualize(ht.DTensorSpec(simulated_mesh(extents), placements, shape))
    assert textwrap.dedent(text.partition("\n")[2]) == textwrap.dedent(picture[1:])
    assert capsys.readouterr().out == text + "\n"


@pytest.mark.mpi(min_size=3)
def test_reversed_ranges_and_ranks_outside_are_drawn_by_one_rank_alone(line):
    x = ht.zeros(5, mesh=ht.ProcessMesh([2, 1]))[::-1]
    if line.rank == 0:
        lines = ht.visualize(x, show=False).splitlines()
        assert (lines[1].split(), lines[3].split()[1::2]) == (["0:2", "2:5"], ["1", "2"])
        assert lines[-1].startswith("outside the mesh: 0")
        with pytest.raises(TypeError, match="tensor or a spec"):
            ht.visualize([1])
