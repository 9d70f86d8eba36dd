"""Writing all the arrays of a checkpoint together, so that their number adds no collectives."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from warnings import catch_warnings

import numpy as np

from hpctensor.checkpoint.checksums import Terms
from hpctensor.checkpoint.manifest import sync
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.dispatch import readable
from hpctensor.core.tensor import DTensor
from hpctensor.io import npy
from hpctensor.io.locks import locked_pages
from hpctensor.io.raw import Raw, as_bytes, write_at
from hpctensor.io.staging import agree, led
from hpctensor.io.tiles import tiles, whole, within
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Box, box_shape
from hpctensor_kernels import Array, cpu
from hpctensor_kernels.dtypes import is_bfloat16

#: About how much a rank receives in one round of the exchange.
ROUND_BYTES = 1 << 23


class Part(NamedTuple):
    """The header of an array's .npy file, and this rank's block of what follows it."""

    header: bytes
    spec: DTensorSpec
    block: Array

    @staticmethod
    def of(array: Any, mesh: ProcessMesh) -> "Part":
        """Take a tensor's block, or a NumPy array as bytes that this rank holds alone."""
        if isinstance(array, DTensor):
            block = readable(array, "checkpoint.save")
            spec = array.spec
            if is_bfloat16(spec.dtype):
                spec, block = spec.replace(dtype=np.uint16), block.view(np.uint16)
            return Part(npy.header(spec.shape, spec.dtype), spec, block)
        array = np.asarray(array, order="C")
        array = array.view(np.uint16) if is_bfloat16(array.dtype) else array
        data = as_bytes(array) if array.nbytes else np.empty(0, np.uint8)
        spec = DTensorSpec.replicated(mesh.on("cpu").alone(), data.shape, data.dtype)
        return Part(_header(array), spec, data)

    def copied(self) -> "Part":
        """Return the part with a copy of its block, in host memory."""
        block = cpu.bring(self.block)
        if isinstance(self.block, np.ndarray):
            block = cpu.empty(block.shape, block.dtype)
            block[...] = self.block
        return self._replace(block=block)

    @property
    def size(self) -> int:
        """The length of the file."""
        return len(self.header) + self.spec.nbytes

    @property
    def in_rows(self) -> bool:
        """Whether every rank's block is one run of the file."""
        return all(split.longest == split.extent for split in self.spec.splits[1:])

    def holds_turn(self, turn: int) -> bool:
        """Tell whether this rank is the replica that provides a tile. Replicas take turns."""
        mesh = self.spec.mesh
        spread = [axis for axis in range(mesh.ndim) if axis not in self.spec.tiling.axes]
        return bool(turn % mesh.parts(spread) == mesh.part(spread))


def _header(array: Array) -> bytes:
    """Return what NumPy writes first. No public function picks the version that a dtype needs."""
    written = []

    def write(data: bytes) -> None:
        written.append(data)
        raise EOFError

    sink: Any = SimpleNamespace(write=write)
    with suppress(EOFError), catch_warnings(action="ignore"):
        np.lib.format.write_array(sink, array, allow_pickle=False)
    return written[0]


