"""Writes docs/operators.md from the docstrings: ``python -m tests.support.operator_table``."""

import importlib
import importlib.util
import inspect
import pkgutil
import re
import textwrap

import hpctensor.scipy
from hpctensor.core.table import SUBMODULES
from hpctensor.ops.elementwise.ufunc import Ufunc
from tests.support.jobs import ROOT

PAGE = ROOT / "docs" / "operators.md"
SCIPY = sorted(f"scipy.{name}" for name in (*hpctensor.scipy.__all__, "sparse.linalg"))
#: The packages that hold operators, and what precedes their names after ``ht.``.
PACKAGES = {"ops": "", **{name: f"{name}." for name in (*SUBMODULES, "random", *SCIPY)}}

HEADER = """\
# Operators

Every function below is `ht.NAME`. Those that NumPy has take its arguments, and NumPy's own call
dispatches to them when it is given a tensor, except in `random`. Those in `scipy` take SciPy's
arguments. This page is written from the docstrings by `python -m tests.support.operator_table`.

An operator first sums any `Partial` operand that it can't pass on, and moves operands whose
layouts don't fit together. `ht.profile()` shows what a call really sent.
"""


def markdown(text):
    """Turn a docstring's markup into Markdown."""
    return re.sub(r":\w+:`~?", "`", text).replace("``", "`")


def summary(value):
    """Return the first paragraph of a docstring, as the text of a table cell."""
    paragraph = (inspect.getdoc(value) or "").split("\n\n")[0]
    assert paragraph, f"{value} has no docstring"
    return " ".join(markdown(paragraph).split()).replace("|", r"\|")


def families():
    """Yield the title, the prefix and the module of each family."""
    for name, prefix in PACKAGES.items():
        if importlib.util.find_spec(f"hpctensor.{name}") is None:
            continue
        package = importlib.import_module(f"hpctensor.{name}")
        if prefix:
            yield name.removeprefix("lib."), prefix, package
            continue
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            title = found.name.rpartition(".")[2].replace("operators", "elementwise")
            yield title, prefix, importlib.import_module(found.name)


def listing(label, entries):
    """Return a paragraph that lists names, or nothing if there are none."""
    text = f"{label}: {', '.join(entries)}."
    return [textwrap.fill(text, 120, break_on_hyphens=False)] if entries else []


def section(title, prefix, module):
    """Return the paragraphs for one family. Aliases share an entry."""
    aliases = {}
    for name in sorted(module.__all__):
        value = getattr(module, name)
        aliases.setdefault(id(value) if callable(value) else name, (value, []))[1].append(name)
    rows, fused, unfused, others = [], [], [], []
    for value, names in aliases.values():
        shown = [f"`{prefix}{name}`" for name in names]
        if isinstance(value, Ufunc):
            (unfused if value._scalar is None else fused).append(" = ".join(shown))
        elif str(getattr(value, "__module__", "")).startswith("hpctensor"):
            rows.append(f"| {', '.join(shown)} | {summary(value)} |")
        else:
            others += shown
    owner = "SciPy" if prefix.startswith("scipy") else "NumPy"
    head = ["| function | what it does and communicates |", "|---|---|"]
    return [
        f"## {title}",
        markdown(inspect.getdoc(module)),
        *["Ufuncs communicate only to align operands whose layouts differ."]
        * bool(fused or unfused),
        *listing("Ufuncs that fuse under `ht.jit`, for the dtypes that compile", fused),
        *listing("Ufuncs that don't fuse", unfused),
        *listing(f"{owner}'s own, which never communicate", others),
        *["\n".join(head + rows)] * bool(rows),
    ]


def page():
    """Return the text of the page."""
    public = [family for family in families() if getattr(family[2], "__all__", ())]
    contents = listing(
        "Families", [f"[{title}](#{title.replace('.', '')})" for title, _, _ in public]
    )
    sections = [part for family in public for part in section(*family)]
    return "\n\n".join([HEADER.rstrip(), *contents, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
