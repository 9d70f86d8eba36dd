"""The jitted function: it calls the user's under a recorder, or takes the shortcut."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter
from typing import Any

import numpy as np

from hpctensor.comm.job.runtime import enabled
from hpctensor.core.operands import mesh_of, replicated
from hpctensor.core.state import STATE, WATCHERS
from hpctensor.core.trees import refill, repack, unpack
from hpctensor.jit.record.purity import Proof, prove
from hpctensor.jit.record.recorder import Call, enter
from hpctensor.jit.record.shortcut import Script, UnrepeatableError
from hpctensor_kernels.dtypes import is_number

_MOST_SHORTCUTS = 64
#: A longer container is left as it is: searching a list of results on each call would be quadratic.
_MOST_ITEMS = 256


def jitted(
    function: Callable[..., Any], static: list[int | str], flush_subnormals: bool
) -> Callable[..., Any]:
    """See :func:`hpctensor.jit`."""
    if not callable(function):
        raise TypeError(f"ht.jit takes a function, not {function!r}")
    fixed = _static_arguments(function, static)
    if not enabled("HPCTENSOR_JIT"):
        return function
    name = f"jit {getattr(function, '__name__', type(function).__name__)}"
    #: By a pure call's key: its shortcut, or else how often it has run.
    shortcuts: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if WATCHERS and STATE.recorder is not None and STATE.recorder.call is not None:
            return function(*args, **kwargs)
        if (proof := prove(function, args, kwargs)) is not None:
            known = shortcuts.get(tuple(proof.key)) if proof.repeatable and not WATCHERS else None
            return known(proof.tensors) if callable(known) else pure(proof, known, args, kwargs)
        if not kwargs and not any(map(_may_hold_arrays, map(type, args))):
            return _recorded(Call(name, flush_subnormals), function, args, kwargs)
        with _Arrays(args, kwargs, fixed) as (args, kwargs):
            return _recorded(Call(name, flush_subnormals), function, args, kwargs)

    def pure(proof: Proof, runs: int | None, args: Any, kwargs: Any) -> Any:
        this, runs = Call(name, flush_subnormals, proof.sealed), (runs or 0) + 1
        # Writing a script takes time, so after a failure the tries get rarer: at runs 2, 4, 8, ...
        this.script = Script(proof) if runs > 1 and runs.bit_count() == 1 else None
        try:
            result = _recorded(this, function, args, kwargs)
        finally:
            script, this.script = this.script, None
        if proof.repeatable and not WATCHERS:
            if len(shortcuts) >= _MOST_SHORTCUTS:
                shortcuts.clear()
            shortcuts[key := tuple(proof.key)] = runs
            with suppress(UnrepeatableError):
                shortcuts[key] = script.finish(result) if script else runs
        return result

    return call


@functools.lru_cache(maxsize=1024)
def _may_hold_arrays(kind: type) -> bool:
    return issubclass(kind, np.ndarray | tuple | list | dict) or dataclasses.is_dataclass(kind)


def _recorded(call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    recorder, ended = enter(call), None
    try:
        result = function(*args, **kwargs)
        ended = "the function returns"
    finally:
        recorder.leave(call, ended)
    return result


class _Arrays:
    """Gives a call's NumPy arrays as replicated tensors. Mutable containers get theirs back afterwards."""

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], fixed: set[int | str]
    ) -> None:
        self._args, self._kwargs, self._fixed = args, kwargs, fixed
        self._seen: dict[int, Any] = {}
        #: By the id of each replacement: that, and what it replaces.
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._changed: list[Any] = []

    def __enter__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        fixed, convert = self._fixed, self._convert
        return (
            tuple([v if at in fixed else convert(v) for at, v in enumerate(self._args)]),
            {key: v if key in fixed else convert(v) for key, v in self._kwargs.items()},
        )

    def __exit__(self, *exception: object) -> None:
        for container in self._changed:
            keys, items = unpack(container) or ((), [])
            refill(container, keys, [self._originals.get(id(x), (x, x))[1] for x in items])

    def _convert(self, value: Any) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)]
        made = self._seen[id(value)] = value
        if isinstance(value, np.ndarray) and is_number(value.dtype):
            made = replicated(value, mesh_of(*self._args, *self._kwargs.values()))
        elif isinstance(value, list | tuple | dict) and len(value) > _MOST_ITEMS:
            pass
        elif (contents := unpack(value)) and any(map(_may_hold_arrays, map(type, contents[1]))):
            keys, items = contents[0], [self._convert(item) for item in contents[1]]
            if any(new is not old for new, old in zip(items, contents[1], strict=True)):
                if isinstance(value, tuple):
                    made = repack(value, keys, items)
                else:
                    self._changed.append(refill(value, keys, items))
        if made is not value:
            self._seen[id(value)], self._originals[id(made)] = made, (made, value)
        return made


def _static_arguments(function: Callable[..., Any], static: list[int | str]) -> set[int | str]:
    """Return both the positions and the names of the static arguments."""
    if not static:
        return set()
    parameters = inspect.signature(function).parameters
    kinds = {p.kind for p in parameters.values()}
    positional = [name for name, p in parameters.items() if p.kind < Parameter.VAR_POSITIONAL]
    for item in static:
        if isinstance(item, str):
            known = item in parameters or Parameter.VAR_KEYWORD in kinds
        else:
            known = 0 <= item < len(positional) or (item >= 0 and Parameter.VAR_POSITIONAL in kinds)
        if not known:
            raise ValueError(
                f"ht.jit: static names {item!r}, which is not an argument of {function}"
            )
    return {*static}.union(*(pair for pair in enumerate(positional) if set(pair) & set(static)))
