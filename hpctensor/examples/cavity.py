"""Find the steady flow in a square cavity under a moving lid, and compare with published values."""

from typing import Any

import numpy as np

import hpctensor as ht
from hpctensor.examples import console

REYNOLDS = 100
#: The flow counts as steady once the stream function changes by less than this in unit time.
STEADY = 2e-5
STEPS_BETWEEN_CHECKS = 100

# U. Ghia, K. N. Ghia and C. T. Shin, J. Comput. Phys. 48 (1982), tables I and II, for Re = 100:
# u by height on the vertical centre line, and v by x on the horizontal one.
GHIA_U = {
    0.0547: -0.03717, 0.0625: -0.04192, 0.0703: -0.04775, 0.1016: -0.06434, 0.1719: -0.10150,
    0.2813: -0.15662, 0.4531: -0.21090, 0.5000: -0.20581, 0.6172: -0.13641, 0.7344: 0.00332,
    0.8516: 0.23151, 0.9531: 0.68717, 0.9609: 0.73722, 0.9688: 0.78871, 0.9766: 0.84123,
}  # fmt: skip
GHIA_V = {
    0.0625: 0.09233, 0.0703: 0.10091, 0.0781: 0.10890, 0.0938: 0.12317, 0.1563: 0.16077,
    0.2266: 0.17507, 0.2344: 0.17527, 0.5000: 0.05454, 0.8047: -0.24533, 0.8594: -0.22445,
    0.9063: -0.16914, 0.9453: -0.10313, 0.9531: -0.08864, 0.9609: -0.07391, 0.9688: -0.05906,
}  # fmt: skip

# Arrays are indexed [y, x]. These are the inner points, and their neighbours by compass direction.
C = np.s_[1:-1, 1:-1]
N, S, E, W = np.s_[2:, 1:-1], np.s_[:-2, 1:-1], np.s_[1:-1, 2:], np.s_[1:-1, :-2]


@ht.jit
def step(psi: ht.DTensor, w: ht.DTensor, h: float, dt: float) -> None:
    """Advance the vorticity ``w``, and relax the stream function ``psi`` towards it.

    One sweep a step is enough, since only the steady state is wanted.
    """
    w[0, :] = -2 / h**2 * psi[1, :]
    w[-1, :] = -2 / h**2 * psi[-2, :] - 2 / h  # The lid moves to the right at unit speed.
    w[:, 0] = -2 / h**2 * psi[:, 1]
    w[:, -1] = -2 / h**2 * psi[:, -2]
    advection = ((psi[N] - psi[S]) * (w[E] - w[W]) - (psi[E] - psi[W]) * (w[N] - w[S])) / 4
    diffusion = (w[N] + w[S] + w[E] + w[W] - 4 * w[C]) / REYNOLDS
    w[C] += dt / h**2 * (diffusion - advection)
    psi[C] = (psi[N] + psi[S] + psi[E] + psi[W] + h**2 * w[C]) / 4


def velocity(psi: ht.DTensor, h: float) -> tuple[ht.DTensor, ht.DTensor]:
    """Return the horizontal and the vertical velocity."""
    u, v = ht.zeros_like(psi), ht.zeros_like(psi)
    u[C] = (psi[N] - psi[S]) / (2 * h)
    v[C] = (psi[W] - psi[E]) / (2 * h)
    u[-1, :] = 1
    return u, v


def deviation(field: ht.DTensor, published: dict[float, float]) -> float:
    """Return the largest difference from published values, down the middle column of a field."""
    size = len(field)
    line = field[:, (size - 1) // 2 : size // 2 + 1].mean(axis=1).numpy()
    found = np.interp(list(published), np.linspace(0, 1, size), line)
    return float(abs(found - list(published.values())).max())


def plot(path: str, u: Any, v: Any) -> None:
    """Save the speed and the streamlines."""
    x = np.linspace(0, 1, len(u))
    picture, axes = console.figure(f"Lid-driven cavity at Re = {REYNOLDS}")
    speed = axes.contourf(x, x, np.hypot(u, v), levels=np.linspace(0, 1, 21))
    picture.colorbar(speed, label="speed", ticks=np.linspace(0, 1, 6))
    axes.streamplot(x, x, u, v, color="white", linewidth=0.6, density=1.3, arrowsize=0.7)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="x", ylabel="y", aspect="equal")
    picture.savefig(path)


def main() -> None:
    """Run the solver."""
    parser = console.Parser("cavity", __doc__, plot=True, output=True)
    parser.add_argument("--size", type=console.at_least(17), default=49, help="points a side")
    parser.add_argument("--steps", type=console.at_least(1), default=1000000, help="at most")
    args = parser.parse_args()

    mesh = ht.init_mesh(device=args.device)
    h = 1 / (args.size - 1)
    dt = min(0.2 * h**2 * REYNOLDS, 2 / REYNOLDS)  # The limits of diffusion and of advection.
    psi, w = ht.zeros((args.size, args.size)), ht.zeros((args.size, args.size))
    before = psi.copy()
    out = args.output and ht.io.Series(args.output, dims=("y", "x"), spacing=h)

    def write(count: int) -> None:
        if out:
            u, v = velocity(psi, h)
            out.append(count * dt, u=u, v=v, psi=psi, vorticity=w)

    write(0)  # Replaces the steps of an earlier run.
    for count in range(1, args.steps + 1):
        step(psi, w, h, dt)
        if count % STEPS_BETWEEN_CHECKS == 0:
            if not abs(psi - before).max() > STEADY * STEPS_BETWEEN_CHECKS * dt:
                break
            before = psi.copy()
            write(count)
    write(count)
    if out:
        out.close()

    u, v = velocity(psi, h)
    if args.plot:
        fields = u.numpy(root=0), v.numpy(root=0)
        if mesh.rank == 0:
            plot(args.plot, *fields)
    ranks = f"{mesh.size} rank{'s' * (mesh.size > 1)}"
    ht.print0(f"{args.size} x {args.size} points, {count} steps, {ranks}")
    # The published values come from a grid too, so a difference remains however fine ours is.
    limit = 0.01 + 20 * h**2
    console.check("u against Ghia, Ghia and Shin (1982)", deviation(u, GHIA_U), limit)
    console.check("v against Ghia, Ghia and Shin (1982)", deviation(v.T, GHIA_V), limit)


if __name__ == "__main__":
    main()
