"""Trainers and servers on real ranks."""

import time
import tracemalloc

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn, optim, rpc
from hpctensor.paramserver import GeoSgdPlan
from tests.support.remote import eventually, meet, running  # noqa: F401

pytestmark = pytest.mark.mpi


class Model(nn.Module):
    def __init__(self, rows=40):
        self.table, self.head = nn.Embedding(rows, 4), nn.Linear(4, 1)
        self.scale = nn.Parameter(np.float32(1))
        self.mask = nn.Parameter(np.array([0, -np.inf]), False)
        self.nothing = nn.Parameter(np.zeros((0, 2)))

    def forward(self, rows):
        return ((self.scale * self.head(self.table(np.array(rows))) - 1) ** 2).sum()


def values(model):
    return {name: p.numpy() for name, p in model.named_parameters()}


def train(model, trainer, *batches):
    for rows in batches:
        trainer.zero_grad()
        model(rows).backward()
        trainer.step()


class Tallying(optim.SGD):
    """Adds up what the local steps change."""

    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.02, momentum=0.5, weight_decay=0.01)
        self.model, self.moved = model, dict.fromkeys(values(model), 0.0)

    def step(self):
        before = values(self.model)
        super().step()
        for name, after in values(self.model).items():
            if name != "mask":
                self.moved[name] += after.astype(float) - before[name]


