"""VTK's view of an HDF5 series: a temporal ImageData, whose arrays are links to the datasets.

VTK takes a file with one step for a static image, whose arrays have no time dim. So there are two
views, and the group that VTK reads is a link to the one that fits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.io.labels import Labels
from hpctensor.io.series.schema import COMPONENTS, Schema
from hpctensor.io.stored import library
from hpctensor_kernels import Array

_ROOT, _VIEWS = "VTKHDF", "VTKHDF_views"
_CURRENT = f"{_VIEWS}/current"
#: The numbers 0, 1, 2, ...: where each step lies in the arrays.
_OFFSETS = f"{_VIEWS}/offsets"


def storable(arrays: dict[str, tuple[Array, Labels]]) -> dict[str, tuple[Array, Labels]]:
    """Return arrays in VTK's types, with booleans as bytes."""
    stored = {}
    for name, (values, labels) in arrays.items():
        if {name, *(labels.dims or ())} & {_ROOT, _VIEWS, "Time"}:
            raise ValueError(f"VTK keeps the names {_ROOT}, {_VIEWS} and Time for itself")
        if values.dtype == bool:
            values, labels = (
                values.view("u1"),
                Labels(labels.dims, labels.attrs | {"dtype": "bool"}),
            )
        if values.dtype.kind not in "iu" and values.dtype not in ("f4", "f8"):
            raise TypeError(
                f"VTKHDF can't hold {name!r}, of dtype {values.dtype}: convert it to integers, "
                "float32 or float64"
            )
        stored[name] = values, labels
    return stored


def create(file: Any, schema: Schema) -> None:
    """Add both views to a new series."""
    h5py, fields = library("h5py", "hdf5"), schema.fields
    extents = {d: n for f in fields.values() for d, n in zip(f.dims, f.shape, strict=True)}
    points = tuple(extents[dim] for dim in schema.grid)
    if min(points, default=0) < 2:
        raise ValueError(
            f"VTKHDF needs a field with 2 or more points along each of 1 to 3 dims, not {points}"
        )
    # VTK's x is the last dim, and it always has three.
    axes = [(*_axis(schema, dim), extents[dim]) for dim in reversed(schema.grid)]
    origin, spacing, counts = zip(*axes, *[(0.0, 1.0, 1)] * (3 - len(axes)), strict=True)
    kinds = {name: _kind(name, f.shape, points) for name, f in fields.items() if name != "time"}
    # Such a group keeps its few links in its header, where one write changes them.
    file.create_group(_VIEWS, track_order=True)
    file.create_dataset(_OFFSETS, (0,), "i8", maxshape=(None,), chunks=fields["time"].chunks)
    for static in (True, False):
        view = file.create_group(f"{_VIEWS}/{'static' if static else 'temporal'}")
        view.attrs.update(Version=[2, 2], Type=np.bytes_("ImageData"), Direction=np.eye(3).ravel())
        view.attrs.update(Origin=origin, Spacing=spacing)
        view.attrs["WholeExtent"] = [end for n in counts for end in (0, n - 1)]
        view["Steps/Values"] = h5py.SoftLink("/time")
        view["Steps"].attrs["NSteps"] = int(static)
        for name, kind in kinds.items():
            view[f"Steps/{kind}Offsets/{name}"] = h5py.SoftLink(f"/{_OFFSETS}")
            if static and (shape := fields[name].shape):
                first = h5py.VirtualLayout(shape, file[name].dtype)
                first[...] = h5py.VirtualSource(".", f"/{name}", (1, *shape))[0]
                view.require_group(kind).create_virtual_dataset(name, first)
            else:
                view[f"{kind}/{name}"] = h5py.SoftLink(f"/{name}")
    file[_CURRENT], file[_ROOT] = view, h5py.SoftLink(f"/{_CURRENT}")


def _axis(schema: Schema, dim: str) -> tuple[float, float]:
    """Return a dim's origin and spacing."""
    if (given := schema.coords.get(dim)) is None:
        return 0.0, 1.0
    values = given.astype(float)
    even, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    rounding = 2 * np.spacing(abs(given).max()) if given.dtype.kind == "f" else 0
    if not (step and abs(values - even).max() <= 1e-4 * abs(step) + rounding):
        raise ValueError(f"a VTKHDF image is evenly spaced, but the coordinates of {dim!r} are not")
    return values[0], schema.spacing.get(dim, float(step))


def _kind(name: str, shape: tuple[int, ...], points: tuple[int, ...]) -> str:
    """Say whether a field lies on the points or the cells, or is a scalar."""
    places = {points: "PointData", tuple(n - 1 for n in points): "CellData", (): "FieldData"}
    grid, components = shape[: len(points)], shape[len(points) :]
    if grid not in places or len(components) > 1 or max(components, default=0) > COMPONENTS:
        raise ValueError(
            f"{name!r} has shape {shape}, but a field of a VTKHDF image lies on its {points} points "
            f"or on the cells between them, with up to {COMPONENTS} components last: interpolate "
            "it, or give it a series of its own"
        )
    return places[grid]


def extra_arrays(file: Any) -> list[str]:
    """Return the datasets of the views, if the file has any, that hold each step's number."""
    return [_OFFSETS] * (_VIEWS in file)


def show(file: Any, count: int, commit: Callable[[], None]) -> None:
    """Have VTK read so many steps, if the file has views."""
    if _VIEWS in file:
        view = file[f"{_VIEWS}/{'static' if count == 1 else 'temporal'}"]
        view["Steps"].attrs.modify("NSteps", count)
        commit()
        if file[_CURRENT] != view:
            del file[_CURRENT]
            file[_CURRENT] = view
            commit()
