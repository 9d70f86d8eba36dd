"""Sparse tables on a server, beside a data-parallel model on the trainers."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn, optim, rpc
from tests.support.remote import after, meet, running  # noqa: F401

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("running")]

TABLE = np.random.default_rng(0).normal(size=(20, 4))
BAGS = [[3, 3, 7], [], [19], [0, 7], [5, 6, 3, 1]]
LABELS = np.array([0, 2, 1, 1, 0])


def table():
    return nn.EmbeddingBag.from_pretrained(TABLE, freeze=False, mode="sum", sparse=True)


def dense(mesh):
    layer = nn.Linear(4, 3, dtype=float, mesh=mesh)
    layer.load_state_dict({"weight": TABLE[:3], "bias": TABLE[3, :3]})
    return layer


def arguments(bags):
    starts = np.cumsum([0, *map(len, bags)])[:-1]
    return np.array([index for bag in bags for index in bag], int), starts


@pytest.mark.parametrize("serves_only", [True, False])
def test_training_is_the_serial_programs(running, serves_only):  # noqa: F811
    ranks = range(serves_only and running.size > 1, running.size)
    trainers = ht.ProcessMesh(list(ranks), device=running.device)
    shared = rpc.remote(0, shared_table)
    whole = [table(), dense(None)]
    serial = optim.SGD([p for layer in whole for p in layer.parameters()], 0.3)
    head = dense(trainers)
    if trainers.rank is not None:
        optimizer = rpc.DistributedOptimizer(optim.SGD, [shared, rpc.RRef(head)], lr=0.3)
    for shares in ([3, 2, 0, 0], [0, 0, 1, 4]):  # Uneven, and then the first trainer has nothing.
        serial.zero_grad()
        nn.functional.cross_entropy(whole[1](whole[0](*arguments(BAGS))), LABELS).backward()
        serial.step()
        if trainers.rank is not None:
            stops = [0, *np.cumsum(shares)[: trainers.size - 1], len(BAGS)]
            mine = BAGS[stops[trainers.rank] : stops[trainers.rank + 1]]
            with rpc.context() as ctx:
                pooled = ht.from_local(shared.rpc_sync()(*arguments(mine)), trainers, [ht.Shard(0)])
                rpc.backward(ctx, [nn.functional.cross_entropy(head(pooled), LABELS)])
                found = rpc.get_gradients(ctx)[head.weight].numpy()
                np.testing.assert_allclose(found, whole[1].weight.grad.numpy())
                optimizer.step(ctx)
            np.testing.assert_allclose(head.bias.numpy(), whole[1].bias.numpy())
        meet(running)
        np.testing.assert_allclose(shared.to_here().weight.numpy(), whole[0].weight.numpy())
        meet(running)


SHARED = []


def shared_table():
    return SHARED[0]


@pytest.fixture(autouse=True)
def fresh_table(running):  # noqa: F811
    SHARED[:] = [table()]
    meet(running)


def gradient_of(ctx, ref):
    return rpc.get_gradients(ctx)[ref.local_value().weight]


@pytest.mark.parametrize("fetches", [False, True])
def test_gradients_stay_sparse_across_ranks(fetches):
    remote, local = rpc.remote(after(), table), table()
    optimizer = rpc.DistributedOptimizer(optim.SparseAdam, [remote], lr=0.1)
    with rpc.context() as ctx:
        for bags in (BAGS, BAGS[:1]):
            layer = remote.to_here() if fetches else remote.rpc_sync()
            rpc.backward(ctx, [(layer(*arguments(bags)) ** 2).sum()])
            (local(*arguments(bags)) ** 2).sum().backward()
        found = rpc.rpc_sync(after(), gradient_of, (ctx, remote))
        optimizer.step(ctx)
    assert found.indices().tolist() == [[0, 1, 3, 5, 6, 7, 19]]
    np.testing.assert_allclose(found.values().numpy(), local.weight.grad.values().numpy())
    optim.SparseAdam(local.parameters(), 0.1).step()
    np.testing.assert_allclose(remote.to_here().weight.numpy(), local.weight.numpy())


@pytest.mark.mpi(min_size=2)
def test_another_ranks_parameter_on_a_shared_mesh_is_refused(running):  # noqa: F811
    SHARED[:] = [dense(running)]
    meet(running)
    with pytest.raises(ValueError, match="only its own rank can optimize it"):
        rpc.DistributedOptimizer(optim.SGD, [rpc.remote(after(), shared_table)], lr=0.1)
    meet(running)
