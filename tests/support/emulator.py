"""Compiles CUDA C++ with g++, and runs it on the CPU with a user-level thread for each CUDA thread.

A launch fails where a GPU's would, or where CUDA leaves the result undefined: beyond the launch
limits, with arguments that don't fit the parameters, at a barrier that only some threads reach, at
a misaligned address, and on signed overflow. Inside ``sanitized``, it also fails on a data race
within a block, or on an access outside its arrays.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import itertools
import math
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

HEADER = Path(__file__).with_suffix(".h")
#: The least that every GPU allows, without opting in to more.
GRID, BLOCK, THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
SHARED_BYTES, PARAMETER_BYTES = 48 * 1024, 4096

_COMMON = ("-std=c++17", "-w", "-pipe", "-fno-exceptions", "-fcf-protection=none")
_KERNEL = ("-O1", "-shared", "-fPIC", "-nostdlib", "-ffp-contract=off", "-fno-strict-aliasing")
# Otherwise all libraries would share the static variables of templates that have the same name.
_KERNEL += ("-fno-gnu-unique",)
_UNDEFINED = "alignment,signed-integer-overflow,integer-divide-by-zero,shift-exponent,bounds"
_CHECKS = {
    None: (f"-fsanitize={_UNDEFINED}", "-fno-sanitize-recover=all"),
    "thread": ("-fsanitize=thread", "-g"),
    "address": ("-fsanitize=address", "--param=asan-stack=0", "-g"),
}
_RUNTIMES = {
    None: ("-shared", "-fPIC"),
    "thread": ("-DRACES", "-no-pie", "-rdynamic", "-ltsan"),
    "address": ("-no-pie", "-rdynamic", "-Wl,--no-as-needed", "-lasan"),
}
_KINDS = {"p": "a pointer", "f": "a float", "i": "an integer", "V": "a struct"}

_sanitizer = None


class LaunchError(RuntimeError):
    """A launch that a GPU would refuse, or whose result CUDA leaves undefined."""


class CompileError(RuntimeError):
    """What g++ said of a source."""


@contextlib.contextmanager
def sanitized(sanitizer):
    """Run every launch under the "thread" or the "address" sanitizer, in a process of its own."""
    global _sanitizer
    before, _sanitizer = _sanitizer, sanitizer
    try:
        yield
    finally:
        _sanitizer = before


@cache
def load(source, name):
    """Return ``f(grid, block, args, shared_mem=0)``, which runs a kernel such as ``scale<float>``.

    NumPy arrays are passed as pointers, None as a null pointer, and scalars by value. So is an array
    of one structured element, which is how CuPy takes a struct.
    """
    _runtime()
    library = ctypes.PyDLL(_library(source, name, None))
    library.emulator_parameters.restype = ctypes.POINTER(ctypes.c_int)
    codes = itertools.takewhile(bool, library.emulator_parameters())
    parameters = [(chr(code & 255), code >> 8) for code in codes]
    if sum(size for _, size in parameters) > PARAMETER_BYTES:
        raise CompileError(f"{name} takes more than {PARAMETER_BYTES} bytes of parameters")

    def launch(grid, block, args, shared_mem=0):
        shape = _shape(name, grid, block, shared_mem)
        if len(args) != len(parameters):
            raise LaunchError(f"{name} takes {len(parameters)} arguments, and got {len(args)}")
        values = [_checked(name, k, arg, *parameters[k]) for k, arg in enumerate(args)]
        if _sanitizer:
            return _launch_apart(_library(source, name, _sanitizer), name, shape, values)
        words = [v if type(v) is bytes else np.uintp(v.ctypes.data).tobytes() for v in values]
        pointers = (ctypes.c_char_p * len(words))(*words)
        if fault := _runtime()(library.emulator_entry, pointers, (ctypes.c_uint * 7)(*shape)):
            raise LaunchError(f"{name}: {fault.decode()}")

    return launch


def _shape(name, grid, block, shared_mem):
    if not (isinstance(grid, tuple) and isinstance(block, tuple)):
        raise TypeError("a grid and a block are tuples")
    shape = (*grid, *[1] * (3 - len(grid)), *block, *[1] * (3 - len(block)))
    fits = all(1 <= n <= most for n, most in zip(shape, GRID + BLOCK, strict=True))
    if not (fits and math.prod(block) <= THREADS and 0 <= shared_mem <= SHARED_BYTES):
        raise LaunchError(f"{name}: CUDA can't launch {grid=}, {block=}, {shared_mem=}")
    return (*shape, shared_mem)


def _checked(name, position, arg, kind, size):
    """Return an array to point to, or the bytes of a value."""
    if arg is None or (isinstance(arg, np.ndarray) and not (arg.dtype.names and arg.size == 1)):
        given, value = ("p", 8), bytes(8) if arg is None else arg
    else:
        arg = np.asarray(arg)
        kinds = {"b": "i", "u": "i", "c": "V"}
        given, value = (kinds.get(arg.dtype.kind, arg.dtype.kind), arg.itemsize), arg.tobytes()
    if given != (kind, size):
        raise LaunchError(
            f"{name}: parameter {position} is {_KINDS[kind]} of {size} bytes, "
            f"and got {_KINDS.get(given[0], 'an object')} of {given[1]}"
        )
    return value


def _launch_apart(library, name, shape, values):
    regions = []
    for low, high in sorted(byte_bounds(v) for v in values if type(v) is not bytes):
        if regions and low < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], high)
        else:
            regions.append([low, high])

    def numbers(*items):
        return np.array(items, np.int64).tobytes()

    message = [numbers(*shape, len(regions))]
    for low, high in regions:
        message += [numbers(low % 16, high - low), ctypes.string_at(low, high - low)]
    message.append(numbers(len(values)))
    for value in values:
        if type(value) is bytes:
            message += [numbers(-1, len(value)), value]
        else:
            k = max(k for k, (low, _) in enumerate(regions) if low <= value.ctypes.data)
            message.append(numbers(k, value.ctypes.data - regions[k][0]))
    done = _start([_runtime_file(_sanitizer), library, "emulator_entry"], b"".join(message))
    if done.returncode:
        raise LaunchError(f"{name}: {done.stderr.decode()}")
    at = 1
    for low, high in regions:
        ctypes.memmove(low, done.stdout[at : at + high - low], high - low)
        at += high - low


def _start(command, message):
    """Run a sanitized program, as often as it takes to reach its first line.

    With 32 bits of address randomisation, libraries land where ThreadSanitizer allows them about
    one time in twelve. A container usually forbids turning randomisation off.
    """
    options = {
        "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    for _ in range(500):
        done = subprocess.run(command, input=message, capture_output=True, env=options, timeout=300)
        if done.stdout:
            return done
    raise RuntimeError(f"the sanitizer never started: {done.stderr.decode()}")


@cache
def _runtime():
    launch = ctypes.PyDLL(_runtime_file(None), ctypes.RTLD_GLOBAL).emulator_launch
    launch.restype = ctypes.c_char_p
    return launch


@cache
def _runtime_file(sanitizer):
    text = HEADER.with_suffix(".cpp").read_text()
    return _compile(text, "-O2", "-U_FORTIFY_SOURCE", *_RUNTIMES[sanitizer])


def _library(source, name, sanitizer):
    dynamic = r"extern\s+__shared__\s+(?:__align__\(.*?\)\s*)?([^;]+?)\s+(\w+)\[\];"
    source = re.sub(dynamic, r"\1* const \2 = (\1*)emulator_shared;", source)
    text = f"""#include "emulator.h"
#line 1 "kernel.cu"
{source}
extern "C" void emulator_entry(void** args) {{ emulator::call(&{name}, args); }}
extern "C" const int* emulator_parameters() {{ return emulator::parameters(&{name}); }}
"""
    return _compile(text, *_KERNEL, *_CHECKS[sanitizer], "-lm", "-lgcc")


def _compile(text, *flags):
    """Return the path of a source's binary. One process builds it while the others wait."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("HPCTENSOR_CACHE_DIR") or Path(home, "hpctensor"), "emulator")
    key = f"{_COMMON} {flags} {HEADER.read_text()} {text}"
    path = folder / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                draft = path.with_suffix(".draft")
                command = ["g++", *_COMMON, f"-I{HEADER.parent}", "-xc++", "-", "-o", draft, *flags]
                done = subprocess.run(command, input=text, capture_output=True, text=True)
                if done.returncode:
                    raise CompileError(done.stderr)
                draft.replace(path)
    return str(path)
