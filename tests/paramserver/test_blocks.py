"""Slicing, dispatch and the plan's checks, none of which communicates."""

import numpy as np
import pytest

from hpctensor import nn, optim
from hpctensor.paramserver import GeoSgdPlan
from hpctensor.paramserver.blocks import Variable, lay_out, slice_rows


@pytest.mark.parametrize(
    ("shape", "servers", "rows"),
    [
        ((16383,), 4, [16383]),
        ((16384,), 4, [8192, 8192]),
        ((1000, 64), 3, [334, 334, 332]),
        ((5, 10000), 4, [2, 2, 1]),
        ((10, 3, 32, 32), 4, [4, 4, 2]),
        ((1, 10**6), 4, [1]),
        ((), 4, [1]),
        ((0, 3), 4, []),
        ((3, 0), 4, []),
    ],
)
def test_slicing(shape, servers, rows):
    assert slice_rows(shape, servers, 8192) == rows


@pytest.mark.parametrize(
    ("dispatch", "servers"),
    [
        ("round_robin", [5, 7, 9, 5, 7, 9, 5]),
        ("hash", [5, 9, 7, 9, 5, 7, 7]),  # From sha256sum, so the same in every process.
        ("size", [7, 9, 7, 9, 7, 5, 9]),
    ],
)
def test_dispatch(dispatch, servers):
    shapes = {"a": (20,), "b": (30, 1), "c": (1, 99), "d": (3,)}
    variables = [Variable(name, shape, np.dtype("f4"), False) for name, shape in shapes.items()]
    blocks = lay_out(variables, (5, 7, 9), 10, dispatch)
    assert [(b.name, b.start, b.stop) for b in blocks[1:4]] == [
        ("a.block1", 10, 20), ("b.block0", 0, 10), ("b.block1", 10, 20),
    ]  # fmt: skip
    assert [block.server for block in blocks] == servers


@pytest.mark.mpi
@pytest.mark.one_rank
def test_a_plan_prints_its_blocks_and_explains_bad_arguments(line):
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 1))
    given = {"model": model, "optimizer": optim.SGD(model.parameters()), "trainers": range(2)}
    given["servers"] = [4, 2, 3]
    assert [" ".join(row.split()) for row in str(GeoSgdPlan(**given)).splitlines()] == [
        "GeoSgdPlan: trainers [0, 1] push to servers [4, 2, 3] every 100 steps",
        "block kind rows size server",
        "0.weight.block0 sparse 0:334 83.5 KiB 4",
        "0.weight.block1 sparse 334:668 83.5 KiB 2",
        "0.weight.block2 sparse 668:1000 83.0 KiB 3",
        "1.weight.block0 dense 0:1 256 B 4",
        "1.bias.block0 dense 0:1 4 B 2",
    ]
    for change, kind, text in [
        ({"model": "net"}, TypeError, "takes an nn.Module"),
        ({"model": nn.ReLU()}, ValueError, "no floating-point parameters"),
        ({"model": model[0]}, ValueError, "that is not the model's"),
        ({"trainers": 2}, TypeError, "trainers must list ranks"),
        ({"trainers": [0, 0]}, ValueError, "distinct ranks"),
        ({"servers": []}, ValueError, "one or more"),
        ({"servers": [-1]}, ValueError, "at least 0"),
        ({"push_every": 0}, ValueError, "push_every must be at least 1"),
        ({"min_block_size": 1.5}, TypeError, "min_block_size must be an integer"),
        ({"max_staleness": -1}, ValueError, "max_staleness must be at least 0"),
        ({"dispatch": "random"}, ValueError, "round_robin, hash, size"),
        ({"sparse": "0.weight"}, TypeError, "must list names"),
        ({"sparse": ["0.table"]}, AttributeError, "no parameter '0.table'"),
    ]:
        with pytest.raises(kind, match=text):
            GeoSgdPlan(**given | change)
