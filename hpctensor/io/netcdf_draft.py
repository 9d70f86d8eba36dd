"""The next version of a NetCDF file: all that the old one has, and variables that await values.

NetCDF can't delete a variable, change its type or resize a dimension. So the draft is a copy of
the file's bytes where that is enough, and is otherwise rebuilt through the library.
"""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.io.labels import Dims, Labels, is_default, name_dims
from hpctensor.io.stored import by_group, library
from hpctensor.io.tiles import tiles, whole, within
from hpctensor.layout.split import Shape


class Variable(NamedTuple):
    """A variable to define. ``old`` is the one that it replaces, and ``given`` its new attributes."""

    group: str
    name: str
    dtype: "np.dtype[Any]"
    shape: Shape
    dims: Dims
    attrs: dict[str, Any]
    given: dict[str, Any]
    old: Any

    @property
    def fits(self) -> bool:
        """Whether it can be written without removing anything from the file."""
        old = self.old
        return old is None or (
            (old.datatype, old.shape, old.dimensions) == (self.dtype, self.shape, self.dims)
            and self.attrs.keys() >= set(old.ncattrs())
            and "_FillValue" not in self.given
        )


def groups(group: Any) -> Iterator[Any]:
    """Yield a group and all below it."""
    yield group
    for child in group.groups.values():
        yield from groups(child)


def chunks(variable: Any) -> Shape | None:
    """Return the extents of a variable's chunks, if it has any."""
    extents = variable.chunking()
    return tuple(extents) if isinstance(extents, list) else None


def compression(variable: Any) -> str | None:
    """Return the library's name for a variable's compression."""
    filters = variable.filters() or {}
    if filters.get("blosc"):
        return str(filters["blosc"]["compressor"])
    return next((name for name in ("zlib", "zstd", "bzip2", "szip") if filters.get(name)), None)


def readable_attrs(node: Any) -> dict[str, Any]:
    """Return the attributes whose types the library knows."""
    attrs = {}
    for key in node.ncattrs():
        with suppress(KeyError):
            attrs[key] = node.getncattr(key)
    return attrs


def _exact_attrs(node: Any) -> dict[str, Any]:
    """Return attributes to copy. Text is left as bytes, since old files are not in UTF-8."""
    attrs = {key: node.getncattr(key) for key in node.ncattrs()}
    for key, value in attrs.items():
        if isinstance(value, str) and not (
            key == "_FillValue" and getattr(node, "dtype", None) is str
        ):
            attrs[key] = node.getncattr(key, "latin-1").encode("latin-1")
    return attrs


def plan(
    path: Path, old: Any, model: str, tensors: Mapping[str, DTensor], labels: Mapping[str, Labels]
) -> dict[str, Variable]:
    """Decide on each tensor's type, dims and attributes, given the old file or None."""
    nodes = {group.path[1:]: group for group in groups(old)} if old else {}
    places = by_group(path, tensors)
    # A dimension keeps its extent unless only variables that are replaced have it.
    users: dict[Any, list[bool]] = {}
    for group, node in nodes.items():
        for name, variable in node.variables.items():
            if any(f"{g}/".startswith(f"{group}/{name}/".lstrip("/")) for g in places):
                raise ValueError(f"can't save into {name!r}, which is no group within {path}")
            for dim in variable.get_dims():
                users.setdefault(dim, []).append(name in places.get(group, ()))
    extents = {
        group: {
            name: len(dim)
            for name, dim in node.dimensions.items()
            if len(dim) and not all(users.get(dim, [is_default(name)]))
        }
        for group, node in nodes.items()
    }
    planned = {}
    for group, names in sorted(places.items()):
        if group and model != "NETCDF4":
            raise ValueError(f"{path} is {model}, which has no groups such as {group!r}")
        if clash := [name for name in names.values() if name.removeprefix("/") in nodes]:
            raise ValueError(f"{clash[0]!r} in {path} is a group, so it is not replaced")
        present = nodes[group].variables if group in nodes else {}
        # A group sees the dimensions of those above it.
        parts = group.split("/")
        above = [extents.get("/".join(parts[:n]), {}) for n in range(len(parts) + 1)]
        dims = name_dims(
            {last: (tensors[name].shape, labels[name].dims) for last, name in names.items()},
            {last: variable.dimensions for last, variable in present.items()},
            {dim: extent for level in above for dim, extent in level.items()},
        )
        for last, name in names.items():
            tensor, before = tensors[name], present.get(last)
            dtype = _stored_dtype(name, tensor.dtype, model)
            given = labels[name].attrs | ({"dtype": "bool"} if tensor.dtype == bool else {})
            kept = {} if before is None else _exact_attrs(before)
            attrs = labels[name].over(kept, tensor.dtype) | given
            planned[name] = Variable(
                group, last, dtype, tensor.shape, dims[last], attrs, given, before
            )
            extents.setdefault(group, {}).update(zip(dims[last], tensor.shape, strict=True))
    return planned


