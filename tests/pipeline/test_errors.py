"""Bad arguments raise on every rank before anything runs, and a stage's error reaches every rank."""

import pytest

import hpctensor as ht
from hpctensor import nn
from hpctensor.pipeline import Pipe
from tests.pipeline.models import (
    SCHEDULES,
    Apply,
    Down,
    Up,
    batch,
    layers,
    linear,
    mse,
    pair,
    step_both,
)
from tests.support.jobs import launch, run_script, succeeds


def backward_first(ranks, stages, chunks):
    return [[("B", rank, 0), ("F", rank, 0)] for rank in range(ranks)]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"balance": [1] * 12, "schedule": "interleaved"}, ValueError, "adds up to 12 layers, but"),
        ({"balance": [2, 2, 2, 2, 1]}, ValueError, r"needs a balance with \d stages, not 5"),
        ({"balance": []}, ValueError, "not 0"),
        ({"balance": [9, 0]}, ValueError, "each entry of balance must be at least 1"),
        ({"balance": [4.5, 4.5]}, TypeError, "must be an integer"),
        ({"balance": 9}, TypeError, "must list"),
        ({"schedule": "2f2b"}, ValueError, "unknown schedule '2f2b'"),
        ({"schedule": backward_first}, ValueError, "deadlock"),
        ({"chunks": 0}, ValueError, "chunks must be at least 1"),
        ({"checkpoint": True}, ValueError, "checkpoint must be"),
        ({"axis": "z"}, ValueError, "unknown mesh axis"),
        ({"sequential": Down}, TypeError, "'9' declared 'skip' as stashable, but no layer pops"),
    ],
)
def test_a_bad_argument_changes_nothing(line, options, error, text):
    model, options = nn.Sequential(*layers()), dict(options)
    if "sequential" in options:
        model.append(options.pop("sequential")())
    with pytest.raises(error, match=text):
        Pipe(model, line, **options)
    assert all(p.mesh is line for p in model.parameters())


@pytest.mark.mpi(min_size=2)
def test_bad_models_and_batches(line):
    hooked = nn.Sequential(*layers())
    hooked.register_forward_hook(print)
    for model, error, text in [
        (linear(), TypeError, "takes a Sequential"),
        (hooked, TypeError, "hooks"),
        (layers(), ValueError, "generator needs balance"),
        (nn.Sequential(linear()), ValueError, "can't balance 1 layers"),
    ]:
        with pytest.raises(error, match=text):
            Pipe(model, line)
    with pytest.raises(ValueError, match=r"the same arguments, but they give .*chunks=1.*chunks=2"):
        Pipe(nn.Sequential(*layers()), line, chunks=1 + line.rank)
    pipe, (x, y) = pair(line, chunks=2)[0], batch(4)
    with (
        pytest.raises(ValueError, match="without"),
        (ht.no_grad if line.rank else ht.enable_grad)(),
    ):
        pipe.train_step(x, y, mse)
    for args, error, text in [
        ((x, y[:3], mse), ValueError, r"lengths \[3, 4\]"),
        ((x[line.rank :], None, mse), ValueError, "the whole batch"),
        ((None if line.rank else x, None, mse), TypeError, "on every rank"),
        ((x, y, None), TypeError, "loss_fn must be a function"),
        ((x, y, lambda out, y: out), TypeError, "one real number"),
        ((x, y, lambda out, y: y.sum()), RuntimeError, "does not require a gradient"),
    ]:
        with pytest.raises(error, match=text):
            pipe.train_step(*args)
    with pytest.raises(ValueError, match="moved off its stage"):
        ht.shard_layer(pipe, line)(x)
    pipe.add_module("5", nn.Identity())
    with pytest.raises(ValueError, match="can't be replaced"):
        pipe(x)
    norm = nn.BatchNorm1d(6, dtype=float)
    with pytest.raises(RuntimeError, match="BatchNorm1d changes its 'running_mean'"):
        Pipe([norm] * line.size, line)(x)
    with pytest.raises(TypeError, match="picklable"):
        Pipe([Apply(lambda x: lambda: x)] * line.size, line)(x)


