"""The shortcut: repeating a pure call's one segment without running its Python."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from hpctensor.core.tensor import DTensor, wrap
from hpctensor.jit.record.recorder import Call
from hpctensor.jit.schedule.steps import Param

#: Gives a result from the call's tensors and the segment's slots.
_Builder = Callable[[list[DTensor], list[Any]], Any]


class _UnrepeatableError(Exception):
    """The segment alone does not give the call's result."""


def shortcut(
    call: Call, tensors: list[DTensor], result: Any
) -> Callable[[list[DTensor]], Any] | None:
    """Return the function that repeats a finished pure call on other tensors, if it was one segment."""
    if call.flushes is None or len(call.flushes) != 1:
        return None
    log, values, live, kept = call.flushes[0]
    places = {id(tensor): at for at, tensor in enumerate(tensors)}
    (segment, windows), name, sealed = log.node.lowered, call.name, call.sealed
    given = chain(log.inputs.values(), *log.replicas.values())
    inputs = [(slot, places[id(x)]) for slot, x in given if id(x) in places]
    known = {slot for slot, _ in inputs}
    blank = [None] * len(values)
    for step in segment.steps:
        for x in step.operands:
            if isinstance(x, Param):
                blank[x.slot] = values[x.slot]
            elif x.slot not in known:
                return None
        known.add(step.slot)
    written = [at for at, tensor in enumerate(tensors) if tensor._buffer in log.written]
    try:
        build = _builder(result, places, dict(kept))
    except _UnrepeatableError:
        return None

    run = segment.runner(live, name, sealed)

    def repeat(tensors: list[DTensor]) -> Any:
        slots = blank.copy()
        for slot, at in inputs:
            slots[slot] = tensors[at]._local
        for slot, window in windows:
            slots[slot] = window(slots[slot])
        run(slots)
        for at in written:
            tensors[at]._shared().changed = True
        return build(tensors, slots)

    return repeat


def _builder(value: Any, places: dict[int, int], kept: dict[int, int]) -> _Builder:
    if value is None or type(value) in (bool, int, float, complex):
        return lambda tensors, slots: value
    if type(value) in (tuple, list):
        kind, parts = type(value), [_builder(item, places, kept) for item in value]
        return lambda tensors, slots: kind([part(tensors, slots) for part in parts])
    if id(value) in places:
        at = places[id(value)]
        return lambda tensors, slots: tensors[at]
    # Taking it from ``kept`` also refuses a tensor that is returned twice.
    if id(value) not in kept or value._view is not None or not value._buffer.plain:
        raise _UnrepeatableError
    slot, spec, made = kept.pop(id(value)), value._spec, type(value)
    return lambda tensors, slots: wrap(slots[slot], spec, made)
