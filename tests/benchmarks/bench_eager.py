"""Everyday statements without jit, against serial NumPy: on tiny arrays, and by masks and indices."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.bench_heat import K, eager_step, field
from tests.benchmarks.harness import close, ours, peer, row

N = 2000


def against_numpy(work, prepare, *args, check=np.testing.assert_array_equal, **target):
    """Add a row. ``prepare(module, *args)`` gives a step, whose result or array is compared."""

    def side(module):
        step = prepare(module, *args)
        result = step()
        return step, result.local if module is ht else result

    row(work, ours(side, ht), peer("serial NumPy", side, np, ranks=1, **target), check=check)


def heat(xp):
    u, v = xp.array(field((8, 8))), xp.zeros((8, 8))
    return lambda: eager_step(u, v, K) or v


against_numpy("eager heat step, 8x8", heat, target=3.5)


def statement(xp, text, result):
    scope = {"x": xp.array(field((8, 8))), "y": xp.ones((8, 8))}
    exec(f"def step(x=x, y=y):\n {text}\n return {result}", scope)
    return scope["step"]


for name, text, result in [
    ("x[1:-1]", "pass", "x[1:-1]"),
    ("x[1:-1, 1:-1]", "pass", "x[1:-1, 1:-1]"),
    ("x.T", "x.T", "x"),
    ("x += y", "x += y", "x"),
    ("x[:, 0] = 1.0", "x[:, 0] = 1.0", "x"),
]:
    against_numpy(f"eager `{name}`, 8x8", statement, text, result, allowance=1.2e-6)


def masked(xp):
    a, mask = xp.array(field((N, N))), xp.array(field((N, N)) > 0.5)

    def step():
        a[mask] = a[mask] * 2
        return a

    return step


against_numpy(f"eager `a[m] = a[m] * 2`, {N}²", masked, target=0.7)


def near_diagonal(xp, changing):
    """A semi-Lagrangian look-up: each point reads one that is at most two cells away."""
    rng = np.random.default_rng(1)
    points = (np.clip(k + rng.integers(-2, 3, (N, N)), 0, N - 1) for k in np.indices((N, N)))
    f, i, j = map(xp.array, (field((N, N)), *points))

    def step():
        if changing:
            i[0] = i[0] ^ 1
        return f[i, j]

    return step


for how, changing in ("the same", False), ("other", True):
    work = f"eager `f[i, j]` near the diagonal, {N}², {how} indices each time"
    against_numpy(work, near_diagonal, changing, target=0.9)


def deposit(xp, shape):
    rng = np.random.default_rng(2)
    points = tuple(xp.array(rng.integers(n, size=N * N)) for n in shape)
    grid, weights = xp.zeros(shape), xp.array(rng.random(N * N))
    return lambda: xp.add.at(grid, points, weights) or grid


for shape in (65536,), (N, N):
    work = f"eager `add.at` of 4M random points into {' x '.join(map(str, shape))}"
    against_numpy(work, deposit, shape, check=close(rtol=1e-13), target=0.9)
