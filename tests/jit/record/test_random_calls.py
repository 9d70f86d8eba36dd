"""One jitted function, called many times on new data and changing state, equals its eager self."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.record import cuts, recorder
from hpctensor.jit.record.trie import TRIE
from hpctensor.jit.schedule import chains
from tests.support.device import DEVICE, on_host
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("checked_kernels")]

FIRST = int(os.environ.get("HPCTENSOR_TEST_SEED", 0))
SCALE = int(os.environ.get("HPCTENSOR_TEST_SCALE", 1))
SHAPE = (32, 6)


def draw_statement(rng, me, ranks):
    """Return a function of the state and the call's tensor. ``alone`` is true on one rank."""
    t, a, b = rng.integers(3, size=3).tolist()
    alone, by = me == rng.integers(ranks), int(rng.integers(1, 3))

    def stencil(s, x):
        side = s.f[a][: -2 * by] + s.f[b][2 * by :]
        s.f[t][by:-by] = 0.25 * side + s.dt * x[by:-by]
        if alone and s.n % 2:
            s.kept.append(side if by == 1 else side.T)

    def renew(s, x):
        rolled = ht.roll(s.f[a], s.n % 3 - 1, by - 1) * 0.5
        s.f[t] = ht.minimum(rolled + x * s.row, 2)
        if alone and s.n % 3 == 0:
            s.kept.append(rolled.detach())

    def garbage(s, x):
        cycle = [s.f[a][1:] - s.f[b][:-1]]
        cycle.append(cycle)
        s.f[t][:-1] += cycle[0] * 0.125
        del cycle
        if alone:
            gc.collect(0)

    def tick(s, x):
        s.dt, s.n = s.dt * 0.9 + 0.01, s.n + 1
        s.row *= 0.5
        s.row += s.clock
        s.clock += 0.125
        s.array[:] = s.noise.random(6)

    def force(s, x):
        s.f[t] += s.array * s.clock

    def branch(s, x):
        top = abs(s.f[a] - x).max()
        if alone:
            s.seen.append(f"{top * 2}")
        if top > 1.1:
            s.f[t] = s.f[t] / top

    def peek(s, x):
        s.row[1:] = s.row[:-1] + s.dt
        if alone:
            s.seen.append((s.row * 2 + 1).tolist() + np.asarray(s.row).tolist())
            repr(s.f[a])

    def masked(s, x):
        s.f[t][x > 0.5] = s.f[a][x > 0.5] * s.dt

    def record(s, x):
        s.f[t][s.n % 32] = s.f[a][(s.n + by) % 32] * 0.5
        s.f[t][s.n % 32, by] += s.dt

    def reshaped(s, x):
        flat = (s.f[a] * 0.5).reshape(-1) if by == 1 else s.f[a].reshape(-1)
        flat[::5] *= 0.5
        s.f[t] = flat.reshape(SHAPE) + ht.i0(x)

    def loop(s, x):
        for _ in range(s.n % 5):
            s.f[t][1:] = 0.5 * (s.f[t][:-1] + s.f[a][1:])

    def folded(s, x):
        s.f[t] = s.f[a] - (s.f[b] * 0.5).max(axis=by - 1, keepdims=True)

    def flushed(s, x):
        ht.flush()
        if alone:
            s.seen.append(repr(s.f[a]))

    kinds = [stencil, stencil, renew, garbage, tick, tick, force, branch, peek, masked, record]
    kinds += [reshaped, loop, folded, flushed]
    return kinds[rng.integers(len(kinds))]


def test_random_calls(mesh, monkeypatch):
    monkeypatch.setattr(cuts, "CHECKS", (12, 24))
    monkeypatch.setattr(chains, "THICKNESS", 1)
    monkeypatch.setattr(chains, "MARGIN", 100)
    drawn = set()
    for seed in range(FIRST, FIRST + (12 if DEVICE == "cpu" else 2) * SCALE):
        rng = np.random.default_rng([seed, *mesh.shape])
        TRIE.clear()
        monkeypatch.setattr(chains, "LARGE_BYTES", int(rng.choice([0, 1 << 30])))
        monkeypatch.setattr(recorder, "HELD_BYTES", int(rng.choice([200, 1 << 30])))
        body = [draw_statement(rng, mesh.rank, mesh.size) for _ in range(rng.integers(4, 9))]
        drawn.update(statement.__name__ for statement in body)
        usual = ht.DTensorSpec(mesh, None, SHAPE)
        specs = [
            random_spec(rng, mesh, SHAPE, float) if rng.random() < 0.3 else usual for _ in range(4)
        ]
        values, sides = rng.random((9, *SHAPE)), []

        def step(state, x, body=body):
            for statement in body:
                statement(state, x)
            state.n += 1

        for function in (step, ht.jit(step)):
            row = ht.shard_tensor(np.ones(6), placements=[ht.Replicate()] * mesh.ndim)
            state = SimpleNamespace(
                f=list(map(place, values[:3], specs)), row=row, clock=ht.array(0.5), array=np.ones(6),
                dt=0.3, n=0, noise=np.random.default_rng(seed), kept=[], seen=[],
            )  # fmt: skip
            for call, x in enumerate(values[3:]):
                function(state, place(x, specs[3]))
                if call % mesh.size == mesh.rank and call % 3 == 2:
                    TRIE.clear()
            sides.append(state)
        eager, jitted = sides
        note = f"seed {seed}: {[statement.__name__ for statement in body]}"
        assert [x.spec for x in jitted.f + jitted.kept] == [x.spec for x in eager.f + eager.kept], (
            note
        )
        assert_matches(
            [*jitted.f, jitted.row], [x.numpy() for x in (*eager.f, eager.row)], True, note
        )
        assert jitted.seen == eager.seen, note
        for ours, theirs in zip(jitted.kept, eager.kept, strict=True):
            np.testing.assert_array_equal(on_host(ours.local), on_host(theirs.local), note)
    assert len(drawn) >= (10 if DEVICE == "cpu" else 4)
