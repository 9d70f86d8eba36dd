"""Compiles LLVM IR, and keeps the machine code on disk under a hash of all that it depends on.

An entry is one checksummed file that appears by an atomic rename, with no index beside it that
ranks on a shared file system could corrupt. Ranks that race write equivalent files, and a damaged
entry is compiled again.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from hpctensor_kernels.cpu.llvm import binding as llvm
from hpctensor_kernels.cpu.target import host

#: How many kernels this process has compiled, rather than loaded.
compiled = 0

_loaded: dict[str, int] = {}
_lock = threading.RLock()


def cache_folder() -> Path:
    """Return HPCTENSOR_CACHE_DIR, or else ``hpctensor`` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HPCTENSOR_CACHE_DIR") or Path(home, "hpctensor"))


def address(description: object, printed: Callable[[str], str | list[str]]) -> int:
    """Return where a function's machine code is, compiling it only if no cache has it.

    ``printed`` takes the function's name, and gives a module that defines it, or several to link.
    That text may depend only on this package's source and on the ``repr`` of ``description``.
    """
    global compiled
    digest = hashlib.sha256(f"{_toolchain()}\n{description!r}".encode()).hexdigest()[:40]
    with _lock:
        if digest not in _loaded:
            path, name = cache_folder() / f"{digest}.kernel", f"kernel_{digest}"
            if (machine_code := _read(path)) is None:
                module = _module(name, printed(name))
                machine_code = _machine().emit_object(module)
                compiled += 1
                # Numba's debug modes call its run time, which a later process may not have loaded.
                if not any(f.name.startswith(("numba_", "NRT_")) for f in module.functions):
                    _write(path, machine_code)
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
            engine.finalize_object()
            _loaded[digest] = engine.get_function_address(name)
    return _loaded[digest]


@cache
def _toolchain() -> str:
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([package / "expr.py", package / "halves.py", *package.glob("cpu/**/*.py")]):
        digest.update(path.read_bytes())
    return f"{sys.version} {llvmlite.__version__} {host()} {digest.hexdigest()}"


def _new_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features, *_ = host()
    reloc = "static" if triple.startswith("x86") else "pic" if "powerpc" in triple else "default"
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc=reloc, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(_module("", ""), _new_machine())


def _module(name: str, texts: str | list[str]) -> Any:
    """Parse and link. The printer has done the optimising, so only variables and dead code go."""
    machine, context = _machine(), llvm.create_context()
    parts = [
        llvm.parse_assembly(x, context) for x in ([texts] if isinstance(texts, str) else texts)
    ]
    for part in parts:
        part.triple, part.data_layout = host().triple, str(machine.target_data)
    module = parts[0]
    for part in parts[1:]:
        module.link_in(part)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != name:
            value.linkage = llvm.Linkage.internal
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    if len(parts) > 1:
        # This drops the way that Numba's C wrapper reports errors, if the kernel raises none.
        passes.add_ipsccp_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # An entry is code, so only the user's own is trusted.
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            checksum, payload = file.read(32), file.read()
    except OSError:
        return None
    return payload if hashlib.sha256(payload).digest() == checksum else None


def _write(path: Path, payload: bytes) -> None:
    with contextlib.suppress(OSError):  # A full or read-only folder only costs the next run time.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
        try:
            with open(handle, "wb") as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
