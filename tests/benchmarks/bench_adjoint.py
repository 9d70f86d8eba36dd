"""A seismic shot's misfit and its gradient for the velocity, against Devito's hand-derived adjoint."""

import numpy as np

import hpctensor as ht
from tests.programs.wave import DT, DX, WEIGHTS, ricker

N, STEPS, HALO = 128, 48, 4
SOURCE = np.array([[N // 2 - 2], [N // 2], [N // 2 - 2]])
RECEIVERS = np.stack(np.broadcast_arrays(np.arange(1, N), N // 2 + 1, N // 2 - 4))


def courant_squared():
    velocity = np.full((N, N, N), 1500, np.float32)
    velocity[:, :, N // 2 :] = 2500
    return (velocity * DT / DX) ** 2


def shifted(u, axis=0, k=0):
    index = [slice(HALO, N + HALO)] * 3
    index[axis] = slice(HALO + k, N + HALO + k)
    return u[tuple(index)]


def laplacian(u):
    total = 3 * WEIGHTS[0] * shifted(u)
    for k in range(1, HALO + 1):
        x, y, z = (shifted(u, axis, -k) + shifted(u, axis, k) for axis in range(3))
        total += WEIGHTS[k] * (x + y + z)
    return total


def misfit_function():
    source, receivers = tuple(SOURCE + HALO), tuple(RECEIVERS + HALO)

    @ht.jit(flush_subnormals=True)
    def step(u, old, courant2, record, it):
        shifted(old)[...] = 2 * shifted(u) - shifted(old) + shifted(courant2) * laplacian(u)
        old[source] += courant2[source] * ricker(it * DT)
        record[it] = old[receivers]

    def misfit(courant2):
        u, old = ht.zeros_like(courant2), ht.zeros_like(courant2)
        record = ht.zeros((STEPS, N - 1), dtype=np.float32)
        for it in range(STEPS):
            step(u, old, courant2, record, it)
            u, old = old, u
        return (record**2).sum() / 2

    return misfit
