"""Emits scalar expressions as LLVM instructions on whole vectors.

LLVM's own vectoriser is slow to compile, and silently gives up on a loop with many arrays.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from hpctensor_kernels.cpu.code import I1, I8, I32, I64, VOID, Code, Int, Variable
from hpctensor_kernels.cpu.target import host
from hpctensor_kernels.cpu.vectormath import EXPANSIONS
from hpctensor_kernels.dtypes import is_bfloat16, is_half
from hpctensor_kernels.expr import BOOL, Expr, const, operands_first, where
from hpctensor_kernels.halves import conversion, is_conversion

#: Elements up to this far apart are read as one run of memory, and then picked out.
NEAR = 4

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_BITS = {
    "add": "add", "sub": "sub", "mul": "mul", "neg": "neg", "shl": "shl", "and": "and_",
    "or": "or_", "xor": "xor",
}  # fmt: skip
_UNSIGNED = {**_BITS, "shr": "lshr", "quotient": "udiv", "remainder": "urem"}
#: The builder's method for each primitive, by the kind of its dtype.
_INSTRUCTIONS = {
    "f": {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"},
    "i": {**_BITS, "shr": "ashr", "quotient": "sdiv", "remainder": "srem"},
    "u": _UNSIGNED,
    "b": _UNSIGNED,
}
_INTRINSICS = {
    **{op: op for op in ("fma", "sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint")},
    "popcount": "ctpop",
}


def part_of(dtype: "np.dtype[Any]") -> "np.dtype[Any]":
    """Return the dtype of a complex number's two parts, or any other dtype as it is."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def each(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to real values, or to both parts of complex ones."""
    return tuple(map(function, *values)) if isinstance(values[0], tuple) else function(*values)


