"""The rules that keep ranks together under ht.jit, and every result equal to the eager one."""

import gc
import sys
import threading
import tracemalloc
import warnings
from collections import Counter

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.record import cuts, log, recorder
from hpctensor.jit.record.trie import TRIE
from hpctensor.jit.schedule import chains
from hpctensor_kernels.cpu.pool import POOL
from tests.support.device import DEVICE, on_host
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("uncompiled")]
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it concerns NumPy's blocks")

FIELD = np.random.default_rng(5).random((24, 12))


def replicated(array):
    return ht.shard_tensor(array, placements=[ht.Replicate()] * ht.zeros(1).mesh.ndim)


def kernels(p):
    return sum(use.calls for name, use in p.operators.items() if name.startswith("jit "))


def reasons(p):
    found = Counter()
    for (_, _, reason), count in p.flushes.items():
        found[reason] += count
    return found


def assert_block(tensor, expected):
    np.testing.assert_array_equal(on_host(tensor.local), expected[tensor.local_slices])


# What is sent never depends on one rank's references.


@pytest.mark.parametrize("how", ["stored", "returned", "viewed", "in a cycle"])
@pytest.mark.parametrize("tiled", [False, True])
def test_one_rank_may_keep_a_temporary(mesh, how, tiled, monkeypatch):
    if tiled:
        monkeypatch.setattr(chains, "LARGE_BYTES", 0)
        monkeypatch.setattr(chains, "THICKNESS", 1)
    kept, last = [], mesh.rank == mesh.size - 1

    def step(u, v, keep):
        side = u[:-2] + u[2:]
        v[1:-1] = u[1:-1] + 0.25 * side
        u[1:-1] = v[2:] - v[:-2]
        if keep and how == "in a cycle":
            cycle = [side]
            cycle.append(cycle)
        elif keep and how != "returned":
            kept.append(side if how == "stored" else side[::-1].T[:, ::-1].T)
        return side if keep and how == "returned" else None

    jitted, tensors, arrays = (
        ht.jit(step),
        [ht.asarray(FIELD), ht.asarray(-FIELD)],
        [FIELD.copy(), -FIELD],
    )
    for keep in (False, False, False, last, last, not last, True):
        expected = arrays[0][:-2] + arrays[0][2:]
        step(*arrays, False)
        for side in [jitted(*tensors, keep), *kept]:
            if side is not None:
                assert_block(side, expected)
        kept.clear()
        assert_matches(tensors, arrays, exact=True)


def test_ranks_agree_only_where_it_matters(line):
    """Straight pure code can't keep different results, and aligned results are stored without a word."""

    class Model:
        rate = 0.5

        def rolled(self, u):
            return (ht.roll(u, 1, 0) + ht.roll(u, -1, 0)) * type(self).rate + u

    def pure(u):
        u[1:-1] = (u[:-2] + u[2:]) * 0.5

    def impure(u):
        u[1:-1] = (u[:-2] + u[2:]) * Model.rate

    for function, agreements in [(pure, 0), (Model().rolled, 0), (impure, 1)]:
        with ht.profile() as p:
            ht.jit(function)(ht.asarray(FIELD))
        expected = {"halo": 1, "status": agreements} if line.size > 1 else {}
        assert (kernels(p), p.collectives) == (1, +Counter(expected))


@pytest.mark.parametrize("negations", [1, 3, 6])
def test_one_rank_may_take_the_memory_of_a_replicated_operand(line, negations):
    def step(u, v, k):
        b = u * k
        if line.rank == 0:
            assert np.asarray(k)[0] == 2
        b = b * k
        for _ in range(negations):
            b = -b
        jump = abs(b[2:] - b[:-2])
        v[1:-1] = u[1:-1] - jump
        return jump, v

    tensors = ht.asarray(FIELD), ht.zeros(FIELD.shape), replicated(np.array([2.0]))
    assert_matches(ht.jit(step)(*tensors), step(FIELD, 0 * FIELD, np.array([2.0])), exact=True)


def test_ranks_may_have_different_helpers(line):
    note = [].append if line.rank == 0 else (lambda value: None)
    turns = (lambda n: iter(range(n))) if line.rank == 0 else range
    tag = object() if line.rank == 0 else None

    def noting(u, v):
        v[1:-1] = u[1:-1] + 0.5 * (u[2:] - u[:-2])
        note(0)

    def turning(u, v):
        for _ in turns(1):
            v[1:-1] = u[1:-1] + 0.5 * (u[2:] - u[:-2])

    def tagging(u, v):
        v[1:-1] = u[1:-1] + 0.5 * (u[2:] - u[:-2])
        return tag

    for step in (noting, turning, tagging):
        step(FIELD, expected := 0 * FIELD)
        ht.jit(step)(ht.asarray(FIELD), v := ht.zeros(FIELD.shape))
        assert_matches(v, expected, exact=True)


