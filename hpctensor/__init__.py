"""hpctensor: write NumPy, and run it on any number of MPI ranks.

Importing this starts neither MPI nor Numba. See README.md and the docs folder.
"""

# ruff: noqa: F403

import importlib as _importlib
import typing as _typing

import numpy as _numpy

from hpctensor import ops as _ops  # noqa: F401
from hpctensor.comm import failure as _failure
from hpctensor.comm.meetings import DivergenceError
from hpctensor.comm.mesh import ProcessMesh, init_mesh
from hpctensor.comm.signals import watch_signals
from hpctensor.core import borrowed as _borrowed
from hpctensor.core import table as _table
from hpctensor.core.autograd import enable_grad, grad, no_grad, value_and_grad
from hpctensor.core.borrowed import *
from hpctensor.core.distribute import from_local, print0, shard_tensor
from hpctensor.core.op import GatherWarning
from hpctensor.core.profile import profile
from hpctensor.core.recompute import recompute
from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.layout.dist_attr import DistAttr, dims_mapping_to_placements
from hpctensor.layout.placements import Partial, Replicate, Shard
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.standard import API_VERSIONS as _API_VERSIONS
from hpctensor.ops.standard import NamespaceInfo as __array_namespace_info__  # noqa: F401
from hpctensor.sharding.cache import cache_info
from hpctensor.sharding.schema import OpSchema, RuntimeSchemaInfo

# The table fills the namespace at run time. Type checkers and editors need to be told.
if _typing.TYPE_CHECKING:
    from hpctensor import checkpoint as checkpoint
    from hpctensor import fft as fft
    from hpctensor import inspection as inspection
    from hpctensor import io as io
    from hpctensor import linalg as linalg
    from hpctensor import nn as nn
    from hpctensor import optim as optim
    from hpctensor import parallel as parallel
    from hpctensor import paramserver as paramserver
    from hpctensor import pipeline as pipeline
    from hpctensor import random as random
    from hpctensor import rpc as rpc
    from hpctensor import testing as testing
    from hpctensor.inspection import explain as explain
    from hpctensor.inspection import visualize as visualize
    from hpctensor.io import load as load
    from hpctensor.io import save as save
    from hpctensor.ops.arg_extremes import *
    from hpctensor.ops.averages import *
    from hpctensor.ops.axes import *
    from hpctensor.ops.casts import *
    from hpctensor.ops.comparisons import *
    from hpctensor.ops.convolution import *
    from hpctensor.ops.creation import *
    from hpctensor.ops.custom_op import *
    from hpctensor.ops.diagonals import *
    from hpctensor.ops.differences import *
    from hpctensor.ops.dtypes import *
    from hpctensor.ops.editing import *
    from hpctensor.ops.einsum import *
    from hpctensor.ops.elementwise import *
    from hpctensor.ops.fitting import *
    from hpctensor.ops.formulas import *
    from hpctensor.ops.functional import *
    from hpctensor.ops.grids import *
    from hpctensor.ops.histograms import *
    from hpctensor.ops.index_arrays import *
    from hpctensor.ops.joining import *
    from hpctensor.ops.local_map import *
    from hpctensor.ops.memory import *
    from hpctensor.ops.moments import *
    from hpctensor.ops.nanreductions import *
    from hpctensor.ops.nonzero import *
    from hpctensor.ops.orientation import *
    from hpctensor.ops.outer import *
    from hpctensor.ops.padding import *
    from hpctensor.ops.periodic import *
    from hpctensor.ops.products import *
    from hpctensor.ops.quantiles import *
    from hpctensor.ops.reductions import *
    from hpctensor.ops.reshaping import *
    from hpctensor.ops.scans import *
    from hpctensor.ops.searching import *
    from hpctensor.ops.sequences import *
    from hpctensor.ops.sets import *
    from hpctensor.ops.shorthand import *
    from hpctensor.ops.sorting import *
    from hpctensor.ops.splitting import *
    from hpctensor.ops.takes import *
    from hpctensor.parallel import shard_layer as shard_layer
    from hpctensor.parallel import shard_optimizer as shard_optimizer

__version__ = "0.1.0"
__array_api_version__ = _API_VERSIONS[-1]

ndarray = DTensor

__all__ = [
    "DTensor", "DTensorSpec", "DistAttr", "DivergenceError",
    "GatherWarning", "OpSchema", "Partial", "ProcessMesh",
    "Replicate", "RuntimeSchemaInfo", "Shard", "cache_info", "dims_mapping_to_placements",
    "enable_grad", "from_local", "grad", "init_mesh", "jit", "ndarray", "no_grad", "print0",
    "profile", "recompute", "shard_tensor", "value_and_grad", "watch_signals",
]  # fmt: skip
__all__ += sorted([*_table.FUNCTIONS, *_borrowed.__all__])
globals().update(_table.FUNCTIONS)


#: Subpackages that load on first use.
_LAZY = (
    "checkpoint",
    "fft",
    "inspection",
    "io",
    "linalg",
    "nn",
    "optim",
    "parallel",
    "paramserver",
    "pipeline",
    "random",
    "rpc",
    "testing",
)
#: Functions that load on first use, and the subpackages that they are in.
_LAZY_FUNCTIONS: dict[str, str] = {
    "explain": "inspection",
    "visualize": "inspection",
    "load": "io",
    "save": "io",
    "shard_layer": "parallel",
    "shard_optimizer": "parallel",
}


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY:
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY_FUNCTIONS:
        return getattr(_importlib.import_module(f"{__name__}.{_LAZY_FUNCTIONS[name]}"), name)
    advice = (
        f". It is NumPy's, but is not supported on distributed tensors: apply numpy.{name} to "
        "t.numpy(), which gathers the tensor, or to each rank's t.local."
    )
    known = name in _numpy.__all__ and not name.startswith("_")
    raise AttributeError(f"module 'hpctensor' has no attribute {name!r}{advice * known}")


_failure.guard_launched_job()
