"""``ht.profile``: time and traffic by operator and source line, on this rank or over all."""

import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import astuple, dataclass
from operator import index
from typing import Any

from hpctensor.comm.debug.counters import LISTENERS, Event
from hpctensor.comm.debug.profile_gather import poll
from hpctensor.comm.debug.source import Line
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.core.observe import timeline
from hpctensor.core.observe.text import columns, in_bytes
from hpctensor.core.state import STATE, WATCHERS
from hpctensor_kernels import cuda


@dataclass
class Usage:
    """What one operator did while a profile was open."""

    calls: int = 0
    seconds: float = 0.0
    messages: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


_HEADINGS: tuple[str, ...] = (
    "operator", "line", "ranks", "calls", "mean ms", "max ms", "on rank", "imbalance", "messages",
    "sent", "most by one",
)  # fmt: skip


class _Spread:
    """One row's usage over ranks."""

    def __init__(self) -> None:
        self.ranks = self.calls = self.slowest = self.messages = self.sent = self.most_sent = 0
        self.seconds = self.longest = 0.0

    def add(self, rank: int, usage: Usage) -> None:
        if usage.seconds > self.longest or not self.ranks:
            self.longest, self.slowest = usage.seconds, rank
        self.ranks += 1
        self.calls = max(self.calls, usage.calls)
        self.seconds += usage.seconds
        self.messages += usage.messages
        self.sent += usage.bytes_sent
        self.most_sent = max(self.most_sent, usage.bytes_sent)

    def cells(self, size: int) -> tuple[str, ...]:
        mean = self.seconds / size
        return (
            str(self.ranks),
            str(self.calls),
            f"{mean * 1e3:.3f}",
            f"{self.longest * 1e3:.3f}",
            str(self.slowest),
            f"{self.longest / mean:.2f}" if mean else "-",
            str(self.messages),
            in_bytes(self.sent),
            in_bytes(self.most_sent),
        )


