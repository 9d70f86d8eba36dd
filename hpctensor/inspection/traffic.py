"""Predicting what a planned function will communicate, from the plans that it holds.

Planners build their transfers and all-reduces ahead, and kernels close over them. So following a
kernel's references finds them all, at no cost to planning and whatever the caches hold. A kernel
that holds a whole group can send anything, and is said to.
"""

from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.debug.counters import Event
from hpctensor.comm.transfer import Transfer
from hpctensor.core.op import Plan
from hpctensor.core.tensor import DTensor
from hpctensor.jit.schedule.steps import Access
from hpctensor.layout.grid import Grid
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import cuda

#: Code that names one of these plans its communication only when it runs.
_PLANNERS = frozenset({"AxisGroup", "Transfer", "transfer", "mover", "plan_for"})
_OPAQUE = (Grid, DTensorSpec, DTensor, Access, type)


def predict(function: Any, itemsizes: set[int]) -> tuple[list[Event], bool]:
    """Return one call's events, and whether they are surely all.

    ``itemsizes`` are those of its operands and results, for transfers that don't know their own.
    """
    events, complete = [], True
    for found in _reach(function, set()):
        if isinstance(found, Event):
            events.append(found)
        elif isinstance(found, Transfer):
            if found.hidden:
                continue
            events.append(found.event(found.itemsize or max(itemsizes)))
            complete &= bool(found.itemsize) or len(itemsizes) == 1 or found.local
        else:
            complete = False
    return events, complete


def _reach(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the events, transfers, groups and planning code that a value refers to."""
    if id(value) in seen or isinstance(value, _OPAQUE):
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, Transfer):
        yield value
    elif isinstance(value, AxisGroup):
        if value.size > 1:
            yield value
    elif isinstance(value, FunctionType):
        if "event" in vars(value):
            yield vars(value)["event"]
        elif (value.__module__ or "").startswith(("hpctensor.", cuda.__name__)):
            if _plans(value.__code__):
                yield value.__code__
            parts = [*_captured(value), *(value.__defaults__ or ())]
    elif isinstance(value, MethodType):
        parts = value.__self__, value.__func__
    elif isinstance(value, partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, Plan):
        parts = [value.run]
    elif isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif (
        type(value).__module__.startswith("hpctensor.") and ".layout." not in type(value).__module__
    ):
        parts = getattr(value, "__dict__", {}).values()
    for part in parts:
        yield from _reach(part, seen)


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The planner left this variable unset.
            continue


def _plans(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not _PLANNERS.isdisjoint(code.co_names) or any(map(_plans, inner))
