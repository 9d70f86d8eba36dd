"""``hpctensor doctor --device cuda``: which GPU each rank has, and whether kernels and messages work."""

import os
import re
from collections.abc import Callable, Iterator

import numpy as np

from hpctensor.cli.diagnosis import Finding, counted, spans
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.job.gpus import cuda_aware
from hpctensor.comm.job.runtime import mpi
from hpctensor.comm.mesh import ProcessMesh, init_mesh
from hpctensor.core.distribute import shard_tensor
from hpctensor.layout.placements import Shard
from hpctensor_kernels import cuda

_LISTED = 8


def examine(show: Callable[[str, str], None]) -> Iterator[Finding]:
    """Show rows of the report as they become known, and yield the findings. Collective."""
    try:
        mesh = init_mesh(device="cuda")
    except (ImportError, RuntimeError, ValueError) as error:
        fix = "Install the CuPy for the driver's CUDA version, and ask for GPUs as gpu.sbatch does."
        yield Finding("error", f"No mesh can be built on GPUs: {error}.", fix)
        return
    runtime = cuda.xp.cuda.runtime
    version, facts = runtime.runtimeGetVersion(), runtime.getDeviceProperties(cuda.gpu)
    show("CUDA", f"{version // 1000}.{version % 1000 // 10}, CuPy {cuda.xp.__version__}")
    model = f"{facts['name'].decode()}, {facts['totalGlobalMem'] / 2**30:.0f} GiB"
    # The number means another GPU to ranks that see different ones. A GPU's slices share a bus id.
    slices = re.findall(r"MIG-[^,]*", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    identity = (
        mpi().Get_processor_name(),
        runtime.deviceGetPCIBusId(cuda.gpu),
        *slices[cuda.gpu :][:1],
    )
    taken = AxisGroup(mesh).share((identity, f"GPU {cuda.gpu} ({model})"))
    for rank, (_, text) in enumerate(taken[:_LISTED]):
        show("" if rank else "GPUs", f"rank {rank}: {text}")
    if taken[_LISTED:]:
        show("", f"and {counted(len(taken) - _LISTED, 'more rank')}")
    aware, evidence = cuda_aware()
    show("GPU messages", f"{'direct' if aware else 'staged through pinned memory'}: {evidence}")

    users: dict[object, list[int]] = {}
    for rank, (gpu, _) in enumerate(taken):
        users.setdefault(gpu, []).append(rank)
    if crowd := next((ranks for ranks in users.values() if ranks[1:]), None):
        yield Finding(
            "warning",
            f"Ranks {spans(crowd)} share one GPU, so they take turns on it.",
            "Start one rank for each GPU of a node, or give each its own with --gpus-per-task=1.",
        )
    yield from _trial(mesh)


def _trial(mesh: ProcessMesh) -> Iterator[Finding]:
    """Compile and run a kernel on each GPU, and then exchange blocks between all of them."""
    values = np.arange(64.0 * mesh.size**2).reshape(8 * mesh.size, -1)
    try:
        with AxisGroup(mesh).agreement():
            tensor = shard_tensor(values, mesh, [Shard(0)]) * 2
            cuda.copy(tensor.local[:, ::2], tensor.local[:, ::2].copy())
            cuda.synchronize()
    except Exception as error:
        fix = "CuPy compiles with NVRTC, and needs CUDA's headers: load the site's CUDA module."
        yield Finding("error", f"A kernel can't run on the GPUs: {error}", fix)
        return
    right = np.array_equal(
        tensor.reshard([Shard(1)]).to_device("cpu").local,
        np.hsplit(2 * values, mesh.size)[mesh.rank or 0],
    )
    if not all(AxisGroup(mesh).share(right)):
        fix = "Set HPCTENSOR_CUDA_AWARE=0, so that MPI sees only host memory."
        yield Finding("error", "Blocks that were sent between GPUs arrived wrong.", fix)
