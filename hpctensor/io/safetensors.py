"""The safetensors format: a JSON header, then each tensor's bytes.

Its library checks every file that is read or written. The bytes are moved here, because the library
can't write from several ranks, and can't give NumPy a bfloat16. A large model comes as several
files, with an index in JSON that says which of them holds each tensor.
"""

import copy
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io.raw import Raw, write_at
from hpctensor.io.staging import agree, led, updating
from hpctensor.io.stored import Stored, blaming, choose, library, name_parts
from hpctensor.io.tiles import TILE_BYTES
from hpctensor.io.versions import Pin, cached_by_version
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import FLOAT32, is_bfloat16

_DTYPES = {
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()} | {"bfloat16": "BF16"}
_METADATA = "__metadata__"
INDEX_NAMES = "*.safetensors.index*.json"


@cached_by_version
def _parse(path: Path) -> tuple[dict[str, Any], Any, int]:
    """Return the header's entries, its metadata, and the position that offsets count from."""
    safe_open = library("safetensors", "safetensors").safe_open
    with open(path, "rb") as file, blaming(path, "safetensors, and may be truncated"):
        with safe_open(path, "numpy"):
            length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    return entries, entries.pop(_METADATA, None), 8 + length


def _index(path: Path) -> tuple[dict[str, Path], Any] | None:
    """Return each tensor's file and the metadata, if a path is an index or the folder of one."""
    if os.path.isdir(path):
        found = sorted(file.name for file in path.glob(INDEX_NAMES))
        if len(found) != 1:
            raise ValueError(f"{path} has {len(found)} indexes, so name the file to load: {found}")
        path /= found[0]
    return _parse_index(path) if path.suffix.lower() == ".json" else None


@cached_by_version
def _parse_index(path: Path) -> tuple[dict[str, Path], Any]:
    with blaming(path, "an index of safetensors files"):
        index = json.loads(path.read_bytes())
        if "weight_map" not in index:
            raise ValueError("it has no weight_map")
        files = {
            file: path.parent.joinpath(*name_parts(file)) for file in index["weight_map"].values()
        }
        return {name: files[file] for name, file in index["weight_map"].items()}, index.get(
            "metadata"
        )


def _entry(file: Path, name: str | None, indexed: bool = True) -> tuple[dict[str, Any], int]:
    entries, _, start = _parse(file)
    if indexed and name not in entries:
        raise ValueError(f"{file} lacks {name!r}, which its index puts there")
    return entries[choose(file, name, entries)], start


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    if index := _index(path):
        entries, metadata = {n: _entry(file, n)[0] for n, file in index[0].items()}, index[1]
    else:
        entries, metadata, _ = _parse(path)
    names = {code: name for name, code in _CODES.items()}
    arrays = {
        name: {"shape": tuple(entry["shape"]), "dtype": names.get(entry["dtype"], entry["dtype"])}
        for name, entry in entries.items()
    }
    return {"metadata": copy.deepcopy(metadata or {}), "arrays": arrays}


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open a tensor. One of bfloat16 is widened to float32, which is exact."""
    if index := _index(path):
        name = choose(path, name, index[0])
        with Pin(index[0][name]) as pin:
            yield _stored(index[0][name], name, indexed=True)
            pin.check()
    else:
        yield _stored(path, name, indexed=False)


def _stored(path: Path, name: str | None, indexed: bool) -> Stored:
    entry, start = _entry(path, name, indexed)
    code, shape, offset = entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0]
    if code == "BF16":
        bits = Raw(path, offset, shape, np.dtype("<u2")).read
        return Stored(shape, FLOAT32, partial(bits, convert=_widen), read_bits=bits)
    if code not in _DTYPES:
        raise ValueError(
            f"{repr(name) if name else 'the tensor'} in {path} has dtype {code}, which NumPy lacks"
        )
    return Stored(shape, _DTYPES[code], Raw(path, offset, shape, _DTYPES[code]).read)


def _widen(bits: Array) -> Array:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def save(group: AxisGroup, path: Path, tensors: Mapping[str, DTensor]) -> None:
    """Write tensors, and carry over the file's others."""
    for name, tensor in tensors.items():
        if name in ("", _METADATA):
            raise ValueError(f"a tensor in {path} needs a name other than {name!r}: pass name=")
        if tensor.dtype.name not in _CODES:
            raise TypeError(f"safetensors can't hold {name!r}, of dtype {tensor.dtype}")
    with updating(group, path) as draft:
        offsets = led(group, _lay_out, path, draft, tensors)
        for name, tensor in tensors.items():
            tensor = tensor.detach().view(np.uint16) if is_bfloat16(tensor.dtype) else tensor
            dtype = tensor.dtype.newbyteorder("<")
            agree(group, Raw(draft, offsets[name], tensor.shape, dtype).write(tensor))
        led(group, _parse, draft)


def _lay_out(path: Path, draft: Path, tensors: Mapping[str, DTensor]) -> dict[str, int]:
    """Write the header and the tensors that stay. Return where each tensor's bytes go."""
    library("safetensors", "safetensors")
    old, metadata, old_start = _parse(path) if path.exists() and path.stat().st_size else ({}, 0, 0)
    entries = dict(old)
    for name, t in tensors.items():
        code = _CODES[t.dtype.name]
        entries[name] = {"dtype": code, "shape": t.shape, "data_offsets": (0, t.nbytes)}
    sizes = {name: e["data_offsets"][1] - e["data_offsets"][0] for name, e in entries.items()}
    # No gaps are allowed, so sizes that a higher power of two divides go first, to keep alignment.
    end = 0
    for name in sorted(entries, key=lambda name: -min(sizes[name] & -sizes[name], 8)):
        entries[name] = {**entries[name], "data_offsets": (end, end + sizes[name])}
        end += sizes[name]
    text = json.dumps({**({_METADATA: metadata} if metadata else {}), **entries}).encode()
    text += b" " * (-len(text) % 8)
    offsets = {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in entries.items()}
    with open(draft, "xb", buffering=0) as file:
        write_at(file.fileno(), len(text).to_bytes(8, "little") + text, 0)
        for name in old.keys() - tensors.keys():
            with open(path, "rb") as source:
                source.seek(old_start + old[name]["data_offsets"][0])
                for at in range(0, sizes[name], TILE_BYTES):
                    data = source.read(min(TILE_BYTES, sizes[name] - at))
                    write_at(file.fileno(), data, offsets[name] + at)
    return offsets
