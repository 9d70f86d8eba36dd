"""The device under test. Importing this makes HPCTENSOR_TEST_DEVICE the default of every mesh."""

import importlib.util
import os

import numpy as np

import hpctensor as ht
from hpctensor.comm import mesh as meshes
from hpctensor_kernels import backend_for, cpu, cuda

DEVICE = os.environ.get("HPCTENSOR_TEST_DEVICE") or "cpu"
BACKEND = backend_for(DEVICE)
#: Whether CuPy runs on the stand-in, and not on a GPU.
STANDIN = importlib.util.find_spec("cupy_standin") is not None

if DEVICE != "cpu":
    ht.init_mesh.__kwdefaults__["device"] = ht.ProcessMesh.__new__.__kwdefaults__["device"] = DEVICE
    meshes._world = ht.init_mesh

#: Return an array of either device as NumPy's.
on_host = cpu.bring


def busy():
    """Tell whether the GPU has queued work. The stand-in's has until the host waits for it."""
    return cuda.xp.standin.pending if STANDIN else not cuda.xp.cuda.get_current_stream().done


def on_device(array):
    """Return a host array on the device under test, as ``from_local`` wants it."""
    return BACKEND.bring(np.asarray(array))
