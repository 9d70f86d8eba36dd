"""A folder that all ranks share, and tiles so small that small arrays take several."""

import pytest

from hpctensor.io import raw, tiles
from tests.support.files import shared_folder


@pytest.fixture
def folder(tmp_path):
    return shared_folder(tmp_path)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 130)
    monkeypatch.setattr(raw, "SIEVE_BYTES", 24)
