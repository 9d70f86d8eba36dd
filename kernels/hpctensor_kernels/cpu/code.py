"""Builds one LLVM function: integers with Python's operators, variables, loops and calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

from llvmlite import ir

from hpctensor_kernels.cpu.target import host

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
#: Every kernel takes three addresses: of its entry in a table, of its arrays' addresses, and of its
#: scalars, which lie ``SCALAR_BYTES`` apart.
KERNEL, SCALAR_BYTES = ir.FunctionType(VOID, [I64] * 3), 16


class Int:
    """A signed 64-bit value of the function, such as a count or an address."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.value = code, value

    def _apply(self, instruction: str, other: "Int | int") -> "Int":
        emit = getattr(self.code.builder, instruction)
        return Int(self.code, emit(self.value, word(other)))

    __add__ = partialmethod["Int"](_apply, "add")
    __sub__ = partialmethod["Int"](_apply, "sub")
    __mul__ = partialmethod["Int"](_apply, "mul")
    __radd__, __rmul__ = __add__, __mul__
    __and__ = partialmethod["Int"](_apply, "and_")
    #: These two are for operands that aren't negative.
    __floordiv__ = partialmethod["Int"](_apply, "udiv")
    __mod__ = partialmethod["Int"](_apply, "urem")

    def __lt__(self, other: "Int | int") -> Any:
        return self.code.builder.icmp_signed("<", self.value, word(other))

    def __gt__(self, other: "Int | int") -> Any:
        return self.code.builder.icmp_signed(">", self.value, word(other))

    def __neg__(self) -> "Int":
        return Int(self.code, self.code.builder.neg(self.value))

    def at_most(self, other: "Int | int") -> "Int":
        """Return the smaller of two."""
        return self.code.choose(self < other, self, other)

    def at_least(self, other: "Int | int") -> "Int":
        """Return the larger of two."""
        return self.code.choose(self > other, self, other)

    def pointer(self) -> Any:
        """Return this address as a pointer."""
        return self.code.builder.inttoptr(self.value, POINTER)

    def load(self, kind: Any) -> Any:
        """Read a value of an LLVM type from this address, which need not be aligned."""
        return self.code.builder.load(self.pointer(), align=1, typ=kind)

    def store(self, value: Any) -> Any:
        """Write a value to this address."""
        return self.code.builder.store(value, self.pointer(), align=1)

    def __getitem__(self, index: "Int | int") -> "Int":
        """Read from the array of 64-bit integers at this address."""
        return Int(self.code, (self + index * 8).load(I64))

    def __setitem__(self, index: "Int | int", value: "Int | int") -> None:
        (self + index * 8).store(word(value))


def word(value: Int | int) -> Any:
    """Return an integer as LLVM's value."""
    return value.value if isinstance(value, Int) else I64(value)


class Variable:
    """A value that changes: an ``Int``, or one of LLVM's. The compiler keeps it in a register."""

    def __init__(self, code: "Code", first: Any) -> None:
        self._code, self._integer = code, isinstance(first, Int | int)
        self._place = code.prologue.alloca(I64 if self._integer else first.type)
        self.set(first)

    def get(self) -> Any:
        """Return its current value."""
        value = self._code.builder.load(self._place)
        return Int(self._code, value) if self._integer else value

    def set(self, value: Any) -> None:
        """Give it a new value."""
        self._code.builder.store(word(value) if self._integer else value, self._place)


class Code:
    """A module with one function, which takes 64-bit integers."""

    def __init__(self, name: str, signature: Any = KERNEL) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, signature, name)
        function.attributes.add("nounwind")
        self.prologue = ir.IRBuilder(function.append_basic_block())
        self._first = function.append_basic_block()
        self.builder = ir.IRBuilder(self._first)
        self.args = [Int(self, arg) for arg in function.args]

    def finish(self, result: Int | None = None) -> str:
        """Return from the function, and give the module's text."""
        self.prologue.branch(self._first)
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.value)
        return str(self.module)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        """Call one of LLVM's intrinsics, or a C function that the process has loaded."""
        values = [word(arg) if isinstance(arg, Int) else arg for arg in args]
        shape = ir.FunctionType(result, [value.type for value in values])
        callee = self.module.globals.get(name) or ir.Function(self.module, shape, name)
        return self.builder.call(callee, values)

    def call_kernel(self, entry: Int, bases: Int, scalars: Int) -> None:
        """Run a table's entry, which begins with its kernel's address."""
        callee = self.builder.inttoptr(entry[0].value, KERNEL.as_pointer())
        self.builder.call(callee, [entry.value, bases.value, scalars.value])

    def stack(self, words: Int) -> Int:
        """Return the address of so many 64-bit words, which last until the function returns."""
        return Int(self, self.builder.ptrtoint(self.builder.alloca(I64, words.value), I64))

    def choose(self, condition: Any, yes: Int | int, no: Int | int) -> Int:
        """Return one of two integers."""
        return Int(self, self.builder.select(condition, word(yes), word(no)))

    @contextmanager
    def repeat(self, condition: Callable[[], Any]) -> Iterator[None]:
        """Emit a ``while`` loop."""
        builder = self.builder
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition(), body, after)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(after)

    @contextmanager
    def range(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        """Emit a ``for`` loop, with its test at the end."""
        builder, counter = self.builder, Variable(self, start)
        body, after = (builder.append_basic_block() for _ in range(2))
        builder.cbranch(counter.get() < stop, body, after)
        builder.position_at_end(body)
        # Frozen, the index is hidden from LLVM's strength reduction, which is slow to compile and
        # would give each array a counter of its own.
        yield (index := Int(self, self.frozen(counter.get().value)))
        counter.set(following := index + step)
        builder.cbranch(following < stop, body, after)
        builder.position_at_end(after)

    def frozen(self, value: Any) -> Any:
        """Return a value after LLVM's ``freeze``, which makes an undefined one merely arbitrary."""
        block = self.builder.block
        block.instructions.append(made := ir.Instruction(block, value.type, "freeze", [value]))
        self.builder.position_at_end(block)
        return made

    @contextmanager
    def flushing_subnormals(self) -> Iterator[None]:
        """Have the processor take subnormal numbers as zero, and restore its mode afterwards."""
        builder, triple = self.builder, host().triple
        if triple.startswith("x86"):
            saved, changed = self.prologue.alloca(I32), self.prologue.alloca(I32)
            self.call("llvm.x86.sse.stmxcsr", VOID, saved)
            builder.store(builder.or_(builder.load(saved), I32(0x8040)), changed)  # FTZ and DAZ.
            self.call("llvm.x86.sse.ldmxcsr", VOID, changed)
            yield
            self.call("llvm.x86.sse.ldmxcsr", VOID, saved)
        elif triple.startswith(("aarch64", "arm64")):
            mode = self.call("llvm.aarch64.get.fpcr", I64)
            self.call("llvm.aarch64.set.fpcr", VOID, builder.or_(mode, I64(1 << 24)))  # FZ.
            yield
            self.call("llvm.aarch64.set.fpcr", VOID, mode)
        else:
            yield
