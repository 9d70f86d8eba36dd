"""The processor that kernels are compiled for: the host's, unless ``HPCTENSOR_CPU`` limits it."""

import os
from functools import cache
from typing import NamedTuple

from hpctensor_kernels.cpu.llvm import binding as llvm


class Target(NamedTuple):
    """LLVM's names for a processor, and what the printer has to know of it."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    #: Whether it multiplies and adds with one rounding.
    fma: bool
    #: Whether stencils gain by non-temporal stores. That has been measured on AMD's Zen alone.
    gains_by_nontemporal: bool
    #: Whether it has instructions that convert between float16 and float32.
    converts_float16: bool


#: Each limit: LLVM's name for it, its vector width, and the features that a host needs to reach it.
_LIMITS = {
    "sse2": ("x86-64", 16, {"sse2"}),
    "avx2": ("x86-64-v3", 32, {"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}),
}


@cache
def host() -> Target:
    """Return the target. A limit that is above what the host has changes nothing."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    present = {feature for feature, here in features.items() if here}
    zen = (name := llvm.get_host_cpu_name()).startswith("znver")
    if limit := os.environ.get("HPCTENSOR_CPU", "").strip().lower():
        if limit not in _LIMITS:
            raise ValueError(f"HPCTENSOR_CPU is {limit!r}: set it to sse2 or avx2, or unset it")
        cpu, width, needed = _LIMITS[limit]
        if needed <= present:
            return Target(triple, cpu, "", width, "fma" in needed, zen, "f16c" in needed)
    width = 64 if "avx512f" in present else 32 if "avx" in present else 16
    fma = "fma" in present or not triple.startswith("x86")
    return Target(triple, name, features.flatten(), width, fma, zen, "f16c" in present)
