"""Making HDF5 datasets that take over the attributes and dimension scales of those they replace."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.io import cf
from hpctensor.io.labels import STRUCTURAL, Labels
from hpctensor.io.stored import blaming, library, name_parts


def is_bare_dimension(dataset: Any) -> bool:
    """NetCDF keeps a dimension without a coordinate as a dataset too, whose values mean nothing."""
    with suppress(OSError, TypeError):
        return "not a netCDF variable" in str(dataset.attrs.get("NAME", ""))
    return False


def dim_names(dataset: Any) -> tuple[str, ...]:
    """Return each dim's label, or else the name of its scale, or else ""."""
    return tuple(
        dim.label or next((scale.name.rpartition("/")[2] for scale in _scales(dim)), "")
        for dim in dataset.dims
    )


def _scales(dim: Any) -> list[Any]:
    with suppress(RuntimeError, OSError, KeyError):  # Deleting a scale leaves references to it.
        return [scale for scale in dim.values() if scale.name]
    return []


def replace(
    path: Path, file: Any, tensors: Mapping[str, DTensor], labels: Mapping[str, Labels]
) -> dict[str, Any]:
    """Put an unwritten dataset under each name of an open copy of ``path``, and return them."""
    h5py, made, pairs, links = library("h5py", "hdf5"), {}, {}, []
    for name, tensor in tensors.items():
        *groups, last = name_parts(name)
        group = file
        for part in groups:
            group = group[part] if part in group else group.create_group(part)
            if not isinstance(group, h5py.Group) or group.file != file:
                raise ValueError(f"can't save {name!r}: {part!r} is no group within {path}")
        old = group.get(last)
        if isinstance(old, h5py.Group):
            raise ValueError(f"{name!r} in {path} is a group, so it is not replaced")
        if not isinstance(old, h5py.Dataset) or old.shape is None or old.file != file:
            old = None
        with blaming(path, "HDF5", "written"):
            made[name] = new = _create(h5py, group, tensor, old)
            if old is not None:
                _copy_attrs(old, new)
                # A dataset that has another name stays, with its scales.
                hard = isinstance(group.get(last, getlink=True), h5py.HardLink)
                pairs[name] = old, new, hard and h5py.h5o.get_info(old.id).rc == 1
        links.append((group, last, new))
    with blaming(path, "HDF5", "written"):
        attachments = _detach_scales(file, pairs, labels)
        kept = {name: [dim.label for dim in old.dims] for name, (old, _, _) in pairs.items()}
        for group, last, new in links:
            if last in group:
                del group[last]
            group[last] = new
        for dataset, axis, scale in attachments:
            dataset.dims[axis].attach_scale(scale)
        for name, new in made.items():
            if len(names := labels[name].dims or kept.get(name, ())) == new.ndim:
                for dim, label in zip(new.dims, names, strict=True):
                    if label:
                        dim.label = label
            set_attrs(new, labels[name].attrs)
    return made


def set_attrs(dataset: Any, attrs: Mapping[str, Any]) -> None:
    """Write a user's attributes."""
    for key, value in attrs.items():
        try:
            text = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "U"
            dataset.attrs[key] = value.tolist() if text else value
        except (TypeError, ValueError) as error:
            raise ValueError(f"the attribute {key!r} can't be {value!r} ({error})") from None


def _create(h5py: Any, group: Any, tensor: DTensor, old: Any) -> Any:
    """Make a nameless dataset. It is contiguous, unless the old one could grow along some dims."""
    plist, limits = h5py.h5p.create(h5py.h5p.DATASET_CREATE), None
    order = group.id.get_create_plist().get_attr_creation_order()
    # Only HDF5's newer kind of header holds attributes over 64 KiB, and tracking their order picks it.
    if old is not None and h5py.h5o.get_info(old.id).hdr.version > 1:
        order |= h5py.h5p.CRT_ORDER_TRACKED
    plist.set_attr_creation_order(order)
    if old is not None and old.chunks and old.ndim == tensor.ndim and None in old.maxshape:
        pairs = list(zip(old.maxshape, tensor.shape, old.chunks, strict=True))
        limits = tuple(h5py.h5s.UNLIMITED if limit is None else n for limit, n, _ in pairs)
        plist.set_chunk(tuple(c if limit is None else max(min(c, n), 1) for limit, n, c in pairs))
    else:
        plist.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        plist.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    # The high-level call ignores these properties for a 0-d dataset.
    kind = h5py.h5t.py_create(tensor.dtype, logical=True)
    space = h5py.h5s.create_simple(tensor.shape, limits)
    return h5py.Dataset(h5py.h5d.create(group.id, None, kind, space, plist))


