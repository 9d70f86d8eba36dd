"""The seismic shot of the wave benchmarks, on a cube of n points a side."""

import numpy as np

from tests.programs.wave import DT, DX, WEIGHTS

STEPS, HALO = 48, 4


def survey(n):
    """Grid indices of the source and of a line of receivers, which passes it and crosses both ranks."""
    source = np.array([[n // 2 - 2], [n // 2], [n // 2 - 2]])
    return source, np.stack(np.broadcast_arrays(np.arange(1, n), n // 2 + 1, n // 2 - 4))


def courant_squared(n):
    """Two layers, one above the other."""
    velocity = np.full((n, n, n), 1500, np.float32)
    velocity[:, :, n // 2 :] = 2500
    return (velocity * DT / DX) ** 2


def shifted(u, axis=0, k=0):
    """The points inside the border of zeros, moved by ``k`` along an axis."""
    index = [slice(HALO, -HALO)] * 3
    index[axis] = slice(HALO + k, k - HALO or None)
    return u[tuple(index)]


def laplacian(u):
    total = 3 * WEIGHTS[0] * shifted(u)
    for k in range(1, HALO + 1):
        x, y, z = (shifted(u, axis, -k) + shifted(u, axis, k) for axis in range(3))
        total += WEIGHTS[k] * (x + y + z)
    return total


def same_shot(mine, theirs):
    """Compare arrays. Devito reorders the float32 arithmetic."""
    for a, b in zip(mine, theirs, strict=True):
        assert b.any(), "the wave has not arrived"
        np.testing.assert_allclose(a, b, 0, 1e-4 * np.abs(b).max(), equal_nan=False)
