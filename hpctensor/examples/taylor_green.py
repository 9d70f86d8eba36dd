"""Follow the Taylor-Green vortex with a pseudo-spectral Navier-Stokes solver on a mesh of pencils.

The flow has no closed form, so two things that are known exactly check it: its first time
derivative, which Taylor and Green worked out in 1937, and the balance of its energy.
"""

import math
import time
from collections.abc import Sequence

import hpctensor as np
from hpctensor.examples import console

Vector = Sequence[np.DTensor]


def cross(a: Vector, b: Vector) -> Vector:
    """Return the cross product."""
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]


def dot(a: Vector, b: Vector) -> np.DTensor:
    """Return the dot product."""
    product: np.DTensor = a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
    return product


def moved(u: Vector, slope: Vector, dt: float) -> Vector:
    """Return ``u + dt * slope``."""
    return [a + dt * b for a, b in zip(u, slope, strict=True)]


class Flow:
    """Incompressible flow in a periodic box of side 2π. Velocities are kept as spectra."""

    def __init__(self, size: int, viscosity: float) -> None:
        self.shape, self.viscosity = (size,) * 3, viscosity
        # Spectra are transposed, so each grid is made in the layout that it is used in.
        field = np.zeros(self.shape)
        spectrum = np.fft.rfftn(field).real
        line = np.arange(size) * (2 * math.pi / size)
        self.points = [np.full_like(field, x) for x in (line[:, None, None], line[:, None], line)]
        full, half = np.fft.fftfreq(size, 1 / size), np.fft.rfftfreq(size, 1 / size)
        self.k = [np.full_like(spectrum, k) for k in (full[:, None, None], full[:, None], half)]
        self.k2 = dot(self.k, self.k)
        self.inverse_k2 = 1 / np.maximum(self.k2, 1)
        # The two-thirds rule: no product of two kept modes aliases to a kept mode.
        top = (size - 1) // 3 + 0.5
        self.kept = (abs(self.k[0]) < top) & (abs(self.k[1]) < top) & (self.k[2] < top)

    def fields(self, u: Vector) -> Vector:
        """Return the values at the grid points."""
        return [np.fft.irfftn(part, self.shape, (0, 1, 2)) for part in u]

    def slope(self, u: Vector) -> Vector:
        """Return du/dt: velocity cross vorticity, less its part along k, plus diffusion."""
        vorticity = self.fields([1j * part for part in cross(self.k, u)])
        force = [np.fft.rfftn(part) * self.kept for part in cross(self.fields(u), vorticity)]
        pressure, damping = dot(self.k, force) * self.inverse_k2, self.viscosity * self.k2
        return [force[i] - self.k[i] * pressure - damping * u[i] for i in range(3)]

    def mean_square(self, u: Vector, weight: np.DTensor | float = 1.0) -> float:
        """Return the mean of u² by Parseval's theorem. Modes with k_z > 0 stand for two."""
        sizes = [abs(part) for part in u]
        total = (dot(sizes, sizes) * weight * (1 + (self.k[2] > 0))).sum()
        return float(total) / math.prod(self.shape) ** 2

    def step(self, u: Vector, dt: float) -> tuple[Vector, float]:
        """Take a classical Runge-Kutta step. Return the velocity, and the energy lost to viscosity."""
        result, stage, lost = u, u, 0.0
        for weight, reach in ((1 / 6, 0.5), (1 / 3, 0.5), (1 / 3, 1.0), (1 / 6, 0.0)):
            slope = self.slope(stage)
            lost += weight * dt * self.viscosity * self.mean_square(stage, self.k2)
            result, stage = moved(result, slope, weight * dt), moved(u, slope, reach * dt)
        return result, lost


def vortex(flow: Flow) -> tuple[Vector, Vector]:
    """Return the initial velocity, and its exact time derivative, at the grid points.

    The pressure is ``(cos 2x + cos 2y)(cos 2z + 2) / 16``, and the Laplacian of u is ``-3u``.
    """
    (x, y, z), sin, cos = flow.points, np.sin, np.cos
    u = [sin(x) * cos(y) * cos(z), -cos(x) * sin(y) * cos(z), 0 * z]
    inviscid = [
        -sin(2 * x) * cos(2 * z) / 8,
        -sin(2 * y) * cos(2 * z) / 8,
        (cos(2 * x) + cos(2 * y)) * sin(2 * z) / 8,
    ]
    return u, moved(inviscid, u, -3 * flow.viscosity)


def main() -> None:
    """Run the solver."""
    parser = console.Parser("taylor_green", __doc__)
    parser.add_argument("--size", type=console.at_least(8), default=32, help="points a side")
    parser.add_argument("--steps", type=console.at_least(1), default=50, help="time steps")
    parser.add_argument("--reynolds", type=console.at_least(1), default=100, help="1 / viscosity")
    args = parser.parse_args()

    ranks = np.init_mesh().size
    rows = max(k for k in range(1, math.isqrt(ranks) + 1) if ranks % k == 0)
    mesh = np.init_mesh((-1, rows) if rows > 1 else None, device=args.device)
    flow = Flow(args.size, 1 / args.reynolds)
    # Well within the limits of stability, for advection and for diffusion.
    dt = min(0.02, 1 / args.size, args.reynolds / args.size**2)
    velocity, exact = vortex(flow)
    u: Vector = [np.fft.rfftn(part) for part in velocity]
    error = max(float(abs(e).max()) for e in moved(flow.fields(flow.slope(u)), exact, -1))

    lost, start = 0.0, time.perf_counter()
    for _ in console.progress(range(args.steps), mesh, "taylor_green"):
        u, loss = flow.step(u, dt)
        lost += loss
    seconds, energy = time.perf_counter() - start, flow.mean_square(u) / 2

    np.print0(f"{args.size}³ points, {args.steps} steps, a mesh of shape {mesh.shape}")
    np.print0(f"energy at t = {args.steps * dt:.3g}: {energy:.10f}")
    console.check("error of du/dt at t = 0", error, 1e-14 * args.size**2)
    # The truncated equations keep this balance exactly, so only the fourth-order steps miss it.
    limit = 1e-13 + (dt * max(1, 6 * flow.viscosity)) ** 4
    console.check(
        "energy plus dissipation, less the initial 1/8", abs(energy + lost - 1 / 8), limit
    )
    np.print0(f"speed: {seconds / args.steps * 1e3:.1f} ms a step")


if __name__ == "__main__":
    main()
