"""The line search for a step that meets the strong Wolfe conditions.

It lengthens the step until a minimum is bracketed, and then narrows the bracket by cubic
interpolation. It sees only numbers that the ranks have agreed on, so all take the same trials.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from hpctensor.quasinewton.space import Space, Vector

#: Ranks' values of the objective may differ by this fraction, which is put down to rounding.
_ROUNDING = 1e-5


class Trial(NamedTuple):
    """The objective at a step along a line."""

    step: float
    value: float
    #: The derivative along the line.
    slope: float
    gradient: Vector
    #: The largest magnitude in the gradient, or with bounds in the projected gradient.
    optimality: float


def measure(
    space: Space,
    value: float,
    gradient: Vector,
    step: float = 0.0,
    direction: Vector | None = None,
    projected: Vector | None = None,
) -> Trial:
    """Return what an evaluation of the objective found, by one all-reduce."""
    steepest = space.largest(abs(gradient if projected is None else projected))
    addend = 0.0 if direction is None else space.dot(gradient, direction)
    slope, optimality, high, low = space.reduce([addend], [steepest, value, -value]).tolist()
    if high + low > _ROUNDING * min(abs(high), abs(low)):
        raise ValueError(
            f"{space.name}: the objective is {-low} on one rank and {high} on another. It must be "
            "one number for all of them, such as a tensor's sum, and not a rank's own part"
        )
    return Trial(step, high, slope, gradient, optimality)


def strong_wolfe(
    evaluate: Callable[[float], Trial],
    start: Trial,
    step: float,
    *,
    trials: int,
    c1: float = 1e-4,
    c2: float = 0.9,
    longest: float = math.inf,
    resolution: float = 0.0,
    growth: float = 1.1,
) -> Trial:
    """Return a trial that meets the conditions, or failing that a low one, which may be ``start``.

    A step at which the objective is not finite counts as too long.

    Parameters
    ----------
    evaluate : callable
        Gives the trial at a step.
    start : Trial
        The one at step 0.
    step : float
        The first to try.
    trials : int
        The most evaluations.
    c1, c2 : float, optional
        The value must fall by ``c1`` times what the first slope predicts, and the slope's magnitude
        must shrink to ``c2`` times the first.
    longest : float, optional
        The longest step allowed.
    resolution : float, optional
        A bracket that is narrower than this ends the search.
    growth : float, optional
        A step that is too short grows by at least this multiple of its last increase.
    """

    def attempt(step: float) -> Trial:
        trial = evaluate(step)
        finite = math.isfinite(trial.value) and math.isfinite(trial.slope)
        return trial if finite else trial._replace(value=math.inf)

    def falls(trial: Trial) -> bool:
        return trial.value < math.inf and trial.value <= start.value + c1 * trial.step * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -c2 * start.slope

    before, latest, used = start, attempt(step), 1
    while used < trials:
        if not falls(latest) or (used > 2 and latest.value >= before.value):
            break
        if is_flat(latest):
            return latest
        if latest.slope >= 0:
            break
        if latest.step >= longest:
            return latest
        least = latest.step + growth * (latest.step - before.step)
        step = min(_interpolate(before, latest, least, 10 * latest.step), longest)
        before, latest, used = latest, attempt(step), used + 1
    else:
        return latest if latest.value < start.value else start

    low, high = (latest, before) if latest.value < before.value else (before, latest)
    del before
    was_near_an_end = False
    while used < trials:
        left, right = sorted((low.step, high.step))
        if right - left < resolution or left == right:
            break
        step, margin = _interpolate(low, high, left, right), 0.1 * (right - left)
        # A trial near an end barely narrows the bracket, so that is allowed only once in a row.
        near_an_end = min(step - left, right - step) < margin
        if near_an_end and (was_near_an_end or step in (left, right)):
            step = right - margin if right - step < step - left else left + margin
            near_an_end = False
        was_near_an_end = near_an_end
        latest, used = attempt(step), used + 1
        if not falls(latest) or latest.value >= low.value:
            low, high = (latest, low) if latest.value < low.value else (low, latest)
        elif is_flat(latest):
            return latest
        else:
            low, high = latest, low if latest.slope * (high.step - low.step) >= 0 else high
    return low


def _interpolate(a: Trial, b: Trial, left: float, right: float) -> float:
    """Return the minimum of the cubic through two trials, within limits, or else their middle."""
    a, b = (a, b) if a.step < b.step else (b, a)
    if b.value == math.inf:  # The objective may be finite only much closer.
        return left + 0.25 * (right - left)
    width = b.step - a.step
    bend = a.slope + b.slope - 3 * (b.value - a.value) / width if width else math.nan
    if 0 <= (square := bend * bend - a.slope * b.slope) < math.inf:
        root = math.sqrt(square)
        if divisor := b.slope - a.slope + 2 * root:
            return min(max(b.step - width * (b.slope + root - bend) / divisor, left), right)
    return (left + right) / 2
