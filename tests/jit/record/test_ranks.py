"""The rules that keep ranks together under ht.jit."""

import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.record import cuts, log, recorder
from hpctensor.jit.record.trie import TRIE
from hpctensor.jit.schedule import chains
from hpctensor_kernels.cpu.pool import POOL
from tests.support.oracle import assert_matches
from tests.support.recording import FIELD, assert_block, kernels, on_cpu, reasons, replicated

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("checked_kernels")]


# What is sent never depends on one rank's references.


@pytest.mark.parametrize("how", ["stored", "returned", "viewed", "in a cycle"])
@pytest.mark.parametrize("tiled", [False, True])
def test_one_rank_may_keep_a_temporary(mesh, how, tiled, monkeypatch):
    if tiled:
        monkeypatch.setattr(chains, "LARGE_BYTES", 0)
        monkeypatch.setattr(chains, "THICKNESS", 1)
        monkeypatch.setattr(chains, "MARGIN", 100)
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


def test_one_rank_may_keep_the_inner_of_two_rolls(mesh):
    kept = []

    @ht.jit
    def step(u):
        inner = ht.roll(u, 3, 0)
        kept.extend([inner] * (mesh.rank == 0))
        return ht.roll(inner, -2, 0) + u

    assert_matches(step(ht.asarray(FIELD)), np.roll(FIELD, 1, 0) + FIELD, exact=True)
    for inner in kept:
        assert_block(inner, np.roll(FIELD, 3, 0))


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


@pytest.mark.few_ranks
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
            "replicated": lambda: ht.i0(start),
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
