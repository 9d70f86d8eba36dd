"""Flow past a cylinder by the D2Q9 lattice Boltzmann method, with bounce-back under a mask."""

TAU, INFLOW = 0.8, 0.05


def main(np, n, steps, jit=lambda f: f):
    cxs = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
    cys = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
    weights = np.array([4 / 9] + 4 * [1 / 9] + 4 * [1 / 36])
    opposite = [0, 3, 4, 1, 2, 7, 8, 5, 6]

    X, Y = np.meshgrid(np.arange(n), np.arange(n), indexing="ij")
    cylinder = (X - n / 3) ** 2 + (Y - n / 2) ** 2 < (n / 6) ** 2

    def equilibrium(rho, ux, uy):
        feq = np.zeros((n, n, 9))
        usq = 1.5 * (ux**2 + uy**2)
        for i, (cx, cy, w) in enumerate(zip(cxs, cys, weights, strict=True)):
            cu = 3 * (cx * ux + cy * uy)
            feq[:, :, i] = w * rho * (1 + cu + 0.5 * cu**2 - usq)
        return feq

    @jit
    def step(f):
        for i in range(9):
            f[:, :, i] = np.roll(f[:, :, i], (cxs[i], cys[i]), axis=(0, 1))
        bounced = f[cylinder, :][:, opposite]

        rho = np.sum(f, axis=2)
        ux = np.sum(f * cxs, axis=2) / rho
        uy = np.sum(f * cys, axis=2) / rho
        f += (equilibrium(rho, ux, uy) - f) / TAU

        f[cylinder, :] = bounced

    f = equilibrium(np.ones((n, n)), np.full((n, n), INFLOW), np.zeros((n, n)))
    for _ in range(steps):
        step(f)
    return {"populations": f}
