"""Ring attention: queries stay, and the blocks of keys and values visit every rank in turn.

Under a causal mask, late queries have more work than early ones. The sequence is then dealt out
again in zigzag: each rank takes one early chunk and one late one, and so all do the same at each step.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.transfer import Transfer
from hpctensor.layout.routes import Route, route
from hpctensor.layout.split import Shape, Split, Tiling
from hpctensor_kernels import Array
from hpctensor_kernels.attention import BY_KEY, Blocks

#: The ring is gone round once for each of up to so many slabs of the batch, of at least so many
#: bytes of keys. That keeps the copies that travel small beside the operands.
_SLABS, _SLAB_BYTES = 8, 1 << 19

#: Does the work of some blocks, given their part of this rank's batch, and their first query and key.
Work = Callable[[Blocks, tuple[slice, ...], int, int], None]


class Ring:
    """The ranks that share a sequence, whose queries, keys and mask's rows lie in some splits."""

    def __init__(self, mesh: Any, rows: Split, columns: Split, mask: Any, causal: bool) -> None:
        self.mesh, self.group = mesh, AxisGroup(mesh, rows.axes)
        self._rows, self._columns, self._mask = rows, columns, mask
        #: Each rank works on its range of each of these splits: its chunks.
        self._query_chunks = self._zigzag(rows) if causal else [rows]
        balanced = Split.balanced(mesh, rows.axes, columns.extent)
        self._key_chunks = self._zigzag(columns) if causal else [balanced]
        self._transfers: dict[Any, Transfer] = {}

    def _zigzag(self, split: Split) -> list[Split]:
        count = self.group.size
        cuts = np.arange(2 * count + 1) * split.extent // (2 * count)
        table = np.stack([cuts[:-1], cuts[1:]], 1)
        return [Split(split.axes, table[:count]), Split(split.axes, table[count:][::-1])]

    def run(self, blocks: Blocks, work: Work) -> None:
        """Bring every query together with every key, and the results back to where their operands are."""
        if not math.prod(blocks.out.shape[:-2]):  # The whole ring has the same batch.
            return
        masks = [
            self._fetch(blocks, ["mask"], ["to_mask"], self._mask, chunk)
            for chunk in self._query_chunks
        ]
        for dim, part in self._slabs(blocks):
            parts = [{name: _cut(x, dim, part) for name, x in found.items()} for found in masks]
            slab = Blocks(*(_cut(x, dim, part) for x in blocks))
            self._go_round(slab, parts, (*[slice(None)] * dim, part)[: blocks.out.ndim - 2], work)
        for chunk, found in zip(self._query_chunks, masks, strict=True):
            self._deliver(found["to_mask"], chunk, self._mask, blocks.to_mask)

    def _slabs(self, blocks: Blocks) -> Iterator[tuple[int, slice]]:
        """Yield the parts of the longest batch dim along which no operand is broadcast."""
        batch, (*keys, _, features) = blocks.out.shape[:-2], blocks.key.shape
        dims = [d for d, n in enumerate(batch) if all(x.shape[d] == n for x in blocks[:3])]
        if not dims:
            yield 0, slice(None)
            return
        dim = max(dims, key=batch.__getitem__)
        nbytes = math.prod(keys) * self._columns.longest * features * blocks.key.itemsize
        count = max(1, min(_SLABS, batch[dim], nbytes // _SLAB_BYTES))
        for k in range(count):
            yield dim, slice(batch[dim] * k // count, batch[dim] * (k + 1) // count)

    def _go_round(
        self, slab: Blocks, masks: list[dict[str, Any]], batch: tuple[slice, ...], work: Work
    ) -> None:
        group, backward = self.group, slab.to_query is not None
        results = ["out", "statistics"]
        read, written = (["query", *results], ["to_query"]) if backward else (["query"], results)
        staying = [
            slab._replace(**mask, **self._fetch(slab, read, written, self._rows, chunk))
            for chunk, mask in zip(self._query_chunks, masks, strict=True)
        ]
        names = BY_KEY if backward else BY_KEY[:2]
        visiting = [
            {name: self._traveller(getattr(slab, name), chunk, name) for name in names}
            for chunk in self._key_chunks
        ]
        for step in range(group.size):
            for chunk, held in zip(self._key_chunks, visiting, strict=True):
                start, stop = chunk.table[(group.rank - step) % group.size].tolist()
                keys = {name: x[..., : stop - start, :] for name, x in held.items()}
                for rows, mine in zip(self._query_chunks, staying, strict=True):
                    tile = mine.for_keys(slice(start, stop))._replace(**keys)
                    work(tile, batch, rows.mine(self.mesh)[0], start)
            # After the last step only the gradients go on, which brings them home.
            for held in visiting:
                for name in names if step < group.size - 1 else names[2:]:
                    held[name] = self._passed_on(held[name])
        for chunk, held in zip(self._key_chunks, visiting, strict=True):
            for name in names[2:]:
                self._deliver(held[name], chunk, self._columns, getattr(slab, name))
        for chunk, mine in zip(self._query_chunks, staying, strict=True):
            for name in written:
                self._deliver(getattr(mine, name), chunk, self._rows, getattr(slab, name))

    def _room(self, like: Array, rows: int) -> Array:
        return self.mesh.backend.empty((*like.shape[:-2], rows, like.shape[-1]), like.dtype)

    def _fetch(
        self, blocks: Blocks, read: list[str], written: list[str], have: Split, chunk: Split
    ) -> dict[str, Any]:
        """Return this rank's chunk of the rows of some arrays. Those that are written start as zeros."""
        (start, stop), found = chunk.mine(self.mesh), {}
        for name in (*read, *written):
            block = getattr(blocks, name)
            if block is None or have is chunk or have.extent != self._rows.extent:
                found[name] = block
            elif not have.axes:
                found[name] = block[..., start:stop, :]
            elif name in read:
                found[name] = self._move(block, have, chunk, self._room(block, stop - start))
            else:
                found[name] = self._room(block, stop - start)
                found[name].fill(0)
        return found

    def _deliver(self, found: Array, chunk: Split, want: Split, block: Array) -> None:
        """Put a chunk in its place, unless it is a view of that."""
        if found is not None and found is not block and want.axes:
            self._move(found, chunk, want, block)

    def _traveller(self, block: Array, chunk: Split, name: str) -> Array:
        """Return this rank's chunk of keys in an array with room for any rank's."""
        room = self._room(block, chunk.longest)
        if name in BY_KEY[2:]:
            room.fill(0)
            return room
        return self._move(block, self._columns, chunk, room)

    def _move(self, source: Array, have: Split, want: Split, target: Array) -> Array:
        key = have, want, source.shape
        if key not in self._transfers:
            found = route(Tiling(self.mesh, (have,)), Tiling(self.mesh, (want,)))
            kind = None if have is want else "all_to_all"
            self._transfers[key] = self._along_rows(found, source.shape, kind)
        return self._transfers[key](source, target)

    def _passed_on(self, block: Array) -> Array:
        if block.shape not in self._transfers:
            group, rows = self.group, (slice(0, block.shape[-2]),)
            after, before = (group.ids[(group.rank + k) % group.size] for k in (1, -1))
            found = Route([(after, rows)], [(before, rows)])
            self._transfers[block.shape] = self._along_rows(found, block.shape, "ring")
        return self._transfers[block.shape](block, self._room(block, block.shape[-2]))

    def _along_rows(self, found: Route, shape: Shape, kind: str | None) -> Transfer:
        """Return the transfer of whole rows of blocks, for a route along one dim."""
        whole = [slice(0, n) for n in shape]
        sides = ([(peer, (*whole[:-2], *rows, whole[-1])) for peer, rows in x] for x in found)
        return Transfer(self.mesh, Route(*sides), kind)


def _cut(block: Array, dim: int, part: slice) -> Array:
    whole = block is None or block.shape[dim] == 1 or part == slice(None)
    return block if whole else block[(*[slice(None)] * dim, part)]
