"""Changing an HDF5 file in place, so that neither an error nor a kill damages what it holds.

HDF5 updates its structures in many writes, in no safe order. Here it writes through a file object
that holds back all changes to existing bytes until ``commit``. That puts them in a write-ahead log
at the file's end, where HDF5 doesn't look, and applies them in an order in which readers find the
old values throughout. The next writer replays a log that a kill has left.
"""

import io
import os
import struct
import zlib
from pathlib import Path
from typing import Any

from hpctensor.io import raw

#: A write's position and length, which its bytes follow.
_ENTRY = struct.Struct("<QQ")
#: The end of a log: its length, the size of the file without it, its CRC-32, and a signature.
_TRAILER = struct.Struct("<QQI16s")
_SIGNATURE = b"hpctensor-log-v1"


class TransactedFile(io.RawIOBase):
    """A file for h5py. What has not been committed when it closes is dropped."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._descriptor, self._at = self._file.fileno(), 0
        self._held: list[tuple[int, bytes]] = []
        self._failure: OSError | None = None
        self._size = self._committed = os.fstat(self._descriptor).st_size
        self._replay()

    def close(self) -> None:
        """Close the file."""
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to a position."""
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def truncate(self, size: int | None = None) -> int:
        """Note the size that HDF5 wants, which it tells at every flush."""
        self._size = self._at if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        """Read the file as it will be."""
        out = memoryview(buffer).cast("B")
        out[:] = self._pending(self._at, len(out))
        self._at += len(out)
        return len(out)

    def _pending(self, at: int, count: int) -> bytearray:
        out = bytearray(os.pread(self._descriptor, count, at).ljust(count, b"\0"))
        for start, data in self._held:
            if (a := max(start, at)) < (b := min(start + len(data), at + count)):
                out[a - at : b - at] = data[a - start : b - start]
        return out

    def write(self, buffer: Any) -> int:
        """Write what lies past the old end. An error waits for ``commit``: h5py can't survive one."""
        data = memoryview(buffer).cast("B")
        if old := data[: max(self._committed - self._at, 0)]:
            self._held.append((self._at, bytes(old)))
        try:
            if self._failure is None:
                raw.write_at(self._descriptor, data[len(old) :], self._at + len(old))
        except OSError as error:
            self._failure = error.with_traceback(None)
        self._at += len(data)
        self._size = max(self._size, self._at)
        return len(data)

    def commit(self, shrinking: bool = False) -> None:
        """Apply what HDF5 has flushed: changes that only add data, or else only remove some."""
        if self._failure is not None:
            raise self._failure

        def turn(write: tuple[int, bytearray]) -> tuple[int, int]:
            """The superblock has the file's size, B-trees find chunks, and headers have shapes."""
            at, data = write
            if data.startswith(b"TREE\1") and len(data) > 5:
                return 0, -data[5]  # Parents first: a node that splits gives up entries.
            return (1 if (at == 0) == shrinking else -1), 0

        # HDF5 writes values before headers, but it blanks those that are cut off.
        held, final = self._held[:: -1 if shrinking else 1], self._pending
        writes = sorted(((at, final(at, len(data))) for at, data in held), key=turn)
        writes = [(at, d) for at, d in writes if d != os.pread(self._descriptor, len(d), at)]
        self._held.clear()
        if not writes and self._size == os.fstat(self._descriptor).st_size:
            self._committed = self._size
            return
        log = b"".join(_ENTRY.pack(at, len(data)) + data for at, data in writes)
        trailer = _TRAILER.pack(len(log), self._size, zlib.crc32(log), _SIGNATURE)
        end = max(self._size, os.fstat(self._descriptor).st_size)
        raw.write_at(self._descriptor, log + trailer, end)
        self._replay()

    def _replay(self) -> None:
        """Apply the log, if the file ends in a whole one, and cut it off."""
        end = os.fstat(self._descriptor).st_size - _TRAILER.size
        trailer = os.pread(self._descriptor, _TRAILER.size, max(end, 0))
        if end < 0 or not trailer.endswith(_SIGNATURE):
            return
        length, size, checksum, _ = _TRAILER.unpack(trailer)
        if (
            length > end
            or zlib.crc32(log := os.pread(self._descriptor, length, end - length)) != checksum
        ):
            return
        entries = io.BytesIO(log)
        while entry := entries.read(_ENTRY.size):
            at, count = _ENTRY.unpack(entry)
            raw.write_at(self._descriptor, entries.read(count), at)
        os.ftruncate(self._descriptor, size)
        self._size = self._committed = size
