"""Writing all ranks' timed calls as one file in the Trace Event Format, which Perfetto opens."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.debug.profile_gather import poll
from hpctensor.comm.debug.source import Line
from hpctensor.comm.mesh import ProcessMesh


class Span(NamedTuple):
    """One call on one rank. Its start is on that rank's ``perf_counter``."""

    name: str
    line: Line
    start: float
    seconds: float
    messages: int
    bytes_sent: int
    bytes_received: int


class Track(NamedTuple):
    """One rank's latest spans, and how many earlier ones it let go."""

    spans: list[Span]
    dropped: int
    opened: float


def save(path: "str | os.PathLike[str]", mesh: ProcessMesh, track: Track) -> None:
    """Write every rank's track from the first rank. Collective; an error is raised on every rank."""
    group = AxisGroup(mesh)
    # Viewers drop negative times, so time starts when the first rank to do so opened its profile.
    opened = [theirs - ahead for theirs, ahead in poll(mesh, track.opened)]
    origin = min(opened, default=0.0)
    tracks = poll(mesh, (track, socket.gethostname()))
    failure = None
    if mesh.rank == 0:
        try:
            _write(os.fspath(path), _events(mesh, tracks, origin))
        except Exception as error:
            failure = error
    for _ in tracks:  # After a failure too, since the others wait their turn.
        pass
    with group.agreement():
        if failure is not None:
            raise failure


def _write(path: str, events: Iterable[dict[str, Any]]) -> None:
    with open(path, "w", encoding="ascii") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for i, event in enumerate(events):
            file.write((",\n" if i else "\n") + json.dumps(event))
        file.write("\n]}\n")


def _events(
    mesh: ProcessMesh, tracks: Iterator[tuple[tuple[Track, str], float]], origin: float
) -> Iterator[dict[str, Any]]:
    for rank, ((track, host), ahead) in enumerate(tracks):
        ids = {"pid": rank + 1, "tid": rank + 1}  # Perfetto keeps 0 for the idle task.
        title = f"rank {mesh.ids[rank]} on {host}"
        title += f" (without its first {track.dropped} calls)" * bool(track.dropped)
        for name, args in (
            ("process_name", {"name": title}),
            ("process_sort_index", {"sort_index": rank}),
            ("thread_name", {"name": "operators"}),
        ):
            yield {"name": name, "ph": "M", **ids, "args": args}
        for span in track.spans:
            start = round(max(span.start - ahead - origin, 0) * 1e6, 3)
            yield {
                "name": span.name,
                "cat": "communication" if span.messages or span.bytes_received else "local",
                "ph": "X",
                "ts": start,
                "dur": round(span.seconds * 1e6, 3),
                **ids,
                "args": {
                    "line": f"{span.line.file}:{span.line.number}",
                    "messages": span.messages,
                    "bytes_sent": span.bytes_sent,
                    "bytes_received": span.bytes_received,
                },
            }
