"""NumPy's .npz format: a zip archive of .npy files. Nothing is ever unpickled."""

import shutil
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io import npy
from hpctensor.io.raw import Raw, as_bytes
from hpctensor.io.staging import agree, held, replacing, updating
from hpctensor.io.stored import Stored, blaming, choose
from hpctensor.io.tiles import TILE_BYTES, funnel_tiles
from hpctensor.io.versions import cached_by_version
from hpctensor_kernels import Array

_KIND = "a zip archive of .npy files"


@dataclass(frozen=True)
class _Compressed(Raw):
    """An array in a stream, which has to be decompressed up to the bytes that are wanted."""

    stream: IO[bytes]

    @contextmanager
    def _reader(self) -> Iterator[Callable[[Array, int], int]]:
        def read_at(run: Array, at: int) -> int:
            with blaming(self.path, _KIND):
                self.stream.seek(at)
                data = self.stream.read(min(run.size, TILE_BYTES))
            run.data[: len(data)] = data
            return len(data)

        yield read_at


@cached_by_version
def _members(path: Path) -> dict[str, zipfile.ZipInfo]:
    with blaming(path, _KIND), zipfile.ZipFile(path) as archive:
        found = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if archive.infolist() and not found:
            raise ValueError("it has none. If it is PyTorch's, convert it to safetensors")
    return found


@contextmanager
def _parsed(path: Path, member: zipfile.ZipInfo) -> Iterator[tuple[Raw, bool]]:
    """Give where a member's bytes are, and whether they are in Fortran order."""
    with open(path, "rb") as file:
        with blaming(path, _KIND):
            # The member's data follow a header of 30 bytes, its name, and extra fields.
            file.seek(member.header_offset)
            signature, name, extra = struct.unpack("<4s22xHH", file.read(30))
            if signature != b"PK\3\4" or member.flag_bits & 1:
                raise ValueError(f"{member.filename} is damaged or encrypted")
            start = file.seek(name + extra, 1)
            stream: Any = zipfile.ZipExtFile(file, "r", member)
            raw, fortran, _ = npy.parse(path / member.filename, stream, member.file_size)
        if member.compress_type == zipfile.ZIP_STORED:
            yield replace(raw, path=path, offset=start + raw.offset), fortran
        else:
            yield _Compressed(path, raw.offset, raw.shape, raw.dtype, stream), fortran


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    arrays = {}
    for name, member in _members(path).items():
        try:
            with _parsed(path, member) as parsed:
                method = zipfile.compressor_names[member.compress_type]  # type: ignore[attr-defined]
                arrays[name] = {
                    **npy.facts(*parsed),
                    "compression": None if method == "store" else method,
                }
        except ValueError as error:
            arrays[name] = {"shape": (), "dtype": "unknown", "error": str(error)}
    return {"arrays": arrays}


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open a member."""
    members = _members(path)
    with _parsed(path, members[choose(path, name, members)]) as parsed:
        yield npy.stored(*parsed)


def save(
    group: AxisGroup, path: Path, tensors: Mapping[str, DTensor], compression: int | None = None
) -> None:
    """Write members on the first rank. With a ``compression`` they replace the whole archive."""
    files = {f"{name or 'arr_0'}.npy": tensor for name, tensor in tensors.items()}
    if len(files) < len(tensors) or any("\0" in name for name in files):
        raise ValueError(f"the names {list(tensors)} can't all be members of {path}")
    with (
        (updating if compression is None else replacing)(group, path) as draft,
        held(group, _archive, path, draft, files, compression) as archive,
    ):
        for name, tensor in files.items():
            with held(group, _member, archive, name, tensor) as write:
                agree(group, funnel_tiles(group, tensor, write))


@contextmanager
def _archive(
    path: Path, draft: Path, new: Mapping[str, DTensor], compression: int | None
) -> Iterator[zipfile.ZipFile]:
    """Start an archive with the members that stay. New ones are compressed if the old ones were."""
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(draft, "x", compression or 0))
        if compression is None and path.exists() and path.stat().st_size:
            _members(path)
            with blaming(path, _KIND), zipfile.ZipFile(path) as old:
                archive.comment = old.comment
                for member in old.infolist():
                    archive.compression = member.compress_type
                    member.extra = b""  # Its offsets would be wrong.
                    if member.filename not in new:
                        with old.open(member) as source, archive.open(member, "w") as target:
                            shutil.copyfileobj(source, target, TILE_BYTES)
        yield archive


@contextmanager
def _member(archive: zipfile.ZipFile, name: str, tensor: DTensor) -> Iterator[Any]:
    with archive.open(name, "w", force_zip64=True) as stream:
        stream.write(npy.header(tensor.shape, tensor.dtype))
        yield lambda box, values: stream.write(as_bytes(values).data)