def write_parts(
    group: AxisGroup, paths: Sequence[Path], parts: Sequence[Part], writes: Sequence[bool]
) -> list[int]:
    """Write new files through to the disk, and return this rank's term of each one's CRC-32.

    Collective, and the group agrees on errors. A part that ``writes`` excludes only gives its term.
    """
    files = _Files(paths, parts, writes)
    led(group, files.create)
    inside = {n: part for n, part in enumerate(parts) if part.spec.mesh.rank is not None}
    with files.keeping_errors():
        for number, part in inside.items():
            box = part.spec.box
            for turn, tile in enumerate(tiles(box, part.block.itemsize) if part.in_rows else ()):
                if part.holds_turn(number + turn):
                    files.put(number, tile, cpu.bring(part.block[(*within(tile, box), ...)]))
    rounds = _schedule(group, {n: part for n, part in inside.items() if not part.in_rows})
    for turn in range(max(group.share(max(rounds, default=-1) + 1))):
        outgoing: list[list[Any]] = [[] for _ in range(group.size)]
        with files.keeping_errors():
            for member, number, tile, box in rounds[turn]:
                piece = parts[number].block[within(box, parts[number].spec.box)]
                outgoing[member].append((number, tile, box, cpu.bring(piece)))
        arrived = defaultdict(list)
        for pieces in group.exchange(outgoing):
            for number, tile, box, piece in pieces:
                arrived[number, tile].append((box, piece))
        with files.keeping_errors():
            for number, tile in sorted(arrived):
                values = cpu.empty(box_shape(tile), parts[number].spec.dtype)
                for box, piece in arrived.pop((number, tile)):
                    values[within(box, tile)] = piece
                files.put(number, tile, values)
    with files.keeping_errors():
        for path in files.written:
            sync(path)
    agree(group, files.failure)
    return [terms.total(part.size) for terms, part in zip(files.terms, parts, strict=True)]


def _schedule(
    group: AxisGroup, parts: dict[int, Part]
) -> dict[int, list[tuple[int, int, Box, Box]]]:
    """For each round, list to which member this rank sends which box of which array's tile.

    Writing a block that isn't whole rows would take a call for each row. So the tiles of all such
    arrays on a mesh are laid end to end, and each of its ranks collects and writes one stretch.
    """
    members = {group.mesh.context.world_ranks[rank]: at for at, rank in enumerate(group.ids)}
    totals: dict[ProcessMesh, int] = defaultdict(int)
    for part in parts.values():
        totals[part.spec.mesh] += part.spec.nbytes
    rounds, starts = defaultdict(list), dict.fromkeys(totals, 0)
    for number, part in parts.items():
        spec, mesh = part.spec, part.spec.mesh
        for turn, tile in enumerate(tiles(whole(spec.shape), spec.dtype.itemsize)):
            position, offset = divmod(starts[mesh], -(-totals[mesh] // mesh.size))
            starts[mesh] += math.prod(box_shape(tile)) * spec.dtype.itemsize
            box = tuple(
                (max(a, c), min(b, d)) for (a, b), (c, d) in zip(tile, spec.box, strict=True)
            )
            if all(a < b for a, b in box) and part.holds_turn(number + turn):
                member = members[mesh.context.world_ranks[mesh.ids[position]]]
                rounds[offset // ROUND_BYTES].append((member, number, tile, box))
    return rounds


class _Files:
    """Where this rank's tiles go. After a failure it writes no more, but goes on serving the others."""

    def __init__(
        self, paths: Sequence[Path], parts: Sequence[Part], writes: Sequence[bool]
    ) -> None:
        self._parts, self._writes = parts, writes
        self._raws = [
            Raw(path, len(part.header), part.spec.shape, part.spec.dtype)
            for path, part in zip(paths, parts, strict=True)
        ]
        self.terms = [Terms() for _ in parts]
        self.written: set[Path] = set()
        self.failure: Exception | None = None
        for terms, part in zip(self.terms, parts, strict=True):
            if part.spec.mesh.rank == 0:
                terms.add(0, part.header)

    def create(self) -> None:
        for raw, part in zip(self._raws, self._parts, strict=True):
            raw.create(part.header)
            self.written.add(raw.path)

    def put(self, number: int, tile: Box, values: Array) -> None:
        raw, data = self._raws[number], as_bytes(np.asarray(values, order="C"))
        self.terms[number].add(at := raw.position(tile), data)
        if self._writes[number] and self.failure is None:
            try:
                with (
                    open(raw.path, "r+b", buffering=0) as file,
                    locked_pages(file.fileno(), at, at + data.size),
                ):
                    write_at(file.fileno(), data, at)
            except OSError as error:
                error.filename = os.fspath(raw.path)
                if isinstance(error, FileNotFoundError):
                    error.strerror = (
                        "Not every rank sees this file, so save on a shared file system"
                    )
                raise
            self.written.add(raw.path)

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error
