"""For ``HPCTENSOR_DEBUG=1``: which calls ranks must make together, and what must be equal in them.

Work on replicated tensors alone is legal on one rank, so it is never compared. Their values are,
as soon as they enter a call that is collective.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from hpctensor.comm.debug.divergence import Fact
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels.dtypes import is_number

_PLAIN = (NoneType, int, float, complex, str, bytes, slice, range, type(...), Split)


def verify(
    name: str,
    operands: Sequence[Any],
    static: Mapping[str, Any] | None = None,
    result: Any = None,
    *,
    always: bool = False,
) -> None:
    """Raise DivergenceError unless all ranks concerned are making this call. Collective.

    Tensors are compared by layout, and replicas by value. A spec stands for a tensor whose values
    don't matter. Unless ``always`` is set, a call on replicated tensors of one mesh is left alone.
    """
    results = result if isinstance(result, tuple) else (result,)
    kinds = [x._spec if isinstance(x, DTensor) else x for x in (*operands, *results)]
    specs = [kind for kind in kinds if isinstance(kind, DTensorSpec)]
    meshes = list(dict.fromkeys(spec.mesh.on("cpu") for spec in specs))
    if len(meshes) == 1 and not always and all(spec.is_replicated for spec in specs):
        return
    context, across = meshes[0].context, len(meshes) > 1
    ids = _members(meshes) if across else meshes[0].ids
    if len(ids) < 2 or meshes[0].me not in ids:
        return
    subjects = {f"operand {i + 1}": _comparable(x) for i, x in enumerate(operands)}
    subjects |= {f"the argument {key}": value for key, value in sorted((static or {}).items())}
    subjects |= {f"result {i + 1}": spec for i, spec in enumerate(results)}
    facts = [fact for subject, x in subjects.items() for fact in _facts(subject, x)]
    if (
        name.partition(" ")[0] == "assign"
    ):  # Its target isn't read, and this may be how its replicas become equal.
        facts = [fact for fact in facts if fact.subject != "the replicated values of operand 1"]
    context.divergence.check(ids, name, facts)


def _members(meshes: list[ProcessMesh]) -> list[int]:
    """Return the ranks of a move between meshes, in which sub-meshes stand for their parents."""
    ours = {world_rank: rank for rank, world_rank in enumerate(meshes[0].context.world_ranks)}
    tops = [mesh.parent[0] if mesh.parent else mesh for mesh in meshes]
    return list({ours[mesh.context.world_ranks[rank]] for mesh in tops for rank in mesh.ids})


def _comparable(operand: Any) -> Any:
    if isinstance(operand, FunctionType) and operand.__module__ == "hpctensor.ops.create.creation":
        # These carry the arguments of full, arange and the like.
        return [cell.cell_contents for cell in operand.__closure__ or ()]
    # A rank may give local_map a kernel of its own, as at a boundary.
    return "a function" if callable(operand) else operand


def _facts(subject: str, value: Any) -> Iterator[Fact]:
    spec = value._spec if isinstance(value, DTensor) else value
    if not isinstance(spec, DTensorSpec):
        yield Fact(subject, _text(value))
        return
    layout, ranges = _layout(spec)
    yield Fact(subject, layout)
    yield Fact(f"the ranges of {subject}", ranges)
    if not isinstance(value, DTensor):
        return
    mesh, cutting = spec.mesh, (*spec.tiling.axes, *spec.partial)
    if spec.tiling.axes and spec.size:
        offset, strides = value._geometry.offset, value._geometry.strides
        yield Fact(f"the view that {subject} is", f"byte offset {offset}, strides {strides}")
    if spec.is_replicated and value._buffer.log is not None:
        value._require_values("comparing replicas")
    if mesh.rank is not None and mesh.parts(cutting) < mesh.size and value._buffer.log is None:
        replicas = (mesh.ids[0], mesh.part(cutting))
        yield Fact(
            f"the replicated values of {subject}",
            _values(mesh.backend.to_host(value._local)),
            replicas,
        )


@lru_cache(maxsize=1024)
def _layout(spec: DTensorSpec) -> tuple[str, str]:
    parent = spec.mesh.parent
    mesh = spec.mesh if parent is None else f"axes {parent[1]} of {parent[0]}"
    ranges = repr([tuple(map(tuple, split.table[:16].tolist())) for split in spec.splits])
    crc = zlib.crc32(b"".join(bytes(s.axes) + s.table.tobytes() for s in spec.splits))
    return (
        f"{spec.dtype} {spec.shape} {list(spec.placements)} on {mesh}",
        f"{ranges[:80]} (checksum {crc:08x})",
    )


def checksum(block: "np.ndarray[Any, Any]") -> int:
    """Return the CRC-32 of a host array's values, whatever its order in memory."""
    if block.dtype.char in "gG":  # Their padding holds anything.
        with np.errstate(all="ignore"):
            block = block.astype(complex if block.dtype.kind == "c" else float)
    return zlib.crc32(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)


def _values(block: "np.ndarray[Any, Any]") -> str:
    head = ", ".join(map(str, block.flat[:3])) + ", ..." * (block.size > 3)
    return f"[{head}] (checksum {checksum(block):08x})"


def _text(value: Any) -> str:
    """Describe a value in words that are equal on ranks that agree, so with no addresses."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, DTensorSpec):
        return " ".join(_layout(value))
    if isinstance(value, np.ndarray) and is_number(value.dtype):
        return _values(value)
    if isinstance(value, dict):
        return _text(sorted(value.items(), key=lambda item: _text(item[0])))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    return str(getattr(value, "__name__", type(value).__name__))
