"""A segment: the steps between two flushes, and a program for each set of results that is kept.

Which results are still referred to can differ between ranks. Where storing one changes no message,
each rank stores those that it has. Otherwise the ranks first agree to store all that any of them has.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.debug.counters import LISTENERS
from hpctensor.core.observe.profile import attributed
from hpctensor.jit.run.program import Program
from hpctensor.jit.schedule.chains import Chain, link
from hpctensor.jit.schedule.fusion import Run, fuse, needs
from hpctensor.jit.schedule.rows import join_rows
from hpctensor.jit.schedule.steps import Slots, Step

_MOST_PROGRAMS = 16


class Segment:
    """Steps, fused. Sets of slots come as an int with a bit for each."""

    def __init__(self, steps: list[Step], flush_subnormals: bool) -> None:
        self.steps, self._runs = steps, join_rows(fuse(steps, flush_subnormals))
        made = {result.slot for step in steps for result in step.results}
        # A result that no step reads is stored in any case.
        read = {x.slot for step in steps for x in step.reads[0 if step.results else 1 :]}
        self._ends = made - read
        self._optional = sum(1 << slot for slot in made & read)
        least = needs(self._runs, self._ends)
        # A new array that later units change in place is most likely what the function returns.
        changed = set[int]().union(
            *({x.slot for x in u.writes} - {x.slot for x in u.results} for u in self._runs)
        )
        likely = needs(self._runs, self._ends | changed)
        self._chained = any(isinstance(unit, Chain) for unit in link(likely))
        self.mesh = steps[0].writes[0].spec.mesh
        sharded = any(not x.spec.is_replicated for x in steps[0].reads + steps[0].writes)
        runs = [unit for unit in self._runs if type(unit) is Run]
        #: Whether ranks must agree on the results that they keep, and how many bytes say which.
        self.sensitive = bool(sharded and self.mesh.size > 1 and self._optional) and (
            self._chained or any(_is_sensitive(run, least.get(run, set())) for run in runs)
        )
        self.mask_bytes = steps[-1].slot // 8 + 1
        self._group = AxisGroup(self.mesh)
        self._aliases = _unseen_aliases(steps)
        self._programs: dict[int, Program] = {}

    def program(self, live: int) -> Program:
        """Return the program that keeps some results."""
        live &= self._optional
        if (program := self._programs.get(live)) is None:
            kept = self._ends | {step.slot for step in self.steps if live >> step.slot & 1}
            units = needs(self._runs, kept)
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            program = self._programs[live] = Program(link(units) if self._chained else units, kept)
        return program

    def run(self, slots: Slots, live: int, name: str, sealed: bool) -> None:
        """Do the work. If ``sealed``, every rank is known to keep the same results."""
        for a, b in self._aliases:
            if self.mesh.backend.xp.shares_memory(slots[a], slots[b]):
                raise ValueError(
                    f"{name} writes to a tensor whose memory another of its inputs wraps separately, "
                    "which ht.jit can't follow: call from_local once and take views of that tensor"
                )
        if self.sensitive and not sealed:
            union, live = self._group.union, live & self._optional
            size = self.mask_bytes
            live = attributed("flush", union, live, size) if LISTENERS else union(live, size)
        (self._programs.get(live & self._optional) or self.program(live))(slots, name)

    def runner(self, live: int, name: str, sealed: bool) -> Callable[[Slots], None]:
        """Return the quickest function that does what ``run`` does, while no profile is open."""
        direct = not self._aliases and (sealed or not self.sensitive)
        if direct and len(actions := self.program(live).actions) == 1:
            return actions[0].run.__call__  # type: ignore[no-any-return]
        return lambda slots: self.run(slots, live, name, sealed)


def _is_sensitive(run: Run, stored: set[int]) -> bool:
    """Tell whether storing more of a run's results would send more, or could make replicas differ."""
    optional = [s.target for s, _ in run.stores.values() if s.target.slot not in stored]
    if not optional:
        return False
    tiling = run.tiling
    # Another kernel may add in another order.
    replicated_sum = run.reductions and tiling.mesh.parts(tiling.axes) < tiling.mesh.size
    needed = {load.key for load in run.loads(stored)}
    for load in run.loads():
        elsewhere = load.shifts or load.window or load.spec.tiling != tiling
        moves = elsewhere and not load.spec.is_replicated
        if moves and load.key not in needed:
            return True  # As for the inner roll of two, whose halo the outer does not need.
    return any(replicated_sum or result.spec.tiling != tiling for result in optional)


def _unseen_aliases(steps: Sequence[Step]) -> list[tuple[int, int]]:
    """Return the inputs that may share memory without sharing a buffer, where it would matter."""
    made = {step.slot for step in steps}
    inputs = {x.slot: x.base for step in steps for x in step.reads if x.slot not in made}
    written = {step.writes[0].base.buffer for step in steps}
    if not any(base.foreign for base in inputs.values()):
        return []
    return [
        (a.slot, b.slot)
        for a, b in combinations(inputs.values(), 2)
        if a.buffer != b.buffer and (a.foreign or b.foreign) and {a.buffer, b.buffer} & written
    ]
