"""Temporaries that are read at other points, and short dims of components, fuse into one kernel."""

import os

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.schedule import chains, statements
from tests.support.device import DEVICE
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("checked_kernels")]

FIRST = int(os.environ.get("HPCTENSOR_TEST_SEED", 0))
SCALE = int(os.environ.get("HPCTENSOR_TEST_SCALE", 1))


def laplacian(p):
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * p[1:-1, 1:-1]


def flux(xp, u, f):
    q = 0.5 * (u[1:] - u[:-1]) * u[1:]
    return u[1:-1] + (q[1:] - q[:-1])


def periodic_flux(xp, u, f):
    face = (u * u + xp.roll(u * u, -1, 0)) * 0.25
    return u - (face - xp.roll(face, 1, 0))


def pull(xp, u, f):
    g = xp.stack([xp.roll(f[:, k], k - 1, 0) for k in range(3)], axis=1)
    rho = g.sum(axis=1, keepdims=True)
    return g + 0.5 * (rho * 0.25 - g)


def filled(xp, u, f):
    rho, equilibrium = xp.sum(f * 0.5, axis=1), xp.zeros_like(f)
    for k in range(3):
        equilibrium[:, k] = rho * (k + u)
    f += equilibrium - f * 0.25
    return f


def padded(mode):
    return lambda xp, u, f: laplacian(xp.pad(u, 1, mode))


