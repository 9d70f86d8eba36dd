"""Attention between one block of queries and one of keys, without ever holding all their scores.

A call folds its keys into running results (the online softmax), so keys may come in any number of
blocks and in any order. Backward computes the scores again.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol


class Blocks(NamedTuple):
    """A call's arrays. They have equally many dims, and all before the last two broadcast to ``out``'s."""

    #: ``(..., L, E)``, ``(..., S, E)`` and ``(..., S, V)``.
    query: Any
    key: Any
    value: Any
    #: ``(..., L or 1, S)``: True where a key counts, or floats to add to the scores. It may be None.
    mask: Any
    #: ``(..., L, V)``: the result so far, which starts as zeros. Backward has its gradient here.
    out: Any
    #: For each query, the largest score so far and the sum of the exponentials below that, which
    #: start as zeros. Backward has a third column: the inner product of the result and its gradient.
    statistics: Any
    #: What backward adds to, with the shapes of the operands. The last may be None.
    to_query: Any = None
    to_key: Any = None
    to_value: Any = None
    to_mask: Any = None
    #: ``(..., L, S)``: the uniform draws of dropout, if there is any.
    draws: Any = None

    def part(self, dim: int, part: slice) -> "Blocks":
        """Return views for a range of one of ``out``'s dims before the last: a batch, or the queries."""
        index, rows = (*[slice(None)] * dim, part), dim == self.out.ndim - 2
        return Blocks(
            *(
                x if x is None or x.shape[dim] == 1 or (rows and name in BY_KEY) else x[index]
                for name, x in zip(self._fields, self, strict=True)
            )
        )

    def for_keys(self, part: slice) -> "Blocks":
        """Return views for a range of the keys."""
        rows = {name: getattr(self, name) for name in BY_KEY}
        columns = {name: getattr(self, name) for name in ("mask", "to_mask")}
        return self._replace(
            **{name: x[..., part, :] for name, x in rows.items() if x is not None},
            **{name: x[..., part] for name, x in columns.items() if x is not None},
        )


#: The arrays that have a row for each key.
BY_KEY = ("key", "value", "to_key", "to_value")


class Settings(NamedTuple):
    """A call's numbers."""

    scale: float
    #: Query ``i`` sees the keys up to ``i + diagonal``.
    diagonal: int
    #: The probability of dropping a weight.
    dropout: float

    @property
    def gain(self) -> float:
        """The factor of the weights that aren't dropped."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Kernels(Protocol):
    """A device's attention."""

    def most_scores(self, blocks: Blocks, settings: Settings) -> int | None:
        """Return about how many scores a call should have, if its memory grows with them."""

    def attend(self, blocks: Blocks, settings: Settings) -> None:
        """Fold the keys into the results or, if there are gradients, add to those."""


#: Given the first query and key of a tile and their numbers, this returns its draws.
Drawer = Callable[[int, int, int, int], Any]


def attend(kernels: Kernels, blocks: Blocks, settings: Settings, draw: Drawer) -> None:
    """Run a call tile by tile, and skip those that lie beyond the diagonal."""
    *batch, queries, _ = blocks.out.shape
    keys, heads = blocks.key.shape[-2], math.prod(batch)
    if not heads * queries * keys or queries + settings.diagonal <= 0:
        return
    if (most := kernels.most_scores(blocks, settings)) is None:
        kernels.attend(blocks, settings)
        return
    height = min(queries, max(64, math.isqrt(most // heads) & -64))
    width = max(64, (most // heads // height) & -64)
    for row, rows in _ranges(queries, height):
        band = blocks.part(len(batch), slice(row, row + rows))
        for column, columns in _ranges(min(keys, row + rows + settings.diagonal), width):
            tile = band.for_keys(slice(column, column + columns))
            if settings.dropout:
                tile = tile._replace(draws=draw(row, column, rows, columns))
            kernels.attend(tile, settings._replace(diagonal=settings.diagonal + row - column))


def _ranges(extent: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(step, extent - start)) for start in range(0, extent, step))
