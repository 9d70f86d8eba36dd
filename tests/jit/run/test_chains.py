"""Chains of stencil runs, tiled together, leave what the eager path leaves, bit for bit."""

import os
import tracemalloc

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.core.trees import map_leaves
from hpctensor.examples.heat import step
from hpctensor.inspection.simulation import simulated_mesh
from hpctensor.jit.record.trie import TRIE
from hpctensor.jit.run import tiling
from hpctensor.jit.schedule import chains, cost
from hpctensor.layout.split import Split
from hpctensor_kernels.cpu import threads, wavefront
from hpctensor_kernels.cpu.pool import POOL
from tests.support import bounds
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

FIRST = int(os.environ.get("HPCTENSOR_TEST_SEED", 0))
SCALE = int(os.environ.get("HPCTENSOR_TEST_SCALE", 1))


@pytest.fixture
def tiled(monkeypatch, line):
    """Let small arrays be tiled, in tiny tiles, and list the chains that run."""
    if line.backend.tiler() is None:
        pytest.skip("this device does not tile")
    bounds.install(monkeypatch)
    monkeypatch.setattr(chains, "LARGE_BYTES", 0)
    monkeypatch.setattr(cost, "STORE", 1)  # Or short stencils would be one kernel.
    monkeypatch.setattr(chains, "THICKNESS", 1)
    monkeypatch.setattr(chains, "MARGIN", 100)
    monkeypatch.setattr(tiling, "SHARE_THICKNESS", 1)
    for name, value in {"CACHE_BYTES": 2000, "TURN_POINTS": 40, "SHORTEST_ROW": 5}.items():
        monkeypatch.setattr(wavefront, name, value)
    ran, call = [], tiling.TiledChain.__call__
    monkeypatch.setattr(
        tiling.TiledChain, "__call__", lambda self, s: (ran.append(self._chain), call(self, s))
    )
    return ran


def random_program(rng, shape):
    """Return a function of three fields and two coefficients."""
    ndim, wraps = len(shape), rng.random() < 0.3

    def statement():
        """Return a function that changes the list of fields."""
        target, a, b = rng.integers(3, size=3)
        reach = rng.integers(0, 3 if ndim < 3 else 2, (2, ndim))
        inside = [(low, n - high) for low, high, n in zip(*reach, shape, strict=True)]
        at, one, two = (
            tuple(slice(low + by, high + by) for (low, high), by in zip(inside, move, strict=True))
            for move in (0 * reach[0], *rng.integers(-reach[0], reach[1] + 1, (2, ndim)))
        )
        dim, shift = int(rng.integers(ndim)), int(rng.choice([-2, -1, 1]))
        edge, source = ((slice(None),) * dim + (i,) for i in [(0, 1), (-1, -3)][rng.integers(2)])
        whole = rng.random() < 0.7

        def value(f, c, line, k):
            weight = c[two] if whole else line[two[-1]]
            return f[a][one] * weight + f[b][two] * k

        def assign(f, c, line, k):
            f[target][at] = value(f, c, line, k)

        def renew(f, c, line, k):
            made = f[a].copy() if whole else ht.zeros_like(f[a])
            made[at] = value(f, c, line, k)
            f[target] = made

        def staged(f, c, line, k):
            flux = f[a] * c + f[b] * k
            f[target][at] = flux[one] * c[at] + flux[two] * k

        def rolled(f, c, line, k):
            new = ht.roll(f[a], shift, dim) * c + ht.roll(f[b], -1, 0) * k
            if whole:
                f[target] = new
            else:
                f[target][...] = new

        def boundary(f, c, line, k):
            f[target][edge] = f[a][source] if whole else k

        def swap(f, c, line, k):
            f[a], f[b] = f[b], f[a]

        def shifted(f, c, line, k):
            f[target][at] = f[a][one]

        def twice(f, c, line, k):
            new = value(f, c, line, k)
            f[target][at], f[b][one] = new, new - f[target][two]

        kinds = [assign, assign, renew, staged, boundary, swap, shifted, twice]
        kinds += [rolled] * 2 * wraps
        return kinds[rng.integers(len(kinds))]

    body, rounds = [statement() for _ in range(rng.integers(1, 5))], rng.integers(1, 5)
    returned = rng.integers(1, 4)

    def program(fields, *others):
        fields = list(fields)
        for _ in range(rounds):
            for change in body:
                change(fields, *others)
        return fields[:returned]

    return program


def uneven(rng, spec):
    """Move the cuts a little, keeping the parts thick."""
    splits = []
    for split in spec.splits:
        cuts = [stop + int(rng.integers(-2, 3)) for _, stop in split.ranges[:-1]]
        ranges = list(zip([0, *cuts], [*cuts, split.extent], strict=True))
        splits.append(Split(split.axes, ranges))
    return spec.replace(splits=splits)


