"""Train a U-Net to stand in for many steps of the heat solver, in pipeline stages with long skips."""

import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

import hpctensor as ht
from hpctensor import nn
from hpctensor.examples import console, heat
from hpctensor.nn import functional as F
from hpctensor.pipeline import Namespace, Pipe, balance_by_time, pop, simulate, skippable, stash

SIZE, SOLVER_STEPS = 16, 10
#: The channels at each depth. Each has half the resolution of the one above.
CHANNELS = (8, 12, 16)


def convolution(inputs: int, outputs: int) -> nn.Module:
    """Return a 3 x 3 convolution and its activation."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.SiLU())


@skippable(stash=["detail"])
class Down(nn.Module):
    """Halves the resolution, and keeps the detail for the way up."""

    def forward(self, x: ht.DTensor) -> Generator[Any, Any, ht.DTensor]:
        """Stash the input, and pool it."""
        yield stash("detail", x)
        return F.avg_pool2d(x, 2)


@skippable(pop=["detail"])
class Up(nn.Module):
    """Doubles the resolution, and adds the detail as further channels."""

    def forward(self, x: ht.DTensor) -> Generator[Any, Any, ht.DTensor]:
        """Pop what the matching Down has stashed."""
        detail = yield pop("detail")
        return ht.concatenate([F.interpolate(x, scale_factor=2), detail], axis=1)


def level(inputs: int, channels: tuple[int, ...]) -> Iterator[nn.Module]:
    """Yield the layers of one depth, around those of all below it."""
    yield convolution(inputs, channels[0])
    if channels[1:]:
        namespace = Namespace()
        yield Down().isolate(namespace)  # type: ignore[attr-defined]
        yield from level(channels[0], channels[1:])
        yield Up().isolate(namespace)  # type: ignore[attr-defined]
        yield convolution(channels[1] + channels[0], channels[0])


def unet() -> Iterator[nn.Module]:
    """Yield the model's layers. A Pipe makes each on its own stage."""
    yield from level(1, CHANNELS)
    yield nn.Conv2d(CHANNELS[0], 1, 1)


def solutions(count: int) -> tuple[ht.DTensor, ht.DTensor]:
    """Return random temperature fields, and what the solver makes of them, as batches of images."""
    u = ht.zeros((SIZE, SIZE, count))
    u[1:-1, 1:-1] = ht.random.uniform(-6, 6, (SIZE - 2, SIZE - 2, count))
    v, fields = u.copy(), []
    for steps in 2, SOLVER_STEPS:  # The first ones only take the edge off the noise.
        for _ in range(steps):
            heat.step(u, v, heat.K)
            u, v = v, u
        fields.append(u.transpose(2, 0, 1)[:, None].astype(np.float32, "C"))
    return fields[0], fields[1]


def main() -> None:
    """Train the model, and test it on fields that it has not seen."""
    parser = console.Parser("unet_pipeline", __doc__)
    positive, schedules = console.at_least(1), ("1f1b", "gpipe", "interleaved", "zero_bubble")
    parser.add_argument("--steps", type=positive, default=120, help="optimizer steps")
    parser.add_argument("--batch", type=positive, default=16, help="fields a step")
    parser.add_argument("--chunks", type=positive, default=4, help="micro-batches")
    parser.add_argument("--schedule", choices=schedules, default="1f1b", help="order of the work")
    args = parser.parse_args()

    mesh = ht.init_mesh(device=args.device)
    ht.random.seed(0)
    stages, chunks = (
        mesh.size * (1 + (args.schedule == "interleaved")),
        min(args.chunks, args.batch),
    )
    if stages > (most := 4 * len(CHANNELS) - 2):
        parser.error(f"the model's {most} layers are too few for {stages} stages")
    sample = np.zeros((args.batch // chunks, 1, SIZE, SIZE), np.float32)
    balance = balance_by_time(unet(), stages, sample)
    pipe = Pipe(unet(), mesh, chunks=chunks, schedule=args.schedule, balance=balance)
    ht.print0(f"layers in each stage: {balance}\n{simulate(args.schedule, mesh.size, chunks)}")

    optimizer = ht.optim.Adam(pipe.parameters(), lr=0.01)
    decay = ht.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    start, losses = time.perf_counter(), []
    for _ in console.progress(range(args.steps), mesh, "unet_pipeline"):
        optimizer.zero_grad()
        losses.append(float(pipe.train_step(*solutions(args.batch), F.mse_loss)))
        optimizer.step()
        decay.step()
    ht.print0(f"{args.steps} steps in {time.perf_counter() - start:.1f} s")
    ht.print0(f"loss: {losses[0]:.2e} at first, {losses[-1]:.2e} at last")

    before, after = solutions(64)
    error = ht.sqrt(F.mse_loss(pipe.eval()(before), after) / (after**2).mean())
    console.check(f"error relative to {SOLVER_STEPS} steps of the solver", float(error), 0.25)


if __name__ == "__main__":
    main()
