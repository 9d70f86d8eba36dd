"""What all steps of a series share: its fields, their dims, and the grid."""

import json
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.io.labels import Dims, Labels, is_default, labels_for, name_dims
from hpctensor.io.tiles import tile_shape
from hpctensor.layout.split import Shape
from hpctensor_kernels import Array

#: A field may have one dim more than ``dims=`` names, for as many components as a 3 x 3 tensor has.
COMPONENTS = 9
#: A chunk of scalars holds this many steps.
SCALAR_STEPS = 512


class Field(NamedTuple):
    """One step of an array."""

    shape: Shape
    dtype: "np.dtype[Any]"
    dims: Dims

    @property
    def chunks(self) -> Shape:
        """The chunks of all its steps: even parts of one step, none larger than a tile."""
        most = tile_shape(self.shape, self.dtype.itemsize)
        parts = [-(-n // -(-n // limit)) for n, limit in zip(self.shape, most, strict=True)]
        return (1, *parts) if parts else (SCALAR_STEPS,)


class Contents(NamedTuple):
    """A file's mark, the shape and item size of each array that can grow, and a reader of times."""

    record: str | None
    arrays: dict[str, tuple[Shape, int]]
    times: Callable[[int, int], list[float]]

    @property
    def length(self) -> int:
        """The number of finished steps."""
        return self.arrays["time"][0][0]


class Schema(NamedTuple):
    """A series without its steps. ``fields`` include the time, and ``spacing`` is by dim."""

    fields: dict[str, Field]
    coords: dict[str, Array]
    attrs: dict[str, dict[str, Any]]
    spacing: dict[str, float]
    #: The dims of the grid, without those of vectors' components.
    grid: Dims

    @property
    def record(self) -> str:
        """The text of the file's mark: what a later step, and a later run, must agree with."""
        fields = {name: [f.shape, f.dtype.name, f.dims] for name, f in self.fields.items()}
        sums = {dim: zlib.crc32(c.astype("<f8").tobytes()) for dim, c in self.coords.items()}
        return json.dumps({"fields": fields, "coords": sums})

    def arrays(self) -> dict[str, tuple[Array, Labels]]:
        """Return what a new file holds: the coordinates, and no steps of each field."""
        empty = {n: np.empty((0, *f.shape), f.dtype) for n, f in self.fields.items()}
        dims = {n: ("time", *f.dims) for n, f in self.fields.items()}
        return {
            name: (values, Labels(dims.get(name, (name,)), self.attrs.get(name, {})))
            for name, values in (empty | self.coords).items()
        }


def schema_for(
    tensors: Mapping[str, DTensor], dims: Any, coords: Any, attrs: Any, origin: Any, spacing: Any
) -> Schema:
    """Check a step and the arguments of its series, whose tensors have been gathered."""
    if not tensors:
        raise ValueError("a step needs a field, as in append(time, u=u)")
    coords = {dim: np.asarray(values) for dim, values in coords.items()}
    asked = {name: _dims(name, t.shape, dims) for name, t in tensors.items()}
    if isinstance(dims, Mapping) and (unknown := dims.keys() - tensors):
        raise ValueError(f"dims= names {sorted(unknown)}, but the step has {list(tensors)}")
    labels = labels_for(tensors, asked, None)
    try:
        named = name_dims({n: (t.shape, labels[n].dims) for n, t in tensors.items()}, {}, {})
    except ValueError as error:
        reason = str(error).rpartition(":")[0]
        raise ValueError(f"{reason}: a dict as dims= gives each field its own") from None
    fields = {name: Field(t.shape, t.dtype, named[name]) for name, t in tensors.items()}
    extents = {d: n for f in fields.values() for d, n in zip(f.dims, f.shape, strict=True)}
    for name in (*fields, *extents):
        if not re.fullmatch(r"(?!__|zarr\.json$)\w([^/\\\x00-\x1f]*[^/\\\s])?", name):
            raise ValueError(f"{name!r} can't be the name of a field or a dim of a series")
    if clash := extents.keys() & {"time", *fields}:
        raise ValueError(
            f"{min(clash)!r} can't be a dim: it names the time or a field. See coords="
        )
    for name, field in fields.items():
        if 0 in field.shape:
            raise ValueError(f"{name!r} has no elements: its shape is {field.shape}")
    for dim, values in coords.items():
        if values.shape != (extents.get(dim),) or values.dtype.kind not in "iuf":
            raise ValueError(
                f"coords= needs a real number for each point along one of the dims {extents}, but "
                f"{dim!r} has shape {values.shape} and dtype {values.dtype}"
            )
    grid, steps = _grid(fields), {}
    if origin is not None or spacing is not None:
        if coords.keys() & set(grid):
            raise ValueError(f"give the dims {grid} either coords=, or origin= and spacing=")
        starts = _per_dim("origin", 0 if origin is None else origin, grid)
        steps = _per_dim("spacing", 1 if spacing is None else spacing, grid)
        coords |= {dim: starts[dim] + steps[dim] * np.arange(extents[dim]) for dim in grid}
    by_name = isinstance(attrs, Mapping) and any(isinstance(a, Mapping) for a in attrs.values())
    owners: dict[str, Any] = {**tensors, **({"time": np.empty(0), **coords} if by_name else {})}
    described = {name: label.attrs for name, label in labels_for(owners, None, attrs).items()}
    return Schema(
        {"time": Field((), np.dtype(float), ()), **fields}, coords, described, steps, grid
    )


def _dims(name: str, shape: Shape, dims: Any) -> Any:
    """Return the names that ``dims=`` gives a field, if any."""
    given = dims.get(name) if isinstance(dims, Mapping) else dims
    if given is None or not shape:
        return None
    names = (given,) if isinstance(given, str) else tuple(given)
    names = names[names[:1] == ("time",) :]
    if len(shape) == len(names) + 1 and shape[-1] <= COMPONENTS:
        return (*names, f"component{shape[-1]}")
    return names


def _grid(fields: Mapping[str, Field]) -> Dims:
    """Return the dims of the field that has the most of them, and then the most points."""
    grids = []
    for shape, _, dims in fields.values():
        count = min(3, sum(not dim.startswith("component") for dim in dims))
        grids.append((count, shape[:count], dims[:count]))
    return max(grids)[2]


def _per_dim(what: str, given: Any, grid: Dims) -> dict[str, float]:
    values = np.asarray(given)
    fits = values.shape in ((), (len(grid),)) and values.dtype.kind in "iuf"
    if not (fits and np.isfinite(values).all() and (what == "origin" or values.all())):
        raise ValueError(f"{what}= needs one number, or one for each of {grid}, not {given!r}")
    return dict(zip(grid, np.broadcast_to(values, len(grid)).astype(float).tolist(), strict=True))


def require_match(contents: Contents, schema: Schema) -> None:
    """Raise unless a step fits a series. Dims and coordinates that are left out stay as stored."""
    old, new = json.loads(contents.record or ""), json.loads(schema.record)
    if old["fields"].keys() != new["fields"].keys():
        theirs, ours = (sorted(record["fields"].keys() - {"time"}) for record in (old, new))
        raise ValueError(f"its fields are {theirs}, but this step has {ours}")
    for name, field in schema.fields.items():
        shape, dtype, dims = old["fields"][name]
        if (tuple(shape), dtype) != (field.shape, field.dtype.name):
            raise ValueError(
                f"its {name!r} has shape {tuple(shape)} and dtype {dtype}, but this step's has "
                f"shape {field.shape} and dtype {field.dtype}"
            )
        if tuple(dims) != field.dims and not all(map(is_default, field.dims)):
            raise ValueError(f"its {name!r} has the dims {tuple(dims)}, not {field.dims}")
        (steps, *rest), itemsize = contents.arrays.get(name, ((-1,), 0))
        if steps < contents.length or (rest, itemsize) != (shape, field.dtype.itemsize):
            raise ValueError(f"its {name!r} has been replaced by an array that doesn't fit")
    if extra := contents.arrays.keys() - schema.fields:
        raise ValueError(f"it has been given other arrays along the time: {sorted(extra)}")
    for dim, checksum in new["coords"].items():
        if old["coords"].get(dim) != checksum:
            raise ValueError(f"it was begun with other coordinates for {dim!r}")