def scattered(x, way):
    """Return an equal tensor whose blocks are column-major, reversed, have gaps, or are float32."""
    if way in (1, 2):
        block = np.flip(np.flip(x.local).copy()) if way == 1 else x.local.repeat(2, -1)[..., ::2]
        return ht.from_local(block, spec=x.spec)
    return x.copy(order="F") if way == 0 else x.astype("f4") if way == 3 else x


def test_random_chains_equal_the_eager_path(mesh, tiled, monkeypatch):
    seeds = range(FIRST, FIRST + 10 * SCALE)
    for seed in seeds:
        rng = np.random.default_rng([seed, *mesh.shape])
        ndim = int(rng.integers(1, 4))
        shape = tuple(rng.integers(*[(90, 200), (40, 70), (24, 30)][ndim - 1], ndim).tolist())
        program, spec = random_program(rng, shape), random_spec(rng, mesh, shape, float)
        if rng.random() < 0.7:  # Otherwise parts may be thin, empty or out of order.
            spec = ht.DTensorSpec(mesh, spec.placements, shape)
            specs = [uneven(rng, spec) if rng.random() < 0.3 else spec for _ in range(4)]
        else:
            specs = [spec] * 4
        values, line = rng.random((4, *shape)), rng.random(shape[-1])
        monkeypatch.setattr(threads, "count", int(rng.choice([1, 1, 2, 6])))
        sides, ways, twin = [], rng.integers(10, size=4), int(rng.random() < 0.15)
        for function in (program, ht.jit(program)):
            *fields, c = map(scattered, map(place, values, specs), ways)
            fields[twin] = fields[0]
            memory = [x.local for x in fields]
            with ht.profile() as p:
                results = function(tuple(fields), c, ht.asarray(line.tolist(), mesh=mesh), 0.3)
            assert all(x.local is block for x, block in zip(fields, memory, strict=True))
            sides.append([*results, *fields, c])
        assert [x.spec for x in sides[0]] == [x.spec for x in sides[1]], seed
        assert_matches(sides[1], [x.numpy() for x in sides[0]], exact=True, note=f"seed {seed}")
        arguments = tuple(fields), c, ht.asarray(line.tolist(), mesh=mesh), 0.3
        told = ht.explain(function, *arguments, show=False)
        assert not told.exact or (told.messages, told.bytes_sent) == (p.messages, p.bytes_sent), (
            seed
        )
    assert len(tiled) >= len(seeds) // 4


def heat(steps):
    def several(u, v, k):
        for _ in range(steps):
            step.__wrapped__(u, v, k)
            u, v = v, u

    return several


def shrinking(u, v, k):
    for _ in range(3):
        u = u[2:, 1:] * k + u[:-2, :-1]
    return u


def components(u, v, k):
    q = ht.stack([u, v])
    for _ in range(2):
        q[0, 1:, :] = q[1, 1:, :] * k + q[1, :-1, :]
        q[1, :, :-1] = q[0, :, 1:] * k + q[0, :, :-1]
    return q


def unseen_components(u, v, k):
    inside = [ht.Shard(axis + 1) for axis in range(u.mesh.ndim)]
    q = ht.empty((2, *u.shape), placements=inside)
    q[0], q[1] = u * k + v, v * k - u
    u[1:] = q[0, 1:] * k + q[1, :-1]
    return u


def column_major(u, v, k):
    u, v = u.copy(order="F"), v.copy(order="F")
    heat(3)(u, v, k)
    return u, v


def narrow_types(u, v, k):
    count, w = (u * 100).astype("i2"), v.astype("f4")
    for _ in range(2):
        count[1:] += count[:-1] * 77
        w[:, 1:] = ht.where(count[:, :-1] > 0, w[:, :-1] * k, -0.0)
    return count, w


def settling(u, v, k):
    heat(4)(u, v, k)
    return abs(u - v).max()


def wrapping(u, v, k):
    for _ in range(2):
        u[...] = ht.roll(u, 1, 0) * k + ht.roll(u, -1, 1)
    return u


FORMS = [shrinking, column_major, narrow_types, settling, wrapping, components, unseen_components]


@pytest.mark.parametrize("function", FORMS)
def test_other_forms_are_tiled_too(mesh, tiled, function, monkeypatch):
    monkeypatch.setattr(threads, "count", 2)
    values, sides = np.random.default_rng(0).random((2, 60, 44)), []
    for form in (function, ht.jit(function)):
        u, v = map(ht.asarray, values)
        sides.append([form(u, v, 0.2), u, v])
    assert tiled
    assert_matches(sides[1], map_leaves(lambda x: x.numpy(), sides[0]), exact=True)


def test_a_rank_outside_the_mesh_takes_no_part(line, tiled):
    part = ht.ProcessMesh(list(range(max(line.size - 1, 1))))
    values, sides = np.random.default_rng(0).random((2, 60, 44)), []
    for form in (shrinking, ht.jit(shrinking)):
        sides.append(form(*(ht.asarray(x, mesh=part) for x in values), 0.2))
    assert tiled and sides[0].spec is sides[1].spec
    np.testing.assert_array_equal(sides[1].local, sides[0].local)


