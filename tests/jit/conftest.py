"""Fixtures for the tests of ht.jit."""

import pytest

from tests.support import bounds
from tests.support.device import DEVICE


@pytest.fixture
def checked_kernels(monkeypatch):
    """Bind all kernels anew, and check the bounds of the CPU's."""
    if DEVICE == "cpu":
        bounds.install(monkeypatch)
    else:
        bounds.forget_segments(monkeypatch)
