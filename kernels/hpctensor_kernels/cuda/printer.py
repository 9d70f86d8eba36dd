"""Prints a kernel as CUDA C++.

Extents, strides and offsets are run-time values in a table, so they compile nothing. Every value
has its node's type: C++ would widen small integers, and assume that signed ones never wrap.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hpctensor_kernels.cpu.vectormath import EXPANSIONS
from hpctensor_kernels.cuda import compiler
from hpctensor_kernels.cuda.compiler import type_name
from hpctensor_kernels.cuda.grid_mapping import BLOCK
from hpctensor_kernels.dtypes import is_half
from hpctensor_kernels.expr import COMBINE, Expr, Kernel, Store, const, nodes, operands_first
from hpctensor_kernels.halves import conversion, is_conversion

#: The ``__global__`` function of every source.
NAME = "fused"

_WRAPPING = {"add": "+", "sub": "-", "mul": "*"}
_INFIX = {
    **_WRAPPING, "div": "/", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
#: The primitives that CUDA's math library has for floats. The rest are expanded as for the CPU.
_LIBRARY = {
    **{op: op for op in (
        "sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign", "fma", "fmod", "hypot", "cbrt",
        "exp", "exp2", "expm1", "log", "log2", "log10", "log1p",
        "sin", "cos", "tan", "sinh", "cosh", "tanh",
    )},
    **{f"arc{op}": f"a{op}" for op in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "power": "pow",
}  # fmt: skip

_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    "neg": "-{0}",
    "not": "!{0}",
    "invert": "~{0}",
    "shl": "shift_left({0}, {1})",
    "shr": "shift_right({0}, {1})",
    "real": "{0}.re",
    "imag": "{0}.im",
    "conj": "{type}{{{0}.re, -{0}.im}}",
    "complex": "{type}{{{0}, {1}}}",
    "where": "{0} ? {1} : {2}",
    "bitcast": "bitcast<{type}>({0})",
}
_INTEGER_FORMS = {
    **_FORMS,
    **{op: f"({{word}}){{0}} {sign} ({{word}}){{1}}" for op, sign in _WRAPPING.items()},
    "neg": "0 - ({word}){0}",
    "quotient": "{0} / {1}",
    "remainder": "{0} % {1}",
    "popcount": "count_ones({0})",
    "gcd": "common_divisor({0}, {1})",
}
#: By whether the operand and the result are complex.
_CASTS = {
    (False, False): "({type}){0}",
    (True, False): "({type}){0}.re",
    (False, True): "{type}{{({part}){0}, 0}}",
    (True, True): "{type}{{({part}){0}.re, ({part}){0}.im}}",
}


class Form(NamedTuple):
    """What a source depends on, besides its kernel."""

    #: The walk of each access. The function takes a pointer for each walk.
    walks: tuple[int, ...]
    #: The room for digits in the table, and the points that a thread takes at a time.
    digits: int
    unroll: int
    #: Whether the table is an argument. Otherwise it is in device memory.
    by_value: bool


def _nodes(kernel: Kernel) -> list[Expr]:
    return nodes([item.value for item in kernel.stores])


def loads(kernel: Kernel) -> list[int]:
    """Return the accesses that a kernel's stores read."""
    return sorted({node.value for node in _nodes(kernel) if node.op == "load"})


def _literal(value: Any) -> str:
    value = np.asarray(value).view(np.uint16) if is_half(value.dtype) else value
    kind, size = value.dtype.kind, value.dtype.itemsize
    if kind == "c":
        return f"{type_name(value.dtype)}{{{_literal(value.real)}, {_literal(value.imag)}}}"
    if kind != "f":
        return f"{int(value) % 2**64}ull"
    if math.isfinite(value):
        return f"{float(value)!r}{'f' if size == 4 else ''}"
    bits = f"{int(value.view(f'u{size}')):#x}{'u' if size == 4 else 'ull'}"
    return f"bitcast<{type_name(value.dtype)}>({bits})"


def _identity(item: Store) -> Any:
    """Return the value that leaves any total as it is. For a sum that is -0, which keeps a sign."""
    dtype = item.value.dtype
    if item.combine in ("add", "multiply"):
        zero = complex(-0.0, -0.0) if dtype.kind == "c" else -0.0
        return const(zero if item.combine == "add" else 1, dtype).value
    ends: tuple[Any, Any] = (-math.inf, math.inf) if dtype.kind == "f" else (False, True)
    if dtype.kind in "iu":
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
    return const(ends[item.combine == "minimum"], dtype).value


def _is_in_library(node: Expr) -> bool:
    """Tell whether to call CUDA's function. A constant power has a quicker expansion."""
    constant = node.op == "power" and node.args[1].op == "const"
    return node.op in _LIBRARY and node.dtype.kind == "f" and not constant


