"""The safetensors format: a JSON header, then each tensor's bytes.

Its library checks every file that is read or written. The bytes are moved here, because the library
can't write from several ranks, and can't give NumPy a bfloat16.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.io.raw import Raw, write_at
from hpctensor.io.staging import agree, led, replacing
from hpctensor.io.stored import Stored, blaming, choose, library
from hpctensor.io.tiles import TILE_BYTES
from hpctensor_kernels import Array

_DTYPES = {
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
}
_CODES = {dtype.name: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


def _parse(path: Path) -> tuple[dict[str, Any], Any, int]:
    """Return the header's entries, its metadata, and the position that offsets count from."""
    safe_open = library("safetensors", "safetensors").safe_open
    with open(path, "rb") as file, blaming(path, "safetensors, and may be truncated"):
        with safe_open(path, "numpy"):
            length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    return entries, entries.pop(_METADATA, None), 8 + length


def describe(path: Path) -> dict[str, Any]:
    """See :func:`hpctensor.io.describe`."""
    entries, metadata, _ = _parse(path)
    names = {"BF16": "bfloat16", **{code: name for name, code in _CODES.items()}}
    arrays = {
        name: {"shape": tuple(entry["shape"]), "dtype": names.get(entry["dtype"], entry["dtype"])}
        for name, entry in entries.items()
    }
    return {"metadata": metadata or {}, "arrays": arrays}


@contextmanager
def opened(path: Path, name: str | None) -> Iterator[Stored]:
    """Open a tensor. One of bfloat16 is widened to float32, which is exact."""
    entries, _, start = _parse(path)
    name = choose(path, name, entries)
    code, shape = entries[name]["dtype"], tuple(entries[name]["shape"])
    offset = start + entries[name]["data_offsets"][0]
    if code == "BF16":
        read = partial(Raw(path, offset, shape, np.dtype("<u2")).read, convert=_widen)
        yield Stored(shape, np.dtype(np.float32), read)
    elif code in _DTYPES:
        yield Stored(shape, _DTYPES[code], Raw(path, offset, shape, _DTYPES[code]).read)
    else:
        raise ValueError(f"{name!r} in {path} has dtype {code}, which NumPy lacks")


def _widen(bits: Array) -> Array:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def save(group: AxisGroup, path: Path, tensors: Mapping[str, DTensor]) -> None:
    """Write tensors, and carry over the file's others."""
    for name, tensor in tensors.items():
        if name in ("", _METADATA):
            raise ValueError(f"a tensor in {path} needs a name other than {name!r}: pass name=")
        if tensor.dtype.name not in _CODES:
            raise TypeError(f"safetensors can't hold {name!r}, of dtype {tensor.dtype}")
    with replacing(group, path) as draft:
        offsets = led(group, _lay_out, path, draft, tensors)
        for name, tensor in tensors.items():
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
