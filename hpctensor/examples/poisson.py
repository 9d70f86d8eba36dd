"""Solve Poisson's equation on the unit square by conjugate gradients, and compare with the solution."""

import time

import hpctensor as ht
from hpctensor.examples import console

#: The iteration stops when the residual has shrunk by this factor.
TOLERANCE = 1e-9
INNER = (slice(1, -1), slice(1, -1))


@ht.jit
def iterate(
    u: ht.DTensor, r: ht.DTensor, p: ht.DTensor, q: ht.DTensor, rr: ht.DTensor
) -> ht.DTensor:
    """Improve ``u`` along the direction ``p``: one halo exchange, three loops and two sums.

    ``r`` is the residual and ``rr`` its squared norm, whose new value is returned. ``q`` is scratch.
    """
    q[INNER] = 4 * p[INNER] - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]
    alpha = rr / (p[INNER] * q[INNER]).sum()
    r[INNER] -= alpha * q[INNER]
    new: ht.DTensor = (r[INNER] * r[INNER]).sum()
    direction = r[INNER] + new / rr * p[INNER]
    u[INNER] += alpha * p[INNER]  # Here it joins the last loop, which reads p anyway.
    p[INNER] = direction
    return new


def problem(size: int) -> tuple[ht.DTensor, ht.DTensor]:
    """Return a solution that is zero on the boundary, and its right-hand side times ``h**2``.

    It is at most cubic along each axis, so the five-point stencil makes no error of its own.
    """
    y = ht.linspace(0, 1, size, placements=[ht.Replicate()])
    x = ht.linspace(0, 1, size)[:, None]
    source = 6 * x * (y - y**2) + 2 * (x - x**3)
    rhs = ht.zeros((size, size))
    rhs[INNER] = source[INNER] / (size - 1) ** 2
    return (x - x**3) * (y - y**2), rhs


def main() -> None:
    """Run the solver."""
    parser = console.Parser("poisson", __doc__)
    parser.add_argument("--size", type=console.at_least(4), default=384, help="points a side")
    parser.add_argument("--iterations", type=console.at_least(1), default=20000, help="at most")
    args = parser.parse_args()

    mesh = ht.init_mesh(device=args.device)
    exact, r = problem(args.size)
    u, p, q = ht.zeros_like(r), r.copy(), ht.zeros_like(r)
    rr = (r * r).sum()
    goal = TOLERANCE**2 * float(rr)
    rr = iterate(u, r, p, q, rr)  # Compiles, outside the timing.

    count, start = 1, time.perf_counter()
    while count < args.iterations and float(rr) > goal:
        rr = iterate(u, r, p, q, rr)
        count += 1
    seconds = time.perf_counter() - start

    ranks = f"{mesh.size} rank{'s' * (mesh.size > 1)}"
    ht.print0(f"{args.size} x {args.size} points, {count} iterations, {ranks}")
    console.check("error against the exact solution", float(abs(u - exact).max()), TOLERANCE)
    ht.print0(f"speed: {seconds / max(count - 1, 1) * 1e3:.3f} ms an iteration")


if __name__ == "__main__":
    main()
