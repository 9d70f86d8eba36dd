"""Heat in a plate with cold edges by Peaceman-Rachford ADI, with a Thomas sweep along each axis."""

from numpy.random import default_rng

R = 0.8  # Half the time step, over the squared spacing.


def main(np, n, steps, jit=lambda f: f):
    def thomas(a, b, c, d):
        """Solve a tridiagonal system for each column of ``d``."""
        m = len(d)
        cp, x = np.zeros(m), np.zeros_like(d)
        cp[0] = c[0] / b[0]
        x[0] = d[0] / b[0]
        for i in range(1, m):
            pivot = b[i] - a[i] * cp[i - 1]
            cp[i] = c[i] / pivot
            x[i] = (d[i] - a[i] * x[i - 1]) / pivot
        for i in range(m - 2, -1, -1):
            x[i] -= cp[i] * x[i + 1]
        return x

    off, diagonal = np.full(n - 2, -R), np.full(n - 2, 1 + 2 * R)

    @jit
    def step(u):
        rhs = u[1:-1, 1:-1] + R * (u[1:-1, :-2] - 2 * u[1:-1, 1:-1] + u[1:-1, 2:])
        u[1:-1, 1:-1] = thomas(off, diagonal, off, rhs)
        rhs = u[1:-1, 1:-1] + R * (u[:-2, 1:-1] - 2 * u[1:-1, 1:-1] + u[2:, 1:-1])
        u[1:-1, 1:-1] = thomas(off, diagonal, off, rhs.T).T

    u = np.zeros((n, n))
    u[1:-1, 1:-1] = np.asarray(default_rng(5).random((n - 2, n - 2)))
    for _ in range(steps):
        step(u)
    return {"temperature": u}
