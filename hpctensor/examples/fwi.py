"""Full-waveform inversion: recover the speed of sound in the ground from receivers' records, by L-BFGS."""

import math
import time
from collections.abc import Callable
from typing import Any

import hpctensor as ht
from hpctensor.examples import console
from hpctensor.scipy.optimize import Bounds, minimize

#: Points are 1 apart, and the background's speed is 1. The scheme is stable for speeds up to 1.41.
DT, SLOWEST, FASTEST = 0.5, 0.7, 1.35
#: The width of the absorbing border, in points.
BORDER = 8
#: The wavelet's main wavelength, over the distance between the wells. A much shorter one would put
#: the first guess's arrivals out by half a period, which leads to a false minimum.
WAVELENGTH = 0.28

#: The pressure at the last two times, as (shot, depth, distance), and the misfit so far.
State = tuple[ht.DTensor, ht.DTensor, Any]


@ht.jit
def wave(
    old: ht.DTensor, u: ht.DTensor, c: ht.DTensor, loss: ht.DTensor, source: ht.DTensor, kick: float
) -> ht.DTensor:
    """Return the pressure one time step on. Nothing here knows about gradients."""
    new, here = ht.zeros_like(u), u[:, 1:-1, 1:-1]
    laplacian = u[:, :-2, 1:-1] + u[:, 2:, 1:-1] + u[:, 1:-1, :-2] + u[:, 1:-1, 2:] - 4 * here
    pushed = 2 * here + (DT * c[1:-1, 1:-1]) ** 2 * laplacian + kick * source[:, 1:-1, 1:-1]
    damping = loss[1:-1, 1:-1]
    new[:, 1:-1, 1:-1] = (pushed - (1 - damping) * old[:, 1:-1, 1:-1]) / (1 + damping)
    return new


class Survey:
    """Shots around a square, which receivers hear in a well on either side. Depths are sharded."""

    def __init__(self, size: int, shots: int) -> None:
        self.size, self.steps = size, round(1.8 * size / DT)
        # The square runs from 0 to 1, and the border lies around it.
        self.x = (ht.arange(size + 2 * BORDER) - BORDER) / (size - 1)
        outside = (abs(self.x - 0.5) - 0.5).clip(0) * (size - 1) / BORDER
        self.loss = 0.35 * (outside[:, None] ** 2 + outside**2)
        angles = [2 * math.pi * (shot + 0.5) / shots for shot in range(shots)]
        self.shots = [(0.5 + 0.5 * math.sin(a), 0.5 + 0.5 * math.cos(a)) for a in angles]
        sources = [self.patch(z, x, 1.2 / size) for z, x in self.shots]
        self.source = ht.stack(sources).reshard([ht.Shard(1)])

    def patch(self, z: float, x: float, radius: float) -> ht.DTensor:
        """Return a Gaussian around a point."""
        bump: ht.DTensor = ht.exp(-((self.x[:, None] - z) ** 2 + (self.x - x) ** 2) / radius**2)
        return bump

    def advance(self, old: ht.DTensor, u: ht.DTensor, c: ht.DTensor, step: int) -> ht.DTensor:
        """Take a time step, while the sources send a Ricker wavelet."""
        phase = (math.pi * (step * DT / (WAVELENGTH * self.size) - 1)) ** 2
        return wave(old, u, c, self.loss, self.source, (1 - 2 * phase) * math.exp(-phase))

    def heard(self, u: ht.DTensor) -> ht.DTensor:
        """Return the pressure at the receivers."""
        at_wells: ht.DTensor = u[:, BORDER:-BORDER, BORDER : -BORDER : self.size - 1]
        return at_wells

    def records(self, c: ht.DTensor) -> list[ht.DTensor]:
        """Return what the receivers hear at each time."""
        old, u, records = ht.zeros_like(self.source), ht.zeros_like(self.source), []
        for step in range(self.steps):
            old, u = u, self.advance(old, u, c, step)
            records.append(self.heard(u).copy())
        return records


