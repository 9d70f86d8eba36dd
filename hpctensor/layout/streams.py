"""A move in steps, each of which brings every rank one panel of the box that it wants."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpctensor.layout.grid import Grid
from hpctensor.layout.routes import Piece, Route, route
from hpctensor.layout.split import Range, Table, Tiling


class Panels(NamedTuple):
    """Each rank cuts its range of a dim into ``count`` even panels, and takes one in each step.

    Ranks that differ along the ``ring`` axes start at different panels, so that all send at once.
    """

    mesh: Grid
    count: int  # type: ignore[assignment]
    ring: Sequence[int]

    def span(self, step: int, length: int) -> Range:
        """Return this rank's panel of a range that starts at 0."""
        lead = 0 if self.mesh.rank is None else self.mesh.part(self.ring)
        turn = (step + lead * self.count // self.mesh.parts(self.ring)) % self.count
        return length * turn // self.count, length * (turn + 1) // self.count


class Legs(NamedTuple):
    """A rank's pieces in all steps, in the order of the steps, as rows of arrays."""

    steps: Table
    peers: Table
    boxes: Table

    def pieces(self, step: int) -> list[Piece]:
        """Return the pieces of one step."""
        rows = slice(*self.steps.searchsorted([step, step + 1]))
        listed = zip(self.peers[rows].tolist(), self.boxes[rows].tolist(), strict=True)
        return [(peer, tuple([slice(*bounds) for bounds in box])) for peer, box in listed]

    def sizes(self, me: int) -> Table:
        """Return the number of elements in each piece that changes rank."""
        sizes: Table = np.diff(self.boxes[self.peers != me])[..., 0].prod(1)
        return sizes


class Stream:
    """The routes of all steps, cut from the route of the whole move.

    Routing each step anew would cost the number of steps times the number of ranks. What a step
    receives is placed in its panel, and not in the whole box.
    """

    def __init__(self, have: Tiling, want: Tiling, dim: int, panels: Panels) -> None:
        mesh, count, whole = have.mesh, panels.count, route(have, want)

        def cut(pieces: list[Piece], *, sent: bool) -> Legs:
            peers = np.array([peer for peer, _ in pieces], np.int64)
            bounds = [end for _, index in pieces for s in index for end in (s.start, s.stop)]
            boxes = np.array(bounds, np.int64).reshape(-1, len(have.splits), 2)
            takers = [mesh.positions[peer if sent else mesh.me] for peer, _ in pieces]
            coordinates = np.unravel_index(np.array(takers, np.intp), mesh.shape)
            wanted = want.splits[dim].table[_parts(mesh, want.splits[dim].axes, coordinates)]
            leads = _parts(mesh, panels.ring, coordinates) * count // mesh.parts(panels.ring)
            # From here on, indices count from the start of the taker's range.
            shift = have.box[dim][0] - wanted[:, :1] if sent else np.zeros_like(wanted[:, :1])
            held, lengths = boxes[:, dim] + shift, np.diff(wanted)
            first, last = (((held + np.array([1, 0])) * count - 1) // lengths).T
            row = np.repeat(np.arange(len(pieces)), last - first + 1)
            turns = first[row] + np.arange(row.size) - row.searchsorted(row)
            panel = lengths[row] * np.stack([turns, turns + 1], 1) // count
            boxes, met = boxes[row], held[row].clip(panel[:, :1], panel[:, 1:])
            boxes[:, dim] = met - (shift[row] if sent else panel[:, :1])
            steps, kept = (turns - leads[row]) % count, (met[:, 0] < met[:, 1]).nonzero()[0]
            kept = kept[steps[kept].argsort(kind="stable")]
            return Legs(steps[kept], peers[row[kept]], boxes[kept])

        self.sends, self.receives = cut(whole.sends, sent=True), cut(whole.receives, sent=False)

    def route(self, step: int) -> Route:
        """Return the route of one step."""
        return Route(self.sends.pieces(step), self.receives.pieces(step))


def _parts(mesh: Grid, axes: Sequence[int], coordinates: Sequence[Table]) -> Table:
    """Return which part over these axes each of many coordinates holds."""
    parts = np.zeros_like(coordinates[0])
    for axis in axes:
        parts = parts * mesh.shape[axis] + coordinates[axis]
    return parts
