"""Recover a plate's conductivity from its temperatures, by gradient descent through the solver."""

import math
import time

import hpctensor as ht
from hpctensor.examples import console

#: The time step over the squared spacing. The scheme is stable for conductivities up to 2.5.
DT = 0.1
#: The initial temperatures are waves with this many points to a period.
WAVELENGTH = 8
#: Faces see only the mean of two points, so a small penalty on roughness rules out a chequerboard.
SMOOTHING = 1e-3


@ht.jit
def step(u: ht.DTensor, v: ht.DTensor, k: ht.DTensor) -> None:
    """Advance ``u`` by one time step into ``v``. The last dim runs over the experiments."""
    here, own = u[1:-1, 1:-1], k[1:-1, 1:-1]
    v[1:-1, 1:-1] = here + DT / 2 * (
        (own + k[:-2, 1:-1]) * (u[:-2, 1:-1] - here)
        + (own + k[2:, 1:-1]) * (u[2:, 1:-1] - here)
        + (own + k[1:-1, :-2]) * (u[1:-1, :-2] - here)
        + (own + k[1:-1, 2:]) * (u[1:-1, 2:] - here)
    )


def simulate(k: ht.DTensor, start: ht.DTensor, steps: int) -> ht.DTensor:
    """Return the final temperatures. Nothing here knows about gradients."""
    u, v = start.copy(), start.copy()
    for _ in range(steps):
        step(u, v, k[:, :, None])
        u, v = v, u
    return u


def experiments(size: int) -> ht.DTensor:
    """Return four initial fields, so that heat flows through every face in one of them."""
    phase, plate = ht.arange(size) * (2 * math.pi / WAVELENGTH), ht.zeros((size, size))
    waves = [wave(along) + plate for wave in (ht.sin, ht.cos) for along in (phase[:, None], phase)]
    return ht.stack(waves, -1)


def hidden(size: int) -> ht.DTensor:
    """Return the conductivity to find: a patch that conducts well, and one that insulates."""
    x = ht.linspace(0, 1, size)

    def patch(a: float, b: float) -> ht.DTensor:
        bump: ht.DTensor = ht.exp(-((x[:, None] - a) ** 2 + (x - b) ** 2) / 0.03)
        return bump

    field: ht.DTensor = 1 + 0.8 * patch(0.35, 0.3) - 0.6 * patch(0.65, 0.7)
    return field


def main() -> None:
    """Check the gradient, and then follow it."""
    parser = console.Parser("inverse_heat", __doc__, plot=True)
    parser.add_argument("--size", type=console.at_least(16), default=64, help="points a side")
    parser.add_argument("--steps", type=console.at_least(1), default=12, help="time steps")
    parser.add_argument("--iterations", type=console.at_least(1), default=200, help="Adam's steps")
    args = parser.parse_args()

    mesh = ht.init_mesh(device=args.device)
    start, truth = experiments(args.size), hidden(args.size)
    measured = simulate(truth, start, args.steps)

    def misfit(k: ht.DTensor) -> ht.DTensor:
        rough = (ht.diff(k, axis=0) ** 2).sum() + (ht.diff(k, axis=1) ** 2).sum()
        loss: ht.DTensor = ((simulate(k, start, args.steps) - measured) ** 2).sum()
        return loss + SMOOTHING * rough  # type: ignore[no-any-return]

    k = ht.ones_like(truth)
    direction = ht.random.default_rng(0).standard_normal(k.shape)
    adjoint = float(ht.vdot(ht.grad(misfit)(k), direction))
    difference = float(misfit(k + 1e-5 * direction) - misfit(k - 1e-5 * direction)) / 2e-5
    ht.print0(
        f"{args.size} x {args.size} points, {args.steps} steps, {mesh.size} rank{'s' * (mesh.size > 1)}"
    )
    console.check("gradient against a finite difference", abs(adjoint / difference - 1), 1e-6)

    optimizer = ht.optim.Adam([k.requires_grad_()], lr=0.05)
    began = time.perf_counter()
    for _ in console.progress(range(args.iterations), mesh, "inverse_heat"):
        optimizer.zero_grad()
        misfit(k).backward()
        optimizer.step()
        with ht.no_grad():
            k.clip(0.05, 2.4, out=k)
    float(k.detach()[1, 1])  # Waits for the work that a GPU has queued.
    seconds, found = time.perf_counter() - began, k.detach()

    if args.plot:
        stride = math.ceil(args.size / 512)
        pair = ht.hstack([x[::stride, ::stride] for x in (truth, found)]).numpy(root=0)
        if pair is not None:
            picture, axes = console.figure("Conductivity: hidden (left) and recovered (right)")
            picture.colorbar(axes.imshow(pair, origin="lower"), location="bottom")
            axes.set_axis_off()
            picture.savefig(args.plot)
    error = ht.linalg.norm((found - truth)[1:-1, 1:-1]) / ht.linalg.norm((1 - truth)[1:-1, 1:-1])
    console.check("error of the conductivity, relative to the first guess's", float(error), 0.05)
    ht.print0(
        f"speed: {seconds / args.iterations * 1e3:.1f} ms for a run, its gradient and an update"
    )


if __name__ == "__main__":
    main()
