"""A transformer trains the same on every mesh, with only the collectives that it needs."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.examples import train_gpt
from hpctensor.examples.transformer import GPT, Config, plan
from tests.conftest import SIZE

pytestmark = pytest.mark.mpi

AXES = ["data", "tensor"]


def training(mesh, sequence, steps=8, layers=1):
    config = Config(len(train_gpt.ALPHABET), 7, 8, 4, layers, 14, dtype=np.float64)
    ht.random.seed(0)
    with mesh:
        model = ht.shard_layer(GPT(config), mesh, plan(config, "tensor", sequence=sequence))
    return train_gpt.train(model, mesh, steps, batch=9, rate=0.1)


@pytest.mark.parametrize("sequence", [False, True])
def test_the_loss_falls_as_on_one_rank(sequence):
    mesh = ht.init_mesh((2, 2) if SIZE == 4 else (1, -1), AXES)
    alone = ht.ProcessMesh([[0]], AXES, comm=mesh.alone().comm)
    serial = list(training(alone, False))
    assert serial[-1] < serial[0] - 0.1
    np.testing.assert_allclose(list(training(mesh, sequence)), serial, rtol=0, atol=1e-9)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("shape", "sequence", "added"),
    [
        ((-1, 1), False, {}),
        ((1, -1), False, {"all_reduce": 4}),
        ((1, -1), True, {"all_gather": 4, "reduce_scatter": 4}),
    ],
)
def test_the_collectives_that_a_block_adds_to_a_step(shape, sequence, added):
    mesh, counts = ht.init_mesh(shape, AXES), []
    for layers in (1, 2):
        steps = training(mesh, sequence, 1, layers)
        with ht.profile() as p:
            next(steps)
        counts.append(p.collectives)
    assert counts[1] - counts[0] == added
