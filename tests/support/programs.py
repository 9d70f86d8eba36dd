"""Random programs of operators, views, writes and reshards, drawn while NumPy runs them.

Values stay small integers, so every order of evaluation gives the same bits. Results that are
not exact, such as means, are compared and then left out of later steps.
"""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import hpctensor as ht
from tests.support.layouts import random_spec

DTYPES = ["f8", "f8", "f8", "f4", "i8", "i4", "i1", "u1", "?", "c16"]
LARGEST = 300


class Step(NamedTuple):
    """``run(xp, values)`` returns a new value, or None if it wrote to one."""

    family: str
    text: str
    run: Callable
    exact: bool = True


class Drawer:
    def __init__(self, seed, dtypes=DTYPES):
        self.rng, self.dtypes = np.random.default_rng(seed), dtypes
        self.inputs = [self.array(shape) for shape in [self.shape()] * 2 + [self.shape()]]
        self.values = [array.copy() for array in self.inputs]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self):
        return tuple(
            self.pick([0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 8, 9])
            for _ in range(self.pick([1, 2, 2, 3]))
        )

    def array(self, shape):
        dtype = np.dtype(self.pick(self.dtypes))
        values = self.rng.integers(-4, 5, shape)
        return np.asarray(
            values + 1j * self.rng.integers(-2, 3, shape) if dtype.kind == "c" else values
        ).astype(dtype)

    def value(self):
        """Return the name of a value, most often a recent one."""
        usable = [i for i, v in enumerate(self.values) if v is not None]
        return f"v[{self.pick(usable[-3:] if self.rng.random() < 0.5 else usable)}]"

    def get(self, name):
        return eval(name, {"v": self.values, "xp": np})

    def window(self, shape, source=None):
        """Return the text of an operand that broadcasts to a shape, usually a shifted slice."""
        for _ in range(6):
            name = source or self.value()
            have = self.get(name).shape
            if 0 < len(have) <= len(shape) and all(
                n >= min(m, 1) for n, m in zip(have[::-1], shape[::-1], strict=False)
            ):
                items = []
                for n, m in zip(have, shape[len(shape) - len(have) :], strict=True):
                    m = m if m <= n and self.rng.random() < 0.9 else min(n, 1)
                    step = 2 if 0 < 2 * m - 1 <= n and self.rng.random() < 0.2 else 1
                    start = int(self.rng.integers(0, n - max(m - 1, 0) * step + (m == 0)))
                    items.append(f"{start}:{start + m * step}:{step}")
                return f"{name}[{', '.join(items)}]" + "[::-1]" * (self.rng.random() < 0.15)
        return self.pick(["2", "-1", "3.0", "True", "np.float32(2)"])

    def index(self, shape):
        items = []
        for n in shape[: self.rng.integers(0, len(shape) + 1) + 1]:
            if self.rng.random() < 0.2 and n:
                items.append(str(self.rng.integers(-n, n)))
            else:
                start, stop = (
                    self.pick(["", "", "1", "2", "-3"]),
                    self.pick(["", "", "", "-1", "-2", "5"]),
                )
                step = self.pick(["", "", "", "2", "-1", "-2"])
                items.append(
                    f"{stop}:{start}:{step}" if step.startswith("-") else f"{start}:{stop}:{step}"
                )
            items += ["None"] * (self.rng.random() < 0.08)
        return ", ".join(items + ["..."] * (not items or self.rng.random() < 0.2))

    def axes(self, ndim):
        dims = tuple(self.rng.permutation(ndim)[: self.rng.integers(0, ndim + 1)].tolist())
        return self.pick([None, dims, dims[0] - ndim if dims else None])

    def text(self, family):
        """Return a line of Python. It may well be invalid, and then NumPy refuses it."""
        x = self.value()
        shape = self.get(x).shape
        other, sign = self.window(shape), self.pick(["+", "-", "*"])
        if family == "elementwise":
            return self.pick([
                f"{x} {sign} {other}", f"{other} {sign} {x}", f"{x} // 2",
                f"{x} {sign} {other} - {self.window(shape)}",
                f"-{x}", f"abs({x}.real)", f"{x} > {other}",
                f"xp.maximum({x}, {other})",
            ])  # fmt: skip
        if family == "select":
            return self.pick(
                [
                    f"xp.where({x} != 0, {other}, {self.window(shape)})",
                    f"xp.clip({x}.real, -1, {other})",
                ]
            )
        if family == "cast":
            return self.pick(
                [
                    f"{x}.real.astype({self.pick(['f4', 'f8', 'i8', '?'])!r})",
                    f"{x}.copy()",
                    f"{x}.copy('F')",
                ]
            )
        if family == "reduce":
            name, keep = (
                self.pick(["sum", "sum", "sum", "max", "min", "any", "all", "prod"]),
                self.rng.random() < 0.3,
            )
            source = self.pick([x, f"({x} * {other})"])
            return f"{source}.{name}(axis={self.axes(len(shape))}, keepdims={keep})"
        if family == "statistics":
            return f"{x}.{self.pick(['mean', 'var', 'std'])}(axis={self.axes(len(shape))})"
        if family == "arg":
            return f"{x}.{self.pick(['argmax', 'argmin'])}(axis={self.pick([None, 0, -1])})"
        if family == "product":
            return self.pick(
                [
                    f"{x} @ {x}.mT",
                    f"{x}.mT @ {x}",
                    f"xp.dot({x}, {x}.T)",
                    f"xp.vdot({x}, {x})",
                    f"{x} @ {self.value()}",
                ]
            )
        if family == "index":
            return f"{x}[{self.index(shape)}]"
        if family == "transpose":
            return self.pick(
                [
                    f"{x}.T",
                    f"{x}.transpose({self.rng.permutation(len(shape)).tolist()})",
                    f"{x}.squeeze()",
                ]
            )
        if family == "reshape":
            size = math.prod(shape)
            first = self.pick([d for d in range(1, size + 1) if size % d == 0] or [0])
            return self.pick(
                [
                    f"{x}.ravel()",
                    f"{x}.reshape(-1)",
                    f"{x}.reshape({first}, -1)",
                    f"{x}.reshape(-1, 1, {first})",
                ]
            )
        if family == "reshard":
            return f"reshard({x}, {self.rng.integers(1 << 30)})"
        if family == "create":
            return self.pick(
                [
                    f"xp.ones_like({x})",
                    f"xp.full({self.shape()}, 2.0)",
                    f"xp.arange({self.rng.integers(9)})",
                ]
            )
        target = f"{x}[{self.index(shape)}]"
        shape = np.shape(self.get(target))
        value = self.window(shape, x if self.rng.random() < 0.4 else None)
        if family == "assign":
            return f"{target} = " + self.pick(
                [f"read({value})", f"{value} {sign} {self.window(shape, x)}"]
            )
        return self.pick(
            [
                f"{target} {sign}= {value}",
                f"xp.subtract({value}, {self.window(shape)}, out={target})",
            ]
        )

    def draw(self, family):
        """Return a step that NumPy accepts and that keeps the values small, or None."""
        saved = [
            (v, v.copy()) for v in self.values if isinstance(v, np.ndarray) and v.flags.writeable
        ]
        try:
            with warnings.catch_warnings(action="error"):
                step = compile_step(family, self.text(family))
                result = step.run(np, self.values)
                touched = [v for v in (*self.values, result) if v is not None]
                if all(
                    np.abs(v.astype(complex)).max(initial=0) <= LARGEST and v.size < 600
                    for v in touched
                ):
                    self.values += [] if result is None else [result if step.exact else None]
                    return step
        except (ValueError, TypeError, IndexError, OverflowError, AttributeError, Warning):
            pass
        for value, copy in saved:
            value[...] = copy
        return None


WRITES = ["assign", "inplace"]
FAMILIES = [
    "elementwise", "select", "cast", "reduce", "statistics", "arg", "product", "index", "transpose",
    "reshape", "reshard", "create", *WRITES,
]  # fmt: skip


def reshard(value, seed):
    if not isinstance(value, ht.DTensor):
        return np.array(value, order="C")
    return value.reshard(
        random_spec(np.random.default_rng(seed), value.mesh, value.shape, value.dtype, partial=True)
    )


def read(value):
    """Have NumPy too read before it writes, which it omits for 1-D views with unequal strides."""
    return value.copy() if isinstance(value, np.ndarray) else value


def compile_step(family, text):
    code = compile(text, "<step>", "exec" if family in WRITES else "eval")
    return Step(
        family,
        text,
        lambda xp, v: eval(code, {"xp": xp, "np": np, "v": v, "reshard": reshard, "read": read}),
        family != "statistics",
    )


def draw_program(seed, length, **options):
    """Return the input arrays and the steps of a program."""
    drawer, steps = Drawer(seed, **options), []
    while len(steps) < length:
        step = drawer.draw(drawer.pick([*FAMILIES, "elementwise", "index", *WRITES]))
        steps += [] if step is None else [step]
    return drawer.inputs, steps