class Profile:
    """Times and counts what this thread does while it is open.

    Only ``report`` and ``save_trace`` communicate.

    Attributes
    ----------
    messages, bytes_sent, bytes_received : int
        Messages are those sent. A call to one of MPI's own collectives counts as one message.
    collectives : collections.Counter
        By kind: halo, all_to_all, all_gather, all_reduce, reduce_scatter, broadcast, gather,
        send (between meshes), status (agreeing on errors) and metadata.
    operators : dict
        For each operator's name, its calls, seconds, messages, bytes_sent and bytes_received.
    lines : dict
        The same for each pair of an operator's name and a source line.
    flushes : collections.Counter
        How often ``ht.jit`` ended a segment, by the jitted call's name, the source line and the reason.
    """

    def __init__(self, max_events: int = 100_000) -> None:
        self.lines: dict[tuple[str, Line], Usage] = defaultdict(Usage)
        self._spans: deque[timeline.Span] = deque(maxlen=max_events)
        self._running = Usage()
        self._opened: float | None = None
        self.messages = self.bytes_sent = self.bytes_received = 0
        self.collectives: Counter[str] = Counter()
        self.operators: dict[str, Usage] = defaultdict(Usage)
        self.flushes: Counter[tuple[str, Line, str]] = Counter()
        self._thread: int | None = None

    def __enter__(self) -> "Profile":
        self._thread = threading.get_ident()
        self._opened = self._opened or time.perf_counter()
        WATCHERS.append(self)
        LISTENERS.append(self._count)
        return self

    def __exit__(self, *exception: object) -> None:
        LISTENERS.remove(self._count)
        WATCHERS.remove(self)

    def _count(self, event: Event) -> None:
        if threading.get_ident() != self._thread:
            return
        if event.kind:
            self.collectives[event.kind] += 1
        name = STATE.operator or "other"
        totals: list[Profile | Usage] = [
            self,
            self.operators[name],
            self.lines[name, Line.current()],
        ]
        if STATE.operator is not None:
            totals.append(self._running)
        for total in totals:
            total.messages += event.messages
            total.bytes_sent += event.bytes_sent
            total.bytes_received += event.bytes_received

    def _finish(self, name: str, line: Line, start: float, seconds: float) -> None:
        for usage in (self.operators[name], self.lines[name, line]):
            usage.calls += 1
            usage.seconds += seconds
        call, self._running = self._running, Usage()
        traffic = call.messages, call.bytes_sent, call.bytes_received
        self._spans.append(timeline.Span(name, line, start, seconds, *traffic))

    def report(self, *, mesh: ProcessMesh | None = None, rows: int | None = 20) -> str | None:
        """Print, on the first rank, a table over all ranks by operator and line. Collective.

        Ranks may have run different things. Imbalance is the slowest rank's time over the mean.

        Parameters
        ----------
        mesh : ProcessMesh, optional
            The ranks to cover, by default those of the default mesh.
        rows : int or None, optional
            How many of the slowest rows to show, or None for all.

        Returns
        -------
        str or None
            The table on the first rank, and None on the others.
        """
        mesh = _covered(mesh)
        if rows is not None and index(rows) < 0:
            raise ValueError(f"report: rows must not be negative, but it is {rows}")
        if mesh.rank is None:
            return None
        spreads: dict[tuple[str, Line], _Spread] = defaultdict(_Spread)
        total = _Spread()
        for position, (lines, _) in enumerate(poll(mesh, dict(self.lines))):
            for key, usage in lines.items():
                spreads[key].add(mesh.ids[position], usage)
            sums = map(sum, zip(*map(astuple, lines.values()), strict=True))
            total.add(mesh.ids[position], Usage(*sums))
        if mesh.rank:
            return None
        ranked = sorted(spreads.items(), key=lambda item: -item[1].longest)
        table = [_HEADINGS]
        table += [(name, str(line), *row.cells(mesh.size)) for (name, line), row in ranked[:rows]]
        if hidden := len(ranked) + 1 - len(table):
            table.append((f"({hidden} more)",))
        text = columns([*table, ("total", "", *total.cells(mesh.size))], left=2)
        print(text, flush=True)
        return text

    def save_trace(
        self, path: "str | os.PathLike[str]", *, mesh: ProcessMesh | None = None
    ) -> None:
        """Save all ranks' calls as one Trace Event JSON file, which Perfetto opens. Collective.

        The first rank of the mesh (by default, the default mesh) writes it, with a track for each
        rank and their clocks aligned. If it can't, every rank raises the error.
        """
        if (mesh := _covered(mesh)).rank is not None:
            dropped = sum(usage.calls for usage in self.operators.values()) - len(self._spans)
            opened = self._opened or time.perf_counter()
            timeline.save(path, mesh, timeline.Track(list(self._spans), dropped, opened))

    def summary(self) -> str:
        """Return this rank's table, with a row for each operator, slowest first, and for each flush."""
        width = max([8, *map(len, self.operators)])
        lines = [
            f"{'operator':<{width}}    calls        ms  messages    bytes sent  bytes received"
        ]
        for name, use in sorted(self.operators.items(), key=lambda item: -item[1].seconds):
            lines.append(
                f"{name:<{width}} {use.calls:8} {use.seconds * 1e3:9.3f} {use.messages:9} "
                f"{use.bytes_sent:13} {use.bytes_received:15}"
            )
        for (name, line, reason), count in self.flushes.most_common():
            lines.append(f"{name}: {count} x segment ends at {line}, because {reason}")
        return "\n".join(lines)


def _covered(mesh: ProcessMesh | None) -> ProcessMesh:
    if mesh is not None and not isinstance(mesh, ProcessMesh):
        raise TypeError(f"mesh must be a ProcessMesh, not {mesh!r}")
    return mesh or default_mesh()


def profile(*, max_events: int = 100_000) -> Profile:
    """Time operators and count their traffic: ``with ht.profile() as p:``. Nothing communicates.

    Afterwards ``p.summary()`` is this rank's table, ``p.report()`` prints one over all ranks, and
    ``p.save_trace(path)`` saves a timeline.

    Parameters
    ----------
    max_events : int, optional
        How many of its latest calls each rank keeps for the timeline. Tables count all calls.
    """
    if index(max_events) < 0:
        raise ValueError(f"profile: max_events must not be negative, but it is {max_events}")
    return Profile(index(max_events))


def _drain() -> None:
    """Wait for the GPU, if there is one, so that queued work is timed with its own operator."""
    if cuda.gpu is not None:
        cuda.synchronize()


def attributed(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, and put its time and traffic down to an operator in open profiles."""
    if not WATCHERS or not LISTENERS or STATE.operator is not None:
        return function(*args)
    _drain()
    STATE.operator, start = name, time.perf_counter()
    try:
        result = function(*args)
        _drain()
        return result
    finally:
        STATE.operator, seconds = None, time.perf_counter() - start
        for watcher in open_profiles():
            watcher._finish(name, Line.current(), start, seconds)


def open_profiles() -> list[Profile]:
    """Return the profiles that are open on this thread."""
    thread = threading.get_ident()
    return [w for w in tuple(WATCHERS) if isinstance(w, Profile) and w._thread == thread]
