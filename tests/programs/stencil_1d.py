"""Heat in a rod, by many explicit steps of so little work that their overhead is what counts."""

from numpy.random import default_rng


def main(np, n, steps, jit=lambda f: f):
    @jit
    def step(u, k):
        u[1:-1] += k * (u[:-2] - 2 * u[1:-1] + u[2:])

    u = np.asarray(default_rng(7).random(n))
    for _ in range(steps):
        step(u, 0.2)
    return {"temperature": u}
