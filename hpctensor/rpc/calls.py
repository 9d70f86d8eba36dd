"""Remote calls, and references to the objects that they leave on other ranks."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from types import GeneratorType
from typing import Any

from hpctensor.comm.debug.counters import LISTENERS
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import ALONE, need_values
from hpctensor.nn.module import Module
from hpctensor.rpc.agent import Agent
from hpctensor.rpc.future import Future
from hpctensor.rpc.refcounts import Claim
from hpctensor.rpc.session import current

TIMEOUT = 60.0

Function = Callable[..., Any]
Arguments = tuple[Any, ...] | list[Any]
Keywords = Mapping[str, Any] | None


def _start(
    how: Function, rank: Any, fn: Any, args: Any, kwargs: Any, timeout: Any, name: str = ""
) -> Any:
    """Check a call, and have the agent send it in one of its two ways."""
    agent = current()
    need_values("a remote call", ALONE)
    if type(rank) is not int and (isinstance(rank, bool) or not isinstance(rank, Integral)):
        raise TypeError(f"a remote call goes to an integer rank, not to {rank!r}")
    if not 0 <= int(rank) < agent.size:
        raise ValueError(f"there is no rank {rank}: rpc runs on ranks 0 to {agent.size - 1}")
    if not callable(fn):
        raise TypeError(f"a remote call needs a function, not {fn!r}")
    if not isinstance(args, tuple | list) or not (kwargs is None or isinstance(kwargs, Mapping)):
        raise TypeError(
            "a remote call takes args as a tuple, such as (x,), and kwargs as a dict, not a "
            f"{type(args).__name__} and a {type(kwargs).__name__}"
        )
    if timeout is not TIMEOUT:
        timeout = _seconds(timeout)
    name = name or getattr(fn, "__qualname__", None) or type(fn).__name__
    return how(agent, int(rank), (fn, args, dict(kwargs) if kwargs else {}), name, timeout)


def _seconds(timeout: Any) -> float:
    """Check a timeout. None and, as in PyTorch, 0 stand for none."""
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ValueError(f"a timeout is a positive number of seconds, or None, not {timeout!r}")
    return float(timeout or math.inf)


def _sync(*call: Any) -> Any:
    if LISTENERS:
        return attributed("rpc_sync", lambda: _start(Agent.call, *call).wait())
    return _start(Agent.call, *call).wait()


def _async(*call: Any) -> Future:
    future: Future = attributed("rpc_async", _start, Agent.call, *call)
    return future


def _remote(*call: Any) -> "RRef":
    return _reference(attributed("remote", _start, Agent.make, *call))


def rpc_sync(
    rank: int,
    fn: Function,
    args: Arguments = (),
    kwargs: Keywords = None,
    timeout: float | None = TIMEOUT,
) -> Any:
    """Return ``fn(*args, **kwargs)``, as a rank computes it. Only the two ranks communicate.

    An exception there is raised here, with that rank and its traceback as a note.

    Parameters
    ----------
    rank : int
        It may be this one.
    fn : callable
        It is pickled by name, so that rank must be able to import it.
    args : tuple, optional
    kwargs : dict, optional
        Both are copied before this returns. Tensors must be on :func:`local_mesh`.
    timeout : float or None, optional
        The seconds after which to raise TimeoutError. The call itself is not stopped.
    """
    return _sync(rank, fn, args, kwargs, timeout)


def rpc_async(
    rank: int,
    fn: Function,
    args: Arguments = (),
    kwargs: Keywords = None,
    timeout: float | None = TIMEOUT,
) -> Future:
    """Start a call, and return its :class:`Future` at once. See :func:`rpc_sync`."""
    return _async(rank, fn, args, kwargs, timeout)


def remote(
    rank: int,
    fn: Function,
    args: Arguments = (),
    kwargs: Keywords = None,
    timeout: float | None = TIMEOUT,
) -> "RRef":
    """Start a call whose result stays on its rank, and return an :class:`RRef` at once.

    If the call fails or times out, each use of the reference raises that. See :func:`rpc_sync`.
    """
    return _remote(rank, fn, args, kwargs, timeout)


def wait_all(futures: Iterable[Future]) -> list[Any]:
    """Wait for all futures, and return their values. If any fail, raise the first, noting the rest."""
    values, errors = [], list[Exception]()
    for future in futures:
        try:
            values.append(future.wait())
        except Exception as error:
            if errors:
                notes = getattr(error, "__notes__", ())
                errors[0].add_note("\n".join([f"Another call failed too, with {error!r}", *notes]))
            else:
                errors.append(error)
    if errors:
        raise errors.pop()  # Were this frame to keep it, a cycle would keep the values alive.
    return values


class RRef:
    """A reference to an object on one rank, which lives until no rank has a reference to it.

    ``RRef(value)`` refers to an object of this rank's. A reference may be part of the arguments or
    the result of any call. References to one object are equal.
    """

    __slots__ = ("__weakref__", "_claim")

    def __init__(self, value: Any) -> None:
        self._claim = current().refcounts.keep(value)

    def owner(self) -> int:
        """Return the rank that holds the object."""
        return self._claim.owner

    def is_owner(self) -> bool:
        """Tell whether this rank holds the object."""
        return self._claim.owner == self._claim.refcounts.rank

    def local_value(self) -> Any:
        """On the owner, return the object itself, once it has been made."""
        if not self.is_owner():
            raise RuntimeError(
                f"local_value: the object is on rank {self.owner()}. Use to_here() for a copy"
            )
        return self._claim.value()

    def to_here(self, timeout: float | None = TIMEOUT) -> Any:
        """Return a copy of the object once it has been made, or on its owner the object itself."""
        if not self.is_owner():
            return _sync(self.owner(), Claim.value, (self._claim,), None, timeout, "to_here")
        timeout = _seconds(timeout)
        if not self._claim.refcounts.future(self._claim.key).done():
            _sync(self.owner(), _made, (self._claim,), None, timeout, "to_here")
        return self._claim.value()

    def rpc_sync(self, timeout: float | None = TIMEOUT) -> Any:
        """Return a proxy whose methods run on the owner: ``ref.rpc_sync().method(x)``."""
        return _Proxy(self._claim, _sync, timeout)

    def rpc_async(self, timeout: float | None = TIMEOUT) -> Any:
        """Like :meth:`rpc_sync`, but the methods return futures."""
        return _Proxy(self._claim, _async, timeout)

    def remote(self, timeout: float | None = TIMEOUT) -> Any:
        """Like :meth:`rpc_sync`, but the methods return references to their results."""
        return _Proxy(self._claim, _remote, timeout)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RRef):
            return NotImplemented
        ours, theirs = self._claim, other._claim
        return (ours.refcounts, ours.key) == (theirs.refcounts, theirs.key)

    def __hash__(self) -> int:
        return hash(self._claim.key)

    def __reduce__(self) -> tuple[Function, tuple[Claim]]:
        return _reference, (self._claim,)

    def __deepcopy__(self, memo: object) -> "RRef":
        return self

    def __repr__(self) -> str:
        return f"RRef(owner={self.owner()}, id={self._claim.key})"


def _reference(claim: Claim) -> RRef:
    reference = object.__new__(RRef)
    reference._claim = claim
    return reference


def _made(claim: Claim) -> None:
    claim.value()


def _invoke(claim: Claim, method: str, /, *args: Any, **kwargs: Any) -> Any:
    result = getattr(owner := claim.value(), method)(*args, **kwargs)
    # What parameters() and the like yield could neither be sent nor be used twice.
    return list(result) if isinstance(owner, Module) and type(result) is GeneratorType else result


class _Proxy:
    """Turns the calls of its methods, and of itself, into calls on the object's owner."""

    __slots__ = ("__call",)

    def __init__(self, claim: Claim, how: Function, timeout: float | None) -> None:
        def call(method: str, args: Arguments, kwargs: Keywords) -> Any:
            return how(claim.owner, _invoke, (claim, method, *args), kwargs, timeout, method)

        self.__call = call

    def __getattr__(self, method: str) -> Function:
        return lambda *args, **kwargs: self.__call(method, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__call("__call__", args, kwargs)
