"""``ht.profile``: this rank's traffic, in all and by operator."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hpctensor.comm.counters import LISTENERS, Event
from hpctensor.core.state import STATE, WATCHERS


@dataclass
class Usage:
    """What one operator did while a profile was open."""

    calls: int = 0
    seconds: float = 0.0
    messages: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


class Profile:
    """Counts what this thread communicates while it is open. It never communicates itself.

    Attributes
    ----------
    messages, bytes_sent, bytes_received : int
        Messages are those sent. A call to one of MPI's own collectives counts as one message.
    collectives : collections.Counter
        By kind: halo, all_to_all, all_gather, all_reduce, reduce_scatter, broadcast, gather,
        send (between meshes), status (agreeing on errors) and metadata.
    operators : dict
        For each operator's name, its calls, seconds, messages, bytes_sent and bytes_received.
    """

    def __init__(self) -> None:
        self.messages = self.bytes_sent = self.bytes_received = 0
        self.collectives: Counter[str] = Counter()
        self.operators: dict[str, Usage] = defaultdict(Usage)
        self._thread: int | None = None

    def __enter__(self) -> "Profile":
        self._thread = threading.get_ident()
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
        for total in (self, self.operators[STATE.operator or "other"]):
            total.messages += event.messages
            total.bytes_sent += event.bytes_sent
            total.bytes_received += event.bytes_received

    def summary(self) -> str:
        """Return a table with a row for each operator, slowest first."""
        width = max([8, *map(len, self.operators)])
        lines = [
            f"{'operator':<{width}}    calls        ms  messages    bytes sent  bytes received"
        ]
        for name, use in sorted(self.operators.items(), key=lambda item: -item[1].seconds):
            lines.append(
                f"{name:<{width}} {use.calls:8} {use.seconds * 1e3:9.3f} {use.messages:9} "
                f"{use.bytes_sent:13} {use.bytes_received:15}"
            )
        return "\n".join(lines)


def profile() -> Profile:
    """Count this rank's messages, bytes and collectives: ``with ht.profile() as p:``."""
    return Profile()


def attributed(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function, and put its time and traffic down to an operator in open profiles."""
    if not WATCHERS or STATE.operator is not None:
        return function(*args)
    STATE.operator, start = name, time.perf_counter()
    try:
        return function(*args)
    finally:
        STATE.operator, seconds = None, time.perf_counter() - start
        for watcher in tuple(WATCHERS):
            if isinstance(watcher, Profile) and watcher._thread == threading.get_ident():
                watcher.operators[name].calls += 1
                watcher.operators[name].seconds += seconds
