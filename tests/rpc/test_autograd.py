"""Gradients and optimizers across ranks, against the same computation on one."""

import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn, optim, rpc
from tests.support.oracle import assert_matches
from tests.support.remote import after, assert_nothing_is_kept, running  # noqa: F401

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("running")]


def weight(seed, requires_grad=True):
    values = np.random.default_rng(seed).random((3, 3))
    return nn.Parameter(values, requires_grad)


def there(steps, function, *args):
    return rpc.rpc_sync(after(steps), function, args)


def here(steps, function, *args):
    return function(*args)


def nested(call, x, y):
    return call(1, operator.matmul, ht.tanh(x), y) + x


def several(x, y):
    return {"sum": x + y, "same": x, "view": y.T[1:], "count": (x > 0).sum(), "unused": x * y}


def residual(call, x, y):
    for layer in range(20):  # A pass that followed each path on its own would take 2^20 steps.
        x = x + call(layer, operator.mul, ht.sin(x), y) / 8
    return x


def unused(call, x, y):
    call(1, operator.mul, x, y)
    return call(2, ht.exp, x)


def picked(call, x, y):
    made = call(1, several, x, y)
    return made["sum"] * made["same"] + made["view"].sum() * made["count"]


def written(call, x, y):
    z = call(1, operator.mul, x, 2)
    z[0] = call(2, ht.cos, y[1])
    return z * z


def blocked(call, x, y):
    return call(1, ht.sign, call(2, ht.exp, y)) * x


PROGRAMS = [
    lambda call, x, y: call(1, nested, call, x, y) * call(2, nested, call, y, x),
    lambda call, x, y: x * y,
    residual, unused, picked, written, blocked,
]  # fmt: skip


def test_gradients_equal_local_ones_and_leave_nothing_behind(running):  # noqa: F811
    def compare(program):
        x, y = weight(running.rank), weight(9)
        with rpc.context() as ctx:
            rpc.backward(ctx, [program(there, x, y).sum()])
            found = rpc.get_gradients(ctx)
        assert x.grad is None and y.grad is None
        program(here, x, y).sum().backward()
        assert {id(p) for p in found} == {id(p) for p in (x, y) if p.grad is not None}
        for p, gradient in found.items():
            assert_matches(gradient, p.grad.numpy())

    for program in PROGRAMS:
        compare(program)
    assert_nothing_is_kept(running)


def gradient_of(ctx, ref):
    return rpc.get_gradients(ctx).get(ref.local_value())


def times(x, ref):
    return x @ ref.local_value()


def test_passes_add_up_in_their_context_and_free_the_graph():
    w, x = rpc.remote(after(), weight, (1,)), weight(2)
    with rpc.context() as ctx:
        loss = (rpc.remote(after(), times, (x, w)).to_here() ** 2).sum()
        rpc.backward(ctx, [loss], retain_graph=True)
        once = there(1, gradient_of, ctx, w).numpy()
        there(2, rpc.backward, ctx, [loss, loss * 2])
        assert_matches(there(1, gradient_of, ctx, w), 4 * once)
        with pytest.raises(RuntimeError, match="a second time"):
            rpc.backward(ctx, [loss])
    a, b = x.numpy(), weight(1).numpy()
    np.testing.assert_allclose(once, 2 * a.T @ a @ b)
    for steps in (0, 1):
        with pytest.raises(RuntimeError, match="is not open"):
            there(steps, rpc.get_gradients, ctx)


def test_concurrent_contexts_do_not_mix(running):  # noqa: F811
    shared, together = rpc.remote(after(), weight, (1,)), threading.Barrier(4)

    def trainer(scale):
        with rpc.local_mesh(), rpc.context() as ctx:
            for _ in range(3):
                loss = there(1, times, scale * ht.ones((1, 3)), shared).sum()
                together.wait(20)
                rpc.backward(ctx, [loss])
            return there(1, gradient_of, ctx, shared).numpy()

    with ThreadPoolExecutor(4) as pool:
        for scale, found in enumerate(pool.map(trainer, range(4))):
            np.testing.assert_array_equal(found, np.full((3, 3), 3.0 * scale))