def _copy_attrs(old: Any, new: Any) -> None:
    """Copy the attributes that stay true, each in its own HDF5 type."""
    h5py = library("h5py", "hdf5")
    dropped = set(STRUCTURAL)
    if old.dtype != new.dtype:
        dropped.add("MATLAB_class")
    if old.ndim == new.ndim:  # NetCDF's numbers for the dims.
        dropped.remove("_Netcdf4Dimid")
    if old.shape == new.shape:
        dropped.remove("_Netcdf4Coordinates")
    if is_bare_dimension(old):
        dropped.add("NAME")
        new.attrs["NAME"] = np.bytes_(old.name.rpartition("/")[2].encode())
    for key in old.attrs:
        value = old.attrs[key] if key in cf.ENCODING else None
        if key in dropped or not cf.outlives(key, value, new.dtype):
            continue
        source = old.attrs.get_id(key)
        kind, space = source.get_type(), source.get_space()
        if key in cf.FILLS:
            new.attrs.create(key, value, dtype=new.dtype)
            continue
        target = h5py.h5a.create(new.id, source.name, kind, space)
        if source.shape is None:
            continue
        try:
            pointers = source.dtype.hasobject
        except TypeError:  # A type that NumPy lacks.
            pointers = False
        data = np.zeros(source.shape, source.dtype if pointers else f"V{kind.get_size()}")
        source.read(data, None if pointers else kind)
        target.write(data, None if pointers else kind)


def _detach_scales(
    file: Any, pairs: Mapping[str, tuple[Any, Any, bool]], labels: Mapping[str, Labels]
) -> list[tuple[Any, int, Any]]:
    """Detach the datasets that go from their scales and users. Return what to attach instead."""
    successors = {old: new for old, new, goes in pairs.values() if goes}
    attachments, detachments = [], []
    for name, (old, new, goes) in pairs.items():
        own = [(axis, scale) for axis, dim in enumerate(old.dims) for scale in _scales(dim)]
        detachments += [(old, axis, scale) for axis, scale in own if goes]
        # NetCDF can't open a dataset that has scales on only some dims, so all stay or none.
        if old.ndim == new.ndim and labels[name].dims in (None, dim_names(old)):
            after = [(new, axis, successors.get(scale, scale)) for axis, scale in own]
            if all(
                now.shape[:1] == new.shape[axis : axis + 1]
                or (now.shape == scale.shape and old.shape[axis] == new.shape[axis])
                for (axis, scale), (_, _, now) in zip(own, after, strict=True)
            ):
                attachments += after
        for reference, axis in old.attrs.get("REFERENCE_LIST", ()) if goes else ():
            user = None
            with suppress(KeyError, ValueError, OSError):  # It has been deleted.
                user = file[reference]
            if user is None or user in successors or old not in _scales(user.dims[axis]):
                continue
            detachments.append((user, int(axis), old))
            if new.shape in (old.shape, user.shape[axis : axis + 1]):
                attachments.append((user, int(axis), new))
            elif "_Netcdf4Dimid" in old.attrs:
                raise ValueError(
                    f"{name!r} is the coordinate of {user.name}, which has {user.shape[axis]} "
                    "elements along it: save them all in one call"
                )
    for dataset, axis, scale in detachments:
        dataset.dims[axis].detach_scale(scale)
    return attachments