def misfit_to(
    survey: Survey, records: list[ht.DTensor], snapshots: int | None
) -> Callable[[ht.DTensor], Any]:
    """Return the function that gives the squared difference of a model's records from these."""

    def misfit(c: ht.DTensor) -> Any:
        def step(state: State, i: int) -> State:
            old, u, squares = state
            new = survey.advance(old, u, c, i)
            return u, new, squares + (survey.heard(new) - records[i]) ** 2

        quiet = ht.zeros_like(survey.source)
        state = quiet, quiet.copy(), ht.zeros_like(records[0])
        if snapshots:
            return ht.recompute_loop(step, state, survey.steps, snapshots=snapshots)[2].sum()
        for i in range(survey.steps):
            state = step(state, i)
        return state[2].sum()

    return misfit


def plot(path: str, survey: Survey, truth: ht.DTensor, found: ht.DTensor) -> None:
    """Save both models, with the shots marked on the first."""
    stride = math.ceil(survey.size / 512)
    pair = ht.hstack([c[::stride, ::stride] for c in (truth, found)]).numpy(root=0)
    if pair is not None:
        picture, axes = console.figure(
            "Speed: hidden, with the shots (left), and recovered (right)"
        )
        picture.set_size_inches(7, 4.6)
        image = axes.imshow(pair, cmap="RdBu_r", vmin=0.85, vmax=1.15, extent=(0, 2, 1, 0))
        picture.colorbar(image, location="bottom")
        axes.plot(*zip(*((x, z) for z, x in survey.shots), strict=True), "k*", clip_on=False)
        axes.axvline(1, color="k", linewidth=0.5)
        axes.set_axis_off()
        picture.savefig(path)


def main() -> None:
    """Check the gradient, and then invert the records from a uniform first guess."""
    parser = console.Parser("fwi", __doc__, plot=True)
    parser.add_argument("--size", type=console.at_least(12), default=32, help="points a side")
    parser.add_argument("--shots", type=console.at_least(1), default=6, help="sources")
    parser.add_argument("--iterations", type=console.at_least(1), default=15, help="of L-BFGS")
    parser.add_argument(
        "--snapshots",
        type=console.at_least(1),
        help="keep only this many states, and recompute the rest",
    )
    args = parser.parse_args()

    mesh = ht.init_mesh(device=args.device)
    survey = Survey(args.size, args.shots)
    truth = 1 + 0.15 * survey.patch(0.35, 0.38, 0.16) - 0.12 * survey.patch(0.66, 0.64, 0.16)
    misfit, guess = misfit_to(survey, survey.records(truth), args.snapshots), ht.ones_like(truth)
    ht.print0(
        f"{args.size} x {args.size} points, {args.shots} shots, {survey.steps} steps, "
        f"{mesh.size} rank{'s' * (mesh.size > 1)}"
    )

    direction = ht.random.default_rng(0).standard_normal(guess.shape)
    first, gradient = ht.value_and_grad(misfit)(guess)
    difference = float(misfit(guess + 1e-6 * direction) - misfit(guess - 1e-6 * direction)) / 2e-6
    mismatch = abs(float(ht.vdot(gradient, direction)) / difference - 1)
    console.check("gradient against a finite difference", mismatch, 1e-5)

    # The bounds keep every trial stable, and hold the speed in the absorbing border.
    square = (slice(BORDER, -BORDER),) * 2
    lower, upper = guess.copy(), guess.copy()
    lower[square], upper[square] = SLOWEST, FASTEST
    bar = iter(console.progress(range(args.iterations), mesh, "fwi"))
    next(bar)  # The bar counts a step when it is asked for the next.
    began = time.perf_counter()
    result = minimize(
        lambda c: misfit(c) / first,
        guess,
        method="L-BFGS-B",
        bounds=Bounds(lower, upper),
        callback=lambda c: next(bar, None),
        options={"maxiter": args.iterations, "gtol": 0},
    )
    seconds = time.perf_counter() - began

    if args.plot:
        plot(args.plot, survey, truth[square], result.x[square])
    error = ht.linalg.norm((result.x - truth)[square]) / ht.linalg.norm((guess - truth)[square])
    console.check("misfit, relative to the first guess's", result.fun, 0.02)
    console.check("error of the speed, relative to the first guess's", float(error), 0.4)
    ht.print0(f"speed: {seconds / result.nfev * 1e3:.0f} ms for a run, its gradient and an update")


if __name__ == "__main__":
    main()
