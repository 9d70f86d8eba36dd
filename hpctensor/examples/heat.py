"""Solve the heat equation on the unit square, and compare with the analytic solution."""

import math
import time

import hpctensor as ht
from hpctensor.examples import console

#: The time step over the squared spacing. The scheme is stable up to 1/4.
K = 0.2
#: The initial field is a sum of sine modes: amplitude, and half waves along each axis.
MODES = ((1.0, 1, 1), (0.5, 2, 3))
#: With --output, the initial field is followed by at most this many.
FRAMES = 20


@ht.jit
def step(u: ht.DTensor, v: ht.DTensor, k: float) -> None:
    """Advance ``u`` by one time step into ``v``: one halo exchange and one loop."""
    v[1:-1, 1:-1] = u[1:-1, 1:-1] + k * (
        u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    )


def exact(size: int, t: float) -> ht.DTensor:
    """Return the solution at time ``t``, in which each mode decays at its own rate."""
    x = ht.linspace(0, math.pi, size)
    field: ht.DTensor = ht.zeros((size, size))
    for amplitude, m, n in MODES:
        decay = math.exp(-(m * m + n * n) * math.pi**2 * t)
        field += amplitude * decay * ht.sin(m * x)[:, None] * ht.sin(n * x)
    return field


def error_limit(h: float, t: float) -> float:
    """Bound the error: a mode's rate is off by at most its square times ``h**2 / 8``."""
    rates = [(amplitude, (m * m + n * n) * math.pi**2) for amplitude, m, n in MODES]
    return 1e-12 + sum(a * rate**2 * h**2 / 8 * t * math.exp(-rate * t / 2) for a, rate in rates)


def main() -> None:
    """Run the solver."""
    parser = console.Parser("heat", __doc__, plot=True, output=True)
    parser.add_argument("--size", type=console.at_least(8), default=1024, help="points a side")
    parser.add_argument("--steps", type=console.at_least(1), default=2000, help="time steps")
    args = parser.parse_args()

    mesh = ht.init_mesh(device=args.device)
    h = 1 / (args.size - 1)
    u = exact(args.size, 0.0)
    v = u.copy()
    step(u, v, K)  # Compiles, outside the timing. The loop overwrites v.
    float(v[1, 1])  # Waits for the other ranks.

    out = args.output and ht.io.Series(args.output, dims=("y", "x"), spacing=h)
    if out:
        out.append(0.0, u=u)  # Replaces the steps of an earlier run.
    every = math.ceil(args.steps / FRAMES)

    start = time.perf_counter()
    for count in console.progress(range(1, args.steps + 1), mesh, "heat"):
        step(u, v, K)
        u, v = v, u
        if out and (count % every == 0 or count == args.steps):
            out.append(count * K * h**2, u=u)
    float(u[1, 1])  # Waits for the work that a GPU has queued.
    seconds = time.perf_counter() - start
    if out:
        out.close()

    t = args.steps * K * h**2
    if args.plot:
        stride = math.ceil(args.size / 1024)
        field = u[::stride, ::stride].numpy(root=0)
        if field is not None:
            picture, axes = console.figure(f"Temperature at t = {t:.3g}")
            picture.colorbar(
                axes.imshow(field, extent=(0, 1, 0, 1), origin="lower", cmap="inferno")
            )
            picture.savefig(args.plot)
    ht.print0(
        f"{args.size} x {args.size} points, {args.steps} steps, {mesh.size} rank{'s' * (mesh.size > 1)}"
    )
    console.check(
        "error against the analytic solution",
        float(abs(u - exact(args.size, t)).max()),
        error_limit(h, t),
    )
    rate = args.size**2 * args.steps / seconds / 1e6
    ht.print0(
        f"speed: {seconds / args.steps * 1e3:.3f} ms a step, {rate:,.0f} million points a second"
    )


if __name__ == "__main__":
    main()
