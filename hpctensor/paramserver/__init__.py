"""A GEO-SGD parameter server on hpctensor.rpc: trainers that never wait for each other."""

from hpctensor.paramserver.plan import GeoSgdPlan
from hpctensor.paramserver.server import Server
from hpctensor.paramserver.trainer import Trainer

__all__ = ["GeoSgdPlan", "Server", "Trainer"]
