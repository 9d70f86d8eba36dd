"""Telling all ranks, at the same step, that a signal reached any of them."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh, default_mesh

#: More than any platform's ``struct sigaction``, which is only ever copied here.
_ACTION_BYTES = 512


class SignalWatch:
    """What `watch_signals` yields."""

    def __init__(self, numbers: list[signal.Signals], mesh: ProcessMesh) -> None:
        self._numbers = numbers
        self._arrived = np.zeros(len(numbers), np.int32)
        self._count = AxisGroup(mesh).all_reducer(self._arrived.shape, self._arrived.dtype, np.add)

    def poll(self) -> signal.Signals | None:
        """Return a signal that has reached any rank since the last poll, or None.

        One all-reduce of a few bytes, so every rank of the mesh must call it, and all get the
        same answer. Repeats between two polls count once. If several signals came, this returns
        the one that was listed first, and the next poll returns the next.
        """
        for index, ranks in enumerate(self._count(self._arrived).tolist()):
            if ranks:
                self._arrived[index] = 0
                return self._numbers[index]
        return None

    def __bool__(self) -> bool:
        raise TypeError("a signal watch has no truth value: write `if watch.poll():`")

    def _note(self, number: int, _frame: object) -> None:
        self._arrived[self._numbers.index(signal.Signals(number))] = 1


@contextlib.contextmanager
def watch_signals(*signals: int | str, mesh: ProcessMesh | None = None) -> Iterator[SignalWatch]:
    """Catch signals inside a ``with`` block, so that all ranks can act on them at the same step.

    Only ``poll()`` communicates. Save the checkpoint inside the block, where a repeat of the
    signal is harmless. Leaving the block restores the handlers from before it.

    Parameters
    ----------
    *signals : int or str
        Such as ``signal.SIGUSR2`` or ``"USR2"``. By default SIGUSR1, which batch scripts ask for
        ahead of the time limit, and SIGTERM, with which Slurm announces preemption.
    mesh : ProcessMesh, optional
        The ranks that agree. By default those of the default mesh.

    Examples
    --------
    >>> with ht.watch_signals() as watch:
    ...     for step in range(steps):
    ...         advance(u)
    ...         if watch.poll():
    ...             checkpoints.save(step, {"u": u})
    ...             break
    """
    numbers = list(dict.fromkeys(map(_catchable, signals or ("USR1", "TERM"))))
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("watch_signals: Python lets only the main thread catch signals")
    # This starts MPI before the handlers go in, since MPICH installs its own for SIGUSR1.
    watch = SignalWatch(numbers, default_mesh() if mesh is None else mesh)
    sigaction = ctypes.CDLL(None).sigaction
    with contextlib.ExitStack() as undo:
        for number in numbers:
            # Python doesn't know of a handler that MPI or a host code installed from C.
            action = ctypes.create_string_buffer(_ACTION_BYTES)
            sigaction(number, None, action)
            undo.callback(sigaction, number, action, None)
            previous = signal.signal(number, watch._note)
            undo.callback(signal.signal, number, signal.SIG_IGN if previous is None else previous)
            signal.siginterrupt(number, False)  # Not all C libraries retry an interrupted call.
        yield watch


def _catchable(name: int | str) -> signal.Signals:
    try:
        if isinstance(name, str):
            number = signal.Signals["SIG" + name.upper().removeprefix("SIG")]
        else:
            number = signal.Signals(name)
    except (KeyError, ValueError):
        raise ValueError(
            f"watch_signals: {name!r} is not a signal. Pass names or numbers, such as 'USR1'"
        ) from None
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"watch_signals: no process can catch {number.name}")
    return number
