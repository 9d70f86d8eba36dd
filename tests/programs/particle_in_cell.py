"""Two electron beams in 1-D: deposit ``n`` particles' charge on a grid, and gather its field."""

from numpy.random import default_rng

LENGTH, DT = 10.0, 0.02


def main(np, n, steps, jit=lambda f: f):
    cells = int(n**0.5)
    dx = LENGTH / cells
    rng = default_rng(2)
    x = np.asarray(LENGTH * rng.random(n) ** 1.2)
    v = np.asarray(rng.choice([-1.0, 1.0], n) + 0.1 * rng.standard_normal(n))

    @jit
    def step(x, v):
        left = np.floor(x / dx).astype(int)
        weight = x / dx - left
        left %= cells
        right = (left + 1) % cells

        density = np.bincount(left, weights=1 - weight, minlength=cells)
        density += np.bincount(right, weights=weight, minlength=cells)
        charge = 1 - density * (cells / n)

        field = (np.cumsum(charge) - 0.5 * charge) * dx
        field -= field.mean()

        v -= DT * ((1 - weight) * field[left] + weight * field[right])
        x += DT * v
        x %= LENGTH
        return density

    for _ in range(steps):
        density = step(x, v)
    return {"positions": x, "velocities": v, "density": density}
