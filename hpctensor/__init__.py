"""hpctensor: write NumPy, and run it on any number of MPI ranks.

Importing this starts neither MPI nor Numba. See README.md and the docs folder.
"""

# ruff: noqa: F403

import importlib as _importlib
import sys as _sys
import typing as _typing

import numpy as _numpy

# Importing our modules fills tables and installs hooks, so `-X lazy_imports=all` must spare them.
if _sys.version_info >= (3, 15):
    _python: _typing.Any = _sys
    if _python.get_lazy_imports() == "all":
        _may_be_lazy = _python.get_lazy_imports_filter() or (lambda *_: True)
        _python.set_lazy_imports_filter(
            lambda importer, *what, ask=_may_be_lazy: (
                not str(importer).startswith("hpctensor") and ask(importer, *what)
            )
        )

from hpctensor import ops as _ops  # noqa: F401
from hpctensor.autograd import local_tensors as _local_tensors  # noqa: F401
from hpctensor.autograd.functional import grad, hvp, jvp, value_and_grad, vjp
from hpctensor.autograd.recompute import recompute
from hpctensor.autograd.recompute_loop import recompute_loop
from hpctensor.autograd.transforms import enable_grad, no_grad, no_sync
from hpctensor.comm.debug import watchdog as _watchdog
from hpctensor.comm.debug.divergence import DivergenceError
from hpctensor.comm.job.signals import watch_signals
from hpctensor.comm.mesh import ProcessMesh, init_mesh
from hpctensor.core import numpy_names as _borrowed
from hpctensor.core import table as _table
from hpctensor.core.distribute import flush, from_local, print0, shard_tensor
from hpctensor.core.numpy_names import *
from hpctensor.core.observe.profile import profile
from hpctensor.core.op import GatherWarning
from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.layout.dist_attr import DistAttr, dims_mapping_to_placements
from hpctensor.layout.placements import Partial, Replicate, Shard
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.create.array_api import API_VERSIONS as _API_VERSIONS
from hpctensor.ops.create.array_api import NamespaceInfo as __array_namespace_info__  # noqa: F401
from hpctensor.ops.elementwise.autocast import autocast
from hpctensor.ops.elementwise.ufunc import Ufunc as ufunc
from hpctensor.sharding.cache import cache_info
from hpctensor.sharding.schema import OpSchema, RuntimeSchemaInfo

# The table fills the namespace at run time. Type checkers and editors need to be told.
if _typing.TYPE_CHECKING:
    from ml_dtypes import bfloat16 as bfloat16

    from hpctensor import checkpoint as checkpoint
    from hpctensor import emath as emath
    from hpctensor import fft as fft
    from hpctensor import inspection as inspection
    from hpctensor import io as io
    from hpctensor import lib as lib
    from hpctensor import linalg as linalg
    from hpctensor import nn as nn
    from hpctensor import optim as optim
    from hpctensor import parallel as parallel
    from hpctensor import paramserver as paramserver
    from hpctensor import pipeline as pipeline
    from hpctensor import random as random
    from hpctensor import rpc as rpc
    from hpctensor import scipy as scipy
    from hpctensor import special as special
    from hpctensor import testing as testing
    from hpctensor import typing as typing
    from hpctensor.inspection import explain as explain
    from hpctensor.inspection import visualize as visualize
    from hpctensor.io import fromfile as fromfile
    from hpctensor.io import load as load
    from hpctensor.io import loadtxt as loadtxt
    from hpctensor.io import save as save
    from hpctensor.io import savetxt as savetxt
    from hpctensor.io import savez as savez
    from hpctensor.io import savez_compressed as savez_compressed
    from hpctensor.ops.contract.einsum import *
    from hpctensor.ops.contract.outer import *
    from hpctensor.ops.contract.polynomials import *
    from hpctensor.ops.contract.products import *
    from hpctensor.ops.contract.stencils import *
    from hpctensor.ops.create.creation import *
    from hpctensor.ops.create.grids import *
    from hpctensor.ops.create.sequences import *
    from hpctensor.ops.elementwise.bits import *
    from hpctensor.ops.elementwise.casts import *
    from hpctensor.ops.elementwise.comparisons import *
    from hpctensor.ops.elementwise.composites import *
    from hpctensor.ops.elementwise.operators import *
    from hpctensor.ops.index.index_arrays import *
    from hpctensor.ops.index.iteration import *
    from hpctensor.ops.index.nonzero import *
    from hpctensor.ops.index.takes import *
    from hpctensor.ops.order.quantiles import *
    from hpctensor.ops.order.searching import *
    from hpctensor.ops.order.selection import *
    from hpctensor.ops.order.sorting import *
    from hpctensor.ops.reduce.histograms import *
    from hpctensor.ops.reduce.moments import *
    from hpctensor.ops.reduce.nanreductions import *
    from hpctensor.ops.reduce.reductions import *
    from hpctensor.ops.reduce.scans import *
    from hpctensor.ops.shape.axes import *
    from hpctensor.ops.shape.diagonals import *
    from hpctensor.ops.shape.joining import *
    from hpctensor.ops.shape.memory import *
    from hpctensor.ops.shape.padding import *
    from hpctensor.ops.shape.reshaping import *
    from hpctensor.ops.user.custom_op import *
    from hpctensor.ops.user.local_map import *
    from hpctensor.ops.user.vectorize import *
    from hpctensor.optim import GradScaler as GradScaler
    from hpctensor.parallel import shard_layer as shard_layer
    from hpctensor.parallel import shard_optimizer as shard_optimizer

