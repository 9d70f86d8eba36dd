"""Running a schedule on paper: that proves it free of deadlock, and gives its timeline."""

import operator
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from hpctensor.pipeline.schedules import Action, Schedule, schedule_for


@dataclass(frozen=True)
class Simulation:
    """How a schedule runs if forward, input gradients and weight gradients take a time of 1 each.

    ``str`` draws its timeline.

    Attributes
    ----------
    actions : tuple of tuple of Action
        Each rank's, in order.
    spans : dict
        For each action, the range of times that it takes.
    """

    actions: tuple[tuple[Action, ...], ...]
    spans: dict[Action, range]

    @property
    def time(self) -> int:
        """When the last action ends."""
        return max(span.stop for span in self.spans.values())

    @property
    def idle(self) -> float:
        """The time that the ranks wait, as a share of the time that they work."""
        working = sum(map(len, self.spans.values()))
        return (self.time * len(self.actions) - working) / working

    @property
    def peak_activations(self) -> list[int]:
        """For each rank, the most forwards whose saved values it holds at once."""

        def change(action: Action) -> int:
            waits = action.kind == "B" and action._replace(kind="W") in self.spans
            return 1 if action.kind == "F" else 0 if waits else -1

        return [max(accumulate(map(change, own))) for own in self.actions]

    def __str__(self) -> str:
        ranks = len(self.actions)
        labels = {a: f"{a.kind}{a.micro_batch}" + "'" * (a.stage // ranks) for a in self.spans}
        width, lines = 1 + max(map(len, labels.values())), []
        for rank, own in enumerate(self.actions):
            cells = [".".ljust(width)] * self.time
            for action in own:
                span = self.spans[action]
                text = labels[action].ljust(width * len(span) - 1, "-" if len(span) > 1 else " ")
                cells[span.start : span.stop] = [text + " "] + [""] * (len(span) - 1)
            lines.append(f"rank {rank:<{len(str(ranks - 1))}}  {''.join(cells).rstrip()}")
        return "\n".join(lines)


def simulate(
    schedule: str | Schedule, ranks: int, chunks: int, *, stages: int | None = None
) -> Simulation:
    """Work out a schedule's timeline, idle share and peak activations. It needs no MPI.

    Parameters
    ----------
    schedule : str or callable
        As for :class:`Pipe`.
    ranks, chunks : int
        The length of the pipeline's mesh axis, and the number of micro-batches.
    stages : int, optional
        By default one for each rank, or two for "interleaved".

    Raises
    ------
    ValueError
        If an action is missing, repeated or on the wrong rank, or if the ranks would deadlock.
    """
    ranks, chunks = positive("ranks", ranks), positive("chunks", chunks)
    stages = ranks * (1 + (schedule == "interleaved")) if stages is None else stages
    function = schedule_for(schedule, ranks, operator.index(stages))
    lists = tuple(tuple(Action(*a) for a in own) for own in function(ranks, stages, chunks))
    return _simulated(lists, ranks, stages, chunks)


def positive(name: str, value: int) -> int:
    """Check a count."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)


@lru_cache(maxsize=32)
def _simulated(
    lists: tuple[tuple[Action, ...], ...], ranks: int, stages: int, chunks: int
) -> Simulation:
    """A send never waits. So whether the ranks finish does not depend on how long actions take."""
    _check_complete(lists, ranks, stages, chunks)
    present, spans = {action for own in lists for action in own}, dict[Action, range]()
    done, clocks = [0] * ranks, [0] * ranks
    while len(spans) < len(present):
        before = len(spans)
        for rank, own in enumerate(lists):
            while done[rank] < len(own):
                needed = _awaited(action := own[done[rank]], stages)
                if needed is not None and needed not in spans:
                    break
                start = max(clocks[rank], 0 if needed is None else spans[needed].stop)
                whole = action.kind == "B" and action._replace(kind="W") not in present
                spans[action] = range(start, start + 1 + whole)
                done[rank], clocks[rank] = done[rank] + 1, spans[action].stop
        if len(spans) == before:
            stuck = [
                f"rank {rank} waits at {own[at]} for {_awaited(own[at], stages)}"
                for rank, (own, at) in enumerate(zip(lists, done, strict=True))
                if at < len(own)
            ]
            raise ValueError("\n  ".join(["the schedule would deadlock:", *stuck]))
    return Simulation(lists, spans)


def _awaited(action: Action, stages: int) -> Action | None:
    """Return the last action that one depends on. The sources of its skips come before that."""
    kind, stage, micro_batch = action
    if kind == "F":
        return Action("F", stage - 1, micro_batch) if stage else None
    if kind == "W":
        return Action("B", stage, micro_batch)
    return Action("B", stage + 1, micro_batch) if stage + 1 < stages else action._replace(kind="F")


def _check_complete(
    lists: tuple[tuple[Action, ...], ...], ranks: int, stages: int, chunks: int
) -> None:
    if len(lists) != ranks:
        raise ValueError(f"the schedule has {len(lists)} lists of actions for {ranks} ranks")
    for rank, own in enumerate(lists):
        work = [(stage, i) for stage in range(rank, stages, ranks) for i in range(chunks)]
        allowed, given = Counter(Action(kind, *w) for kind in "FBW" for w in work), Counter(own)
        if extra := given - allowed:
            raise ValueError(
                f"the schedule gives rank {rank} {next(iter(extra))}, which is a repeat or not its own"
            )
        if missing := [action for action in allowed - given if action.kind != "W"]:
            raise ValueError(f"the schedule does not give rank {rank} {missing[0]}")
