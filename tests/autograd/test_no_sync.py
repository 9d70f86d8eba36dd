"""Gradient accumulation that reduces once."""

import contextlib

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn

pytestmark = pytest.mark.mpi

BATCHES = np.random.default_rng(0).integers(9, size=(3, 5))


class Model(nn.Module):
    def __init__(self):
        ht.random.seed(0)
        self.sparse, self.tied = nn.Embedding(9, 4, sparse=True), nn.Embedding(9, 4, sparse=True)
        self.dense, self.hidden, self.rare = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.stacked = nn.Linear(4, 8, bias=False)

    def forward(self, ids, first):
        x = ht.tanh(self.hidden(self.sparse(ids) + self.dense(ids) + self.tied(ids)))
        x = x @ self.stacked.weight[:4] + x @ self.stacked.weight[4:]
        return (((self.rare(x) if first else x) @ self.tied.weight.T) ** 2).mean()


def trained(mesh, stage, context, wrap=lambda f: f):
    """Return the weights after two steps, and the collectives of each backward pass in the second."""
    model = Model().double()
    optimizer = ht.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    optimizer = ht.shard_optimizer(optimizer, stage) if stage else optimizer
    backward = wrap(lambda loss: loss.backward())
    for clips in (True, False):
        optimizer.zero_grad(set_to_none=False)
        counts = []
        for at, ids in enumerate(BATCHES):
            loss = wrap(model)(ht.asarray(ids), at == 0)
            float(loss)
            with context(model) if at < 2 else contextlib.nullcontext(), ht.profile() as profile:
                backward(loss)
            counts.append({k: n for k, n in profile.collectives.items() if k != "status"})
        assert model.hidden.weight.grad.spec.partial == ()
        if clips:
            ht.optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return np.concatenate([p.numpy().ravel() for p in model.parameters()]), counts


@pytest.mark.parametrize(
    ("stage", "jit"), [(0, False), (0, True), (1, False), (2, False), (3, False)]
)
def test_only_the_last_pass_reduces(mesh, stage, jit):
    expected, each = trained(mesh, stage, lambda model: contextlib.nullcontext())
    found, counts = trained(mesh, stage, nn.Module.no_sync, ht.jit if jit else lambda f: f)
    np.testing.assert_allclose(found, expected, 1e-10)
    if mesh.ndim == 1 and stage < 3:
        assert counts == [{}, {}, each[2]]
    elif mesh.ndim == 1:  # Backward still gathers parameters, and the tied table's rows.
        assert not any("reduce" in kind for count in counts[:2] for kind in count)
    assert bool(each[0]) == (mesh.size > 1)


def test_a_pending_gradient_is_right_when_all_ranks_use_it(line):
    a, b = (nn.Parameter(np.ones(2, np.float32)) for _ in range(2))
    x = ht.asarray(np.arange(10.0).reshape(5, 2))
    with ht.no_sync([a]):
        (x * a * b).sum().backward()
        assert a.grad.placements == [ht.Partial()] and b.grad.placements == [ht.Replicate()]
        assert a.grad.tolist() == [20, 25]
    with ht.no_sync():
        (x * a * b).sum().backward()
    with ht.profile() as profile:
        ht.optim.clip_grad_value_([a, b], 45)
    assert sum(profile.collectives.values()) == (line.size > 1)
    assert a.grad.local.tolist() == b.grad.local.tolist() == [40, 45]
