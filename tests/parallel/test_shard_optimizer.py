"""Every stage of a sharded optimizer gives the unsharded result, with less memory on each rank."""

import gc
import tracemalloc

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn, optim
from hpctensor.sharding import cost
from hpctensor_kernels.cpu.pool import POOL
from tests.support.device import on_host

pytestmark = pytest.mark.mpi


class Trusting(optim.Optimizer):
    """A user's optimizer: state from the start, whole-tensor norms, and a look ahead by its closure."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})
        for p in self.param_groups[0]["params"]:
            self.state[p]["trail"] = ht.ones_like(p)

    @ht.no_grad()
    def step(self, closure=None):
        for turn in range(2):
            self.zero_grad()
            with ht.enable_grad():
                loss = closure()
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        p.grad /= 1 + ht.sqrt((p.grad**2).sum())
                        trail = self.state[p].setdefault("trail", ht.zeros_like(p))
                        trail += p.grad
                        p -= group["lr"] * (trail if turn else p.grad)
        return loss


class Model(nn.Module):
    """Uneven sizes, one smaller than the mesh, a scalar, a tied, an unused and a frozen weight."""

    def __init__(self, mesh):
        super().__init__()
        rng = np.random.default_rng(0)

        def new(shape, dim=None, trained=True):
            across = [ht.Replicate() if dim is None else ht.Shard(dim)] * (mesh.ndim - 1)
            placements = [ht.Replicate(), *across]
            return nn.Parameter(rng.normal(size=shape), trained, mesh=mesh, placements=placements)

        self.table, self.up, self.bias = new((7, 5)), new((9, 5), 0), new(9, 0)
        self.down, self.places, self.one = new((9, 5), 0), new((6, 5)), new(1)
        self.scale, self.unused, self.frozen = new(()), new((3, 3)), new(5, trained=False)

    def forward(self, ids):
        x = nn.functional.embedding(ids, self.table) + self.places[:3]
        hidden = nn.functional.linear(x, self.up, self.bias)
        x = (ht.sin(hidden) @ self.down) * self.frozen + self.one
        return hidden, self.scale * x @ self.table.T


def batch(mesh, step):
    ids = np.random.default_rng(step).integers(0, 7, (41, 3))
    return ht.shard_tensor(ids, mesh, [ht.Shard(0), ht.Replicate()][: mesh.ndim])


def train(mesh, make, stage, jit=False):
    model = Model(mesh)
    first, *rest = model.parameters()
    optimizer, forward = make(rest), ht.jit(model) if jit else model
    if stage:
        assert ht.shard_optimizer(optimizer, stage, "x") is optimizer
    optimizer.add_param_group({"params": first, "lr": 0.02})
    for step in range(2):

        def closure(step=step):
            optimizer.zero_grad()
            for half in range(2):
                hidden, out = forward(batch(mesh, 2 * step + half))
                assert hidden.placements[0] == out.placements[0] == ht.Shard(0)
                (out * out).mean().backward()
            optim.clip_grad_norm_(model.parameters(), 5.0)

        optimizer.step(closure)
        optimizer.load_state_dict(optimizer.state_dict())
    return model, optimizer


def adam(params):
    return optim.AdamW(params, 0.01, amsgrad=True)


@pytest.mark.parametrize("make", [adam, Trusting])
def test_stages_give_the_unsharded_result(mesh, make):
    expected, _ = train(mesh, make, 0)
    for stage in (1, 2, 3):
        model, optimizer = train(mesh, make, stage)
        for p, other in zip(model.parameters(), expected.parameters(), strict=True):
            np.testing.assert_allclose(on_host(p.local), other.numpy()[p.local_slices], rtol=1e-10)
            if p.grad is not None:
                np.testing.assert_allclose(p.grad.numpy(), other.grad.numpy(), rtol=1e-9)
            if p.ndim and p.grad is not None:
                kept = [v for v in optimizer.state[p].values() if isinstance(v, ht.DTensor)]
                cut = [t.placements[0].__class__ is ht.Shard for t in (p, p.grad, *kept)]
                assert kept and cut == [stage > 2, stage > 1, *[True] * len(kept)]
                assert p.placements[1:] == other.placements[1:]


def test_stage_3_under_jit(mesh):
    (model, _), (expected, _) = train(mesh, adam, 3, jit=True), train(mesh, adam, 0)
    for p, other in zip(model.parameters(), expected.parameters(), strict=True):
        np.testing.assert_allclose(p.numpy(), other.numpy(), rtol=1e-10)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("stage", "backward", "step"),
    [
        (1, {"all_reduce": 1}, {"all_gather": 2}),
        (2, {"reduce_scatter": 2}, {"all_gather": 2}),
        (3, {"all_gather": 3, "reduce_scatter": 2}, {}),
    ],
)
def test_only_weights_and_their_gradients_travel(line, stage, backward, step):
    # Left to itself, the planner would rather move so small a batch than the weights.
    x = ht.ones((line.size, 44))
    a, b = (ht.ones((44, 44), placements=[ht.Replicate()]).requires_grad_() for _ in range(2))
    optimizer = ht.shard_optimizer(optim.SGD([a, b]), stage)
    with ht.profile() as passes:
        y = x @ a @ b.T
        y.backward()
    stale = x @ a @ b
    with ht.profile() as update:
        optimizer.step()
    assert y.placements == x.placements
    assert (dict(passes.collectives), dict(update.collectives)) == (backward, step)
    with pytest.raises(RuntimeError, match="optimizer step"):
        stale.backward()


@pytest.mark.mpi(min_size=2)
def test_stage_3_gathers_without_a_warning_and_copies_without_a_gather(line, monkeypatch):
    monkeypatch.setattr(cost, "GATHER_BYTES", 64)
    p = nn.Parameter(np.arange(47.0))
    ht.shard_optimizer(optim.SGD([p]), 3)
    x = ht.ones((400, 47))
    assert (x * p).spec is x.spec
    np.testing.assert_array_equal(on_host((x * p[::-1]).local)[0], np.arange(47)[::-1])
    with ht.profile() as profile:
        assert p.copy().spec is ht.zeros_like(p).spec is p.spec
    assert not profile.messages


def memory(stage, width=256, depth=6):
    """Return this rank's bytes between steps and at the peak, in units of all the parameters."""
    x = ht.ones((8, width), "float32")
    for _ in range(2):  # The first turn plans and compiles.
        model = optimizer = None
        gc.collect()
        POOL.clear()
        tracemalloc.stop()
        tracemalloc.start()
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))
        optimizer = optim.Adam(model.parameters())
        if stage:
            ht.shard_optimizer(optimizer, stage)
        POOL.clear()
        tracemalloc.reset_peak()
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    POOL.clear()
    found = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [nbytes / (4 * depth * width * width) for nbytes in found]


@pytest.mark.mpi(min_size=2)
def test_stage_3_divides_memory_by_the_ranks(line):
    held, peak = memory(3)
    objects = 0.1  # What Python's own objects take beside so small a model.
    assert held <= 3 / line.size + objects  # The parameters and two moments.
    assert peak <= 4 / line.size + 0.5 + objects  # With the gradients, and three whole layers.


@pytest.mark.one_rank
def test_wrong_uses(line):
    def sgd(placement):
        return optim.SGD([ht.ones(3, placements=[placement]).requires_grad_()])

    for text, optimizer, *args in [
        ("stage must be", sgd(ht.Replicate()), 4),
        ("unknown mesh axis", sgd(ht.Replicate()), 1, "data"),
        ("every parameter is already", sgd(ht.Shard(0))),
        ("optimizer is already", ht.shard_optimizer(sgd(ht.Replicate()))),
    ]:
        with pytest.raises(ValueError, match=text):
            ht.shard_optimizer(optimizer, *args)
    optimizer = ht.shard_optimizer(Trusting([p := ht.ones(3, placements=[ht.Replicate()])]))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.param_groups[0]["params"][0] is p