def test_gradients_go_through_a_chain(line, tiled, monkeypatch):
    values = np.random.default_rng(0).random((48, 9))

    def gradient(form):
        start = ht.asarray(values).requires_grad_()
        u = start.copy()
        form(u, start.copy(), 0.2)
        (u * u).sum().backward()
        return start.grad

    chained = gradient(ht.jit(heat(2)))
    assert tiled
    assert_matches(chained, gradient(heat(2)).numpy())
    monkeypatch.setattr(chains.Chain, "pays", False)
    TRIE.clear()
    tiled.clear()
    assert_matches(chained, gradient(ht.jit(heat(2))).numpy(), exact=True)
    assert not tiled


@pytest.mark.parametrize(("rows", "exchanges", "depth"), [(2048, 1, 16), (256, 2, 8), (16, 16, 1)])
def test_a_halo_is_as_deep_as_the_blocks_allow(line, rows, exchanges, depth):
    spec = ht.DTensorSpec(simulated_mesh(64), None, (64 * rows, 1 << 15))
    told = ht.explain(ht.jit(heat(16)), spec, spec, 0.2, show=False)
    arrays, width = (2, 1 << 15) if depth > 1 else (1, (1 << 15) - 2)
    assert told.exact and len(told.stages) == exchanges
    halos = [event for stage in told.stages for event in stage.transfers if event.kind == "halo"]
    assert sum(event.messages for event in halos) == 2 * arrays * exchanges == told.messages - 1
    assert sum(event.bytes_sent for event in halos) == 2 * arrays * 16 * width * 8
    assert (f"{depth} sweeps, tiled together" in str(told)) == (depth > 1)


def test_a_step_in_place_needs_no_whole_scratch_array(line):
    if line.backend.tiler() is None:
        pytest.skip("this device does not tile")
    u = ht.ones((1024 * line.size, 512))
    step(u, u, 0.2)
    POOL.clear()
    tracemalloc.start()
    try:
        step(u, u, 0.2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < u.local.nbytes // 8


@pytest.mark.one_rank
def test_steps_that_make_arrays_with_components_hold_few_at_once(tiled):
    @ht.jit
    def steps(q):
        for _ in range(12):
            old, q = q, ht.empty_like(q)
            for i in range(2):
                q[i] = ht.roll(old[i], 1, 0) + old[1 - i]
        return q

    assert (steps(ht.ones((2, 40, 4))) == 2**12).all()
    made = [sum(result.spec.ndim == 3 for result in chain.results) for chain in tiled]
    assert 0 < max(made) <= 3


def wave(u, old, order):
    def at(x, dim=0, k=0):
        index = [slice(order // 2, n - order // 2) for n in x.shape]
        index[dim] = slice(order // 2 + k, x.shape[dim] - order // 2 + k)
        return x[tuple(index)]

    for _ in range(4):
        offsets = [(dim, k) for dim in range(u.ndim) for k in range(1, order // 2 + 1)]
        at(old)[...] = 0.1 * sum(at(u, *to) + at(u, to[0], -to[1]) for to in offsets) - at(u)
        u, old = old, u


def thomas(x, c, dim):
    x, c = ht.moveaxis(x, dim, 0), ht.moveaxis(c, dim, 0)
    for i in range(1, len(x)):
        x[i] = (x[i] - c[i] * x[i - 1]) / (3 - c[i - 1])


@pytest.mark.few_ranks
@pytest.mark.parametrize(
    ("function", "shape", "option", "pays"),
    [
        (wave, (4096, 4096), 2, True),
        (wave, (1100, 200, 200), 8, False),
        (wave, (600, 1000), 2, False),
        (thomas, (256, 256, 64), 2, True),
        (thomas, (256, 64, 256), 1, False),
    ],
)
def test_the_cost_model_tiles_only_what_memory_limits(line, function, shape, option, pays):
    if line.backend.tiler() is None:
        pytest.skip("this device does not tile")
    arrays = ht.empty(shape), ht.empty(shape)
    plan = ht.explain(ht.jit(function), *arrays, option, show=False)
    assert any(stage.sweeps > 1 for stage in plan.stages) == pays


@pytest.mark.parametrize("shape", [(7, 70, 45), (150, 90)])
def test_a_sweep_along_the_last_dim_is_done_column_by_column(line, tiled, shape):
    values, sides = np.random.default_rng(0).random((2, *shape)), []
    for form in (thomas, ht.jit(thomas)):
        sides.append(x := ht.asarray(values[0]))
        form(x, ht.asarray(values[1]), -1)
    assert tiled
    assert_matches(sides[1], sides[0].numpy(), exact=True)
