"""Counting Python calls, which stands in for a time that no noisy machine can change."""

import gc
import sys


def python_calls(function, *args):
    """Return how many Python functions a call enters, itself included, once its caches are warm."""
    events = []
    function(*args), function(*args)
    gc.disable()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call")