@pytest.mark.mpi(min_size=2)
def test_work_that_needs_ranks_outside_a_stage_does_not_wait_for_them(line):
    x, y = map(ht.shard_tensor, batch(8))
    for reach in y.sum, y.max, y.numpy, lambda: y[::-1] + y, lambda: y.reshard([ht.Replicate()]):
        model = [Apply(lambda x, reach=reach: x * float(reach().sum())) for _ in range(line.size)]
        with pytest.raises(RuntimeError, match="a stage may use only its inputs"):
            Pipe(model, line)(x)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("copied", [False, True])
def test_a_write_in_place_that_would_miss_a_skip(line, copied):
    def make():
        between = [Apply(lambda x: x.copy() if copied else x[:]) for _ in range(line.size - 1)]
        return [Down().eval(), *between, nn.ReLU(inplace=True), Up()]

    pipe, whole = pair(line, make, balance=[1] * (line.size - 1) + [3])
    if copied:
        step_both(pipe, whole, *batch(3))
    else:
        with pytest.raises(RuntimeError, match=r"in place to the tensor .* stashed as 'skip'"):
            pipe.train_step(*batch(3), mse)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_error_in_a_stage_is_raised_everywhere_and_the_pipe_lives_on(mesh, turn, phase):
    schedule = SCHEDULES[2 * turn + mesh.shape[0] % 2]

    def check(x, during):
        if during == phase and len(x) == 2:  # Of 3, 3 and 2 rows.
            raise KeyError("too few")
        return x

    op = ht.custom_op("...->...", lambda x: x + 0, gradient=lambda g, *_: [check(g, "backward")])

    def make():
        first, *rest = layers()
        return [first, Apply(lambda x: op(check(x, "forward"))), *rest]

    stages = mesh.shape[0] * (2 if schedule == "interleaved" else 1)
    balance = [1] * (stages - 1) + [11 - stages]
    pipe, whole = pair(mesh, make, schedule=schedule, chunks=3, balance=balance)
    with pytest.raises(KeyError, match=rf"stage 1 \(layers? '1'.* {phase} of micro-batch 2"):
        pipe.train_step(*batch(8), mse)
    have = mesh.comm.allgather([p.grad is None for p in pipe.parameters()])
    assert have == have[:1] * mesh.size  # So optimizers stay in step.
    pipe.zero_grad()
    step_both(pipe, whole, *batch(9))


FAILING = """
    from hpctensor import nn

    mesh = ht.init_mesh((2, -1))
    ht.pipeline.executor._GRACE_SECONDS = 0.2

    class Faulty(nn.Module):
        def forward(self, x):
            if len(x) == 1 and mesh.rank == mesh.size - 1:
                raise OSError("no luck")
            return x / x.sum()

    pipe = ht.pipeline.Pipe(nn.Sequential(nn.Linear(2, 2), Faulty()), mesh, chunks=2)
    try:
        pipe(ht.ones((3, 2), "f4"))
    except OSError:
        if mesh.size == 2:
            raise
"""


@pytest.mark.parametrize("ranks", [2, 4])
def test_an_error_in_a_stage_ends_the_job(ranks):
    """On 4 ranks it does even if caught, since the stage's other rank waits inside an operator."""
    job = run_script(ranks, FAILING)
    assert job.returncode
    assert "no luck" in job.stderr
    assert "in stage 1 (layer '1'), in the forward of micro-batch 1" in job.stderr


def test_pipeline_by_tensor_by_data_on_eight_ranks():
    assert succeeds(launch(8, "-m", "tests.pipeline.cube", timeout=180)).split() == SCHEDULES


@pytest.mark.mpi
def test_derivatives_by_the_input_are_not_zero_in_silence(line):
    pipe, x = pair(line)[0], ht.asarray(batch(4)[0]).requires_grad_()
    with pytest.raises(NotImplementedError, match="train_step"):
        ht.grad(pipe(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="jvp can't follow"):
        ht.jvp(pipe, x, x)
    with pytest.warns(RuntimeWarning, match="train_step"):
        pipe(x).sum().backward()
