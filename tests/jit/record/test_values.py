"""The rules that keep every value under ht.jit equal to the eager one."""

import warnings

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.record.trie import TRIE
from tests.support.calls import python_calls
from tests.support.device import DEVICE
from tests.support.oracle import assert_matches
from tests.support.recording import FIELD, assert_block, kernels, on_cpu, replicated

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("checked_kernels")]


# Nothing flushes behind the user's back.


def test_raw_memory_needs_a_flush(line):
    @ht.jit
    def step(u, w):
        v = u + 1
        w[...] = 0
        for pending in (v, v[1:], w, u):  # A write to u's memory would reach v.
            with pytest.raises(RuntimeError, match=r"ht\.flush\(\) on every rank"):
                _ = pending.local
        assert "<pending>" in repr(v) and "<pending>" in str(w) and "pending" not in repr(u)
        ht.flush()
        assert_block(v, FIELD + 1)
        u.local[...] = 5
        return u + v

    assert_matches(step(ht.asarray(FIELD), ht.ones(4)), 5 + (FIELD + 1), exact=True)
    ht.flush()
    with pytest.raises(TypeError, match="must be a ProcessMesh"):
        ht.flush(ht.ones(2))


def test_an_operator_that_runs_at_once_sees_writes_through_another_wrapper(line):
    x = ht.asarray(FIELD)
    other = ht.from_local(x.local, spec=x.spec)

    def step(written, read):
        written += 1
        return ht.i0(read)

    assert_matches(ht.jit(step)(x, other), np.i0(FIELD + 1))
    assert_matches(ht.jit(step)(other, x), np.i0(FIELD + 2))


def test_a_write_through_a_tied_copy_reaches_the_hosts_array(line):
    host = np.zeros(6)
    u = ht.from_local(line.backend.bring(host))

    @ht.jit
    def step(u):
        before, rows = u + 5, u.reshape(3, -1)
        rows += 1
        return before, u * 2

    size = 6 * line.size
    assert_matches([*step(u), u], [np.full(size, 5.0), np.full(size, 2.0), np.ones(size)])


# Operands are read as they were at the call.


def test_later_changes_do_not_reach_a_recorded_operator(mesh):
    def step(xp, u, t, row):
        array = np.ones(12)
        r = u * t + array + row[::-1]
        t += 1
        array[:] = 7
        row[3:] = -1
        s = r * t + array + row
        row.sort()
        u[...] = xp.sin(t)
        return r, s, u * row

    tensors = ht.asarray(FIELD), ht.array(2.0), replicated(np.arange(12.0))
    assert_matches(
        ht.jit(step)(ht, *tensors), step(np, FIELD.copy(), np.array(2.0), np.arange(12.0))
    )


def test_the_grad_mode_is_that_of_the_call(line):
    @ht.jit
    def step(x):
        with ht.no_grad():
            constant = x * 2
        return x * constant

    x = ht.asarray(FIELD).requires_grad_()
    step(x).backward()
    assert_matches(x.grad, 2 * FIELD)


@on_cpu
def test_the_error_state_is_that_of_the_call(line):
    def divide(x, how):
        with np.errstate(divide=how):
            return 1 / x

    zeros, jitted = ht.zeros(8), ht.jit(divide)
    with warnings.catch_warnings(action="error"):
        assert jitted(zeros, "ignore").tolist() == [np.inf] * 8
    with np.errstate(divide="ignore"), pytest.warns(RuntimeWarning, match="divide"):
        jitted(zeros, "warn")
    plain = ht.jit(lambda x: 1 / (x + 0))
    for _ in range(3):
        plain(zeros)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        plain(zeros)


# What can fail on values runs at once.


@on_cpu
def test_errors_reach_the_users_handlers(line):
    @ht.jit
    def step(u, n):
        caught, v = [], u + 1
        for attempt in (
            lambda: v[ht.asarray([0, 99])],
            lambda: (n + 1) ** (n - 9),
            lambda: n.astype("i1") + 1000,
            lambda: ht.linalg.cholesky(-ht.eye(3) * 2),
            lambda: np.errstate(divide="raise")(lambda: v / 0)(),
        ):
            try:
                attempt()
            except (IndexError, ValueError, ArithmeticError) as error:
                caught.append(type(error).__name__)
        return caught, v

    caught, v = step(ht.asarray(FIELD), ht.arange(8))
    assert caught == [
        "IndexError",
        "ValueError",
        "OverflowError",
        "LinAlgError",
        "FloatingPointError",
    ]
    assert_matches(v, FIELD + 1)


