"""For tests that change a setting which plans depend on, and for measuring first plans."""

import sys

from hpctensor.comm.moves import mover
from hpctensor.jit.record.trie import TRIE
from hpctensor.sharding.cache import CACHE, VIEWS

PLANNING_PACKAGES = "hpctensor.layout.", "hpctensor.sharding.", "hpctensor.jit.schedule."


def forget_plans():
    """Empty the caches of plans, and those of the modules that make them."""
    mover.cache_clear()
    CACHE.plans.clear()
    VIEWS.plans.clear()
    TRIE.clear()
    for name in [name for name in sys.modules if name.startswith(PLANNING_PACKAGES)]:
        for value in vars(sys.modules[name]).values():
            if hasattr(value, "cache_clear") and value.__module__ == name:
                value.cache_clear()
