"""A seismic shot over two layers: the 2-D acoustic wave equation, of order 8 in space.

A Ricker wavelet is the source, and a line of receivers fills one row of the record in each step.
"""

import math

WEIGHTS = [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]
DX, DT, FREQUENCY = 10.0, 0.0015, 25.0


def ricker(t):
    a = (math.pi * (FREQUENCY * t - 1)) ** 2
    return (1 - 2 * a) * math.exp(-a)


def main(np, n, steps, jit=lambda f: f):
    velocity = np.full((n, n), 1500.0)
    velocity[n // 2 :] = 2500.0
    courant2 = (velocity * DT / DX) ** 2
    source = n // 2 - 2, n // 2
    receiver_x = np.arange(4, n - 4, 3)
    receiver_z = np.full(len(receiver_x), n // 2 - 4)
    record = np.zeros((steps, len(receiver_x)))

    @jit
    def step(u, old, it):
        laplacian = 2 * WEIGHTS[0] * u[4:-4, 4:-4]
        for k in range(1, 5):
            laplacian += WEIGHTS[k] * (
                u[4 - k : n - 4 - k, 4:-4]
                + u[4 + k : n - 4 + k, 4:-4]
                + u[4:-4, 4 - k : n - 4 - k]
                + u[4:-4, 4 + k : n - 4 + k]
            )
        old[4:-4, 4:-4] = 2 * u[4:-4, 4:-4] - old[4:-4, 4:-4] + courant2[4:-4, 4:-4] * laplacian
        old[source] += courant2[source] * ricker(it * DT)
        record[it] = old[receiver_z, receiver_x]
        return old, u

    u, old = np.zeros((n, n)), np.zeros((n, n))
    for it in range(steps):
        u, old = step(u, old, it)
    return {"pressure": u, "record": record}