ONE_KERNEL = {
    "flux": flux,
    "periodic flux": periodic_flux,
    "Cahn-Hilliard": lambda xp, u, f: laplacian(u * u * u - u),
    "strided": lambda xp, u, f: (u * 2)[::2, ::-1] + 1,
    **{mode: padded(mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")},
    "concatenate": lambda xp, u, f: u - 2 * xp.concatenate([u[-1:], u[:-1]]),
    "stack": lambda xp, u, f: xp.stack([u + 1, u * u, -u], axis=1) * f,
    "norm": lambda xp, u, f: f / xp.sqrt((f * f).sum(axis=1))[:, None],
    "pull": pull,
    "filled": filled,
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_gives_numpys_bits(line, name):
    rng, function = np.random.default_rng(0), ONE_KERNEL[name]
    arrays = rng.random((23, 11)), rng.random((23, 3, 11))
    tensors = [ht.shard_tensor(x, placements=[ht.Shard(0)]) for x in arrays]
    with ht.profile() as profile:
        result = ht.jit(lambda *args: function(ht, *args))(*tensors)
    assert_matches([result, *tensors], [function(np, *arrays), *arrays], exact=True)
    calls = {name: total.calls for name, total in profile.operators.items()}
    assert calls.pop("jit <lambda>") == 1 and set(calls) <= {"empty", "flush"}


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_constant_parts_are_reduced(line, axis):
    def totals(xp, u):
        joined = xp.concatenate([u, xp.zeros_like(u)])
        return xp.pad(u, 1).sum(axis), joined.max(axis), xp.full_like(u, 2).mean(axis)

    values = np.random.default_rng(0).random((40, 70))
    assert_matches(ht.jit(totals)(ht, ht.asarray(values)), totals(np, values))


@pytest.mark.parametrize(("radius", "most"), [(1, 12), (4, 6)])
def test_a_wide_stencil_on_a_padded_array_takes_few_kernels(line, radius, most, monkeypatch):
    def blur(xp, u):
        p, offsets = xp.pad(u, radius), range(2 * radius + 1)
        return sum(p[i : i + 23, radius:-radius] + p[radius:-radius, i : i + 11] for i in offsets)

    bound, bind = set(), line.backend.bind
    monkeypatch.setattr(line.backend, "bind", lambda *args: bound.add(args[0]) or bind(*args))
    values = np.random.default_rng(0).random((23, 11))
    assert_matches(ht.jit(blur)(ht, ht.asarray(values)), blur(np, values), exact=True)
    assert 0 < len(bound) <= most


def test_a_heavy_temporary_is_stored(line):
    def twice(u):
        return laplacian(laplacian(u))

    values = np.random.default_rng(0).random((23, 11))
    u = ht.asarray(values)
    with ht.profile() as profile:
        result = ht.jit(twice)(u)
    assert_matches(result, twice(values), exact=True)
    assert profile.operators["jit twice"].calls == 2


def test_the_next_step_adds_no_store_to_this_one(line):
    def steps(u):
        for _ in range(2):
            u = 3 * u + ht.roll(u, 1, 0) * ht.roll(u, -1, 0) + ht.roll(u, 1, 1)
        return u

    plan = ht.explain(ht.jit(steps), ht.ones((23, 11)))
    assert [len(stage.results) for stage in plan.stages] == [1, 1]


def draw(rng, shape):
    """Return a function of a module and a list of arrays of one shape, which makes or changes one."""
    a, b, dim = *rng.integers(-3, 0, 2).tolist(), int(rng.integers(len(shape)))
    n, by, k = shape[dim], int(rng.integers(1, 3)), float(rng.integers(1, 5)) / 4
    mode = rng.choice(["constant", "edge", "wrap", "reflect", "symmetric"]).item()
    widths = rng.integers(0, 3, (len(shape), 2))
    corner = [int(rng.integers(sum(pair) + 1)) for pair in widths]
    shifts = rng.integers(-2, 3, len(shape)).tolist()

    def along(*bounds):
        return (*[slice(None)] * dim, slice(*bounds))

    def pad(xp, x):
        return xp.pad(x[a], widths, mode)[tuple(slice(i, i + m) for i, m in zip(corner, shape))]  # noqa: B905

    def stack(xp, x):
        parts = [x[a][:, j] * k + x[b][:, -1 - j] for j in range(shape[1])]
        return xp.stack(parts, axis=1)

    def interleave(xp, x):
        new = xp.zeros_like(x[a])
        new[along(None, None, 2)] = x[b][along(None, None, 2)] * k
        new[along(by, n - 1)] += 1
        return new

    def shift_in_place(xp, x):
        x[a][along(by, None)] = x[b][along(None, -by)] * k

    def scale_in_place(xp, x):
        x[a] *= x[b][along(by, by + 1)]

    def flip_in_place(xp, x):
        x[a][along(None, None, -1)] = x[b] + k

    kinds = [
        lambda xp, x: x[a] * k - x[b],
        lambda xp, x: x[a] * x[b],
        lambda xp, x: xp.roll(x[a], shifts, tuple(range(len(shape)))),
        lambda xp, x: xp.roll(x[a], by, dim) - x[a],
        lambda xp, x: x[a][along(None, None, -1)] + k,
        lambda xp, x: xp.concatenate([x[a][along(by, None)], x[b][along(by)] * k], dim),
        lambda xp, x: x[a] - x[b].max(axis=1, keepdims=True),
        lambda xp, x: x[a] - x[b].min(axis=dim, keepdims=True),
        lambda xp, x: x[a] + xp.minimum(x[b][:, ::-1].min(axis=1), k)[:, None],
        pad, pad, stack, interleave, shift_in_place, scale_in_place, flip_in_place,
    ]  # fmt: skip
    return kinds[rng.integers(len(kinds))]


def test_random_programs_equal_numpy(mesh, monkeypatch):
    """Each rank keeps other temporaries, which must change neither messages nor values."""
    monkeypatch.setattr(statements, "_SLENDERNESS", 1)
    monkeypatch.setattr(chains, "THICKNESS", 1)
    monkeypatch.setattr(chains, "MARGIN", 100)
    for seed in range(FIRST, FIRST + (10 if DEVICE == "cpu" else 1) * SCALE):
        rng = np.random.default_rng([seed, *mesh.shape])
        monkeypatch.setattr(chains, "LARGE_BYTES", int(rng.choice([0, 1 << 30])))
        shape = (int(rng.integers(4, 30)), int(rng.integers(3, 5)), 9)[: rng.integers(2, 4)]
        body = [draw(rng, shape) for _ in range(rng.integers(2, 7))]
        keepers = rng.integers(3 * mesh.size, size=len(body))

        def program(xp, x, body=body, keepers=keepers):
            x, kept = list(x), []
            for statement, keeper in zip(body, keepers, strict=True):
                if (new := statement(xp, x)) is not None:
                    x = [*x[1:], new]
                    kept += [new] * int(keeper == mesh.rank)
            return x[-1], kept

        arrays, usual = list(rng.random((3, *shape))), ht.DTensorSpec(mesh, None, shape)
        specs = [
            random_spec(rng, mesh, shape, float) if rng.random() < 0.2 else usual for _ in "abc"
        ]
        tensors = list(map(place, arrays, specs))
        result, kept = ht.jit(program)(ht, tensors)
        wanted, whole = program(np, arrays)
        assert_matches([result, tensors], [wanted, arrays], exact=True, note=f"seed {seed}")
        for x, array in zip(kept, whole, strict=True):
            mine = array[tuple(slice(*bounds) for bounds in x.spec.box)]
            assert x.local.tolist() == mine.tolist(), f"seed {seed}"
