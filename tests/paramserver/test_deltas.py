"""The arithmetic of pushes and pulls, with the test deciding when each message arrives."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn
from hpctensor.paramserver.blocks import Block, Variable
from hpctensor.paramserver.deltas import Master, Replica

pytestmark = [pytest.mark.mpi, pytest.mark.one_rank, pytest.mark.usefixtures("line")]


def roles(start, trainers, sparse):
    block = Block("w.block0", Variable("w", start.shape, start.dtype, sparse), 0, len(start), 0)
    live = [nn.Parameter(start) for _ in range(trainers)]
    replicas, master = (
        [Replica(block, x) for x in live],
        Master(block, range(trainers), start.copy()),
    )
    for trainer, replica in enumerate(replicas):
        replica.reset(master.pull(trainer))
    return live, replicas, master


def test_two_trainers_that_moved_by_four_and_two():
    live, replicas, master = roles(np.zeros(1), 2, False)
    live[0].data, live[1].data = [4.0], [2.0]
    seen = []
    for _ in range(60):
        for trainer, replica in enumerate(replicas):
            if piece := replica.push(2):
                master.add(piece, trainer)
        for trainer, replica in enumerate(replicas):
            if piece := master.pull(trainer):
                replica.pull(piece)
        seen.append([master.values.item(), *(x.item() for x in live)])
    assert seen[:2] == [[3, 5, 4], [4.5, 5.5, 5]]
    np.testing.assert_allclose(seen[-1], 6, rtol=1e-14)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_no_interleaving_loses_or_repeats_an_update(sparse, seed):
    random, count = np.random.default_rng(seed), 2 + seed
    expected = random.normal(size=(12, 2))
    live, replicas, master = roles(expected, count, sparse)
    stages, pieces = [0] * count, [None] * count

    def advance(t):
        """Take a trainer's exchange one stage on: push, arrive, answer, apply."""
        if stages[t] == 0:
            pieces[t] = replicas[t].push(count)
        elif stages[t] == 2:
            pieces[t] = master.pull(t)
        elif pieces[t]:
            master.add(pieces[t], t) if stages[t] == 1 else replicas[t].pull(pieces[t])
        stages[t] = (stages[t] + 1) % 4

    for t in random.integers(count, size=300):
        if random.random() < 0.6:
            advance(t)
        else:
            gradient = random.normal(size=(12, 2)) * (random.random((12, 1)) < 0.2)
            drift = random.normal(size=(12, 2)) * (random.random((12, 1)) < 0.05)
            live[t].grad, live[t].data = ht.asarray(gradient), live[t].data + gradient + drift
            expected = expected + gradient + drift
            replicas[t].touch()
        total = master.values + sum(
            x.numpy() - r.snapshot for x, r in zip(live, replicas, strict=True)
        )
        for piece in (p for p, stage in zip(pieces, stages, strict=True) if p and stage == 1):
            total[piece.index] += piece.values
        np.testing.assert_allclose(total, expected, atol=1e-11)
    for t, replica in enumerate(replicas):
        while stages[t]:
            advance(t)
        if piece := replica.drain():
            master.add(piece, None)
    for t, replica in enumerate(replicas):
        replica.pull(master.pull(t))
        np.testing.assert_array_equal(live[t].numpy(), master.values)
        assert replica.drain() is None and master.pull(t) is None
    np.testing.assert_allclose(master.values, expected, atol=1e-11)
