"""Escape times for the Mandelbrot set. Masks keep the points that have escaped out of the work."""


def main(np, n, steps, jit=lambda f: f):
    x = -2.0 + 2.6 * np.arange(n) / (n - 1)
    y = -1.2 + 2.4 * np.arange(n) / (n - 1)
    c = x[None, :] + 1j * y[:, None]
    z = np.zeros_like(c)
    escape = np.zeros(c.shape, dtype=int)
    active = np.ones(c.shape, dtype=bool)

    @jit
    def step(iteration):
        z[active] = z[active] ** 2 + c[active]
        escaped = active & (np.abs(z) > 2)
        escape[escaped] = iteration
        active[escaped] = False

    for iteration in range(1, steps + 1):
        step(iteration)
        if not active.any():
            break
    return {"escape times": escape, "inside": active}
