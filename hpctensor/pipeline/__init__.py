"""Pipeline parallelism: a Sequential in stages on different ranks, with skip connections."""

from hpctensor.pipeline.balance import balance_by_cost, balance_by_size, balance_by_time
from hpctensor.pipeline.pipe import Pipe
from hpctensor.pipeline.schedules import Action
from hpctensor.pipeline.simulation import Simulation, simulate
from hpctensor.pipeline.skips import Namespace, pop, skippable, stash, verify_skippables

__all__ = [
    "Action", "Namespace", "Pipe", "Simulation", "balance_by_cost", "balance_by_size",
    "balance_by_time", "pop", "simulate", "skippable", "stash", "verify_skippables",
]  # fmt: skip
