"""What goes wrong on one rank, or differs between ranks, is an error on all of them."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn
from hpctensor.comm import attendance
from tests.support.device import DEVICE
from tests.support.files import raises_everywhere

pytestmark = pytest.mark.mpi(min_size=2)
R, S0 = ht.Replicate(), ht.Shard(0)
VAST = 2**45


def ending_in(value, shape):
    """Ones, and a last element that only one rank holds."""
    array = np.ones(shape, int)
    array.flat[-1] = value
    return ht.asarray(array)


ERRORS = {
    "scan along rows": (ValueError, lambda: ht.power.accumulate(ending_in(-1, (5, 3)), 1)),
    "scan along columns": (ValueError, lambda: ht.power.accumulate(ending_in(-1, (5, 3)), 0)),
    "one vast count": (MemoryError, lambda: ht.repeat(ht.ones(5), ending_in(VAST, 5))),
    "counts that overflow": (ValueError, lambda: ht.repeat(ht.ones(5), ending_in(2**62, 5))),
    "vast beside empty blocks": (MemoryError, lambda: ht.repeat(ht.ones((1, 1)), VAST, 1)),
    "creation": (MemoryError, lambda: ht.zeros((1, VAST))),
    "a ufunc": (MemoryError, lambda: ht.broadcast_to(ht.ones((1, 1)), (1, VAST)) + 1),
}


@pytest.mark.parametrize("kind", ERRORS if DEVICE == "cpu" else [])
def test_one_ranks_error_is_raised_on_all(mesh, kind):
    error, call = ERRORS[kind]
    with raises_everywhere(error, "negative|allocate|too big"):
        call()
    assert ht.ones(5).sum() == 5


class Plain(ht.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        with ht.no_grad():
            for p in self.param_groups[0]["params"]:
                p -= 0.1 * p.grad


OPTIMIZERS = {
    "ours": ht.optim.Adam,
    "a subclass": Plain,
    **{f"stage {n}": lambda p, n=n: ht.shard_optimizer(ht.optim.SGD(p), n) for n in (1, 2, 3)},
}


def seeded_layer(seed):
    ht.random.seed(seed)
    layer = nn.Linear(4, 4)
    ht.random.seed(0)
    return layer


@pytest.mark.parametrize("batch", [ht.ones, np.ones], ids=["sharded", "replicated"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_replicas_that_differ_are_refused_by_the_first_step(mesh, kind, batch, monkeypatch):
    # The last rank's seed differs, or that of a whole row of the mesh.
    layer = seeded_layer(42 + (mesh.coordinate[0] == mesh.shape[0] - 1))
    optimizer = OPTIMIZERS[kind](layer.parameters())
    layer(batch((3, 4), np.float32)).sum().backward()
    with raises_everywhere(
        ValueError, r"shape \(4, 4\), is replicated, but ranks 0 and .*same seed"
    ):
        optimizer.step()
    layer.load_state_dict(seeded_layer(1).state_dict())
    optimizer.step()
    monkeypatch.delattr("hpctensor.optim.replicas.judged")  # Later steps compare nothing.
    optimizer.step()


def test_one_rank_may_train_replicated_tensors_alone(line, monkeypatch):
    def train(seed):
        layer = seeded_layer(seed)
        layer(np.ones((3, 4), np.float32)).sum().backward()
        ht.optim.SGD(layer.parameters()).step()

    for alone in (0, 1):
        with monkeypatch.context() as patch:
            patch.setattr(attendance, "PATIENCE_SECONDS", 0.02)
            patch.setattr(attendance, "_unattended", set())
            if line.rank == alone:
                train(7)
        line.comm.Barrier()
        train(8)  # What the lone rank sent is not taken for this model's checksums.


def test_unequal_copies_are_not_spliced(mesh):
    own, last = mesh.alone(), mesh.rank == mesh.size - 1
    with own:
        unequal = [ht.full(6, last), ht.zeros(6 + last), ht.asarray(1.0 + last)]
        equal = ht.arange(6)
    if mesh.ndim == 2:
        row = mesh["y"]
        unequal += [ht.asarray([0, mesh.coordinate[0]], mesh=row)]  # Only one column differs.
        assert ht.arange(5, mesh=row).reshard(mesh=mesh).tolist() == [0, 1, 2, 3, 4]
    for tensor in unequal:
        with pytest.raises(ValueError, match=r"these differ.*stack them.*ht\.from_local"):
            tensor.reshard(mesh=mesh)
    whole = equal.reshard(mesh=mesh)
    assert (whole + 1).tolist() == (whole + 1).reshard(mesh=own).tolist() == [1, 2, 3, 4, 5, 6]
