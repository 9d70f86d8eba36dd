"""Tangents of a user's function, from a gradient that can be called but not differentiated.

If each result depends only on operands nearby, the gradient of a comb of ones has whole rows of the
Jacobian side by side. A few combs give all rows. This is known as probing, or Jacobian colouring.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.transforms import no_grad
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.create.creation import arange
from hpctensor.ops.elementwise.operators import cos, where
from hpctensor.ops.shape.padding import roll
from hpctensor_kernels.dtypes import is_float

#: Each comb takes a call of the gradient. More than these would look like a hang.
_MOST_COMBS = 256


class Reach(NamedTuple):
    """Along one dim, how far from its own index a result reads, and whether that wraps around."""

    distance: int = 0
    wraps: bool = False

    def period(self, n: int) -> int:
        """Return the least spacing of a comb's teeth at which no two read the same element."""
        width = 2 * self.distance + 1
        apart = (p for p in range(width, n) if not (self.wraps and 0 < n % p < width))
        return next(apart, n)

    def summed(self, x: DTensor, dim: int, index: DTensor) -> Any:
        """Add to each element those that are within reach of it."""
        total, n = x, x.shape[dim]
        shifts = range(-self.distance, self.distance + 1)
        for by in sorted({by % n if self.wraps else by for by in shifts} - {0}):
            moved = roll(x, by, dim)
            total = total + (moved if self.wraps else where((index - by) // n == 0, moved, 0))
        return total


@no_grad()
def probed(
    backward: Callable[..., Sequence[Any]],
    specs: Sequence[DTensorSpec],
    given: Sequence[DTensor | None],
    reaches: Sequence[Reach] = (),
) -> list[DTensor] | None:
    """Return the results' tangents from the operands', or None if probing can't find them."""
    tangents = {at: tangent for at, tangent in enumerate(given) if tangent is not None}
    shape, mesh = specs[0].shape, specs[0].mesh
    everything = [*specs, *(tangent.spec for tangent in tangents.values())]
    if any(x.shape != shape or not is_float(x.dtype) for x in everything):
        return None
    reaches = reaches or [Reach()] * len(shape)
    periods = [reach.period(n) for reach, n in zip(reaches, shape, strict=True)]
    if not 0 < math.prod(periods) <= _MOST_COMBS:
        return None
    indices = [
        arange(n, mesh=mesh)[(..., *[None] * (len(shape) - 1 - dim))] for dim, n in enumerate(shape)
    ]

    def nearby(x: Any) -> Any:
        for dim, reach in enumerate(reaches):
            x = reach.summed(x, dim, indices[dim])
        return x

    def gradients(number: int, g: Any) -> dict[int, DTensor]:
        found = backward(*(spread(g if i == number else 0, spec) for i, spec in enumerate(specs)))
        return {at: found[at] for at in tangents if found[at] is not None}

    def tangent(number: int) -> DTensor | None:
        total = spread(0, specs[number])
        # The rows that were found must give the gradient of irregular values, or the reach is wrong.
        noise = spread(
            cos(sum((i + math.sqrt(d + 2)) ** 2 for d, i in enumerate(indices))), total.spec
        )
        expected = gradients(number, noise)
        misfits = dict(expected)
        for phases in itertools.product(*map(range, periods)):
            teeth = (i % p == phase for i, p, phase in zip(indices, periods, phases, strict=True))
            comb = reduce(and_, teeth, True)
            weights = nearby(where(comb, noise, 0))
            for at, rows in gradients(number, comb).items():
                total += where(comb, nearby(rows * tangents[at]), 0)
                misfits[at] = misfits[at] - rows * weights
        rounding = float(np.finfo(total.dtype).eps) ** (2 / 3)
        fits = all(abs(misfits[at]).max() <= rounding * abs(g).max() for at, g in expected.items())
        return total if fits else None

    found = [tangent(number) for number in range(len(specs))]
    return None if any(x is None for x in found) else found  # type: ignore[return-value]
