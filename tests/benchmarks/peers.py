"""Starting PyTorch and JAX inside a side's job."""

import atexit
import os
import socket
import tempfile

from tests.benchmarks.harness import COMM


def torch_mesh():
    """Join the job's ranks by gloo on the loopback interface, and return their device mesh."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{COMM.bcast(folder)}/store"
        dist.init_process_group("gloo", store, rank=COMM.rank, world_size=COMM.size)
        dist.barrier()
        COMM.Barrier()
    atexit.register(dist.destroy_process_group)
    return init_device_mesh("cpu", (COMM.size,))


def jax_sharding(*spec):
    """Return a sharding over the two devices, whose axis is "x": ``jax_sharding("x")`` is by rows."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    assert jax.device_count() == 2
    return NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec(*spec))