def test_another_trainers_step_does_not_spoil_a_saved_weight():
    w, x = rpc.remote(after(), weight, (1,)), weight(2)
    optimizer = rpc.DistributedOptimizer(optim.SGD, [w], lr=1)

    def other():
        with rpc.context() as ctx:
            rpc.backward(ctx, [w.to_here().sum()])
            optimizer.step(ctx)

    with rpc.context() as ctx, ThreadPoolExecutor(1) as pool:
        loss = there(1, times, x, w).sum()
        pool.submit(other).result()
        rpc.backward(ctx, [loss])
        assert_matches(rpc.get_gradients(ctx)[x], np.ones((3, 3)) @ weight(1).numpy().T)
    assert_matches(w.to_here(), weight(1).numpy() - 1)


def without_gradient(x):
    return ht.power.accumulate(x)


def test_a_failure_in_the_middle_of_a_pass_stops_all_of_it(running):  # noqa: F811
    def attempt():
        with rpc.context() as ctx:
            y = there(2, ht.exp, there(1, without_gradient, there(2, ht.sin, weight(0))))
            with pytest.raises(NotImplementedError):
                rpc.backward(ctx, [y.sum()])

    attempt()
    assert_nothing_is_kept(running)


@pytest.mark.one_rank
def test_a_gradient_is_never_lost_silently():
    x = weight(0)
    with pytest.raises(RuntimeError, match=r"crossed ranks outside `with rpc.context\(\)`"):
        (there(0, ht.exp, x) * x).sum().backward()
    with rpc.context() as ctx:
        with pytest.raises(RuntimeError, match=r"use rpc\.backward"):
            there(0, ht.exp, x).sum().backward()
        with ht.no_grad():
            assert not there(0, ht.exp, x).requires_grad
        for args, kind, text in [
            ((ctx, x.sum()), TypeError, "a list of tensors"),
            ((ctx, [x]), ValueError, "one element"),
            ((ctx, [x.detach().sum()]), RuntimeError, "does not require a gradient"),
            ((None, [x.sum()]), TypeError, "a context is"),
        ]:
            with pytest.raises(kind, match=text):
                rpc.backward(*args)
        with pytest.raises(RuntimeError, match="don't nest"), rpc.context():
            pass
        with pytest.raises(KeyError, match="no gradient of this context"):
            rpc.get_gradients(ctx)[x]


class Signed:
    """A user's optimizer, which is no subclass of ours."""

    def __init__(self, params, lr):
        self.params, self.lr = params, lr

    @ht.no_grad()
    def step(self):
        for p in self.params:
            if p.grad is not None:
                p -= self.lr * ht.sign(p.grad)


class Decaying(optim.SGD):
    pass


ACCEPTANCE = [
    (optim.Adagrad, {"lr": 0.05}),
    (optim.Adam, {"lr": 0.01, "amsgrad": True}),
    (optim.AdamW, {"lr": 0.05, "amsgrad": True}),
    (optim.SGD, {"lr": 0.05}),
    (optim.SGD, {"lr": 0.001, "momentum": 1, "weight_decay": 1, "nesterov": True}),
    (optim.Adadelta, {"rho": 0.95}),
    (optim.RMSprop, {"lr": 0.05}),
    (optim.Adamax, {"lr": 0.05}),
    (optim.Rprop, {"lr": 0.05}),
    (Signed, {"lr": 0.05}),
]


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_equals_a_local_optimizers(running, frozen):  # noqa: F811
    for cls, options in ACCEPTANCE[running.rank :: running.size]:
        x, y = weight(1), weight(2)
        refs = [rpc.remote(after(1), weight, (3,)), rpc.remote(after(2), weight, (4, not frozen))]
        optimizer = rpc.DistributedOptimizer(cls, refs, **options)
        with rpc.context() as ctx:
            loss = (there(2, times, there(1, times, y, refs[0]), refs[1]) + x).sum()
            rpc.backward(ctx, [loss])
            optimizer.step(ctx)
        local = [weight(3), weight(4, not frozen)]
        (y @ local[0] @ local[1] + x).sum().backward()
        cls(local, **options).step()
        for ref, p, seed in zip(refs, local, (3, 4), strict=True):
            assert_matches(ref.to_here(), p.numpy(), exact=True)
            assert np.array_equal(p.numpy(), weight(seed).numpy()) == (frozen and seed == 4)


