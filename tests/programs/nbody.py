"""Gravity between all pairs of ``n`` bodies by leapfrog. A mask leaves out each body's own pull."""

from numpy.random import default_rng

SOFTENING, DT = 0.1, 0.002


def main(np, n, steps, jit=lambda f: f):
    rng = default_rng(1)
    pos = np.asarray(rng.standard_normal((n, 3)))
    vel = np.asarray(0.3 * rng.standard_normal((n, 3)))
    mass = np.asarray(rng.uniform(0.5, 1.5, n) / n)

    def acceleration(pos):
        x, y, z = pos[:, 0:1], pos[:, 1:2], pos[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        inv_r3 = dx**2 + dy**2 + dz**2
        apart = inv_r3 > 0
        inv_r3[apart] = (inv_r3[apart] + SOFTENING**2) ** -1.5
        return np.stack([(d * inv_r3) @ mass for d in (dx, dy, dz)], axis=1)

    @jit
    def step(pos, vel, acc):
        vel += 0.5 * DT * acc
        pos += DT * vel
        acc = acceleration(pos)
        vel += 0.5 * DT * acc
        return acc, 0.5 * np.sum(mass[:, None] * vel**2)

    acc, energies = acceleration(pos), []
    for _ in range(steps):
        acc, kinetic = step(pos, vel, acc)
        energies.append(kinetic)
    return {"positions": pos, "velocities": vel, "kinetic energy": energies}
