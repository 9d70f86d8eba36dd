"""Maxwell's equations on a 2-D Yee grid, as a class with a step counter, a source and a detector."""

import math


def main(np, n, steps, jit=lambda f: f):
    class Simulation:
        def __init__(self, nx, ny, courant=0.5):
            self.courant = courant
            self.ez = np.zeros((nx, ny))
            self.hx = np.zeros((nx, ny - 1))
            self.hy = np.zeros((nx - 1, ny))
            self.permittivity = np.ones((nx, ny))
            self.permittivity[nx // 2 + 1 :, ny // 4 : 3 * ny // 4] = 4.0
            self.source = nx // 2 - 1, ny // 2
            self.detector = nx // 2 + 1, ny // 2 + 1
            self.count = 0
            self.readings = []

        def pulse(self):
            t = self.count * self.courant
            return math.exp(-(((t - 4) / 3) ** 2)) * math.cos(0.6 * t)

        @jit
        def step(self):
            self.hx -= self.courant * (self.ez[:, 1:] - self.ez[:, :-1])
            self.hy += self.courant * (self.ez[1:, :] - self.ez[:-1, :])
            curl = self.hy[1:, 1:-1] - self.hy[:-1, 1:-1] - self.hx[1:-1, 1:] + self.hx[1:-1, :-1]
            self.ez[1:-1, 1:-1] += self.courant / self.permittivity[1:-1, 1:-1] * curl
            self.ez[self.source] += self.pulse()
            self.readings.append(self.ez[self.detector])
            self.count += 1

    sim = Simulation(n, n)
    for _ in range(steps):
        sim.step()
    return {"ez": sim.ez, "hx": sim.hx, "hy": sim.hy, "readings": sim.readings, "count": sim.count}
