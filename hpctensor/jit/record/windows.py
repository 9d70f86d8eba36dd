"""Making slice offsets run-time values.

``record[n] = u[n - 1] * k`` names other elements in every step of a loop. Where a segment touches
only a thin window of an input, that window takes the input's place. Its steps then hold only the
differences between offsets, and along a sharded dim the ranks that own the window, so they repeat.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from hpctensor.core.views import selector
from hpctensor.jit.schedule.statements import MOST_COMPONENTS
from hpctensor.jit.schedule.steps import Access, Base, Step
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection, Walk

#: A window is at most this fraction of a dim, which leaves stencils and components as they are.
THINNESS = 16


def narrowed(steps: list[Step]) -> tuple[list[Step], list[tuple[int, Any]]]:
    """Return steps on windows, and for each window its slot and the function that slices its block."""
    made = {step.slot for step in steps}
    uses: dict[int, list[Access]] = defaultdict(list)
    for step in steps:
        for access in step.reads:
            if access.slot not in made:
                uses[access.base.buffer].append(access)
    windows, moved = [], dict[Any, Access]()
    for accesses in uses.values():
        base = accesses[0].base
        if any(a.selection is None or a.slot != base.slot for a in accesses):
            continue
        spans = [_span(accesses, dim, n) for dim, n in enumerate(base.spec.shape)]
        window = Selection.indexed(base.spec.shape, spans)
        if window.shape == base.spec.shape:
            continue
        spec = window.spec(base.spec)
        geometry = Geometry.dense(spec.shape, spec.dtype.itemsize)
        inner = Base(base.slot, spec, geometry, base.buffer, base.foreign)
        found = {a: Access(inner, _within(a.mapping, spans)) for a in accesses}
        if all(old.spec is new.spec for old, new in found.items()):
            windows.append((base.slot, selector(base.spec, window)))
            moved |= found
    if moved:
        steps = [replace(s, operands=[moved.get(x, x) for x in s.operands]) for s in steps]
    return steps, windows


def _span(accesses: list[Access], dim: int, extent: int) -> slice:
    """Return the part of a dim that the accesses lie in, if it is thin, and else all of it."""
    ends = []
    for shape, walks in (access.mapping for access in accesses):
        start, step, walked = walks[dim]
        ends += [start, start if walked is None else start + step * (shape[walked] - 1)]
    low, high = min(ends), max(ends) + 1
    # Single indices along a long dim are the turns of a loop, which the next segment goes on with.
    turns = extent > MOST_COMPONENTS and all(a.mapping.walks[dim].dim is None for a in accesses)
    return slice(low, high) if turns or (high - low) * THINNESS <= extent else slice(0, extent)


def _within(selection: Selection, spans: list[slice]) -> Selection:
    pairs = zip(selection.walks, spans, strict=True)
    walks = tuple([Walk(start - span.start, step, dim) for (start, step, dim), span in pairs])
    return Selection(selection.shape, walks)
