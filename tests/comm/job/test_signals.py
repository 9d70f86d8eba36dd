"""All ranks hear of a signal at the same step, wherever and however often it arrives."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor
from signal import SIGTERM, SIGUSR1, SIGUSR2

import pytest

import hpctensor as ht

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_signal_to_one_rank_reaches_all_at_one_step(mesh, repeats):
    with ht.watch_signals() as watch:
        for target in range(mesh.size):
            assert watch.poll() is None
            for _ in range(repeats * (mesh.rank == target)):
                signal.raise_signal(SIGUSR1)
            assert watch.poll() is SIGUSR1
        assert watch.poll() is None


def test_different_signals_come_in_the_order_listed(line):
    with ht.watch_signals("usr2", SIGTERM, "SIGUSR2") as watch:
        signal.raise_signal(SIGTERM)
        if line.rank == line.size - 1:
            signal.raise_signal(SIGUSR2)
        assert [watch.poll() for _ in range(3)] == [SIGUSR2, SIGTERM, None]


def test_only_the_given_mesh_agrees(line):
    with ht.watch_signals(mesh=line.alone()) as watch:
        if line.rank == 0:
            signal.raise_signal(SIGTERM)
        assert watch.poll() is (SIGTERM if line.rank == 0 else None)


@pytest.mark.one_rank
def test_the_old_handler_comes_back_after_an_error(line):
    with ht.watch_signals("USR2") as outer:
        with pytest.raises(KeyError), ht.watch_signals("USR2"):
            signal.raise_signal(SIGUSR2)
            raise KeyError
        assert outer.poll() is None
        signal.raise_signal(SIGUSR2)
        assert outer.poll() is SIGUSR2
    assert signal.getsignal(SIGUSR2) is signal.SIG_DFL


@pytest.mark.one_rank
def test_a_handler_installed_from_c_comes_back(line):
    install, seen = ctypes.CDLL(None).signal, []
    install.restype, install.argtypes = ctypes.c_void_p, [ctypes.c_int, ctypes.c_void_p]
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(seen.append)
    before = install(SIGUSR2, handler)
    with ht.watch_signals(SIGUSR2):
        signal.raise_signal(SIGUSR2)
    after = install(SIGUSR2, before)
    assert (after, seen) == (ctypes.cast(handler, ctypes.c_void_p).value, [])


@pytest.mark.one_rank
def test_misuse_is_refused(line):
    for bad, text in [("USR3", "not a signal"), (0, "not a signal"), ("KILL", "can catch SIGKILL")]:
        with pytest.raises(ValueError, match=text), ht.watch_signals("TERM", bad):
            pass
    with ThreadPoolExecutor() as pool, pytest.raises(RuntimeError, match="main thread"):
        pool.submit(ht.watch_signals().__enter__).result()
    with ht.watch_signals() as watch, pytest.raises(TypeError, match="poll"):
        bool(watch)
    assert signal.getsignal(SIGTERM) is signal.SIG_DFL
