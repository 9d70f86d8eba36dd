"""Slicing variables into blocks of rows, and dispatching those to servers."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Variable(NamedTuple):
    """A parameter as the servers see it. Of a ``sparse`` one, only touched rows travel."""

    name: str
    shape: tuple[int, ...]
    dtype: "np.dtype[Any]"
    sparse: bool


class Block(NamedTuple):
    """Rows ``start`` to ``stop`` of a variable, and the rank that serves them. A scalar is one row."""

    name: str
    variable: Variable
    start: int
    stop: int
    server: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the block's values."""
        return (self.stop - self.start, *self.variable.shape[1:])

    @property
    def nbytes(self) -> int:
        """The size of the block's values."""
        return math.prod(self.shape) * self.variable.dtype.itemsize


def slice_rows(shape: Sequence[int], servers: int, min_block_size: int) -> list[int]:
    """Return the number of rows in each block: at most one block for each server."""
    size, width = math.prod(shape), math.prod(shape[1:])
    if not size:
        return []
    count = min(servers, max(1, size // min_block_size))
    rows, step = size // width, -(-size // (count * width))
    return [min(step, rows - start) for start in range(0, rows, step)]


def _round_robin(blocks: Sequence[Block], count: int) -> list[int]:
    return [at % count for at in range(len(blocks))]


def _by_hash(blocks: Sequence[Block], count: int) -> list[int]:
    """Python's own hash of a string differs between processes."""
    digests = (hashlib.sha256(block.name.encode(errors="surrogatepass")) for block in blocks)
    return [int.from_bytes(digest.digest()[:8]) % count for digest in digests]


def _by_size(blocks: Sequence[Block], count: int) -> list[int]:
    """Give the largest block that is left to the server that has the fewest bytes."""
    loads, seats = [0] * count, [0] * len(blocks)
    for at in sorted(range(len(blocks)), key=lambda at: -blocks[at].nbytes):
        seats[at] = loads.index(min(loads))
        loads[seats[at]] += blocks[at].nbytes
    return seats


DISPATCHERS: dict[str, Callable[[Sequence[Block], int], list[int]]] = {
    "round_robin": _round_robin,
    "hash": _by_hash,
    "size": _by_size,
}


def lay_out(
    variables: Iterable[Variable], servers: Sequence[int], min_block_size: int, dispatch: str
) -> list[Block]:
    """Return the blocks of all variables, in order."""
    blocks = []
    for variable in variables:
        start = 0
        for number, rows in enumerate(slice_rows(variable.shape, len(servers), min_block_size)):
            blocks.append(
                Block(f"{variable.name}.block{number}", variable, start, start + rows, -1)
            )
            start += rows
    seats = DISPATCHERS[dispatch](blocks, len(servers))
    return [block._replace(server=servers[seat]) for block, seat in zip(blocks, seats, strict=True)]
