"""Automatic mixed precision: ``ht.autocast``, and the decorator through which functions follow it.

A function casts its operands with ordinary operators. So the tape and jit need to know nothing of
this, except that what repeats a call must repeat it under the same ``STATE.autocast``.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Literal, cast

import numpy as np

from hpctensor.autograd.cotangents import retyped
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.state import STATE, F, setting
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.casts import CAST
from hpctensor_kernels.dtypes import FLOAT32, DType, accumulator, is_half, is_inexact, parse_dtype

#: "half" casts the operands to the half type, and "float32" to float32. "input" leaves them, and
#: gives the result the dtype of the first.
Policy = Literal["half", "float32", "input"]

_DEFAULTS = {"cpu": "bfloat16", "cuda": "float16"}
#: The modules that lie between a product and whoever asks for it.
_PASSING = ("hpctensor.core.", "hpctensor.ops.contract.products")
#: A solver, say, needs the precision that it was given for the products that it takes.
_EXEMPT = tuple(
    f"hpctensor.{name}." for name in ("ops", "linalg", "scipy", "random", "optim", "quasinewton")
)

#: A cast that a ZeRO-3 parameter takes shard by shard. Its result is again gathered for each use.
CAST_SHARDS = Op("autocast", CAST.planner)
CAST_SHARDS.differentiate(x=lambda g: g)
CAST_SHARDS.linear_in("x")


class autocast(ContextDecorator):
    """A context, or decorator, in which this thread takes products in a half type.

    Products, linear layers, convolutions and attention cast their operands to that type, and
    losses to float32. float64 is never cast, nor is what it multiplies. Backward works in the
    dtypes that forward did, wherever it is called. Nothing communicates.

    Parameters
    ----------
    device_type : {"cpu", "cuda"}, optional
        Only tensors on this device are affected. By default, those on both are.
    dtype : bfloat16 or float16, optional
        By default that of the enclosing context, or else bfloat16 on the CPU and float16 on a GPU.
    enabled : bool, optional
        False turns it off, also inside another such context.
    cache_enabled : bool, optional
        Whether the cast of a weight may be reused. None is, so either value gives the same.
    """

    def __init__(
        self,
        device_type: str | None = None,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        named = device_type.partition(":")[0] if isinstance(device_type, str) else device_type
        if named not in (None, *_DEFAULTS):
            raise ValueError(
                f"autocast: device_type must be 'cpu' or 'cuda', not {device_type!r}. A dtype is "
                "given as dtype="
            )
        dtype = None if dtype is None else parse_dtype(dtype)
        if enabled and dtype is not None and not is_half(dtype):
            raise ValueError(
                f"autocast: dtype must be bfloat16 or float16, not {dtype}. To turn it off, pass "
                "enabled=False"
            )
        self._arguments = named, dtype, bool(enabled)
        self._before: list[Any] = []

    def _recreate_cm(self) -> "autocast":
        return autocast(*self._arguments)  # A decorated function may run on several threads.

    def __enter__(self) -> "autocast":
        named, dtype, enabled = self._arguments
        active = dict(STATE.autocast)
        for device in [named] if named else _DEFAULTS:
            outer = active.pop(device, _DEFAULTS[device])
            if enabled:
                active[device] = parse_dtype(outer) if dtype is None else dtype
        self._before.append(STATE.autocast)
        STATE.autocast = tuple(sorted(active.items()))
        return self

    def __exit__(self, *exception: object) -> None:
        STATE.autocast = self._before.pop()


def autocasts(policy: Policy, *, cuda: Policy | None = None) -> Callable[[F], F]:
    """Make a function follow ``ht.autocast`` by a policy, which may differ for GPUs.

    Its operands are its floating-point tensors and arrays. A call that gives ``out`` or ``dtype``
    is left as it is. Autocast is off while the function runs.
    """
    policies = {"cpu": policy, "cuda": cuda or policy}

    def decorate(function: F) -> F:
        names = list(inspect.signature(function).parameters)
        explicit = [(names.index(name), name) for name in ("out", "dtype") if name in names]
        positional = inspect.unwrap(function).__code__.co_argcount

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not STATE.autocast or _is_exempt():
                return function(*args, **kwargs)
            mesh = mesh_of(*args, *kwargs.values())
            half, chosen = dict(STATE.autocast).get(mesh.device), policies[mesh.device]
            fixed = any(
                (args[at] if at < min(positional, len(args)) else kwargs.get(name)) is not None
                for at, name in explicit
            )
            with setting(STATE, autocast=()):
                if half is None or fixed:
                    return function(*args, **kwargs)
                if chosen == "half" and any(_widens(x, half) for x in (*args, *kwargs.values())):
                    return function(*args, **kwargs)
                if chosen == "input":
                    given = args[0] if args else kwargs.get(names[0])
                    return _like(given, function(*args, **kwargs))
                convert = _converter(half if chosen == "half" else FLOAT32, mesh)
                return function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})

        return cast(F, call)

    return decorate


def _is_exempt() -> bool:
    """Tell whether a decorated function was called as a step of one of our numerical routines."""
    frame = sys._getframe(2)
    while (module := frame.f_globals.get("__name__", "")).startswith(_PASSING) and frame.f_back:
        frame = frame.f_back
    return bool(module.startswith(_EXEMPT))


def _is_eligible(value: Any) -> bool:
    return isinstance(value, DTensor | np.ndarray) and accumulator(value.dtype) == FLOAT32


def _widens(value: Any, half: DType) -> bool:
    """Tell whether an operand isn't cast and makes the result wide, which would hide the rounding."""
    if not isinstance(value, DTensor | np.ndarray) or _is_eligible(value):
        return False
    if isinstance(value, np.ndarray) and not is_inexact(value.dtype):
        return False  # It may be no operand, but strides or axes.
    return not np.can_cast(value.dtype, half)


def _like(given: Any, result: DTensor) -> DTensor:
    return retyped(result, given.dtype) if _is_eligible(given) and _is_eligible(result) else result


def _converter(dtype: DType, mesh: Any) -> Callable[[Any], Any]:
    """Return what casts a call's arguments. One that is given twice is cast once."""
    done: dict[int, DTensor] = {}

    def convert(value: Any) -> Any:
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        if id(value) not in done:
            done[id(value)] = _cast(as_tensor(value, mesh), dtype)
        return done[id(value)]

    return convert


def _cast(x: DTensor, dtype: DType) -> DTensor:
    if (reader := x._buffer.family.reader) is None:
        return retyped(x, dtype)
    # Backward would otherwise keep a gathered copy of every weight.
    made: DTensor = apply(CAST_SHARDS, x, dtype=dtype)
    buffer = made._shared()
    buffer.reader, buffer.plain = reader, False
    return made
