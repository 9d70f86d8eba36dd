"""The CF conventions' encodings: attributes that say what an array's stored values stand for.

Decoding gives the values and the dtype that xarray gives with ``decode_times=False``.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpctensor.io.stored import Stored
from hpctensor.io.tiles import tiles, within
from hpctensor.layout.split import Box, box_shape
from hpctensor_kernels import Array

FILLS = ("_FillValue", "missing_value")
#: The attributes that pack values, each with the number that changes nothing.
PACKING = {"scale_factor": 1, "add_offset": 0}
#: All that decoding looks at.
ENCODING = (*FILLS, *PACKING, "_Unsigned", "dtype")
#: Other readers mask or round by these, which are true only of the values that they came with.
_RANGES = ("valid_range", "valid_min", "valid_max", "actual_range", "unpacked_valid_range")
_PRECISION = ("least_significant_digit", "quantization", "_Quantize", "_Encoding")


def outlives(key: str, value: Any, dtype: "np.dtype[Any]") -> bool:
    """Say whether an array's attribute stays true when new values of a dtype replace the old."""
    if key in FILLS:
        return dtype.kind == "f" and not _fills({key: value})
    if key == "dtype":
        return value != b"bool" if isinstance(value, bytes) else str(value) != "bool"
    return key not in (*ENCODING, *_RANGES) and not key.startswith(_PRECISION)


def checked(attrs: Mapping[str, Any], dtype: "np.dtype[Any]") -> dict[str, Any]:
    """Return attributes that are to be saved, with fill values of the array's own dtype."""
    attrs = dict(attrs)
    _packing(attrs)
    for key in attrs.keys() & FILLS:
        given = np.asarray(attrs[key])
        fits = given.dtype.kind in "biufc" and (given.size == 1 or key != "_FillValue")
        with np.errstate(all="ignore"):
            cast = given.astype(dtype) if fits else given
        if not fits or np.any(
            np.isinf(cast) > np.isinf(given) if dtype.kind in "fc" else cast != given
        ):
            raise ValueError(f"{key} must be a value of the array's {dtype}, not {attrs[key]!r}")
        attrs[key] = cast.flat[0] if cast.size == 1 else cast
    return attrs


def pending(stored: Stored) -> list[str]:
    """Return the attributes by which decoding could change a value."""
    attrs = stored.attrs
    keys = [key for key in FILLS if key in attrs and _fills({key: attrs[key]})]
    keys += [key for key, same in PACKING.items() if np.any(np.ravel(attrs.get(key, same)) != same)]
    keys += ["_Unsigned"] * (_signedness(stored) != stored.dtype.newbyteorder("="))
    return keys if stored.dtype.kind in "iufc" else []


def decoded(stored: Stored) -> Stored:
    """Return the values that an array stands for: unpacked, and NaN where they are missing."""
    attrs, native = dict(stored.attrs), stored.dtype.newbyteorder("=")
    if native.kind not in "iufc":
        return stored
    meant, (scale, offset) = _signedness(stored), _packing(attrs)
    if meant != native and "_FillValue" in attrs and _fills({"_FillValue": attrs["_FillValue"]}):
        attrs["_FillValue"] = np.asarray(attrs["_FillValue"]).astype(native).astype(meant)
    fills = _fills(attrs)
    if scale is None and offset is None:
        # NaN needs a float, and float32 holds every integer of two bytes.
        wider = np.dtype(np.float32 if meant.itemsize <= 2 else np.float64)
        dtype = wider if fills and meant.kind in "iu" else meant
    elif meant.kind == "c" or (meant.kind == "f" and not fills and attrs.keys() & FILLS):
        dtype = meant
    else:
        dtype = _unpacked_dtype(meant, scale, offset, bool(fills))
    result = np.dtype(bool) if str(attrs.get("dtype")) == "bool" else dtype
    if result == native and not pending(stored):
        return stored

    def read(box: Box, out: Array) -> None:
        for tile in tiles(box, dtype.itemsize, stored.chunks):
            stored.read(tile, staged := np.empty(box_shape(tile), native))
            values = staged.view(meant).astype(dtype, copy=False)
            for fill in fills:
                values[values == fill] = np.nan if dtype.kind == "f" else complex(np.nan, np.nan)
            if scale is not None:
                values *= scale
            if offset is not None:
                values += offset
            out[(*within(tile, box), ...)] = values

    return Stored(stored.shape, result, read, stored.chunks)


def _fills(attrs: Mapping[str, Any]) -> list[Any]:
    """Return the values that mean "missing", other than NaN."""
    values = [value for key in FILLS for value in np.ravel(attrs.get(key, ()))]
    return [value for value in values if value is not None and value == value]


def _signedness(stored: Stored) -> "np.dtype[Any]":
    """Classic NetCDF has no unsigned types, so an attribute says how integers are meant."""
    flips = {("i", "true"): "u", ("u", "false"): "i"}
    kind = flips.get((stored.dtype.kind, str(stored.attrs.get("_Unsigned"))))
    return np.dtype(f"{kind}{stored.dtype.itemsize}") if kind else stored.dtype.newbyteorder("=")


def _packing(attrs: Mapping[str, Any]) -> list[Any]:
    """Return the scale and the offset, or None for one that is absent."""
    numbers = []
    for key in PACKING:
        value: Any = attrs.get(key)
        if value is not None and (np.size(value) != 1 or np.asarray(value).dtype.kind not in "iuf"):
            raise ValueError(f"{key} must be one number, not {value!r}")
        numbers.append(np.asarray(value).item() if np.ndim(value) else value)
    return numbers


def _unpacked_dtype(packed: "np.dtype[Any]", scale: Any, offset: Any, masked: bool) -> Any:
    """CF gives unpacked values the type of the attributes. This widens it where xarray does."""
    double = np.dtype(np.float64)
    kind = double if scale is None else np.asarray(scale).dtype
    if offset is not None:
        alike = kind == np.asarray(offset).dtype == np.float32
        return kind if alike and not (packed.kind in "iu" and packed.itemsize == 4) else double
    # An integer scale keeps its type only if that holds the values, and no NaN is needed.
    return kind if kind.kind == "f" or (np.can_cast(packed, kind) and not masked) else double
