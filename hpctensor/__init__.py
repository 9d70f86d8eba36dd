"""hpctensor: write NumPy, and run it on any number of MPI ranks.

Importing this starts neither MPI nor Numba. See README.md and the docs folder.
"""

import importlib as _importlib
import typing as _typing

import numpy as _numpy

from hpctensor import ops as _ops  # noqa: F401
from hpctensor.comm import failure as _failure
from hpctensor.comm.mesh import ProcessMesh, init_mesh
from hpctensor.core import borrowed as _borrowed
from hpctensor.core import table as _table
from hpctensor.core.borrowed import *  # noqa: F403
from hpctensor.core.distribute import from_local, print0, shard_tensor
from hpctensor.core.op import GatherWarning
from hpctensor.core.profile import profile
from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.layout.dist_attr import DistAttr, dims_mapping_to_placements
from hpctensor.layout.placements import Partial, Replicate, Shard
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.standard import API_VERSIONS as _API_VERSIONS
from hpctensor.ops.standard import NamespaceInfo as __array_namespace_info__  # noqa: F401
from hpctensor.sharding.cache import cache_info
from hpctensor.sharding.schema import OpSchema, RuntimeSchemaInfo

__version__ = "0.1.0"
__array_api_version__ = _API_VERSIONS[-1]

ndarray = DTensor

__all__ = [
    "DTensor", "DTensorSpec", "DistAttr", "GatherWarning", "OpSchema", "Partial", "ProcessMesh",
    "Replicate", "RuntimeSchemaInfo", "Shard", "cache_info", "dims_mapping_to_placements",
    "from_local", "init_mesh", "jit", "ndarray", "print0", "profile", "shard_tensor",
]  # fmt: skip
__all__ += sorted([*_table.FUNCTIONS, *_borrowed.__all__])
globals().update(_table.FUNCTIONS)


#: Subpackages that load on first use.
_LAZY = ("fft", "linalg", "random", "testing")


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY:
        return _importlib.import_module(f"{__name__}.{name}")
    advice = (
        f". It is NumPy's, but is not supported on distributed tensors: apply numpy.{name} to "
        "t.numpy(), which gathers the tensor, or to each rank's t.local."
    )
    known = name in _numpy.__all__ and not name.startswith("_")
    raise AttributeError(f"module 'hpctensor' has no attribute {name!r}{advice * known}")


_failure.guard_launched_job()
