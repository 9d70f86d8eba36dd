"""OpSchema: all that a plan may depend on, and so the key of the propagation cache."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpctensor.layout.spec import DTensorSpec


@dataclass(frozen=True, init=False)
class RuntimeSchemaInfo:
    """Says which of an operator's arguments are static, so that their values shape its plan.

    Parameters
    ----------
    static_argnum : int, optional
        Positional arguments from this index on are static. By default none is.
    static_kwargkey : iterable of str, optional
        The keywords that are static.
    """

    static_argnum: int
    static_kwargkey: tuple[str, ...]

    def __init__(
        self, static_argnum: int = 100, static_kwargkey: Iterable[str] | None = None
    ) -> None:
        keys = [static_kwargkey] if isinstance(static_kwargkey, str) else static_kwargkey or ()
        object.__setattr__(self, "static_argnum", static_argnum)
        object.__setattr__(self, "static_kwargkey", tuple(keys))


class OpSchema(tuple[Hashable, ...]):
    """An operator, the specs of its tensor arguments, and its static arguments.

    Static values count by type and value, so 1, 1.0 and True differ. Other scalars count by
    type alone. A schema is the flat tuple of those keys, so dispatch can find a plan with the
    plain tuple ``(op, spec, spec)``, and builds the schema itself only on a miss.

    Parameters
    ----------
    op : hashable
    args_schema : sequence
        The positional arguments, with a DTensorSpec for each tensor, also inside lists.
        A scalar that isn't static may be given as its type.
    kwargs_schema : mapping
        The keyword arguments, likewise.
    schema_info : RuntimeSchemaInfo, optional
        Which arguments are static.
    """

    op: Any
    args_schema: tuple[Any, ...]
    kwargs_schema: dict[str, Any]
    schema_info: RuntimeSchemaInfo | None

    def __new__(
        cls,
        op: Hashable,
        args_schema: Sequence[Any],
        kwargs_schema: Mapping[str, Any] | None = None,
        schema_info: RuntimeSchemaInfo | None = None,
    ) -> "OpSchema":
        kwargs = dict(kwargs_schema or {})
        schema = super().__new__(
            cls, schema_key(op, args_schema, kwargs, schema_info or _NONE_STATIC)
        )
        schema.op, schema.args_schema = op, tuple(args_schema)
        schema.kwargs_schema, schema.schema_info = kwargs, schema_info
        return schema

    def __repr__(self) -> str:
        return f"OpSchema({self.op!r}, {self.args_schema!r}, {self.kwargs_schema!r})"


_NONE_STATIC = RuntimeSchemaInfo()
_ATOMS = frozenset({int, bool, str, type(None), type(Ellipsis)})
_SEQUENCES = tuple, list


def schema_key(
    op: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any], info: RuntimeSchemaInfo
) -> tuple[Hashable, ...]:
    """Return the plain tuple that equals the OpSchema of these arguments."""
    key = [op]
    for position, arg in enumerate(args):
        if type(arg) is DTensorSpec:
            key.append(arg)
        else:
            key.append(static_key(arg) if position >= info.static_argnum else _dynamic_key(arg))
    for name in sorted(kwargs):
        value = kwargs[name]
        key.append(
            (name, static_key(value) if name in info.static_kwargkey else _dynamic_key(value))
        )
    return tuple(key)


def named_keys(static: Mapping[str, Any]) -> list[Hashable]:
    """Return the end of the key of a schema whose keyword arguments are all static."""
    keys: list[Hashable] = []
    for name in sorted(static) if len(static) > 1 else static:
        value = static[name]
        kind: Any = type(value)
        keys.append((name, (kind, value) if kind in _ATOMS else static_key(value)))
    return keys


def static_key(value: Any) -> Hashable:
    """Return a key that two values share only if they have the same types and contents."""
    kind: Any = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind is DTensorSpec:
        return value  # type: ignore[no-any-return]
    if isinstance(value, _SEQUENCES):
        for item in value:
            if type(item) is not int:
                return kind, *map(static_key, value)
        return kind, int, *value  # Dims and shapes, quickly. No other key has a bare type there.
    if isinstance(value, np.dtype):
        return kind, value
    if kind is slice:
        return kind, static_key(value.start), static_key(value.stop), static_key(value.step)
    if isinstance(value, float | complex | np.inexact):
        return kind, repr(value)  # Unlike the value, this tells -0.0 from 0.0 and finds NaN again.
    if isinstance(value, np.generic):
        return kind, value.dtype, value.tobytes()
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, frozenset((static_key(k), static_key(v)) for k, v in value.items())
    if not isinstance(value, Hashable):
        raise TypeError(f"a static argument must be hashable, and a {kind.__name__} is not")
    return kind, value


def _dynamic_key(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), *map(_dynamic_key, value)
    if isinstance(value, dict):
        return dict, frozenset((static_key(k), _dynamic_key(v)) for k, v in value.items())
    if isinstance(
        spec := getattr(value, "spec", value), DTensorSpec
    ):  # A tensor counts as its spec.
        return spec
    return value if value is None or isinstance(value, type) else type(value)
