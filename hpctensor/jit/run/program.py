"""A segment made ready to run on blocks: its actions in order, each block freed after its last use."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from hpctensor.comm.debug.counters import LISTENERS
from hpctensor.core.dispatch import in_order
from hpctensor.core.observe.profile import attributed
from hpctensor.core.views import selector
from hpctensor.jit.run.errstate import under
from hpctensor.jit.run.fused import FusedRun
from hpctensor.jit.run.rows import FusedRows
from hpctensor.jit.run.tiling import TiledChain
from hpctensor.jit.schedule.chains import Chain
from hpctensor.jit.schedule.fusion import Run
from hpctensor.jit.schedule.rows import RowRun
from hpctensor.jit.schedule.steps import Access, Param, Slots, Step


class Action(NamedTuple):
    """One unit of a program: what runs it, and the slots that nothing needs afterwards."""

    unit: Step | Run | Chain
    run: Any
    dead: list[int]


class Program:
    """Runs some units, and leaves the results in the slots ``kept``."""

    def __init__(self, needs: Mapping[Any, set[int]], kept: set[int]) -> None:
        """Each unit comes with the slots that are needed after it."""
        self.needs = needs
        touched = [{access.slot for access in unit.reads + unit.writes} for unit in needs]
        last_use = {slot: at for at, slots in enumerate(touched) for slot in slots}
        self.actions = []
        for at, unit in enumerate(needs):
            later = at + 1 < len(needs)
            dead = [slot for slot in touched[at] - kept if later and last_use[slot] == at]
            self.actions.append(Action(unit, self._lowered(unit), dead))

    def _lowered(self, unit: Step | Run | Chain) -> Callable[[Slots], None]:
        if isinstance(unit, Step):
            return _alone(unit)
        if isinstance(unit, RowRun):
            return FusedRows(unit, self.needs[unit])
        return (TiledChain if isinstance(unit, Chain) else FusedRun)(unit, self.needs[unit])  # type: ignore[arg-type]

    def __call__(self, slots: Slots, name: str) -> None:
        """Do the work. Profiles put fused kernels down to ``name``."""
        for unit, run, dead in self.actions:
            if LISTENERS:
                attributed(unit.op.name if isinstance(unit, Step) else name, run, slots)
            else:
                run(slots)
            for slot in dead:
                slots[slot] = None


def _alone(step: Step) -> Callable[[Slots], None]:
    """Return the action that runs a step's own plan, as it would have run at its call."""
    run, slot, fetchers = step.plan.run, step.slot, [_fetcher(x) for x in step.operands]
    result = step.results[0].base if step.results else None

    def action(slots: Slots) -> None:
        block = under(slots[slot], run, *[fetch(slots) for fetch in fetchers])
        if result is not None:
            spec = result.spec
            slots[slot] = (
                in_order(block, spec, order) if spec.ndim else spec.mesh.backend.xp.asarray(block)
            )

    if result is not None:
        order = result.geometry.order if result.geometry.permuted else range(result.spec.ndim)
    return action


def _fetcher(operand: Access | Param) -> Callable[[Slots], Any]:
    if isinstance(operand, Param) or operand.selection is None:
        return itemgetter(operand.slot)
    slot, view = operand.slot, selector(operand.base.spec, operand.selection)
    return lambda slots: view(slots[slot])
