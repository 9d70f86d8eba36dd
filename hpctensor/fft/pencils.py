"""The order of a transform's passes, and the transposes between them."""

from collections.abc import Iterator
from typing import Any

from hpctensor.comm.moves import mover
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.tensor import DTensor
from hpctensor.fft.lines import along_sharded_dim
from hpctensor.fft.passes import AnyPass, Step, recut
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.create.creation import arange
from hpctensor.ops.shape.joining import along
from hpctensor.ops.shape.padding import pad
from hpctensor_kernels import Array

#: Up to this many elements, gathering costs less than the four-step algorithm's three transposes.
TINY = 2048


@operator("fft")
def TRANSFORM(x: DTensorSpec, *, passes: tuple[AnyPass, ...]) -> Plan:
    """Run passes along distinct dims. An r2c pass goes first and a c2r pass last; the rest commute."""
    steps: list[Step] = []
    pending = list(passes)
    while pending:
        ready = (
            [p for p in pending if p.kind == "r2c"]
            or [p for p in pending if p.kind == "c2c"]
            or pending
        )
        work = next((p for p in ready if x.mesh.parts(x.splits[p.dim].axes) == 1), None)
        if work is not None:
            steps.append(work.local(x.mesh.backend, overwrite=bool(steps)))
            x = work.result(x)
            pending.remove(work)
            continue
        work, moved = _transpose(x, ready, {p.dim for p in pending})
        if moved is not None:
            steps.append(mover(x, moved, copy=True))
            x = moved
        else:
            steps += _gathered(x, work) if _tiny(x, work) else [along_sharded_dim(x, work)]
            x = work.result(x)
            pending.remove(work)

    def kernel(block: Array) -> Array:
        for step in steps:
            block = step(block)
        return block

    return Plan(with_steps(kernel, *steps), x, order=lambda geometries: geometries[0].order)


def _from_transform(g: Any, x_spec: DTensorSpec, passes: tuple[AnyPass, ...]) -> Any:
    """Run the adjoint passes, and undo the cropping or padding that ``n`` asked for."""
    for work in passes:
        if (weights := _weights(g, work.adjoint)) is not None:
            g = g / weights
    g = apply(TRANSFORM, g, passes=tuple(work.adjoint for work in reversed(passes)))
    for work in passes:
        if (weights := _weights(g, work)) is not None:
            g = g * weights
        g = along(g, work.dim, 0, x_spec.shape[work.dim])
    missing = [(0, n - have) for n, have in zip(x_spec.shape, g.shape, strict=True)]
    return g if g.shape == x_spec.shape else pad(g, missing)


def _weights(g: DTensor, work: AnyPass) -> Any:
    """Return the weights of a pass's inputs, to broadcast against a tensor of them, or None."""
    if work.weights(0) is None:
        return None
    weights = work.weights(arange(g.shape[work.dim], mesh=g.mesh)).astype(g.real.dtype)
    return weights[(..., *[None] * (g.ndim - 1 - work.dim))]


TRANSFORM.differentiate(x=_from_transform)
TRANSFORM.linear_in("x")


def _tiny(x: DTensorSpec, work: AnyPass) -> bool:
    return max(x.size, work.result(x).size) <= TINY


def _transpose(
    x: DTensorSpec, ready: list[AnyPass], pending: set[int]
) -> tuple[AnyPass, DTensorSpec | None]:
    """Choose the next pass, and the layout that frees its dim, unless none is even enough.

    A dim that awaits its own pass would cost another transpose. Among the others, taking the first
    free dim, from the nearest sharded one, makes the way back retrace the way there.
    """

    def options() -> Iterator[tuple[tuple[int, ...], AnyPass, DTensorSpec]]:
        for work in ready:
            leaving = x.splits[work.dim].axes
            freed = recut(x, work.dim, (), x.shape[work.dim])
            for host, split in enumerate(x.splits):
                if host != work.dim:
                    axes = tuple(sorted(split.axes + leaving))
                    moved = recut(freed, host, axes, split.extent)
                    lopsided = 2 * moved.largest_block > 3 * x.largest_block and not _tiny(x, work)
                    # The four-step algorithm needs a row and a column for every rank.
                    if not lopsided or work.n < x.mesh.parts(leaving) ** 2:
                        waste = moved.largest_block if lopsided else 0
                        rank = waste, host in pending, bool(split.axes), host, abs(host - work.dim)
                        yield rank, work, moved

    best = min(options(), key=lambda option: option[0], default=None)
    return (ready[0], None) if best is None else best[1:]


def _gathered(x: DTensorSpec, work: AnyPass) -> list[Step]:
    whole = recut(x, work.dim, (), x.shape[work.dim])
    return [
        mover(x, whole, copy=True),
        work.local(x.mesh.backend, overwrite=True),
        mover(work.result(whole), work.result(x)),
    ]