__version__ = "0.1.0"
__array_api_version__ = _API_VERSIONS[-1]

ndarray = DTensor

__all__ = [
    "DTensor", "DTensorSpec", "DistAttr", "DivergenceError",
    "GatherWarning", "OpSchema", "Partial", "ProcessMesh",
    "Replicate", "RuntimeSchemaInfo", "Shard", "autocast", "cache_info", "dims_mapping_to_placements",
    "enable_grad", "flush", "from_local", "grad", "hvp", "init_mesh", "jit", "jvp", "ndarray",
    "no_grad", "no_sync", "print0", "profile", "recompute", "recompute_loop", "shard_tensor", "ufunc",
    "value_and_grad", "vjp", "watch_signals",
]  # fmt: skip
__all__ += sorted([*_table.FUNCTIONS, *_borrowed.__all__])
globals().update(_table.FUNCTIONS)
_borrowed.alias_modules("dtypes", "exceptions", "polynomial")


#: Subpackages that load on first use.
_LAZY = (
    "checkpoint",
    "emath",
    "fft",
    "inspection",
    "io",
    "lib",
    "linalg",
    "nn",
    "optim",
    "parallel",
    "paramserver",
    "pipeline",
    "random",
    "rpc",
    "scipy",
    "special",
    "testing",
    "typing",
)
#: Functions and classes that load on first use, and the subpackages that they are in.
_LAZY_FUNCTIONS: dict[str, str] = {
    "GradScaler": "optim",
    "explain": "inspection",
    "visualize": "inspection",
    "fromfile": "io",
    "load": "io",
    "loadtxt": "io",
    "save": "io",
    "savetxt": "io",
    "savez": "io",
    "savez_compressed": "io",
    "shard_layer": "parallel",
    "shard_optimizer": "parallel",
}


def __getattr__(name: str) -> _typing.Any:
    if name == "bfloat16":  # ml_dtypes is slow to import.
        return globals().setdefault(name, _importlib.import_module("ml_dtypes").bfloat16)
    if name in _LAZY:
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _LAZY_FUNCTIONS:
        module = _importlib.import_module(f"{__name__}.{_LAZY_FUNCTIONS[name]}")
        return globals().setdefault(name, getattr(module, name))
    advice = (
        f". It is NumPy's, but is not supported on distributed tensors: call numpy.{name}. "
        "t.numpy() gathers a tensor, t.local is a rank's block, and hpctensor.asarray makes a tensor."
    )
    known = name in _numpy.__all__ and not name.startswith("_")
    raise AttributeError(f"module 'hpctensor' has no attribute {name!r}{advice * known}")


_watchdog.guard_launched_job()
