"""Compiles source with Numba, and keeps the machine code on disk under a hash of all it depends on.

Numba's own cache keeps an index beside its entries, which many ranks on a shared file system can
corrupt. Here an entry is one checksummed file that appears by an atomic rename. Ranks that race
write equivalent files, and a damaged entry is compiled again.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import compiler, registry, serialize
from numba.core.compiler_lock import global_compiler_lock

#: How many kernels this process has compiled, rather than loaded.
compiled = 0

_loaded: dict[str, Any] = {}


def cache_folder() -> Path:
    """Return HPCTENSOR_CACHE_DIR, or else ``hpctensor`` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HPCTENSOR_CACHE_DIR") or Path(home, "hpctensor"))


def build(source: str, signature: tuple[Any, ...]) -> Callable[..., Any]:
    """Return the compiled form of the function ``kernel`` that a module's source defines.

    It releases the GIL, and does not check that its arguments have the signature's types.
    """
    entry: Callable[..., Any] = _result(source, signature).entry_point
    return entry


def pointer(source: str, signature: tuple[Any, ...]) -> int:
    """Return the address of the same function's machine code, for ``intrinsics.call``."""
    result = _result(source, signature)
    with global_compiler_lock:
        return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def _result(source: str, signature: tuple[Any, ...]) -> Any:
    global compiled
    digest = hashlib.sha256(f"{_toolchain()}\n{signature}\n{source}".encode()).hexdigest()[:40]
    with global_compiler_lock:
        if digest not in _loaded:
            path = cache_folder() / f"{digest}.kernel"
            result = _read(path)
            if result is None:
                result = _compile(source, signature, digest)
                compiled += 1
                _write(path, result)
            _loaded[digest] = result
    return _loaded[digest]


@cache
def _toolchain() -> str:
    processor = registry.cpu_target.target_context.codegen().magic_tuple()
    intrinsics = Path(__file__).with_name("intrinsics.py").read_text(encoding="utf-8")
    return f"{sys.version} {np.__version__} {numba.__version__} {processor} {intrinsics}"


def _compile(source: str, signature: tuple[Any, ...], digest: str) -> Any:
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, f"<kernel {digest}>", "exec"), scope)
    function = scope["kernel"]
    # Machine code from different processes meets in one symbol table, so names must not clash.
    function.__name__ = function.__qualname__ = f"kernel_{digest}"
    # The decorator itself would return plain Python under NUMBA_DISABLE_JIT, and addresses need it compiled.
    options = {
        "nopython": True,
        "nogil": True,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "_nrt": False,
    }
    dispatcher = registry.CPUDispatcher(function, targetoptions=options)
    dispatcher.compile(signature)
    return dispatcher.overloads[signature]


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            # An entry is code, so only the user's own is trusted.
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            checksum, payload = file.read(32), file.read()
    except OSError:
        return None
    if hashlib.sha256(payload).digest() != checksum:
        return None
    context = registry.cpu_target.target_context
    context.refresh()
    return compiler.CompileResult._rebuild(context, *pickle.loads(payload))


def _write(path: Path, result: Any) -> None:
    payload = serialize.dumps(result._reduce())
    with contextlib.suppress(OSError):  # A full or read-only folder only costs the next run time.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
        try:
            with open(handle, "wb") as file:
                file.write(hashlib.sha256(payload).digest() + payload)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
