"""Remote calls and objects between the ranks of a job, with autograd and optimizers across them.

Calls run pickled code, so every rank trusts all others of its job.
"""

from hpctensor.rpc.autograd import backward, context, get_gradients
from hpctensor.rpc.calls import RRef, remote, rpc_async, rpc_sync, wait_all
from hpctensor.rpc.future import Future
from hpctensor.rpc.optimizer import DistributedOptimizer
from hpctensor.rpc.session import info, init, local_mesh, shutdown

__all__ = [
    "DistributedOptimizer", "Future", "RRef", "backward", "context", "get_gradients", "info",
    "init", "local_mesh", "remote", "rpc_async", "rpc_sync", "shutdown", "wait_all",
]  # fmt: skip