def _stored_dtype(name: str, dtype: "np.dtype[Any]", model: str) -> "np.dtype[Any]":
    """Booleans are stored as xarray stores them: as bytes, with an attribute."""
    codes = ["i1", "i2", "i4", "f4", "f8"]
    codes += ["i8", "u1", "u2", "u4", "u8"] * (model in ("NETCDF4", "NETCDF3_64BIT_DATA"))
    if (code := "i1" if dtype.kind == "b" else dtype.str[1:]) not in codes:
        known = ", ".join(np.dtype(code).name for code in codes)
        raise TypeError(f"{model} can't hold {name!r}, of dtype {dtype}: convert it to {known}")
    return np.dtype(code)


@contextmanager
def drafted(
    path: Path, draft: Path, old: Any, model: str, new: dict[str, Variable]
) -> Iterator[dict[str, Any]]:
    """Make the draft, and give its open variables by the names of the plan."""
    if copied := old is not None and all(variable.fits for variable in new.values()):
        shutil.copyfile(path, draft)
    with _writing(draft, "a" if copied else "x", model) as file:
        copies = [] if copied or old is None else _rebuild(old, file, new)
        variables = {name: _define(file, variable) for name, variable in new.items()}
        file.sync()
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
        for source, target in copies:
            itemsize = np.dtype(source.dtype).itemsize or 64  # Strings have no fixed size.
            for tile in tiles(whole(source.shape), itemsize, chunks(source)):
                index = within(tile, whole(source.shape)) or ...
                target[index] = source[index]
        yield variables


@cache
def _deferring(base: Any) -> Any:
    """Return a kind of Dataset that stays in define mode until it is synced.

    The library leaves it after each definition, and a classic file then moves all its values.
    """

    def sync(self: Any) -> None:
        base._enddef(self)  # It ignores errors, which the sync then reports.
        base.sync(self)

    return type("Dataset", (base,), {"_enddef": lambda self: None, "sync": sync})


@contextmanager
def _writing(draft: Path, mode: str, model: str) -> Iterator[Any]:
    base, classic = library("netCDF4", "netcdf").Dataset, model.startswith("NETCDF3")
    # In a reference cycle it might outlive its class, which its finalizer needs.
    file = (_deferring(base) if classic else base)(draft, mode, format=model, keepweakref=classic)
    try:
        yield file
    finally:
        try:
            file.close()
        except Exception:
            # A close that fails still frees the file, and a second, by the finalizer, would crash.
            base._isopen.__set__(file, 0)
            raise


