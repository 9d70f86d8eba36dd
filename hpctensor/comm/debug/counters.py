"""Where the communication layer reports its traffic, for profiles to count."""

from collections.abc import Callable
from typing import NamedTuple


class Event(NamedTuple):
    """This rank's part in one collective."""

    kind: str
    messages: int
    bytes_sent: int
    bytes_received: int


LISTENERS: list[Callable[[Event], None]] = []


def report(kind: str, messages: int, bytes_sent: int, bytes_received: int) -> None:
    """Tell the listeners. An empty ``kind`` continues the collective reported before."""
    for listener in tuple(LISTENERS):
        listener(Event(kind, messages, bytes_sent, bytes_received))
