"""Fixtures for the tests of ht.jit."""

import pytest

from tests.support import interpreter
from tests.support.device import DEVICE


@pytest.fixture
def uncompiled(monkeypatch):
    """Interpret the CPU's kernels, in tests of what is recorded and sent."""
    if DEVICE == "cpu":
        interpreter.install(monkeypatch)
    else:
        interpreter.forget_segments(monkeypatch)
