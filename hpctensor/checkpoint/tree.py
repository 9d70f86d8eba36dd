"""Nested state as JSON, exactly. What JSON lacks is an object whose one key names its type."""

import base64
import math
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.checkpoint import sparse
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import WithLayouts, leaves
from hpctensor_kernels.dtypes import bfloat16, is_bfloat16

#: The keys and indices that lead from the top of the state to a value.
Place = tuple[Any, ...]

#: The types of the values that the manifest itself holds.
PLAIN = (type(None), int, float, complex, bytes, str, np.generic)

_DEEPEST = 100


def spell(place: Place) -> str:
    """Return a place as Python would index it."""
    return "state" + "".join(f"[{_spell_key(key)}]" for key in place)


def _spell_key(key: Any) -> str:
    # Python refuses to print very long integers in decimal.
    return hex(key) if type(key) is int and key.bit_length() > 64 else repr(key)


class Encoding:
    """A state as ``tree``, which refers by number to its ``arrays``. One object is stored once."""

    def __init__(self, state: Any) -> None:
        self.arrays: list[tuple[Place, Any]] = []
        #: Every place with what is there, to show where two states differ.
        self.leaves: list[tuple[str, Any]] = []
        self._numbers: dict[int, int] = {}
        #: The oldest version of the format that can hold this state.
        self.version = 1
        self.tree = self._encode(state, ())

    def _encode(self, value: Any, place: Place) -> Any:
        if len(place) > _DEEPEST:
            raise ValueError(f"{spell(place[:4])}... contains itself, or is nested too deeply")
        kind = type(value)
        if isinstance(value, DTensor | np.ndarray | np.generic) and is_bfloat16(value.dtype):
            self.version = 3
        if kind in (list, tuple):
            items = [self._encode(item, (*place, i)) for i, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind in (dict, OrderedDict, WithLayouts):
            pairs = value.items()
            if any(
                isinstance(key, np.generic) and is_bfloat16(key.dtype) for key in leaves([*value])
            ):
                self.version = 3
            return {"dict": [[_plain(k, place), self._encode(v, (*place, k))] for k, v in pairs]}
        if isinstance(value, DTensor) or (kind is np.ndarray and not value.dtype.hasobject):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.arrays)
                self.arrays.append((place, value))
            node = {"array": self._numbers[id(value)]}
            self.leaves.append((spell(place), (kind is np.ndarray, value.shape, str(value.dtype))))
            return node
        if sparse.is_matrix(value):
            self.version, parts = max(self.version, 2), sparse.parts_of(value).items()
            return {"sparse": {key: self._encode(part, (*place, key)) for key, part in parts}}
        self.leaves.append((spell(place), node := _plain(value, place)))
        return node


def _plain(value: Any, place: Place) -> Any:
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:  # Many readers of JSON have only doubles.
        return value if abs(value) < 1 << 53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if kind is complex:
        return {"complex": [_plain(value.real, place), _plain(value.imag, place)]}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is str:  # JSON would join two lone surrogates into one character.
        data = value.encode("utf-8", "surrogatepass")
        return value if data == value.encode("utf-8", "ignore") else {"str": _plain(data, place)}
    if kind is tuple:
        return {"tuple": [_plain(item, place) for item in value]}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcmMSU":
        array = np.asarray(value)
        return {"numpy": [array.dtype.str, array.tobytes().hex()]}
    if isinstance(value, np.generic) and is_bfloat16(value.dtype):
        return {"bfloat16": int(np.asarray(value).view(np.uint16))}
    what = "an array of objects" if kind is np.ndarray else f"a {kind.__qualname__}"
    raise TypeError(
        f"can't save {what} at {spell(place)}: a checkpoint holds dicts, lists and tuples of tensors, "
        "hpctensor's sparse matrices, NumPy arrays and scalars, numbers, text, bytes and None"
        + ". Save its .state_dict()"
        * hasattr(value, "state_dict")
    )


def decode(
    tree: Any,
    array: Callable[[int, Place], Any],
    matrix: Callable[[sparse.SavedMatrix, Place], Any] = lambda saved, place: saved.parts,
) -> Any:
    """Return the state that a tree encodes, with ``array(number, place)`` for each array.

    A sparse matrix is by default a dict of its parts.
    """
    return _decode(tree, array, matrix, ())


def _decode(node: Any, array: Any, matrix: Any, place: Place) -> Any:
    if isinstance(node, list):
        return [_decode(item, array, matrix, (*place, i)) for i, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    match tag:
        case "array":
            return array(body, place)
        case "dict":
            pairs = ((_decode(key, array, matrix, place), item) for key, item in body)
            return {key: _decode(item, array, matrix, (*place, key)) for key, item in pairs}
        case "sparse":
            parts = {key: _decode(item, array, matrix, (*place, key)) for key, item in body.items()}
            return matrix(sparse.SavedMatrix(parts), place)
        case "tuple":
            return tuple(_decode(body, array, matrix, place))
        case "int":
            return int(body, 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(body))[0]
        case "complex":
            return complex(*_decode(body, array, matrix, place))
        case "bytes":
            return base64.b64decode(body, validate=True)
        case "str":
            return _decode(body, array, matrix, place).decode("utf-8", "surrogatepass")
        case "bfloat16":
            return np.array(body, np.uint16).view(bfloat16())[()]
        case "numpy":
            return np.frombuffer(bytes.fromhex(body[1]), body[0])[0]
    raise ValueError(f"unknown type {tag!r} at {spell(place)}")