class Block:
    """Prints each distinct value once, as a declaration."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Expr, str] = {}
        self._texts: dict[tuple[str, str], str] = {}

    def name(self, root: Expr) -> str:
        """Return the variable that holds a value, printing whatever it needs first."""
        for node in operands_first([root], self._names):
            self._names[node] = self._print(node)
        return self._names[root]

    def _print(self, node: Expr) -> str:
        if leaf := {"variable": "{}", "param": "x{}", "load": "l{}[u]"}.get(node.op):
            return leaf.format(node.value)
        dtype, kind = node.dtype, type_name(node.dtype)
        if node.op == "const":
            text = _literal(node.value)
        elif node.op == "lookup":
            text = f"table{node.args[0].value}[{self._names[node.args[1]]}]"
        elif _is_in_library(node):
            text = f"{_LIBRARY[node.op]}({', '.join(self._names[arg] for arg in node.args)})"
        elif is_conversion(node):
            return self.name(conversion(node.args[0], dtype))
        elif node.op in EXPANSIONS:
            return self.name(EXPANSIONS[node.op](*node.args))
        else:
            if node.op == "cast":
                form = _CASTS[node.args[0].dtype.kind == "c", dtype.kind == "c"]
            else:
                form = (_INTEGER_FORMS if dtype.kind in "iu" else _FORMS)[node.op]
            text = form.format(
                *(self._names[arg] for arg in node.args),
                type=kind,
                word=type_name(f"u{8 if dtype.itemsize > 4 else 4}"),
                part=type_name(np.empty(0, dtype).real.dtype),
            )
        if (kind, text) not in self._texts:
            self._texts[kind, text] = f"v{len(self._texts)}"
            value = f"({kind})({text})" if dtype.kind in "biu" else text
            self.lines.append(f"const {kind} {self._texts[kind, text]} = {value};")
        return self._texts[kind, text]


def _combiner(item: Store) -> str:
    dtype, body = item.value.dtype, Block()
    a, b = (Expr("variable", dtype, value=name) for name in "ab")
    result = body.name(COMBINE[item.combine](a, b))
    kind = type_name(dtype)
    return f"[]({kind} a, {kind} b) {{ {' '.join(body.lines)} return {result}; }}"


def _statements(kernel: Kernel, form: Form) -> Iterator[str]:
    def element(access: int, cursor: str) -> str:
        kind = type_name(kernel.accesses[access])
        return f"*({kind}*)({cursor}{form.walks[access]} + table.offsets[{access}])"

    def at_each_point(lines: list[str]) -> Iterator[str]:
        yield "#pragma unroll"
        yield f"    for (int u = 0; u < {form.unroll}; u++) {{"
        yield from (f"        {line}" for line in lines)
        yield "    }"

    def moves(accesses: Iterable[int], cursor: str) -> list[str]:
        return [f"{cursor}{w} += s.steps[{w}];" for w in sorted({form.walks[k] for k in accesses})]

    totals = {item.access: item for item in kernel.stores if item.combine}
    read, body, walks = loads(kernel), Block(), range(max(form.walks) + 1)
    writes = [
        f"t{item.access} = c{item.access}(t{item.access}, {body.name(item.value)});"
        if item.combine
        else f"{element(item.access, 'w')} = {body.name(item.value)};"
        for item in kernel.stores
    ]
    writes += moves((item.access for item in kernel.stores if not item.combine), "w")
    yield "const auto& s = table.spread;"
    yield f"long long at[{len(walks)}], left = s.locate(at);"
    # A walk has a cursor that reads, and one that writes.
    yield from (f"char *r{w} = a{w} + at[{w}], *w{w} = r{w};" for w in walks)
    tables = {x.args[0].value for x in _nodes(kernel) if x.op == "lookup"}
    yield from (f"const auto* table{k} = &{element(k, 'a')};" for k in sorted(tables))
    for k, item in totals.items():
        yield f"const auto c{k} = {_combiner(item)};"
        yield f"{type_name(item.value.dtype)} t{k} = {_literal(_identity(item))};"
    yield "#pragma unroll 1"
    yield "for (long long turn = 0; turn < s.turns && left > 0; turn++) {"
    yield "    const int lanes = s.lanes, reach = s.reach(left);"
    yield from (f"    {type_name(kernel.accesses[k])} l{k}[{form.unroll}];" for k in read)
    # Past its end, a thread reads its last point again, so the loads need no branch between them.
    step = f"if (u && u * lanes < reach) {{ {' '.join(moves(read, 'r'))} }}"
    yield from at_each_point([step, *(f"l{k}[u] = {element(k, 'r')};" for k in read)])
    yield from at_each_point(["if (u && u * lanes >= reach) break;", *body.lines, *writes])
    yield f"    {' '.join(['left -= reach;', *moves(read, 'r')])}"
    yield "}"
    if totals:
        yield from (f"t{k} = team_total(t{k}, s.team, c{k});" for k in totals)
        yield "if (thread_number() >= s.threads || threadIdx.x & (s.team - 1)) return;"
        for k in totals:
            yield f"auto& total{k} = {element(k, 'w')};"
            yield f"total{k} = table.partial ? t{k} : c{k}(total{k}, t{k});"


def source(kernel: Kernel, form: Form) -> str:
    """Return a source that defines ``fused(table, *pointers, *params)``.

    All of the kernel's reductions are along the same loops. If the table says ``partial``, they
    overwrite their totals.
    """
    walks = max(form.walks) + 1
    parameters = [
        "const Table table" if form.by_value else "const Table* stored",
        *(f"char* a{walk}" for walk in range(walks)),
        *(f"{type_name(dtype)} x{k}" for k, dtype in enumerate(kernel.params)),
    ]
    lines = [*["const Table& table = *stored;"] * (not form.by_value), *_statements(kernel, form)]
    body = "\n    ".join(lines)
    return f"""{compiler.read("printer.cuh")}
struct Table {{
    Spread<{form.digits}, {walks}, {form.unroll}> spread;
    long long partial, offsets[{len(form.walks)}];
}};

__global__ void __launch_bounds__({BLOCK}) {NAME}({", ".join(parameters)}) {{
    {body}
}}
"""