class Lanes:
    """Builds values of ``count`` lanes, or scalars if that is 0. A complex value is a pair."""

    def __init__(self, code: Code, count: int) -> None:
        self.code, self.builder, self.count = code, code.builder, count

    def type(self, dtype: "np.dtype[Any]") -> Any:
        """Return the type of a real value."""
        return self._wide(I1 if dtype == BOOL else _stored(dtype))

    def _wide(self, element: Any) -> Any:
        return ir.VectorType(element, self.count) if self.count else element

    def _suffix(self, dtype: "np.dtype[Any]") -> str:
        lanes = f"v{self.count}" if self.count else ""
        return f"{lanes}{'f' if dtype.char in 'fd' else 'i'}{8 * dtype.itemsize}"

    def _shuffled(self, order: Sequence[int], first: Any, second: Any = None) -> Any:
        picks = ir.VectorType(I32, len(order))(list(order) if any(order) else None)
        return self.builder.shuffle_vector(first, first if second is None else second, picks)

    def splat(self, scalar: Any) -> Any:
        """Return a scalar in every lane."""
        if not self.count:
            return scalar
        if isinstance(scalar, tuple):
            return each(self.splat, scalar)
        one = self.builder.insert_element(self._wide(scalar.type)(None), scalar, I32(0))
        return self._shuffled([0] * self.count, one)

    def columns(self, first: Int) -> Any:
        """Return consecutive integers."""
        return self.builder.add(self.splat(first.value), self._wide(I64)(list(range(self.count))))

    def between(self, first: Int, stop: Int) -> Any:
        """Return the mask of a range of lanes. Both bounds lie from 0 to the number of lanes."""
        builder, lanes = self.builder, self._wide(I32)(list(range(self.count)))
        below = [
            builder.icmp_signed("<", lanes, self.splat(builder.trunc(bound.value, I32)))
            for bound in (first, stop)
        ]
        return builder.xor(*below)

    def select(self, mask: Any, yes: Any, no: Any) -> Any:
        """Choose in each lane."""
        return each(lambda a, b: self.builder.select(mask, a, b), yes, no)

    def load(self, address: Int, dtype: "np.dtype[Any]", step: Int | int = 1) -> Any:
        """Read elements that lie a fixed number of elements apart, or an ``Int`` of bytes."""
        element, size, count = _stored(part_of(dtype)), part_of(dtype).itemsize, self.count
        parts = range(dtype.itemsize // size)
        if not count:
            found = [(address + k * size if k else address).load(element) for k in parts]
        elif isinstance(step, int) and abs(step) <= NEAR:
            low, span = min(step * (count - 1), 0), (abs(step) * (count - 1) + 1) * len(parts)
            run = (address + low * dtype.itemsize).load(ir.VectorType(element, span))
            orders = ([(n * step - low) * len(parts) + k for n in range(count)] for k in parts)
            plain = step == len(parts) == 1
            found = [run] if plain else [self._shuffled(order, run) for order in orders]
        else:
            found = [self._wide(element)(None) for _ in parts]
            for lane, at in enumerate(self._addresses(address, dtype, step)):
                for k in parts:
                    one = (at + k * size).load(element)
                    found[k] = self.builder.insert_element(found[k], one, I32(lane))
        if dtype == BOOL:
            return self.builder.icmp_signed("!=", found[0], self._wide(I8)(None))
        return tuple(found) if dtype.kind == "c" else found[0]

    def store(self, address: Int, value: Any, dtype: "np.dtype[Any]", step: Int | int = 1) -> None:
        """Write where ``load`` reads, and nowhere between."""
        value = self.builder.zext(value, self._wide(I8)) if dtype == BOOL else value
        parts, count = value if isinstance(value, tuple) else (value,), self.count
        size = dtype.itemsize // len(parts)
        if count and step in (1, -1):
            order = [k * count + n for n in range(count)[::step] for k in range(len(parts))]
            run = value if step == len(parts) == 1 else self._shuffled(order, *parts)
            (address + min(step * (count - 1), 0) * dtype.itemsize).store(run)
            return
        for lane, at in enumerate(self._addresses(address, dtype, step)):
            for k, part in enumerate(parts):
                one = self.builder.extract_element(part, I32(lane)) if count else part
                (at + k * size).store(one)

    def _addresses(self, first: Int, dtype: "np.dtype[Any]", step: Int | int) -> list[Int]:
        found, stride = [first], step * dtype.itemsize if isinstance(step, int) else step
        for _ in range(self.count - 1):
            found.append(found[-1] + stride)
        return found

    def look_up(self, table: Int, dtype: "np.dtype[Any]", index: Any) -> Any:
        """Read the elements of a dense table that some 64-bit indices name."""
        scalar, builder = Lanes(self.code, 0), self.builder
        if not self.count:
            return scalar.load(table + Int(self.code, index) * dtype.itemsize, dtype)
        found = self.emit(const(0, dtype), [])
        for lane in map(I32, range(self.count)):
            one = scalar.look_up(table, dtype, builder.extract_element(index, lane))
            found = each(partial(builder.insert_element, idx=lane), found, one)
        return found

    def load_some(self, address: Int, dtype: "np.dtype[Any]", mask: Any) -> Any:
        """Read neighbouring real values. Lanes outside the mask touch no memory."""
        kind, name = self._wide(_stored(dtype)), f"llvm.masked.load.{self._suffix(dtype)}.p0"
        value = self.code.call(name, kind, address.pointer(), I32(1), mask, kind(None))
        return self.builder.icmp_signed("!=", value, kind(None)) if dtype == BOOL else value

    def store_some(self, address: Int, value: Any, dtype: "np.dtype[Any]", mask: Any) -> None:
        """Write the real values that are inside a mask."""
        value = self.builder.zext(value, self._wide(I8)) if dtype == BOOL else value
        name = f"llvm.masked.store.{self._suffix(dtype)}.p0"
        self.code.call(name, VOID, value, address.pointer(), I32(1), mask)

    def stream(self, address: Int, value: Any) -> None:
        """Write a whole cache line straight to memory."""
        hint = self.code.module.add_metadata([I32(1)])
        self.builder.store(value, address.pointer(), align=64).set_metadata("nontemporal", hint)

    def prefetch(self, address: Int) -> None:
        """Start to read a line into the second-level cache. The address need not be valid."""
        self.code.call("llvm.prefetch.p0", VOID, address.pointer(), I32(0), I32(2), I32(1))

    def apply(self, build: Callable[..., Expr], dtype: "np.dtype[Any]", *values: Any) -> Any:
        """Return a function of expressions for some values of one dtype."""
        leaves = {Expr("load", dtype): value for value in values}
        return self.evaluate([build(*leaves)], leaves)[0]

    def across(self, combine: Callable[..., Expr], dtype: "np.dtype[Any]", value: Any) -> Any:
        """Combine the lanes into a scalar."""
        if not (count := self.count):
            return value
        while count := count // 2:
            order = [lane ^ count for lane in range(self.count)]
            swapped = each(lambda part, order=order: self._shuffled(order, part), value)
            value = self.apply(combine, dtype, value, swapped)
        return each(lambda part: self.builder.extract_element(part, I32(0)), value)

    def evaluate(self, roots: Sequence[Expr], values: dict[Expr, Any]) -> list[Any]:
        """Return the values of some nodes, given those of their leaves, to which the rest are added."""
        for node in operands_first([x for x in roots if x not in values], values):
            if node.op in EXPANSIONS:
                values[node] = self.evaluate([EXPANSIONS[node.op](*node.args)], values)[0]
            else:
                values[node] = self.emit(node, [values[arg] for arg in node.args])
        return [values[root] for root in roots]

    def emit(self, node: Expr, args: list[Any]) -> Any:
        """Return the value of a constant, or of a primitive that has no expansion."""
        builder, op, dtype = self.builder, node.op, node.dtype
        if op == "const":
            parts = (node.value.real, node.value.imag) if dtype.kind == "c" else node.value
            return self.splat(each(_constant, parts))
        if op == "parked":
            return args[0]
        if op == "where":
            return self.select(*args)
        given = node.args[0].dtype
        if "c" in (dtype.kind, given.kind):
            return self._complex(node, args)
        kind = self.type(dtype)
        if op == "library":
            return self._library(node.value + "f" * (dtype.itemsize == 4), *args)
        if op == "gcd":
            return self._gcd(dtype, *args)
        if op == "bitcast":
            return builder.bitcast(args[0], kind)
        if op == "cast":
            convert = self._half_cast if is_conversion(node) else self._cast
            return convert(args[0], given, dtype)
        if op == "fma" and not host().fma:
            return builder.fadd(builder.fmul(args[0], args[1]), args[2])
        if op in _INTRINSICS:
            return self.code.call(f"llvm.{_INTRINSICS[op]}.{self._suffix(dtype)}", kind, *args)
        if op in _COMPARISONS:
            floats = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            compare = {"f": floats, "i": builder.icmp_signed}.get(given.kind, builder.icmp_unsigned)
            return compare(_COMPARISONS[op], *args)
        if op in ("not", "invert"):
            return builder.xor(args[0], self.splat(Lanes(self.code, 0).type(dtype)(-1)))
        return getattr(builder, _INSTRUCTIONS[given.kind][op])(*args)

    def _half_cast(self, value: Any, given: "np.dtype[Any]", wanted: "np.dtype[Any]") -> Any:
        builder, half, kind = self.builder, self._wide(ir.HalfType()), self.type(wanted)
        if is_bfloat16(given) or is_bfloat16(wanted) or not host().converts_float16:
            return self.apply(lambda x: conversion(x, wanted), given, value)
        if is_half(given):
            return builder.fpext(builder.bitcast(value, half), kind)
        return builder.bitcast(builder.fptrunc(value, half), kind)

    def _cast(self, value: Any, given: "np.dtype[Any]", wanted: "np.dtype[Any]") -> Any:
        builder, kind, signed = self.builder, self.type(wanted), given.kind == "i"
        grows = given == BOOL or wanted.itemsize > given.itemsize
        if kind == value.type:
            return value
        if given.kind == wanted.kind == "f":
            return (builder.fpext if grows else builder.fptrunc)(value, kind)
        if wanted.kind == "f":
            return (builder.sitofp if signed else builder.uitofp)(value, kind)
        if given.kind == "f":
            convert = builder.fptosi if wanted.kind == "i" else builder.fptoui
            return self.code.frozen(convert(value, kind))
        extend = builder.sext if signed else builder.zext
        return (extend if grows else builder.trunc)(value, kind)

    def _complex(self, node: Expr, args: list[Any]) -> Any:
        builder, op, given, part = self.builder, node.op, node.args[0].dtype, part_of(node.dtype)
        if op == "complex":
            return tuple(args)
        if op == "cast" and given.kind != "c":
            return self._cast(args[0], given, part), self.type(part)(None)
        (a, b), (c, d) = args[0], args[-1]
        if op == "cast":
            kept = (a, b) if node.dtype.kind == "c" else a
            return each(lambda value: self._cast(value, part_of(given), part), kept)
        if op in ("real", "imag", "conj"):
            return a if op == "real" else b if op == "imag" else (a, builder.fneg(b))
        if op in ("eq", "ne"):
            same = builder.and_(builder.fcmp_ordered("==", a, c), builder.fcmp_ordered("==", b, d))
            return same if op == "eq" else builder.xor(same, self.splat(I1(1)))
        return each(getattr(builder, {"add": "fadd", "sub": "fsub", "neg": "fneg"}[op]), *args)

    def _any(self, mask: Any) -> Any:
        bits = self.builder.bitcast(mask, ir.IntType(self.count or 1))
        return self.builder.icmp_unsigned("!=", bits, bits.type(0))

    def _gcd(self, dtype: "np.dtype[Any]", first: Any, second: Any) -> Any:
        """Run Euclid's algorithm until every lane is done. A remainder by zero is zero."""
        a, b = Variable(self.code, first), Variable(self.code, second)
        with self.code.repeat(lambda: self._any(self.apply(lambda y: y.ne(0), dtype, b.get()))):
            pair = a.get(), b.get()
            a.set(self.apply(lambda x, y: where(y.eq(0), x, y), dtype, *pair))
            b.set(self.apply(lambda x, y: x.call("fmod", y), dtype, *pair))
        return a.get()

    def _library(self, name: str, rare: Any, usual: Any, *args: Any) -> Any:
        """Return the usual value, but call the C library in the rare lanes."""
        code, builder, result = self.code, self.builder, Variable(self.code, usual)
        if not self.count:
            with builder.if_then(rare, likely=False):
                result.set(code.call(name, usual.type, *args))
            return result.get()
        with builder.if_then(self._any(rare), likely=False):
            flags = builder.zext(rare, self._wide(I8))
            with code.range(0, self.count) as lane:
                flag, *ones = (builder.extract_element(x, lane.value) for x in (flags, *args))
                with builder.if_then(builder.trunc(flag, I1)):
                    one = code.call(name, usual.type.element, *ones)
                    result.set(builder.insert_element(result.get(), one, lane.value))
        return result.get()


def _stored(dtype: "np.dtype[Any]") -> Any:
    """Return the type that a real value has in memory. A half value is its bits."""
    floats = {"f": ir.FloatType(), "d": ir.DoubleType()}
    return floats.get(dtype.char) or ir.IntType(8 * dtype.itemsize)


def _constant(value: Any) -> Any:
    value = np.asarray(value).view(np.uint16) if is_half(value.dtype) else value
    return I1(int(value)) if value.dtype == BOOL else _stored(value.dtype)(value.item())