def grad_attribute(ref):
    return ref.local_value().grad


def test_a_parameter_without_a_gradient_is_skipped_entirely():
    refs = [rpc.remote(after(), weight, (seed,)) for seed in (1, 2)]
    optimizer = rpc.DistributedOptimizer(Decaying, refs, lr=0.1, momentum=0.9, weight_decay=0.5)
    seen = []
    for used in (refs, refs[:1], refs[:1]):
        with rpc.context() as ctx:
            rpc.backward(ctx, [ref.to_here().sum() for ref in used])
            optimizer.step(ctx)
        seen.append([ref.to_here().numpy() for ref in refs])
    assert not np.array_equal(seen[1][0], seen[2][0]) and np.array_equal(seen[0][1], seen[2][1])
    state = optimizer.optimizers[after()].rpc_sync().state_dict()["state"]
    assert [state[at]["step"] for at in (0, 1)] == [3, 1]
    assert there(1, grad_attribute, refs[0]) is None


def test_a_remote_module_trains(running):  # noqa: F811
    layer, local = rpc.remote(after(), nn.Linear, (3, 1)), nn.Linear(1, 1, bias=False)
    remote, once = layer.remote().parameters(), rpc.RRef(local.parameters())
    optimizer = rpc.DistributedOptimizer(optim.SGD, [remote, once], lr=0.05)
    with pytest.raises(ValueError, match="used up"):
        rpc.DistributedOptimizer(optim.SGD, [layer, once])
    before = [p.numpy() for p in layer.rpc_sync().parameters()]
    x, losses = weight(0, False).astype("f4"), []
    for _ in range(10):
        with rpc.context() as ctx:
            loss = ((local(layer.rpc_sync()(x)) - 1) ** 2).mean()
            rpc.backward(ctx, [loss])
            optimizer.step(ctx)
        losses.append(float(loss))
    assert all(map(operator.gt, losses, losses[1:]))
    assert all((p.numpy() != old).all() for p, old in zip(remote.to_here(), before, strict=True))


class Failing(optim.SGD):
    def __init__(self, params, when):
        super().__init__(params)
        if when == "built":
            raise ValueError(f"can't build on {after(0)}")

    def step(self):
        raise ArithmeticError(f"can't step on {after(0)}")


@pytest.mark.mpi(min_size=3)
def test_every_owners_failure_is_reported(running):  # noqa: F811
    def attempts(refs, first, second):
        with pytest.raises(ValueError, match=rf"(?s)build on {first}.*too.*build on {second}"):
            rpc.DistributedOptimizer(Failing, refs, when="built")
        optimizer = rpc.DistributedOptimizer(Failing, refs, when="stepped")
        with rpc.context() as ctx:
            rpc.backward(ctx, [(refs[0].to_here() @ refs[1].to_here()).sum()])
            with pytest.raises(ArithmeticError, match=rf"(?s)step on {first}.*step on {second}"):
                optimizer.step(ctx)
            assert there(1, grad_attribute, refs[0]) is None
            rpc.DistributedOptimizer(optim.SGD, refs, lr=0.05).step(ctx)
        assert not np.array_equal(refs[0].to_here().numpy(), weight(1).numpy())

    attempts([rpc.remote(after(i), weight, (i,)) for i in (1, 2)], *sorted(map(after, (1, 2))))
    assert_nothing_is_kept(running)


@pytest.mark.one_rank
def test_an_optimizer_explains_bad_parameters(running):  # noqa: F811
    for refs, kind, text in [
        ([], ValueError, "empty parameter list"),
        ([weight(0)], TypeError, r"pass rpc\.RRef\(p\)"),
        ([rpc.RRef("w")], TypeError, "not a str"),
    ]:
        with pytest.raises(kind, match=text):
            rpc.DistributedOptimizer(optim.SGD, refs)


def test_a_gradient_through_a_call_has_no_graph_to_create():
    x = weight(0)
    with rpc.context():
        y = there(1, ht.exp, x)
        with pytest.raises(RuntimeError, match="came from another rank"):
            ht.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="lost its history"):
        ht.grad(there(1, ht.exp, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="jvp can't follow"):
        ht.jvp(lambda x: there(1, ht.exp, x), x, ht.ones_like(x))
