"""Fixtures and waits for the tests of rpc and of what is built on it."""

import gc
import time

import pytest

import hpctensor as ht
from hpctensor import rpc


@pytest.fixture
def running():
    """Run rpc on all ranks, with the local mesh as the default. Return the mesh of all."""
    world = ht.init_mesh()
    ht.random.seed(0)
    rpc.init()
    with rpc.local_mesh():
        yield world
    rpc.shutdown()


def after(steps=1):
    """Return the rank that is some steps further round the ring."""
    return (rpc.info().rank + steps) % rpc.info().size


def meet(world):
    """A barrier that leaves the cores to the ranks that still work."""
    arrival = world.comm.Ibarrier()
    while not arrival.Test():
        time.sleep(0.001)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.003)


def assert_nothing_is_kept(world):
    """Every object must be freed by counting alone, with no help from the collector."""
    gc.disable()
    try:
        meet(world)
        eventually(lambda: rpc.info().objects == 0)
        meet(world)
    finally:
        gc.enable()
