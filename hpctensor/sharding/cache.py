"""The propagation cache: a bounded table from schemas to plans."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

#: The most plans that are kept, and the most of those that are on probation.
CAPACITY, PROBATION = 8192, 1024


class CacheInfo(NamedTuple):
    """This rank's look-ups that found a plan and that made one, and the number of plans kept."""

    hits: int
    misses: int
    size: int


class PlanCache:
    """A 2Q cache, so that shapes which depend on data, and never come again, can't fill it.

    A new plan is on probation: it is dropped after ``probation`` newer ones, but its key is
    remembered. If that is asked for again, the plan stays until the cache is full. A hit notes
    nothing. Dropping a plan is safe, because making one never communicates.
    """

    __slots__ = ("_dropped", "_lock", "_new", "capacity", "hits", "misses", "plans", "probation")

    def __init__(self, capacity: int = CAPACITY, probation: int = PROBATION) -> None:
        self.plans: dict[Any, Any] = {}
        self.hits = self.misses = 0
        self.capacity, self.probation = capacity, probation
        self._new: deque[Hashable] = deque()
        self._dropped: OrderedDict[Hashable, bool] = OrderedDict()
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
            if not self._dropped.pop(key, False):
                self._new.append(key)
                if len(self._new) > self.probation:
                    self._drop(self._new.popleft())
            if len(self.plans) >= self.capacity:
                self._drop(next(iter(self.plans)))
            self.plans[key] = plan
        return plan

    def _drop(self, key: Hashable) -> None:
        self.plans.pop(key, None)
        self._dropped[key] = True
        if len(self._dropped) > self.capacity:
            self._dropped.popitem(last=False)


#: Views have their own, so that slices which move along an array don't push out operators' plans.
CACHE, VIEWS = PlanCache(), PlanCache()


def cache_info() -> CacheInfo:
    """Return the ``hits``, ``misses`` and ``size`` of this rank's propagation cache."""
    size = len(CACHE.plans) + len(VIEWS.plans)
    return CacheInfo(CACHE.hits + VIEWS.hits, CACHE.misses + VIEWS.misses, size)
