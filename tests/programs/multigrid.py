"""Poisson's equation on the unit square by V-cycles. Grids are halved while their size is odd."""

from numpy.random import default_rng

OMEGA = 0.8


def main(np, n, steps, jit=lambda f: f):
    def residual(u, f, h):
        r = np.zeros_like(u)
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        r[1:-1, 1:-1] = f[1:-1, 1:-1] + (neighbours - 4 * u[1:-1, 1:-1]) / h**2
        return r

    def smooth(u, f, h, sweeps):
        for _ in range(sweeps):
            u += OMEGA * h**2 / 4 * residual(u, f, h)

    def restrict(r):
        coarse = np.zeros((r.shape[0] // 2 + 1, r.shape[1] // 2 + 1))
        rows = 0.25 * r[1:-2:2] + 0.5 * r[2:-1:2] + 0.25 * r[3::2]
        coarse[1:-1, 1:-1] = 0.25 * rows[:, 1:-2:2] + 0.5 * rows[:, 2:-1:2] + 0.25 * rows[:, 3::2]
        return coarse

    def prolong(e):
        fine = np.zeros((2 * e.shape[0] - 1, 2 * e.shape[1] - 1))
        fine[::2, ::2] = e
        fine[1::2, ::2] = 0.5 * (e[:-1] + e[1:])
        fine[:, 1::2] = 0.5 * (fine[:, :-1:2] + fine[:, 2::2])
        return fine

    def v_cycle(u, f, h):
        smooth(u, f, h, 2)
        if len(u) > 3 and len(u) % 2 == 1:
            coarse = restrict(residual(u, f, h))
            error = np.zeros_like(coarse)
            v_cycle(error, coarse, 2 * h)
            u += prolong(error)
        smooth(u, f, h, 2)

    @jit
    def step(u, f, h):
        v_cycle(u, f, h)
        return float(np.abs(residual(u, f, h)).max())

    f = np.asarray(default_rng(4).random((n, n)))
    u = np.zeros((n, n))
    history = [step(u, f, 1 / (n - 1)) for _ in range(steps)]
    return {"solution": u, "residuals": history}