@on_cpu
def test_the_users_kernel_sees_current_blocks(line):
    @ht.jit
    def step(u, weights):
        weights += 1
        return ht.local_map(lambda block: block * weights.local, u)

    assert_matches(step(ht.asarray(FIELD), ht.asarray(FIELD)), FIELD * (FIELD + 1), exact=True)


# An exception sends nothing.


def test_a_reduction_that_fails_leaves_its_flush_to_a_collective_call(line):
    @ht.jit
    def step(u, table):
        v = ht.roll(u, 1, 0) + 1
        with pytest.raises(ValueError, match="out has shape"):
            v.sum(out=table)
        if line.rank == 0:
            assert float(table.sum()) == 2
        return v

    assert_matches(step(ht.asarray(FIELD), replicated(np.ones(2))), np.roll(FIELD, 1, 0) + 1)


@pytest.mark.parametrize("where", ["everywhere", "on one rank"])
@pytest.mark.parametrize("then", ["read", "jit", "other", "flush"])
def test_what_an_exception_leaves_is_done_in_the_next_collective_call(line, where, then):
    @ht.jit
    def step(u, fail):
        u[1:-1] = (u[:-2] + u[2:]) * 0.5
        if fail:
            raise KeyError

    u, other, expected = ht.asarray(FIELD), ht.ones(8), FIELD.copy()
    step.__wrapped__(expected, False)
    try:
        with ht.profile() as p:
            step(u, where == "everywhere" or line.rank == 0)
    except KeyError:
        assert p.messages == 0 and ("pending" in repr(u)) == (line.size > 1)
    if then == "jit":
        step(u, False)
        step.__wrapped__(expected, False)
    elif then == "other":
        assert float(other.sum()) == 8
        assert_block(u, expected)
    elif then == "flush":
        ht.flush()
        assert_block(u, expected)
    assert_matches(u, expected, exact=True)
    assert not ht.core.state.WATCHERS


# Scalars and offsets are run-time values.


def test_scalars_and_offsets_need_no_new_segment(line):
    @ht.jit
    def step(history, trace, u, n):
        history[n] = history[n - 1] * 0.5 + u * n
        trace[n : n + 2] = trace[n - 1 : n + 1] + n / 7

    arrays = np.zeros((64, 24)), np.zeros(64), FIELD[:, 0]
    tensors = [ht.shard_tensor(arrays[0], placements=[ht.Shard(1)]), *map(ht.asarray, arrays[1:])]
    for n in range(1, 62):
        step(*tensors, n)
        step.__wrapped__(*arrays, n)
    assert_matches(tensors, arrays, exact=True)
    # One for each owner of the window, and two more where it straddles a cut.
    assert len(TRIE.segments) <= line.size + 2 * (line.size - 1)


def test_a_table_of_results_makes_no_new_logs(line):
    @ht.jit
    def step(u, totals, n):
        u[1:] += 0.5 * u[:-1]
        totals[n] = u.max()
        u *= 0.5

    arrays, sizes = (FIELD.copy(), np.zeros(32)), []
    tensors = [ht.asarray(array) for array in arrays]
    for n in range(32):
        step(*tensors, n), step.__wrapped__(*arrays, n)
        sizes.append(TRIE.size)
    assert_matches(tensors, arrays, exact=True)
    assert sizes[0] == sizes[-1]


@on_cpu
def test_huge_ints_act_as_they_do_eagerly(line):
    x, huge = ht.ones(4, "f4"), 2**60 + 2**36 + 1
    pick = lambda x: ht.where(x + 0 < 0, x, huge)  # noqa: E731
    assert_matches(ht.jit(pick)(x), pick(x).numpy(), exact=True)
    with pytest.raises(OverflowError):
        ht.jit(lambda x: ht.logical_and(x + 0, 2**63))(x)


# Backward and optimizers.


