"""A blast in a periodic box: the 2-D Euler equations by finite volumes, with Rusanov's flux.

The time step comes from the fastest wave, and is clipped to land on each output time.
"""

GAMMA, CFL = 1.4, 0.4


def main(np, n, steps, jit=lambda f: f):
    dx = 1.0 / n
    x = (np.arange(n) + 0.5) * dx
    X, Y = np.meshgrid(x, x, indexing="ij")
    inside = (X - 0.45) ** 2 + (Y - 0.55) ** 2 < 0.06
    rho = np.where(inside, 1.0, 0.5)
    mx, my = 0.2 * rho, -0.1 * rho
    energy = np.where(inside, 2.5, 1.0)

    def divergence(q, flux, speed, axis):
        jump = np.roll(q, -1, axis) - q
        face = 0.5 * (flux + np.roll(flux, -1, axis)) - 0.5 * speed * jump
        return (face - np.roll(face, 1, axis)) / dx

    @jit
    def step(rho, mx, my, energy, t, t_output):
        u, v = mx / rho, my / rho
        p = (GAMMA - 1) * (energy - 0.5 * rho * (u**2 + v**2))
        speed = np.sqrt(GAMMA * p / rho) + np.sqrt(u**2 + v**2)
        dt = CFL * dx / np.max(speed)
        output = False
        if t + dt > t_output:
            dt = t_output - t
            output = True

        sx = np.maximum(speed, np.roll(speed, -1, 0))
        sy = np.maximum(speed, np.roll(speed, -1, 1))

        def advance(q, fx, fy):
            return q - dt * (divergence(q, fx, sx, 0) + divergence(q, fy, sy, 1))

        return (
            advance(rho, mx, my),
            advance(mx, mx * u + p, mx * v),
            advance(my, my * u, my * v + p),
            advance(energy, (energy + p) * u, (energy + p) * v),
            t + dt,
            output,
        )

    t, interval, times = 0.0, 0.4 * dx, []
    for _ in range(steps):
        t_output = (len(times) + 1) * interval
        rho, mx, my, energy, t, output = step(rho, mx, my, energy, t, t_output)
        if output:
            times.append(t)
    return {"density": rho, "momentum": [mx, my], "energy": energy, "time": t, "outputs": times}
