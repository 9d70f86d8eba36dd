"""The models of the pipeline tests, and comparing a Pipe with the unsplit model on one rank."""

import numpy as np

import hpctensor as ht
from hpctensor import nn
from hpctensor.pipeline import Namespace, Pipe, pop, skippable, stash

WIDTH = 6
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
mse = nn.functional.mse_loss


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs, dtype=float)


class Apply(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@skippable(stash=["skip"])
class Down(nn.Module):
    def __init__(self):
        self.linear = linear()

    def forward(self, x):
        x = ht.tanh(self.linear(x))
        yield stash("skip", x)
        return nn.functional.dropout(x, 0.3, self.training)


@skippable(pop=["skip"])
class Up(nn.Module):
    def __init__(self):
        self.linear = linear(2 * WIDTH)

    def forward(self, x):
        skip = yield pop("skip")
        return self.linear(ht.concatenate([x, skip], -1))


def layers():
    """Nine layers with nested skips, dropout, a write in place, and a weight tied end to end."""
    outer, inner = Namespace(), Namespace()
    yield (first := Down().isolate(outer))
    yield Down().isolate(inner)
    yield nn.Dropout(0.2, inplace=True)
    yield nn.Sequential(linear(), nn.Dropout(0.1))
    yield Up().isolate(inner)
    yield Apply(ht.sin)
    yield Up().isolate(outer)
    yield nn.Dropout(0.25)
    last = linear()
    last.weight = first.linear.weight
    yield last


def pair(mesh, make=layers, **options):
    """Return a Pipe, and the same model whole on each rank."""
    ht.random.seed(1)
    with mesh.alone():
        whole = nn.Sequential(*make())
    ht.random.seed(1)
    return Pipe(nn.Sequential(*make()), mesh, **options), whole


def batch(*shape):
    return np.random.default_rng(shape).normal(size=(2, *shape, WIDTH))


def assert_same(tensor, whole, note=""):
    """Check this rank's block, if it has one."""
    assert (tensor is None) == (whole is None), note
    if tensor is not None:
        assert (tensor.shape, tensor.dtype) == (whole.shape, whole.dtype), note
        if tensor.mesh.rank is not None:
            block, wanted = tensor.mesh.backend.to_host(tensor.local), whole.numpy()
            np.testing.assert_allclose(
                block, wanted[tensor.local_slices], 1e-9, 1e-12, err_msg=note
            )


def assert_same_state(pipe, whole):
    ours, theirs = pipe.state_dict(keep_vars=True), whole.state_dict(keep_vars=True)
    assert list(ours) == list(theirs)
    for name, tensor in ours.items():
        assert_same(tensor, theirs[name], name)
        assert_same(tensor.grad, theirs[name].grad, f"the gradient of {name}")


def step_both(pipe, whole, x, y, loss_fn=mse, whole_loss_fn=None, place=None, **options):
    """Take a step from one random state, and compare the losses, the states and the generators."""
    before = ht.random.get_state()
    with ht.ones(()).mesh.alone():
        expected = (whole_loss_fn or loss_fn)(whole(ht.asarray(x)), ht.asarray(y))
        expected.backward()
    after = ht.random.get_state()
    ht.random.set_state(before)
    loss = pipe.train_step(*map(place or np.asarray, (x, y)), loss_fn, **options)
    np.testing.assert_allclose(float(loss), float(expected), 1e-11)
    assert ht.random.get_state() == after
    assert_same_state(pipe, whole)