def test_backward_fuses_outside_the_jitted_call(line):
    function = lambda x: (x * x + 1) * x - x / (x + 2)  # noqa: E731
    x, y = (ht.asarray(FIELD).requires_grad_() for _ in range(2))
    function(x).backward()
    result = ht.jit(function)(y)
    with ht.profile() as p:
        result.backward()
    assert list(p.operators) == ["jit <lambda>"] and kernels(p) == 1
    assert_matches(y.grad, x.grad.numpy(), exact=True)


def test_protective_copies_may_differ_between_ranks(line):
    def run(x, keep):
        u, kept = x * 1, []
        for _ in range(3):
            unused = u * u  # It saves u for as long as it lives.
            kept += [unused] * keep
            del unused
            u[1:-1] = u[2:] * u[:-2]
        return u.sum(), kept

    gradients = []
    for form in (run, ht.jit(run)):
        x = ht.asarray(FIELD).requires_grad_()
        form(x, line.rank == 0)[0].backward()
        gradients.append(x.grad)
    assert_matches(gradients[1], gradients[0].numpy())


@pytest.mark.few_ranks
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_whole_training_loop(line, stage):
    def train(x):
        ht.random.seed(0)
        nn = ht.nn
        model = nn.Sequential(nn.Linear(12, 8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 1))
        optimizer, losses = ht.optim.Adam(model.parameters(), 0.01), []
        if stage:
            ht.shard_optimizer(optimizer, stage=stage, axis=0)
        for _ in range(3):
            optimizer.zero_grad()
            loss = ((ht.recompute(model, x * 2) - 1) ** 2).mean()
            loss.backward()
            model[0].weight.grad *= 0.5
            optimizer.step()
            losses.append(loss.item())
        return ht.asarray(losses, "f4"), model.eval()(x), *model.parameters()

    x = ht.asarray(FIELD, "f4")
    assert_matches(ht.jit(train)(x), [t.numpy() for t in train(x)])


# Released behaviour.


def test_arrays_arrive_as_tensors_and_containers_keep_them(line):
    @ht.jit(static="fixed")
    def step(a, pair, named, fixed):
        assert all(type(x) is ht.DTensor for x in (a, pair[0], named["x"][0]))
        assert type(fixed) is np.ndarray and a is pair[0]
        named["x"][0] += 1
        named["sum"] = a + pair[1]

    a, b = np.ones(3), np.zeros(3)
    named = {"x": [b]}
    step(a, (a, 2), named, a)
    assert named["x"][0] is b and named["sum"].tolist() == [3] * 3
    assert b.tolist() == [1] * 3 or DEVICE != "cpu"
    assert ht.jit(lambda history: type(history[0]))([a] * 1000) is np.ndarray


def test_explain_and_profile_say_where_segments_end(line):
    @ht.jit
    def step(u):
        v = ht.i0(u * 2 + 1)
        return v * (v - 1).max() + 1

    u, first = ht.asarray(FIELD), step.__wrapped__.__code__.co_firstlineno
    told = ht.explain(step, u, show=False)
    with ht.profile() as p:
        step(u)
    expected = [(first + 2, "i0 needs values"), (first + 3, "max makes a replicated result")]
    flushes = [stage.flush for stage in told.stages if stage.flush]
    assert [(at.number, why) for at, why in flushes[:2]] == expected
    assert [(at.number, why) for _, at, why in p.flushes][:2] == expected
    assert flushes[2][1] == "the function returns"
    for text in (str(told), p.summary()):
        assert f"ends at test_values.py:{first + 2}, because i0 needs values" in text
    assert (told.messages, told.bytes_sent) == (p.messages, p.bytes_sent)


@pytest.mark.one_rank
def test_a_tensor_that_escapes_from_explain_says_so(line):
    kept = []
    ht.explain(ht.jit(lambda x: kept.append(x + 1)), ht.ones(3), show=False)
    for use in (lambda x: x + 1, ht.jit(lambda x: x + 1), lambda x: x.numpy()):
        with pytest.raises(RuntimeError, match=r"made under ht\.explain"):
            use(kept[0])


@pytest.mark.one_rank
def test_an_unfused_operator_costs_about_what_it_does_eagerly(line):
    def products(x):
        for _ in range(50):
            x = x @ x

    x = ht.zeros((4, 4))
    assert python_calls(ht.jit(products), x) < 1.8 * python_calls(products, x)
