"""A resumed run is the unbroken one, however its parts are ordered, built, loaded and sharded."""

import copy
import itertools

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn, optim
from hpctensor.optim import lr_scheduler
from hpctensor.parallel import ColwiseParallel, RowwiseParallel

pytestmark = pytest.mark.mpi


def layers(*names):
    values = {name: np.random.default_rng(ord(name)).normal(size=(3, 3)) for name in names}
    model = nn.Module()
    for name, value in values.items():
        setattr(model, name, nn.Parameter(value))
    return model


def train(model, optimizer, schedule=None, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        ((model.a @ model.b) ** 2).sum().backward()
        optimizer.step()
        if schedule:
            schedule.step()
    return np.stack([model.a.numpy(), model.b.numpy()])


def warm_up(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 3),
        lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


@pytest.mark.few_ranks
def test_any_order_of_layers_building_and_loading(line):
    model = layers("a", "b")
    schedule = warm_up(optimizer := optim.Adam(model.named_parameters(), 0.1))
    train(model, optimizer, schedule)
    saved = copy.deepcopy([part.state_dict() for part in (model, optimizer, schedule)])
    expected = train(model, optimizer, schedule, 3)
    for order in itertools.permutations(["shard", "optimizer", "build", "schedule"]):
        if order.index("build") < order.index("schedule"):
            model = layers("b", "a")
            optimizer = optim.Adam(model.named_parameters(), 0.1)
            for action in order:
                if action == "shard":
                    ht.shard_optimizer(optimizer, 3)
                elif action == "optimizer":
                    optimizer.load_state_dict(saved[1])
                elif action == "build":
                    schedule = warm_up(optimizer)
                else:
                    schedule.load_state_dict(saved[2])
            model.load_state_dict(saved[0])
            assert optimizer.param_groups[0]["param_names"] == ["b", "a"]
            np.testing.assert_allclose(train(model, optimizer, schedule, 3), expected, 1e-12)


@pytest.mark.one_rank
def test_renamed_parameters_load_unless_they_have_moved(line):
    def adam(*groups):
        named = [[(name, getattr(model, name[-1])) for name in names] for names in groups]
        return optim.Adam([{"params": pairs} for pairs in named])

    model = layers("a", "b")
    train(model, together := adam(["a", "b"])), train(model, apart := adam(["a"], ["b"]))
    (wrapped := adam(["module.a", "module.b"])).load_state_dict(together.state_dict())
    assert wrapped.state[model.b]["exp_avg"].tolist() == together.state[model.b]["exp_avg"].tolist()
    (renamed := adam(["net.b", "net.a"])).load_state_dict(wrapped.state_dict())
    assert renamed.state[model.b]["exp_avg"].tolist() == together.state[model.b]["exp_avg"].tolist()
    for other, source in (
        (adam(["module.b", "other.a"]), together), (adam(["b"], ["a"]), apart),
        (adam(["module.b"], ["module.a"]), apart),
    ):  # fmt: skip
        with pytest.raises(
            ValueError, match=r"the state of '(module\.)?a' would go to '(module\.)?b'"
        ):
            other.load_state_dict(source.state_dict())
        assert not other.state


class Wrapper(optim.Optimizer):
    """As Lookahead is usually written, it never calls its base class."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, {}

    def step(self):
        self.inner.step()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Ramp(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base * (self.last_epoch + 1) for base in self.base_lrs]

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_wrapper_is_sharded_and_resumed_with_a_schedule_of_ones_own(line):
    model = layers("a", "b")
    train(model, first := optim.Adam(model.parameters(), 0.1), schedule := Ramp(first))
    saved = copy.deepcopy([part.state_dict() for part in (model, first, schedule)])
    expected = train(model, first, schedule)
    model.load_state_dict(saved[0])
    second = ht.shard_optimizer(Wrapper(optim.Adam(model.parameters(), 0.1)))
    second.load_state_dict(saved[1])
    (schedule := Ramp(second)).load_state_dict(saved[2])
    np.testing.assert_allclose(train(model, second, schedule), expected, 1e-12)


@pytest.mark.one_rank
@pytest.mark.parametrize(
    ("weights", "saved", "loaded"),
    [("f2", "f2", "f2"), ("f2", "f4", "f4"), ("f4", "f8", "f8"), ("f8", "f4", "f8")],
)
def test_an_optimizer_of_ones_own_keeps_the_precision_of_its_state(line, weights, saved, loaded):
    optimizer = optim.Optimizer([p := nn.Parameter(np.ones(2, weights))], {})
    optimizer.state[p]["sum"] = ht.ones(2, saved)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[p]["sum"].dtype == loaded


class Scaled(optim.Optimizer):
    """It knows its parameters by an attribute, and by their identity."""

    def __init__(self, params, frozen):
        super().__init__(params, {"lr": 0.01})
        self.frozen = {id(frozen)}

    @ht.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.steps = getattr(p, "steps", 0) + 1
            if id(p) not in self.frozen:
                p -= 0.01 * getattr(p, "lr_scale", 1) * p.grad


@pytest.mark.parametrize("stage", [1, 3])
def test_a_sharded_step_sees_the_parameters_themselves(line, stage):
    found = []
    for shard in (False, True):
        model = layers("a", "b")
        model.a.lr_scale = 0.25
        model = copy.deepcopy(model)
        optimizer = Scaled(model.parameters(), model.b)
        found.append(train(model, ht.shard_optimizer(optimizer, stage) if shard else optimizer))
        assert (model.a.steps, model.a.lr_scale) == (2, 0.25) and not hasattr(model.b, "lr_scale")
    np.testing.assert_allclose(*found, 1e-12)
    np.testing.assert_array_equal(found[1][1], layers("b").b.numpy())


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_tensor_parallel_checkpoint_loads_in_shares_for_zero(line, tmp_path, stage):
    def build(shape):
        mesh = ht.init_mesh(shape, ["data", "tensor"])
        model = nn.Sequential(nn.Linear(12, 24, bias=False), nn.Linear(24, 12, bias=False))
        ht.shard_layer(
            model, mesh, {"0": ColwiseParallel("tensor"), "1": RowwiseParallel("tensor")}
        )
        return model, optim.Adam(model.parameters())

    folder = line.comm.bcast(tmp_path)
    model, first = build((1, -1))
    model(np.ones((2, 12), "f4")).sum().backward()
    first.step()
    ht.checkpoint.save(folder, {"optimizer": first.state_dict()})
    second = ht.shard_optimizer(build((-1, 1))[1], stage, "data")
    state = ht.checkpoint.load(folder, into={"optimizer": second.state_dict()})["optimizer"]
    with ht.profile() as p:
        second.load_state_dict(state)
    assert not p.messages
    for at, entries in first.state_dict()["state"].items():
        loaded = state["state"][at]["exp_avg"]
        assert loaded.local.size == loaded.size // line.size
        np.testing.assert_array_equal(loaded.numpy(), entries["exp_avg"].numpy())
