"""The propagation cache: a bounded table from schemas to plans."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

CAPACITY = 8192


class CacheInfo(NamedTuple):
    """This rank's look-ups that found a plan and that made one, and the number of plans kept."""

    hits: int
    misses: int
    size: int


class PlanCache:
    """Drops its oldest plan when full. That is safe, because making a plan never communicates."""

    __slots__ = ("_lock", "capacity", "hits", "misses", "plans")

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.plans: dict[Any, Any] = {}
        self.hits = self.misses = 0
        self.capacity = capacity
        self._lock = threading.RLock()

    def find(self, key: Hashable) -> Any:
        """Return the plan for a schema, or for its plain tuple, or None."""
        plan = self.plans.get(key)
        if plan is not None:
            self.hits += 1
        return plan

    def make(self, key: Hashable, planner: Callable[[], Any]) -> Any:
        """Count a miss, and keep and return the plan that ``planner`` makes."""
        plan = planner()
        with self._lock:
            self.misses += 1
            if len(self.plans) >= self.capacity:
                del self.plans[next(iter(self.plans))]
            self.plans[key] = plan
        return plan


#: Views have their own, so that slices which move along an array don't push out operators' plans.
CACHE, VIEWS = PlanCache(), PlanCache()


def cache_info() -> CacheInfo:
    """Return the ``hits``, ``misses`` and ``size`` of this rank's propagation cache."""
    size = len(CACHE.plans) + len(VIEWS.plans)
    return CacheInfo(CACHE.hits + VIEWS.hits, CACHE.misses + VIEWS.misses, size)