def _rebuild(old: Any, file: Any, new: dict[str, Variable]) -> list[tuple[Any, Any]]:
    """Define all that the old file has, in its order. Return the variables whose values stay."""
    replaced = {(v.group, v.name): v for v in new.values()}
    copies, types = [], {}
    for node in groups(old):
        place = node.path[1:]
        group = file.createGroup(place) if place else file
        for name, kind in node.enumtypes.items():
            types[name] = group.createEnumType(kind.dtype, name, kind.enum_dict)
        for name, kind in node.vltypes.items():
            types[name] = group.createVLType(kind.dtype, name)
        for name, kind in node.cmptypes.items():
            types[name] = group.createCompoundType(kind.dtype, name)
        group.setncatts(_exact_attrs(node))
        below = [(g.path[1:], v) for g in groups(node) for v in g.variables.values()]
        extents = {
            dim: extent
            for where, variable in below
            if (v := replaced.get((where, variable.name)))
            for dim, extent in zip(v.dims, v.shape, strict=True)
            if where == place or node.dimensions.get(dim) in variable.get_dims()
        }
        needed = {d for w, v in below if (w, v.name) not in replaced for d in v.dimensions}
        for name, dim in node.dimensions.items():
            if name in needed or not is_default(name):
                group.createDimension(
                    name, None if dim.isunlimited() else extents.get(name, len(dim))
                )
        for name, source in node.variables.items():
            if (place, name) in replaced:
                _define(file, replaced[place, name])
                continue
            kind = source.datatype
            if not isinstance(kind, np.dtype):
                kind = str if source.dtype is str else types[kind.name]
            attrs = _exact_attrs(source)
            unfilled = isinstance(kind, np.dtype) and source.get_fill_value() is None
            fill = attrs.pop("_FillValue", False if unfilled else None)
            options = {
                "fill_value": fill,
                "endian": source.endian(),
                **_storage(source, source.shape),
            }
            target = group.createVariable(name, kind, source.dimensions, **options)
            target.setncatts(attrs)
            copies.append((source, target))
    return copies


def _storage(old: Any, shape: Shape) -> dict[str, Any]:
    """Return the arguments that chunk and compress a variable as another is."""
    if old is None or not chunks(old) or not math.prod(shape) or not shape:
        return {}
    filters = old.filters()
    options = {key: filters[key] for key in ("complevel", "shuffle", "fletcher32")}
    options |= {"chunksizes": chunks(old) if shape == old.shape else None}
    if filters["szip"]:
        options |= {f"szip_{key}": value for key, value in filters["szip"].items()} | {
            "complevel": 1
        }
    return options | {"compression": compression(old)}


def _define(file: Any, new: Variable) -> Any:
    group = file.createGroup(new.group) if new.group else file
    attrs, variable = dict(new.attrs), group.variables.get(new.name)
    fill = attrs.pop("_FillValue", None)
    if variable is None:
        fixed = file.data_model.startswith("NETCDF4")
        for dim, extent in zip(new.dims, new.shape, strict=True):
            owner = group
            while owner is not None and dim not in owner.dimensions:
                owner = owner.parent
            found = owner and owner.dimensions[dim]
            if found is None or not (len(found) == extent or found.isunlimited()):
                found = group.createDimension(dim, extent)
            fixed &= not found.isunlimited()
        # Filling in advance would write every value twice, but a variable that can grow needs it.
        fill = False if fill is None and fixed else fill
        options = {"fill_value": fill, **_storage(new.old, new.shape)}
        variable = group.createVariable(new.name, new.dtype, new.dims, **options)
        variable.setncatts({key: attrs[key] for key in attrs if key not in new.given})
    for key, value in new.given.items():
        if key != "_FillValue":
            _set_attr(variable, key, value)
    return variable


def _set_attr(variable: Any, key: str, value: Any) -> None:
    try:
        given = np.asarray(value)
        variable.setncattr(key, given.astype("i1") if given.dtype == bool else value)
        # For classic files the library casts to int32 without a check.
        if given.dtype.kind in "iu" and np.any(np.ravel(variable.getncattr(key)) != given.ravel()):
            raise ValueError("it needs more than 32 bits")
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the attribute {key!r} can't be {value!r} ({error})") from None
