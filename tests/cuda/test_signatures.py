"""Every CuPy name in our source exists in the installed CuPy, and every call fits its signature.

The other tests run CuPy's own code, and so check the calls that they reach. This reads the rest.
"""

import ast
import contextlib
import importlib
import inspect
import re

import cupy
import pytest

from tests.support.jobs import ROOT

#: How the source spells a path into CuPy. ``xp`` is a back end's module of array functions.
PATH = re.compile(r"(?:(cupyx?)|(?:[\w.()]+\.)?(?:xp|_cupy\(\)))((?:\.\w+)+)")
UFUNC_KEYWORDS = {"out", "dtype", "casting"}


def resolve(root, names):
    found = importlib.import_module(root or "cupy")
    for name in names:
        if inspect.ismodule(found) and not hasattr(found, name):
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(f"{found.__name__}.{name}")
        found = getattr(found, name)
    return found


def signature(function):
    """Return Python's signature, or else the one that Cython left in the docstring, or None."""
    try:
        return inspect.signature(function)
    except ValueError:
        found = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    if found is None:
        return None
    parts = [part.partition("=") for part in found[1].split(",") if part]
    words = [name.split()[-1] + "=0" * bool(default) for name, default, _ in parts]
    return inspect.signature(eval(f"lambda {', '.join(w for w in words if w != 'self')}: 0"))


def check_call(function, call):
    keywords = {keyword.arg: 0 for keyword in call.keywords if keyword.arg}
    starred = len(keywords) < len(call.keywords) or any(type(a) is ast.Starred for a in call.args)
    if isinstance(function, cupy.ufunc):
        counted = starred or function.nin <= len(call.args) <= function.nargs
        if not counted or keywords.keys() - UFUNC_KEYWORDS:
            raise TypeError(f"a ufunc takes {function.nin} operands and {UFUNC_KEYWORDS}")
    elif (wanted := signature(function)) is not None:
        given = [0 for a in call.args if type(a) is not ast.Starred]
        (wanted.bind_partial if starred else wanted.bind)(*given, **keywords)


def faults(source):
    """Yield the text of each use of CuPy in a source, and what is wrong with it, or None."""
    tree = ast.parse(source)
    for function in ast.walk(tree):  # As in numpy.interp, a parameter may be called xp.
        if isinstance(function, ast.FunctionDef) and "xp" in [a.arg for a in function.args.args]:
            tensors = any(a.arg == "fp" for a in function.args.args)
            function.body = [] if tensors else function.body
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (found := PATH.fullmatch(ast.unparse(node))):
            try:
                function = resolve(found[1], found[2].split(".")[1:])
                if node in calls:
                    check_call(function, calls[node])
                yield found[0], None
            except (AttributeError, TypeError) as error:
                yield found[0], f"line {node.lineno}: {error}"


def test_the_source_fits_the_installed_cupy():
    paths = [path for folder in ("hpctensor", "kernels") for path in (ROOT / folder).rglob("*.py")]
    uses = [(path.name, *use) for path in paths for use in faults(path.read_text())]
    assert len(uses) > 150
    assert [use for use in uses if use[-1]] == []


@pytest.mark.parametrize(
    "source",
    [
        "cupy.spacing(a)",
        "xp.sum(a, where=b)",
        "mesh.backend.xp.add(a, b, where=c)",
        "cupy.linalg.svd(a, hermitian=True)",
        "_cupy().cuda.Stream(blocking=False)",
        "cupy.take(a)",
        "cupyx.scipy.linalg.solve_triangular(a, b, unit=True)",
        "cupy.RawModule(source=text)",
    ],
)
def test_a_wrong_call_is_found(source):
    assert any(fault for _, fault in faults(source))
