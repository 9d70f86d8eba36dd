"""Optimizers keep float32 state for half parameters, and lose no small update."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn, optim
from tests.support.files import shared_folder

pytestmark = [pytest.mark.mpi, pytest.mark.parametrize("half", ["float16", "bfloat16"])]


def stepped(optimizer, count, gradient=1e-3):
    ((p,),) = (group["params"] for group in optimizer.param_groups)
    for _ in range(count):
        p.grad = ht.full(p.shape, gradient, p.dtype)
        optimizer.step()
    return p.numpy()


def test_state_does_not_underflow(mesh, half):
    moved = 1 - stepped(optim.Adam([nn.Parameter(ht.ones(5, half))]), 100).astype("f8")
    np.testing.assert_allclose(moved, 0.1, atol=float(ht.finfo(half).eps) / 4)


def test_small_updates_add_up_and_writes_are_noticed(mesh, half):
    p = nn.Parameter(ht.ones(5, half))
    optimizer = optim.SGD([p], 2.0**-13)
    assert stepped(optimizer, 32, 1).tolist() == [1 - 2**-8] * 5
    with ht.no_grad():
        p[1] = 0
    assert stepped(optimizer, 32, 1)[:2].tolist() == [1 - 2**-7, -(2**-8)]


def test_a_run_resumes_exactly_at_another_stage(mesh, half, tmp_path):
    def build(stage, dtype=half):
        ht.random.seed(0)
        model = nn.Linear(3, 5, bias=False).to(half).to(dtype)
        optimizer = optim.AdamW(model.parameters(), amsgrad=True)
        return model, ht.shard_optimizer(optimizer, stage) if stage else optimizer

    folder, (model, optimizer) = shared_folder(tmp_path) / "run", build(1)
    stepped(optimizer, 3, 2.0**-10)
    ht.checkpoint.save(folder, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    model, optimizer = build(3)
    state = ht.checkpoint.load(
        folder, into={"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    )
    optimizer.load_state_dict(state["optimizer"])
    kept = optimizer.state[model.weight]
    assert {x.dtype for x in kept.values() if isinstance(x, ht.DTensor)} == {np.dtype("f4")}
    single = stepped(build(0, "float32")[1], 6, 2.0**-10)
    assert stepped(optimizer, 3, 2.0**-10).tobytes() == single.astype(model.weight.dtype).tobytes()


def test_state_that_was_saved_in_the_half_type_loads(mesh, half):
    optimizer = optim.SGD([p := nn.Parameter(ht.ones(5, half))], 0.25, momentum=0.5)
    old = {"step": 1, "momentum_buffer": ht.ones(5, half)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: old}})
    assert optimizer.state[p]["momentum_buffer"].dtype == "f4"
    assert stepped(optimizer, 1, 0.5).tolist() == [0.75] * 5


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_a_sparse_table_follows_one_in_float32(mesh, half, name):
    def trained(dtype):
        ht.random.seed(0)
        table = (
            nn.Embedding(7, 3, sparse=True, placements=[ht.Shard(0)] * mesh.ndim).to(half).to(dtype)
        )
        optimizer = getattr(optim, name)(table.parameters(), 1e-3, *[0.9] * (name == "SGD"))
        for step in range(6):
            optimizer.zero_grad()
            table(ht.asarray(np.array([1, 5, 1, step]))).sum().backward()
            optimizer.step()
        return table.weight.astype(half).numpy().tobytes()

    assert trained(half) == trained("float32")


def test_an_embeddings_gradient_is_rounded_once(mesh, half):
    for placement in ht.Shard(0), ht.Replicate():
        table = nn.Embedding(4, 2, dtype=half, placements=[placement] * mesh.ndim)
        table(ht.asarray(np.ones(2059, int))).sum().backward()
        assert float(table.weight.grad[1, 0]) == float(np.array(2059.0).astype(table.weight.dtype))
