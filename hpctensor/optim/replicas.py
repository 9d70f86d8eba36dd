"""Checking, once, that the ranks that hold a parameter's replicas hold the same values."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from hpctensor.comm.attendance import judged
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.dispatch import readable
from hpctensor.core.observe.divergence import checksum
from hpctensor.core.tensor import DTensor

#: By name: which of a parameter's blocks a rank holds, and that block's checksum.
_Sums = dict[str, tuple[int, int]]


def difference(parameters: Mapping[str, DTensor]) -> str | None:
    """Describe the first parameter whose replicas differ, if there is one, on all its ranks.

    One rank may train replicated tensors alone, so ranks that don't come are not waited for long.
    """
    sums: dict[ProcessMesh, _Sums] = defaultdict(dict)
    for name, p in parameters.items():
        mesh, axes = p.mesh, p.spec.tiling.axes
        if mesh.rank is not None and mesh.parts(axes) < mesh.size and not p.spec.partial:
            block = mesh.backend.to_host(readable(p, "comparing replicas"))
            sums[mesh][f"{name}, of shape {p.shape},"] = mesh.part(axes), checksum(block)
    found = [judged(mesh, "replicas", mine, partial(_judge, mesh)) for mesh, mine in sums.items()]
    return next(filter(None, found), None)


def _judge(mesh: ProcessMesh, ranks: list[_Sums]) -> str | None:
    first: dict[tuple[str, int], tuple[int, int]] = {}
    for rank, sums in zip(mesh.ids, ranks, strict=True):
        for name, (part, crc) in sums.items():
            other, expected = first.setdefault((name, part), (rank, crc))
            if crc != expected:
                return (
                    f"{name} is replicated, but ranks {other} and {rank} hold different values, and "
                    "would train different models. Give ht.random.seed the same seed on every rank, "
                    "and build parameters from the same data. For a model of each rank's own, build "
                    "it under `with mesh.alone():`"
                )
    return None