# Cuts are a pure function of the log.


def diffuse(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.1 * (u[:-2] - 2 * u[1:-1] + u[2:])


def relax(u, steps):
    for _ in range(steps):
        mean = 0.5 * (ht.roll(u, 1) + ht.roll(u, -1))
        u = u + 0.1 * (mean - u)
    return u


@pytest.mark.parametrize(("loop", "flushes"), [(diffuse, 4), (relax, 5)])
def test_a_long_loop_repeats_its_segments_whatever_a_rank_has_cached(line, loop, flushes):
    sides = []
    for function in (loop, ht.jit(loop)):
        u = ht.asarray(FIELD[:, 0])
        if line.rank == 0:
            TRIE.clear()
        with ht.profile() as p:
            result = function(u, 300)
        sides.append(u if result is None else result)
    assert_matches(sides[1], sides[0].numpy(), exact=True)
    assert reasons(p) == {"the log is full": flushes, "the function returns": 1}
    assert kernels(p) == 300 and len(TRIE.segments) <= 3


@pytest.mark.one_rank
def test_a_log_without_a_period_is_cut_too(line, monkeypatch):
    monkeypatch.setattr(cuts, "CHECKS", (8, 16))
    monkeypatch.setattr(cuts, "LONGEST", 40)
    monkeypatch.setattr(TRIE.root, "limit", 40)

    def shrink(u):
        for _ in range(100):
            u = u[1:] + 1
        return u

    with ht.profile() as p:
        assert_matches(ht.jit(shrink)(ht.zeros(103)), np.full(3, 100.0))
    assert reasons(p)["the log is full"] == 2


@on_cpu
@pytest.mark.one_rank
@pytest.mark.parametrize("source", ["random", "NumPy", "replicated", "from_local"])
def test_a_loop_takes_bounded_memory(line, monkeypatch, source):
    monkeypatch.setattr(recorder, "HELD_BYTES", 1 << 18)

    @ht.jit
    def noisy(u, steps):
        make = {
            "random": lambda: ht.random.random(u.shape),
            "NumPy": lambda: np.ones(u.shape),
            "replicated": lambda: ht.sin(start),
            "from_local": lambda: ht.from_local(np.ones(u.shape), spec=u.spec),
        }[source]
        start = u.copy()
        for _ in range(steps):
            u += make()

    peaks = []
    for steps in (40, 40, 400):
        u = (replicated if source == "replicated" else ht.asarray)(np.zeros(1 << 13))
        POOL.clear()
        tracemalloc.start()
        noisy(u, steps)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1] < 32 * u.nbytes


# One log for each mesh and thread.


@pytest.mark.mpi(min_size=2)
def test_work_on_a_part_of_the_mesh_leaves_the_rest_pending(line):
    part = ht.ProcessMesh([0])

    @ht.jit
    def step(u):
        v = ht.roll(u, 1, 0) + 1
        if line.rank == 0:
            assert float((ht.ones(4, mesh=part) * 2).sum()) == 8
            ht.flush(part)
        assert "pending" in repr(v)
        return (v * 2).reshard([ht.Shard(0)], mesh=part), v

    moved, v = step(ht.asarray(FIELD))
    assert_matches(v, np.roll(FIELD, 1, 0) + 1, exact=True)
    assert_block(moved, 2 * (np.roll(FIELD, 1, 0) + 1))


@pytest.mark.one_rank
@on_cpu
def test_another_thread_waits_for_pending_work_or_is_told(line, monkeypatch):
    monkeypatch.setattr(log, "PATIENCE_SECONDS", 0.2)
    seen = []

    def read(u):
        try:
            seen.append((u + 0).tolist())
        except RuntimeError as error:
            seen.append(str(error))

    @ht.jit
    def hand_over(u, join):
        u += 1
        (thread := threading.Thread(target=read, args=[u])).start()
        if join:
            thread.join()
        return thread

    u = ht.zeros(2)
    hand_over(u, True)
    monkeypatch.setattr(log, "PATIENCE_SECONDS", 60)
    hand_over(u, False).join()
    assert "call ht.flush() there" in seen[0] and seen[1] == [2, 2]


