"""``ht.recompute``: drop what a function saves for backward, and run it again when that is needed."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hpctensor.autograd.replay import Replay, logging_draws, repeating_draws
from hpctensor.autograd.saved import SAVING, Saved
from hpctensor.core.state import STATE, explaining, setting
from hpctensor.layout.spec import DTensorSpec

T = TypeVar("T")


def recompute(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a function, keeping only its inputs for backward, which calls it a second time.

    The second call sees its tensors as the first did and draws the same random numbers, and its
    changes to tensors are undone. It must make the same operations, and it repeats their
    communication.

    It also sees its closure variables, its globals, numeric attributes and the items of lists and
    dicts as they were. If something else has changed a value that backward needs, such as a NumPy
    array that is no argument or NumPy's own generator, backward raises on every rank. Agreeing on
    that takes one small all-reduce.
    """
    if explaining() or not (STATE.recording and STATE.taping):
        return function(*args, **kwargs)
    rerun = _Rerun(function, tuple(map(_copied, args)), {k: _copied(v) for k, v in kwargs.items()})
    return rerun.first_call(args, kwargs)  # type: ignore[no-any-return]


def _copied(argument: Any) -> Any:
    """Copy an array, which the user may refill before backward."""
    return argument.copy() if isinstance(argument, np.ndarray) else argument


class _Noted(NamedTuple):
    """A value that the first call has saved."""

    saved: "weakref.ref[Saved]"
    spec: DTensorSpec
    fingerprint: int


class _Rerun:
    """A call, and the values that it saved and dropped."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._replay = Replay("ht.recompute", function, (args, kwargs))
        self._call, self._draws, self._noted = (function, args, kwargs), list[Any](), list[_Noted]()
        #: After the second call: a bit for each of the values that it did not repeat.
        self._wrong: int | None = None

    def first_call(self, args: Any, kwargs: Any) -> Any:
        """Call the function, and then drop what it has saved."""
        with (
            setting(SAVING, keeper=self._note),
            logging_draws(self._draws),
            self._replay.fingerprints.following(),
        ):
            result = self._call[0](*args, **kwargs)
        self._replay.variables.find_counts()
        for at, noted in enumerate(self._noted):
            if (saved := noted.saved()) is not None:
                saved.drop(partial(self._restore, at))
        return result

    def _note(self, saved: Saved) -> None:
        fingerprint = self._replay.fingerprints.of(saved.get())
        self._noted.append(_Noted(weakref.ref(saved), saved.spec, fingerprint))

    def _restore(self, at: int) -> None:
        """Bring all values back. One that differs is an error only if backward asks for it."""
        if self._wrong is None:
            self._wrong = self._second_call()
        if self._wrong >> at & 1:
            raise self._replay.differs()

    def _second_call(self) -> int:
        function, args, kwargs = self._call
        fingerprints, count = self._replay.fingerprints, len(self._noted)
        fresh: list[tuple[Saved, int]] = []

        def keep(saved: Saved) -> None:
            fresh.append((saved, fingerprints.of(saved.get())))

        with (
            self._replay.as_at_first(),
            setting(SAVING, keeper=keep),
            repeating_draws(self._draws),
            fingerprints.following(),
        ):
            changed = fingerprints.host_memory_changed()
            function(*args, **kwargs)
        wrong = (1 << count) - 1
        if not changed and len(fresh) == count:
            for at, ((again, fingerprint), first) in enumerate(
                zip(fresh, self._noted, strict=True)
            ):
                if again.tensor is not None and (again.spec, fingerprint) == first[1:]:
                    wrong ^= 1 << at
        wrong = fingerprints.agreed(wrong, count)
        for at, noted in enumerate(self._noted):
            if (saved := noted.saved()) is not None and not wrong >> at & 1:
                saved.redo = None
                saved.hold(fresh[at][0].get())
        return wrong
