"""Emits scalar expressions as LLVM instructions on whole vectors.

LLVM's own vectoriser won't bypass the cache on a store, and leaves half of a wide register idle.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from hpctensor_kernels.cpu.vectormath import EXPANSIONS
from hpctensor_kernels.expr import BOOL, Expr, operands_first

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTEGER = {
    "add": "add", "sub": "sub", "shl": "shl", "shr": "ashr", "and": "and_", "or": "or_",
}  # fmt: skip
_CALLS = {"fma": "fmuladd", "sqrt": "sqrt", "fabs": "fabs", "copysign": "copysign"}


class Lanes:
    """Builds values of ``count`` lanes, or scalars if that is 0. Integers are signed."""

    def __init__(self, builder: Any, count: int) -> None:
        self.builder, self.count = builder, count

    def type(self, dtype: "np.dtype[Any]") -> Any:
        """Return the type of a value."""
        floats = {"f": ir.FloatType(), "d": ir.DoubleType(), "?": ir.IntType(1)}
        return self._wide(floats.get(dtype.char) or ir.IntType(8 * dtype.itemsize))

    def _wide(self, element: Any) -> Any:
        return ir.VectorType(element, self.count) if self.count else element

    def call(self, name: str, result: Any, *args: Any) -> Any:
        """Call one of LLVM's intrinsics."""
        module = self.builder.module
        shape = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(module.globals.get(name) or ir.Function(module, shape, name), args)

    def _suffix(self, dtype: "np.dtype[Any]") -> str:
        lanes = f"v{self.count}" if self.count else ""
        return f"{lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"

    def splat(self, scalar: Any) -> Any:
        """Return a scalar in every lane."""
        if not self.count:
            return scalar
        kind = self._wide(scalar.type)
        one = self.builder.insert_element(kind(ir.Undefined), scalar, I32(0))
        return self.builder.shuffle_vector(one, one, self._wide(I32)(None))

    def columns(self, first: Any) -> Any:
        """Return consecutive integers."""
        return self.builder.add(self.splat(first), self._wide(I64)(list(range(self.count))))

    def load(self, address: Any, dtype: "np.dtype[Any]", mask: Any = None) -> Any:
        """Read from an address. Lanes outside a mask touch no memory."""
        kind = self._wide(I8) if dtype == BOOL else self.type(dtype)
        pointer = self.builder.inttoptr(address, kind.as_pointer())
        if mask is None:
            value = self.builder.load(pointer, align=1, typ=kind)
        else:
            name = f"llvm.masked.load.{self._suffix(dtype)}.p0"
            value = self.call(name, kind, pointer, I32(1), mask, kind(None))
        return self.builder.icmp_signed("!=", value, kind(None)) if dtype == BOOL else value

    def store(
        self,
        address: Any,
        value: Any,
        dtype: "np.dtype[Any]",
        mask: Any = None,
        stream: bool = False,
    ) -> None:
        """Write floats to an address. With ``stream``, a whole cache line goes straight to memory."""
        pointer = self.builder.inttoptr(address, value.type.as_pointer())
        if mask is not None:
            name = f"llvm.masked.store.{self._suffix(dtype)}.p0"
            self.call(name, ir.VoidType(), value, pointer, I32(1), mask)
        elif stream:
            hint = self.builder.module.add_metadata([I32(1)])
            self.builder.store(value, pointer, align=64).set_metadata("nontemporal", hint)
        else:
            self.builder.store(value, pointer, align=1)

    def prefetch(self, address: Any) -> None:
        """Start to read a line into the second-level cache. The address need not be valid."""
        pointer = self.builder.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def combine(self, how: str, total: Any, value: Any) -> Any:
        """Add floats, or take the larger. That passes over a NaN, and so is one instruction."""
        if how == "add":
            return self.builder.fadd(total, value)
        return self.builder.select(self.builder.fcmp_ordered(">", value, total), value, total)

    def across(self, how: str, value: Any) -> Any:
        """Combine the lanes into a scalar."""
        count = self.count
        while count := count // 2:
            order = self._wide(I32)([lane ^ count for lane in range(self.count)])
            value = self.combine(how, value, self.builder.shuffle_vector(value, value, order))
        return self.builder.extract_element(value, I32(0))

    def evaluate(self, roots: Sequence[Expr], values: dict[Expr, Any]) -> list[Any]:
        """Return the values of some nodes, given those of their leaves, to which the rest are added."""
        for node in operands_first([x for x in roots if x not in values], values):
            if node.op in EXPANSIONS:
                values[node] = self.evaluate([EXPANSIONS[node.op](*node.args)], values)[0]
            else:
                values[node] = self._emit(node, [values[arg] for arg in node.args])
        return [values[root] for root in roots]

    def _emit(self, node: Expr, args: list[Any]) -> Any:
        builder, op, kind = self.builder, node.op, self.type(node.dtype)
        if op == "const":
            return self.splat(Lanes(builder, 0).type(node.dtype)(node.value.item()))
        given = node.args[0].dtype
        if op == "parked":
            return args[0]
        if op == "where":
            return builder.select(*args)
        if op == "bitcast":
            return builder.bitcast(args[0], kind)
        if op == "cast":
            return getattr(builder, _conversion(given, node.dtype))(args[0], kind)
        if op in _CALLS:
            return self.call(f"llvm.{_CALLS[op]}.{self._suffix(node.dtype)}", kind, *args)
        if op in _COMPARISONS:
            floats = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
            return (floats if given.kind == "f" else builder.icmp_signed)(_COMPARISONS[op], *args)
        return getattr(builder, (_FLOAT if given.kind == "f" else _INTEGER)[op])(*args)


def _conversion(given: "np.dtype[Any]", wanted: "np.dtype[Any]") -> str:
    grows = wanted.itemsize > given.itemsize
    return {
        "ff": "fpext" if grows else "fptrunc",
        "ii": "sext" if grows else "trunc",
        "if": "sitofp",
        "bf": "uitofp",
    }[given.kind + wanted.kind]
