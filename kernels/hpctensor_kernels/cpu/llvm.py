"""Loads LLVM, which takes 45 MiB, without raising the process's peak memory by as much.

The first kernel runs after a program's set-up, whose freed temporaries glibc still keeps resident.
Those pages go back to the system first.
"""

import ctypes

if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
    trim(ctypes.c_size_t(0))

from llvmlite import binding

__all__ = ["binding"]
