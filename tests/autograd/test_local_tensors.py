"""Gradients through ``from_local`` and ``to_local``."""

import numpy as np
import pytest

import hpctensor as ht
from tests.support.layouts import place, random_spec

pytestmark = pytest.mark.mpi

X = np.arange(1.0, 13).reshape(4, 3)
REPLICATE, PARTIAL, SHARD = [ht.Replicate()], [ht.Partial()], [ht.Shard(0)]


@pytest.mark.parametrize("wrap", [lambda f: f, ht.jit, lambda f: lambda x: ht.recompute(f, x)])
def test_there_and_back(mesh, wrap):
    rng = np.random.default_rng(0)
    for placements in ([ht.Shard(1), ht.Replicate()], [ht.Shard(0)] * 2, [ht.Replicate()] * 2):
        placements = placements[: mesh.ndim]
        x = ht.shard_tensor(X, mesh, placements, requires_grad=True)
        y = wrap(lambda x: ht.from_local((x * 2).to_local() ** 2, mesh, x.placements) + 1)(x)
        y.backward(place(X, random_spec(rng, mesh, X.shape, float, partial=True)))
        np.testing.assert_array_equal(y.numpy(), 4 * X**2 + 1)
        np.testing.assert_array_equal(x.grad.numpy(), 8 * X**2)


@pytest.mark.parametrize("nothing", [lambda shape: ht.zeros(shape).local, ht.zeros])
def test_a_rank_with_no_batch_takes_part(line, nothing):
    weight = ht.shard_tensor(np.ones(3), line, REPLICATE, requires_grad=True)
    with line.alone():
        own = ht.asarray(X if line.rank == 0 else X[:0]).requires_grad_()
        joined = ht.from_local(own if line.rank == 0 else nothing((0, 3)), line, SHARD)

        def loss_of(rows):
            return (rows**2).sum() if len(rows) else ht.zeros(())

        loss = ht.from_local(loss_of((joined * weight).to_local()), line, PARTIAL)
    (found,) = ht.grad(loss, own, retain_graph=True)
    np.testing.assert_array_equal(found.numpy(), 2 * own.numpy())
    loss.backward()
    assert float(loss) == (X**2).sum()
    np.testing.assert_array_equal(weight.grad.numpy(), 2 * (X**2).sum(0))


def test_gradients_of_replicas_and_addends(line):
    x = ht.shard_tensor(X, line, REPLICATE, requires_grad=True)
    (x.to_local(grad_placements=PARTIAL) * (line.rank + 1)).backward()
    np.testing.assert_array_equal(x.grad.numpy(), np.full(X.shape, sum(range(line.size + 1))))
    own = ht.full(2, line.rank + 1.0, mesh=line.alone()).requires_grad_()
    addend = ht.from_local(own, line, PARTIAL).to_local()
    (3 * addend).backward()
    assert addend.tolist() == own.tolist() and own.grad.tolist() == [3, 3]


@pytest.mark.mpi(min_size=2)
def test_disagreements_raise_on_every_rank(line):
    x = ht.shard_tensor(X, line, REPLICATE, requires_grad=True)
    with pytest.raises(RuntimeError, match="grad_placements"):
        (x.to_local() * line.rank).backward()
    with pytest.raises(RuntimeError, match="different calls"):
        (x.to_local(), x.to_local())[line.rank == 0].backward()
    earlier, later = x.to_local(), x.to_local()
    with pytest.raises(RuntimeError, match="different calls"):
        ht.grad(later + earlier if line.rank else later, x)
    with pytest.raises(RuntimeError, match="keep that result"):
        ht.from_local((x.to_local(), x.detach().to_local())[line.rank == 0], line, PARTIAL)
    with pytest.raises(ValueError, match="must be equal"):
        ht.from_local(x.to_local() * line.rank, line, REPLICATE)
    with pytest.raises(ValueError, match="don't fit"):
        x.to_local(grad_placements=SHARD)
    with pytest.raises(TypeError, match="each rank alone"):
        ht.from_local(x, line, SHARD)


@pytest.mark.mpi(min_size=2)
def test_a_rank_whose_own_loss_skips_its_block_raises_with_the_others(line):
    x = ht.shard_tensor(X, line, SHARD, requires_grad=True)
    own = ht.ones(3, mesh=line.alone()).requires_grad_()
    block = x.to_local()
    (block.detach() * own).sum().backward()  # All skip it.
    with pytest.raises(RuntimeError, match="different calls"):
        (block * own if line.rank else own).sum().backward()
    (block * own).sum().backward()
    assert x.grad.tolist() == np.ones(X.shape).tolist()


def test_other_derivatives_raise(line):
    def f(x):
        return (ht.from_local(x.to_local() ** 3, line, SHARD)).sum()

    x = ht.asarray(X)
    np.testing.assert_array_equal(ht.grad(f)(x).numpy(), 3 * X**2)
    with pytest.raises(NotImplementedError, match="jvp"):
        ht.jvp(f, (x,), (x,))
    with pytest.raises(NotImplementedError, match="second derivative"):
        ht.grad(lambda x: ht.grad(f)(x).sum())(x)
