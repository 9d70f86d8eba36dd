"""Decaying 2-D turbulence, pseudo-spectral: Adams-Bashforth advection, Crank-Nicolson viscosity."""

import math

from numpy.random import default_rng

VISCOSITY = 1e-3


def main(np, n, steps, jit=lambda f: f):
    dt = 1.0 / n
    kx = np.fft.fftfreq(n, 1 / n)[:, None]
    ky = np.fft.rfftfreq(n, 1 / n)[None, :]
    k2 = kx**2 + ky**2
    inv_k2 = np.zeros_like(k2)
    inv_k2[k2 > 0] = 1 / k2[k2 > 0]
    dealias = (np.abs(kx) < n / 3) & (np.abs(ky) < n / 3)

    def to_grid(a_hat):
        return np.fft.irfft2(a_hat, s=(n, n))

    @jit
    def step(w_hat, previous):
        psi_hat = w_hat * inv_k2
        u, v = to_grid(1j * ky * psi_hat), to_grid(-1j * kx * psi_hat)
        wx, wy = to_grid(1j * kx * w_hat), to_grid(1j * ky * w_hat)
        advection = -np.fft.rfft2(u * wx + v * wy) * dealias
        if previous is None:
            previous = advection
        damping = 0.5 * dt * VISCOSITY * k2
        w_hat = ((1 - damping) * w_hat + dt * (1.5 * advection - 0.5 * previous)) / (1 + damping)
        return w_hat, advection

    noise = np.asarray(default_rng(3).standard_normal((n, n)))
    w_hat, advection = np.fft.rfft2(noise) * dealias * (n / math.pi) / (4 + k2), None
    for _ in range(steps):
        w_hat, advection = step(w_hat, advection)
    return {"vorticity": to_grid(w_hat)}
