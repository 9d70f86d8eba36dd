"""Future: the outcome of a call that may not have finished."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from hpctensor.core.state import ALONE, need_values
from hpctensor.rpc.failures import Failure
from hpctensor.rpc.scope import Inherited, adopt, inherited
from hpctensor.rpc.workers import WorkerPool

#: Returns the value, or raises a new exception. It runs in the thread that asks.
Outcome = Callable[[], Any]


class Future:
    """The result of :func:`rpc_async`. Any thread may use it, any number of times."""

    __slots__ = ("_callbacks", "_gate", "_outcomes", "_rank", "_workers")

    def __init__(self, crew: WorkerPool, rank: int) -> None:
        self._workers, self._rank = crew, rank
        self._outcomes: list[Outcome] = []
        self._callbacks: list[Callable[[], None]] = []
        self._gate = threading.Lock()
        self._gate.acquire()

    def done(self) -> bool:
        """Tell whether ``wait`` would return, or raise, at once."""
        while not self._outcomes and self._workers.pump():
            pass
        return bool(self._outcomes)

    def wait(self) -> Any:
        """Return the call's value, or raise its exception or a TimeoutError."""
        if not self._outcomes:
            need_values("waiting for a remote call", ALONE)
            self._workers.wait(self._gate, self._abandon)
        return self._outcomes[0]()

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        """Return the future of ``callback(self)``, which runs in a serving thread once this is done.

        It runs after a failure too, which its call of ``wait`` raises.
        """
        if not callable(callback):
            raise TypeError(f"then takes a function of the future, not {callback!r}")
        following = Future(self._workers, self._rank)
        job = partial(following._compute, partial(callback, self), inherited())
        self._callbacks.append(partial(self._workers.submit, job))
        if self._outcomes:
            self._call_back()
        return following

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Future can't be sent: send what its wait() returns, or use rpc.remote")

    def _settle(self, outcome: Outcome) -> None:
        """Finish, unless that has happened. Of several threads, the first to append wins."""
        self._outcomes.append(outcome)
        if self._outcomes[0] is outcome:
            self._gate.release()
            if self._callbacks:
                self._call_back()

    def _resolve(self, value: Any) -> None:
        self._settle(lambda: value)

    def _fail(self, kind: type[Exception], text: str) -> None:
        def outcome() -> NoReturn:
            raise kind(text)

        self._settle(outcome)

    def _abandon(self) -> None:
        self._fail(RuntimeError, "rpc was shut down before this call finished")

    def _compute(self, function: Callable[[], Any], scope: Inherited) -> None:
        adopt(*scope)
        try:
            value = function()
        except BaseException as error:
            self._settle(Failure.of(error, self._rank).throw)
        else:
            self._resolve(value)

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()
