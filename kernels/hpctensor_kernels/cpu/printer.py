"""Prints a kernel as Python source for Numba.

The source takes a table with a row for each loop nest: its extents, then for each access its
array, offset and strides. So extents and offsets are run-time values, and compile nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hpctensor_kernels.cpu.vectormath import EXPANSIONS
from hpctensor_kernels.expr import Expr, Kernel, Store, maximum, minimum, operands_first

#: How an access moves in the innermost loop: by one element, not at all, or by any stride.
UNIT, FIXED, STRIDED = "unit", "fixed", "strided"

#: From this many operations for each access, arithmetic and not memory sets a kernel's speed.
_HEAVY = 5

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip

_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"np.{op}({{0}})" for op in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint")},
    "neg": "-{0}",
    "not": "not {0}",
    "invert": "~{0}",
    "cast": "{0}",
    "real": "{0}.real",
    "imag": "{0}.imag",
    "conj": "{0}.conjugate()",
    "copysign": "np.copysign({0}, {1})",
    "where": "select({0}, {1}, {2})",
    "fma": "fma({0}, {1}, {2})",
    **{op: f"{op}({{0}}, {{1}})" for op in ("float_add", "float_maximum", "float_minimum")},
    "bitcast": "bitcast({type}, {0})",
}

_HEADER = """\
import numpy as np
from numba import types
from hpctensor_kernels.cpu.intrinsics import *
"""


def type_name(dtype: "np.dtype[Any]") -> str:
    """Return the name of a dtype's Numba type."""
    return "boolean" if dtype.kind == "b" else dtype.name


class _Block:
    """Prints each distinct value once, as an assignment."""

    def __init__(self, motions: tuple[str, ...], inner: int, constants: dict[str, str]) -> None:
        self.lines: list[str] = []
        self._motions, self._inner, self._constants = motions, inner, constants
        self._names: dict[Expr, str] = {}
        self._texts: dict[str, str] = {}

    def place(self, access: int) -> str:
        """Return the address and the element index of an access at the current point."""
        start, i = f"p{access}_{self._inner}", f"i{self._inner}"
        strided = f"{start} + {i} * s{access}_{self._inner}, 0"
        return {UNIT: f"{start}, {i}", FIXED: f"{start}, 0", STRIDED: strided}[
            self._motions[access]
        ]

    def name(self, root: Expr) -> str:
        """Return the variable that holds a value, printing whatever it needs first."""
        for node in operands_first([root], self._names):
            self._names[node] = self._print(node)
        return self._names[root]

    def _print(self, node: Expr) -> str:
        kind = f"types.{type_name(node.dtype)}"
        if node.op == "variable":
            return str(node.value)
        if node.op == "param":
            return f"x{node.value}"
        if node.op == "const":
            text = f"np.{node.dtype.name}({str(node.value.item())!r})"
            text = f"np.bool({node.value})" if node.dtype.kind == "b" else text
            return self._constants.setdefault(text, f"c{len(self._constants)}")
        if node.op in EXPANSIONS:
            return self.name(EXPANSIONS[node.op](*node.args))
        if node.op == "load":
            text = f"load({kind}, {self.place(node.value)})"
        else:
            operands = [self._names[arg] for arg in node.args]
            if node.op in ("add", "sub") and node.dtype == np.int64:
                # Numba promises LLVM that signed sums never wrap, so `x + 1 > x` would be folded.
                operands = [f"types.uint64({name})" for name in operands]
            text = _FORMS[node.op].format(*operands, type=kind)
            # Numba widens small integers where NumPy wraps them.
            if node.op == "cast" or node.dtype.kind in "iu":
                text = f"{kind}({text})"
        if text not in self._texts:
            self._texts[text] = f"v{len(self._texts)}"
            self.lines.append(f"{self._texts[text]} = {text}")
        return self._texts[text]


def _combined(how: str, total: Expr, value: Expr) -> Expr:
    if total.dtype.kind == "f" and how != "multiply":
        return total.call(f"float_{how}", value)
    forms: dict[str, Callable[[Expr, Expr], Expr]]
    forms = {"add": Expr.__add__, "multiply": Expr.__mul__, "maximum": maximum, "minimum": minimum}
    return forms[how](total, value)