def test_files_are_written_and_read(line, tmp_path):
    from mpi4py import MPI

    folder = MPI.COMM_WORLD.bcast(tmp_path)

    @ht.jit
    def run(u):
        for n in range(2):
            u += 1
            ht.save(folder / f"{n}.npy", u * 2)
            ht.checkpoint.save(folder / f"state{n}", {"u": u})
        return ht.load(folder / "0.npy") + 1, ht.checkpoint.load(folder / "state1")["u"] + 1

    assert_matches(run(ht.asarray(FIELD)), [(FIELD + 1) * 2 + 1, FIELD + 1 + 1 + 1], exact=True)
    MPI.COMM_WORLD.Barrier()


# What one rank may do alone stays safe.


def test_one_rank_may_read_and_compute_on_replicated_tensors(mesh):
    @ht.jit
    def step(u, table):
        total, scaled = (u * u).sum(), table * 3 + 1
        v = ht.roll(u, 1, 0) * scaled
        scaled += 1
        if mesh.rank == 0:
            assert f"{total:.3f}" == f"{(FIELD * FIELD).sum():.3f}" and total / 2 > 0
            assert (scaled * 2 - 1).tolist() == (6 * np.arange(12.0) + 3).tolist()
            assert str(scaled[:1]) == "[2.]" and np.asarray(scaled)[0] == 2
        assert "pending" in repr(v)
        return v + 1, ht.exp(scaled * 0.1).sum()

    v, total = step(ht.asarray(FIELD), replicated(np.arange(12.0)))
    assert_matches(v, np.roll(FIELD, 1, 0) * (np.arange(12.0) * 3 + 1) + 1, exact=True)
    assert_matches(
        total, ht.exp((replicated(np.arange(12.0)) * 3 + 1 + 1) * 0.1).sum().numpy(), exact=True
    )


def test_replicated_work_fuses_too(line):
    x = replicated(FIELD)
    with ht.profile() as p:
        result = ht.jit(lambda x: (x + 1) * x - 2)(x)
    assert list(p.operators) == ["jit <lambda>"] and kernels(p) == 1
    assert_matches(result, (FIELD + 1) * FIELD - 2, exact=True)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda u: abs(u - 1).max(),
        lambda u: (u * u).sum(),
        lambda u: ht.sum(u * u, axis=None),
        lambda u: (u * 2).mean(),
        lambda u: ht.vdot(u + 1, u),
        lambda u: ht.linalg.norm(u - 1),
    ],
)
def test_a_reductions_temporary_is_not_stored(line, reduce):
    u = ht.asarray(FIELD)
    fused = ht.explain(ht.jit(reduce), u, show=False).stages[0]
    assert len(fused.operators) > 1 and [spec.ndim for spec in fused.results] == [0]
    assert_matches(ht.jit(reduce)(u), reduce(u).numpy())


def test_a_reductions_named_operand_is_stored(line):
    @ht.jit
    def both(u):
        gap = u[1:] - u[:-1]
        return gap.max(), gap

    assert_matches(both(ht.asarray(FIELD)), (np.diff(FIELD, axis=0).max(), np.diff(FIELD, axis=0)))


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
        return ht.sin(read)

    assert_matches(ht.jit(step)(x, other), np.sin(FIELD + 1))
    assert_matches(ht.jit(step)(other, x), np.sin(FIELD + 2))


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
        v = ht.sin(u * 2 + 1)
        return v * (v - 1).max() + 1

    u, first = ht.asarray(FIELD), step.__wrapped__.__code__.co_firstlineno
    told = ht.explain(step, u, show=False)
    with ht.profile() as p:
        step(u)
    expected = [(first + 2, "sin needs values"), (first + 3, "max makes a replicated result")]
    flushes = [stage.flush for stage in told.stages if stage.flush]
    assert [(at.number, why) for at, why in flushes[:2]] == expected
    assert [(at.number, why) for _, at, why in p.flushes][:2] == expected
    assert flushes[2][1] == "the function returns"
    for text in (str(told), p.summary()):
        assert f"ends at test_rules.py:{first + 2}, because sin needs values" in text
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
    def count(function):
        calls = Counter()
        function(x), function(x)
        gc.disable()
        sys.setprofile(lambda frame, event, _: calls.update([event]))
        try:
            function(x)
        finally:
            sys.setprofile(None)
            gc.enable()
        return calls["call"]

    def products(x):
        for _ in range(50):
            x = x @ x

    x = ht.zeros((4, 4))
    assert count(ht.jit(products)) < 1.6 * count(products)
