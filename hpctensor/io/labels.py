"""Dimension names and attributes of arrays that are saved, kept consistent within their group."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.io import cf
from hpctensor.layout.split import Shape

Dims = tuple[str, ...]

#: The attributes in which HDF5, NetCDF and xarray's Zarr keep dimensions.
STRUCTURAL = frozenset({
    "DIMENSION_LABELS", "DIMENSION_LIST", "REFERENCE_LIST", "_ARRAY_DIMENSIONS",
    "_Netcdf4Coordinates", "_Netcdf4Dimid",
})  # fmt: skip
#: The attribute that marks a file as a series, and describes its steps.
SERIES_MARK = "hpctensor_series"


class Labels(NamedTuple):
    """What ``dims=`` and ``attrs=`` ask for one array."""

    dims: Dims | None
    attrs: dict[str, Any]

    def over(self, old: Mapping[str, Any], dtype: "np.dtype[Any]") -> dict[str, Any]:
        """Return the attributes of an array that replaces one with the ``old`` ones."""
        return {k: v for k, v in old.items() if cf.outlives(k, v, dtype)} | self.attrs


def labels_for(tensors: Mapping[str, DTensor], dims: Any, attrs: Any) -> dict[str, Labels]:
    """Read ``dims=`` and ``attrs=``, each of which is one for all tensors, or a dict by name."""
    if not isinstance(dims, Mapping):
        dims = dict.fromkeys(tensors, dims)
    attrs = _mapping({} if attrs is None else attrs)
    nested = {key for key, value in attrs.items() if isinstance(value, Mapping)}
    if not (nested & tensors.keys() or (len(tensors) > 1 and nested == attrs.keys())):
        attrs = dict.fromkeys(tensors, attrs)
    if unknown := [name for name in (*dims, *attrs) if name not in tensors]:
        raise ValueError(f"dims= or attrs= names {unknown[0]!r}, but {list(tensors)} are saved")
    return {
        name: Labels(_dims(name, t.shape, dims.get(name)), _attrs(attrs.get(name, {}), t.dtype))
        for name, t in tensors.items()
    }


def _mapping(attrs: Any) -> Mapping[Any, Any]:
    if not isinstance(attrs, Mapping):
        raise TypeError(f"attrs must be a dict, not {attrs!r}")
    return attrs


def _dims(name: str, shape: Shape, given: Any) -> Dims | None:
    if given is None:
        return None
    dims = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if len(dims) != len(shape) or not all(isinstance(d, str) and d and "/" not in d for d in dims):
        raise ValueError(
            f"dims needs a name without a slash for each dim of {name or 'the array'!r}, of shape "
            f"{shape}, not {given!r}. A dict gives each array its own"
        )
    return tuple(map(str, dims))


def _attrs(given: Mapping[Any, Any], dtype: "np.dtype[Any]") -> dict[str, Any]:
    for key in _mapping(given):
        if not isinstance(key, str) or not key or key in STRUCTURAL:
            raise ValueError(f"{key!r} can't be the name of an attribute")
    return cf.checked(given, dtype)


def plain(value: Any) -> Any:
    """Return an attribute's value in Python's own types, with bytes as text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def described(dims: Any, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Return an array's ``"dims"`` and ``"attrs"`` for ``describe``, if it has any."""
    facts = {"dims": tuple(dims) if any(dims or ()) else None, "attrs": plain(attrs)}
    return {key: value for key, value in facts.items() if value}


def name_dims(
    new: Mapping[str, tuple[Shape, Dims | None]],
    old: Mapping[str, Dims],
    extents: Mapping[str, int],
) -> dict[str, Dims]:
    """Name the dims of arrays that join one group, so that a name means one extent throughout.

    A dim takes the name that is asked for, or else that of the replaced array if it still
    fits, or else one that is made of its position and extent, which can't clash.

    Parameters
    ----------
    new : dict
        Each array's shape, and the names that are asked for.
    old : dict
        The dims of the arrays that the group has now.
    extents : dict
        The extents of the dims that stay in use.
    """
    extents, named = dict(extents), {}

    def fits(dim: str, extent: int) -> bool:
        return extents.setdefault(dim, extent) == extent

    # Names that are asked for come first, then coordinates, which are named as their dim.
    for name in sorted(new, key=lambda n: (new[n][1] is None, old.get(n) != (n,), n not in old)):
        shape, dims = new[name]
        before = old.get(name, ())
        if (
            dims is None
            and len(shape) == 1
            and (name in before or (name in extents and not before))
        ):
            dims = (name,)
        for dim, extent in zip(dims or (), shape, strict=False):
            if not fits(dim, extent):
                raise ValueError(
                    f"{name!r} has {extent} elements along {dim!r}, but other arrays have "
                    f"{extents[dim]}: save them all in one call, or pass other dims="
                )
        if len(before) != len(shape):
            before = ("",) * len(shape)
        named[name] = dims or tuple(
            dim if dim and not is_default(dim) and fits(dim, n) else f"dim{axis}_{n}"
            for axis, (dim, n) in enumerate(zip(before, shape, strict=True))
        )
    used = {dim for dims in named.values() for dim in dims}
    for name, dims in {**old, **named}.items():
        if not dims and name in (extents if name in new else used):
            raise ValueError(f"{name!r} can't name both a dim and a scalar: xarray would refuse it")
    return named


def is_default(dim: str) -> bool:
    """Say whether a dim's name is one that ``name_dims`` made up."""
    return re.fullmatch(r"dim\d+_\d+", dim) is not None