def _innermost(
    kernel: Kernel, motions: tuple[str, ...], inner: int, constants: dict[str, str]
) -> Iterator[str]:
    """Print the innermost loop. A reduction along it keeps its total in a variable."""
    body = _Block(motions, inner, constants)

    def held(item: Store) -> bool:
        return item.combine is not None and motions[item.access] == FIXED

    results = []
    for item in kernel.stores:
        value, dtype = item.value, item.value.dtype
        if item.combine is not None:
            total = (
                Expr("variable", dtype, value=f"t{item.access}")
                if held(item)
                else Expr("load", dtype, value=item.access)
            )
            value = _combined(item.combine, total, value)
        results.append(body.name(value))
    for item in filter(held, kernel.stores):
        yield f"t{item.access} = load(types.{type_name(item.value.dtype)}, {body.place(item.access)})"
    lines = body.lines + [
        f"t{item.access} = {result}"
        if held(item)
        else f"store({body.place(item.access)}, {result})"
        for item, result in zip(kernel.stores, results, strict=True)
    ]
    lead, heavy = kernel.stores[0], len(lines) >= _HEAVY * len(motions)
    if heavy:  # Otherwise wider loads only cross more cache lines.
        yield "widest_vectors()"
    # A stencil's rows start off a vector's boundary, so the points up to one are done first. A
    # sum's order must not depend on addresses.
    if heavy or motions[lead.access] != UNIT or any(map(held, kernel.stores)):
        yield f"for i{inner} in range(n{inner}):"
        yield from (f"    {line}" for line in lines)
    else:
        ahead = f"(-p{lead.access}_{inner} & 31) // {lead.value.dtype.itemsize}"
        yield f"first, stop = 0, {ahead} if n{inner} > 64 else n{inner}"
        yield f"while first < n{inner}:"
        yield f"    for i{inner} in range(first, stop):"
        yield from (f"        {line}" for line in lines)
        yield f"    first, stop = stop, n{inner}"
    for item in filter(held, kernel.stores):
        yield f"store({body.place(item.access)}, t{item.access})"


def source(kernel: Kernel, motions: tuple[str, ...], loops: int) -> str:
    """Return a module that defines ``kernel(table, *arrays, *params)``."""
    arrays = [f"a{k}" for k in range(len(kernel.arrays))]
    params = [f"x{k}" for k in range(len(kernel.params))]
    head = [
        f"def kernel({', '.join(['table', *arrays, *params])}):",
        f"    bases = ({''.join(f'address({array}), ' for array in arrays)})",
        "    for row in range(len(table)):",
        "        entry = address(table) + row * table.strides[0]",
    ]
    return _module(head, 2, "bases[{}]", kernel, motions, loops)


def stage_source(kernel: Kernel, motions: tuple[str, ...], loops: int) -> str:
    """Return a module that defines ``kernel(entry, bases, scalars)``, for compiled code to call.

    All three are addresses: of one row, of the arrays' addresses, and of the scalars. The row ends
    with the offset of each param among the scalars.
    """
    head = ["def kernel(entry, bases, scalars):"]
    for k, dtype in enumerate(kernel.params):
        offset = f"load(types.int64, entry, {loops + len(kernel.accesses) * (2 + loops) + k})"
        head.append(f"    x{k} = load(types.{type_name(dtype)}, scalars + {offset}, 0)")
    return _module(head, 1, "load(types.int64, bases, {})", kernel, motions, loops)


def _module(
    head: list[str], indent: int, base: str, kernel: Kernel, motions: tuple[str, ...], loops: int
) -> str:
    """Follow a function's first lines with the nest of the row at ``entry``."""
    accesses, constants = range(len(kernel.accesses)), dict[str, str]()
    columns = (
        f"load(types.int64, entry, {column})"
        for column in range(loops + len(accesses) * (2 + loops))
    )
    lines = [(0, f"n{loop} = {next(columns)}") for loop in range(loops)]
    for k in accesses:
        lines.append((0, f"p{k}_0 = {base.format(next(columns))} + {next(columns)}"))
        for loop in range(loops):
            column = next(columns)
            if loop < loops - 1 or motions[k] == STRIDED:
                lines.append((0, f"s{k}_{loop} = {column}"))
    for loop in range(loops - 1):
        lines.append((loop, f"for i{loop} in range(n{loop}):"))
        lines += [
            (1 + loop, f"p{k}_{loop + 1} = p{k}_{loop} + i{loop} * s{k}_{loop}") for k in accesses
        ]
    lines += [(loops - 1, line) for line in _innermost(kernel, motions, loops - 1, constants)]
    named = [f"{name} = {text}" for text, name in constants.items()]
    body = ["    " * (indent + depth) + line for depth, line in lines]
    return _HEADER + "".join(f"{line}\n" for line in (*named, *head, *body))
