"""Schedules as data: a list of actions for each rank. Of p ranks, rank r has stages r, r + p, ..."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Action(NamedTuple):
    """One stage's work on one micro-batch.

    ``kind`` is "F" for forward and "B" for backward. If a "W" follows, "B" finds only the gradients
    of the stage's inputs, and "W" those of its weights.
    """

    kind: str
    stage: int
    micro_batch: int


#: From the numbers of ranks, stages and micro-batches to each rank's actions.
Schedule = Callable[[int, int, int], Iterable[Iterable[Action]]]


def pieces(length: int, count: int) -> list[range]:
    """Cut a length into ranges that differ by at most one, the longer ones first."""
    stops = [i * (length // count) + min(i, length % count) for i in range(count + 1)]
    return list(map(range, stops, stops[1:]))


def _alternating(
    forwards: Sequence[Action], backwards: Sequence[Action], lead: int
) -> list[Action]:
    """Run some forwards ahead, and then one of each in turn."""
    order = list(forwards[:lead])
    for at, backward in enumerate(backwards):
        order += [*forwards[lead + at : lead + at + 1], backward]
    return order


def _one_stage(rank: int, chunks: int, lead: int) -> list[Action]:
    forwards, backwards = ([Action(kind, rank, i) for i in range(chunks)] for kind in "FB")
    return _alternating(forwards, backwards, lead)


def gpipe(ranks: int, stages: int, chunks: int) -> list[list[Action]]:
    """All forwards, and then all backwards."""
    return [_one_stage(rank, chunks, chunks) for rank in range(ranks)]


def one_forward_one_backward(ranks: int, stages: int, chunks: int) -> list[list[Action]]:
    """Only as many forwards ahead as fill the stages that follow."""
    return [_one_stage(rank, chunks, ranks - 1 - rank) for rank in range(ranks)]


def interleaved(ranks: int, stages: int, chunks: int) -> list[list[Action]]:
    """Groups of micro-batches visit each of a rank's stages in turn.

    A group has at least one for each rank, so that its first is back by the time its last has left.
    """
    groups, lists = pieces(chunks, max(chunks // ranks, 1)), []
    for rank in range(ranks):
        own = range(rank, stages, ranks)
        forwards, backwards = (
            [Action(kind, stage, i) for group in groups for stage in order for i in group]
            for kind, order in (("F", own), ("B", own[::-1]))
        )
        lead = (len(own) - 1) * len(groups[0]) + min(len(own), 2) * (ranks - 1 - rank)
        lists.append(_alternating(forwards, backwards, lead))
    return lists


def zero_bubble(ranks: int, stages: int, chunks: int) -> list[list[Action]]:
    """1F1B, in which rank r puts weight gradients off by r micro-batches, to fill its waits."""
    lists = []
    for rank, actions in enumerate(one_forward_one_backward(ranks, stages, chunks)):
        order = []
        for action in actions:
            order.append(action)
            if action.kind == "B" and action.micro_batch >= rank:
                order.append(Action("W", rank, action.micro_batch - rank))
        lists.append(order + [Action("W", rank, i) for i in range(max(chunks - rank, 0), chunks)])
    return lists


def inference(ranks: int, stages: int, chunks: int) -> list[list[Action]]:
    """Only the forwards, which can't wait for each other in a circle."""
    return [[a for a in own if a.kind == "F"] for own in interleaved(ranks, stages, chunks)]


_NAMED: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero_bubble": zero_bubble,
}


def schedule_for(schedule: str | Schedule, ranks: int, stages: int) -> Schedule:
    """Return the schedule that a user means, if it can run this many stages."""
    found = _NAMED.get(schedule) if isinstance(schedule, str) else schedule
    if not callable(found):
        raise ValueError(
            f"unknown schedule {schedule!r}: give one of {', '.join(map(repr, _NAMED))}, or a function"
        )
    several = found is interleaved or not isinstance(schedule, str)
    if stages < ranks or (stages % ranks if several else stages != ranks):
        raise ValueError(
            f"the schedule {schedule!r} on {ranks} ranks needs a balance with "
            f"{'a multiple of ' * several}{ranks} stages, not {stages}"
        )
    return found