@pytest.mark.parametrize(
    ("dedicated", "options"),
    [(False, {"dispatch": "hash"}), (True, {"dispatch": "size", "max_staleness": 0, "sparse": []})],
)
def test_after_a_flush_all_agree_and_no_update_is_lost(running, dedicated, options):  # noqa: F811
    me, ranks = running.rank, range(running.size)
    trainers, servers = (ranks[1:] or ranks, ranks[:1]) if dedicated else (ranks, ranks)
    ht.random.seed(me)
    model = Model()
    start, optimizer = running.comm.bcast(values(model), trainers[0]), Tallying(model)
    plan = GeoSgdPlan(
        model, optimizer, trainers, servers, push_every=3, min_block_size=8, **options
    )
    server = plan.server() if me in servers else None
    trainer = plan.trainer() if me in trainers else None
    for _ in range(2):
        if trainer:  # Rows from 30 up are never looked up, and only weight decay moves them.
            train(model, trainer, *np.random.default_rng(me).integers(30, size=(7 + 4 * me, 3)))
            trainer.flush()
        moved, state = running.comm.allgather(optimizer.moved), plan.state_dict()
        for name, value in state.items():
            np.testing.assert_allclose(value, start[name] + sum(m[name] for m in moved), atol=1e-5)
        assert (state["table.weight"][30:] != start["table.weight"][30:]).all()
        if trainer:
            np.testing.assert_equal(values(model), state)
        meet(running)
    if server:
        assert server.pushes == {t: 2 * (7 + 4 * t) // 3 for t in trainers}


@pytest.mark.mpi(min_size=2)
def test_sparse_traffic_follows_the_rows_touched(running):  # noqa: F811
    def traffic(rows, touched):
        table = nn.Embedding(rows, 16)
        optimizer = optim.SGD(table.parameters(), lr=0.1, weight_decay=0.1)
        plan = GeoSgdPlan(table, optimizer, range(running.size), [0], push_every=1, max_staleness=0)
        with plan.trainer() as trainer, ht.profile() as p:
            for step in range(5):
                index = np.arange(touched) * running.size + running.rank + step
                trainer.step(lambda: (trainer.zero_grad(), table.weight[index].sum().backward()))  # noqa: B023
                table.weight.grad = None
        return p.bytes_sent, p.bytes_received

    small, large, more = traffic(1000, 20), traffic(30_000, 20), traffic(30_000, 200)
    if running.rank:
        pushed, pulled = 5 * 64, 4 * 64 * (running.size - 1)
        for (sent, received), touched in ((small, 20), (large, 20), (more, 200)):
            assert 0 < sent - pushed * touched * 1.03 < 3000
            assert 0.7 * pulled * touched < received < 1.3 * pulled * touched + 2000
        assert abs(large[0] - small[0]) < 50


def test_steps_and_exchanges_of_a_sparse_table_cost_the_rows_touched(running):  # noqa: F811
    table = nn.EmbeddingBag.from_pretrained(np.zeros((400_000, 2)), False, mode="sum", sparse=True)
    ranks = range(running.size)
    plan = GeoSgdPlan(table, optim.SGD(table.parameters(), 1), ranks, ranks, push_every=2)
    with plan.trainer() as trainer:
        for step in range(8):
            if step == 2:
                meet(running)
                tracemalloc.start()
            trainer.zero_grad()
            table([[step, 399_999 - running.rank]]).sum().backward()
            trainer.step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        meet(running)
    assert peak < 300_000 and table.weight.grad.is_sparse
    expected = np.zeros((400_000, 2))
    expected[:8], expected[-running.size :] = -running.size, -8
    np.testing.assert_allclose(table.weight.numpy(), expected, atol=1e-12)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(("bound", "steps"), [(None, 20), (0, 4), (2, 8)])
def test_a_trainer_runs_ahead_as_far_as_the_bound_allows(running, bound, steps):  # noqa: F811
    model = Model()
    plan = GeoSgdPlan(
        model, optim.SGD(model.parameters()), [0, 1], [1], push_every=2, max_staleness=bound
    )
    trainer = plan.trainer() if running.rank < 2 else None
    PROGRESS[:] = [trainer]
    meet(running)
    if running.rank == 0:
        train(model, trainer, *[[1]] * 20)
    elif running.rank == 1:
        eventually(lambda: rpc.rpc_sync(0, progress) >= steps)
        time.sleep(0.05)
        assert rpc.rpc_sync(0, progress) == steps
    if trainer:
        trainer.flush()  # A trainer that flushes holds nobody back.
        assert trainer.steps == 20 * (running.rank == 0)


PROGRESS = []


def progress():
    return PROGRESS[0].steps


@pytest.mark.mpi(min_size=2)
def test_shutdown_sends_what_a_trainer_has_not_and_releases_the_others(line):
    rpc.init()
    with rpc.local_mesh():
        layer, ranks = nn.Linear(1, 1, bias=False), range(line.size)
        layer.weight.data = [[0.0]]
        optimizer = optim.SGD(layer.parameters(), lr=1)
        trainer = GeoSgdPlan(
            layer, optimizer, ranks, ranks, push_every=2, max_staleness=0
        ).trainer()
        layer.weight.grad = -ht.ones((1, 1), "f4")
        for _ in range(3 if line.rank else 0):
            trainer.step()
        if line.rank == 0:
            trainer.flush()
            assert layer.weight.item() == pytest.approx(3 * (line.size - 1))
    rpc.shutdown()
    with pytest.raises(RuntimeError, match="this trainer is closed"):
        trainer.step()


class Buffered(Model):
    def __init__(self):
        super().__init__()
        self.tied = self.scale
        self.register_buffer("fixed", ht.random.rand(3) + rpc.info().rank)
        self.register_buffer("private", ht.asarray(rpc.info().rank), persistent=False)


def whole(model):
    return {name: x.numpy() for name, x in model.state_dict().items()}


def test_a_checkpoint_with_buffers_resumes_on_other_servers(running, tmp_path):  # noqa: F811
    me, ranks, model = running.rank, range(running.size), Buffered()
    fixed = running.comm.bcast(model.fixed.numpy())
    plan = GeoSgdPlan(model, optim.SGD(model.parameters()), ranks, ranks, min_block_size=8)
    with plan.trainer() as trainer:
        np.testing.assert_equal(model.fixed.numpy(), fixed)
        model.fixed += 1 + me
        train(model, trainer, [me])
    assert np.array_equal(model.fixed.numpy(), fixed + 1) and int(model.private) == me
    np.testing.assert_equal(plan.state_dict(), whole(model))
    with pytest.raises(RuntimeError, match="the trainers have started"):
        plan.load_state_dict(whole(model))
    fresh, trainers, last = Buffered(), ranks[:-1] or ranks, ranks[-1]
    servers = sorted({0, last})
    resumed = GeoSgdPlan(fresh, optim.SGD(fresh.parameters()), trainers, servers, min_block_size=50)
    if me == last:  # A dedicated server, which the trainers must not overtake.
        ht.checkpoint.save(tmp_path / "saved", plan.state_dict())
        state = ht.checkpoint.load(tmp_path / "saved")
        for wrong, text in [({"extra": 1}, "differ in the keys"), ({"tied": [1, 2]}, "'tied' is")]:
            with pytest.raises(ValueError, match=text):
                resumed.load_state_dict(state | wrong)
        resumed.load_state_dict(whole(fresh))
        time.sleep(0.05)
        resumed.load_state_dict(state)
        resumed.server()
    if me in trainers:
        with resumed.trainer():
            np.testing.assert_equal(whole(fresh), whole(model))


@pytest.mark.mpi(min_size=2)
def test_ranks_that_disagree_or_stay_away_are_named(running):  # noqa: F811
    def plan(trainers, servers, model=None):
        model = model or Model()
        return GeoSgdPlan(model, optim.SGD(model.parameters()), trainers, servers)

    me = running.rank
    differing, lonely = plan([0], [1], Model(40 + me)), plan([0, 1], [0])
    if me == 1:
        differing.server()
    if me == 0:
        with running:
            spmd = Model()
        for start, kind, text in [
            (differing.trainer, ValueError, "ranks 0 and 1 differ in their blocks"),
            (differing.server, ValueError, r"is for ranks \[1\], not rank 0"),
            (lonely.state_dict, RuntimeError, "no values until the first trainer"),
            (lambda: lonely.trainer(0.3), TimeoutError, r"ranks \[1\] did not call plan.trainer"),
            (lambda: plan([0], [0, 1]).trainer(0.05), TimeoutError, "must call plan.server"),
            (plan([0], [99]).trainer, ValueError, "the plan has rank 99"),
            (plan([0], [0], spmd).trainer, ValueError, r"inside `with rpc.local_mesh\(\):`"),
        ]:
            with pytest.raises(kind, match=text):
                start()
    meet(running)
