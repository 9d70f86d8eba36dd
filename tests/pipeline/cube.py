"""A job for 2 x 2 x 2 ranks: every schedule, with tensor and data parallelism, equals one rank."""

import functools

import hpctensor as ht
from hpctensor import nn
from hpctensor.parallel import ColwiseParallel, RowwiseParallel
from tests.pipeline.models import SCHEDULES, batch, layers, pair, step_both

mesh = ht.init_mesh((2, 2, 2), ["data", "stage", "tensor"])
columns, rows = ColwiseParallel("tensor"), RowwiseParallel("tensor")
plan = {"0.linear": columns, "1.linear": rows, "3.0": columns, "4.linear": rows, "8": columns}
by_row = functools.partial(ht.shard_tensor, placements=ht.DistAttr(mesh, ["data", None]))


def make():
    model = nn.Sequential(*layers())
    return ht.shard_layer(model, mesh, plan) if model[8].weight.mesh is mesh else model


for schedule in SCHEDULES:
    pipe, whole = pair(mesh, make, axis="stage", schedule=schedule, chunks=3)
    weight = pipe.get_parameter("0.linear.weight")
    assert weight.local.size == (weight.size // 2 if mesh.coordinate[1] == 0 else 0)
    step_both(pipe, whole, *batch(7), place=by_row)
    ht.print0(schedule)
