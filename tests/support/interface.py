"""Describing the public interface: every name, with its parameters if it can be called.

``python -m tests.support.interface`` prints the description of the package that it imports.
"""

import importlib
import inspect
import json
import re
from inspect import Parameter
from pathlib import Path

MODULES = [
    "hpctensor",
    *(
        f"hpctensor.{name}"
        for name in (
            "checkpoint", "fft", "inspection", "io", "linalg", "nn", "nn.functional", "nn.init",
            "optim", "optim.lr_scheduler", "parallel", "paramserver", "pipeline", "random",
            "random.stream", "rpc", "testing",
        )
    ),
]  # fmt: skip
#: Offered by hpctensor, but loaded on first use and so not in its ``__all__``.
LAZY = ["explain", "load", "save", "shard_layer", "shard_optimizer", "visualize"]
#: Classes that no module exports, but whose instances users are given.
RETURNED = {"hpctensor.profile()": lambda ht: ht.profile(), "hpctensor.add": lambda ht: ht.add}
_BOOKKEEPING = ("__init__", "__init_subclass__", "__post_init__", "__replace__", "__subclasshook__")
_MARKS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**", Parameter.KEYWORD_ONLY: ":"}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("hpctensor")


def parameters(value):
    """Return a callable's parameters, as ``/a``, ``b=1``, ``*args``, ``:keyword`` and ``**options``."""
    if not callable(value) or not is_ours(value):
        return None
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:  # Exceptions take their arguments in C.
        return None

    def text(p):
        mark = "/" if p.kind is Parameter.POSITIONAL_ONLY else _MARKS.get(p.kind, "")
        if p.default is Parameter.empty:
            return mark + p.name
        plain = isinstance(p.default, int | float | str | tuple | None)
        return f"{mark}{p.name}={repr(p.default) if plain else '...'}"

    return [text(p) for p in found]


def members(kind, skipped=()):
    """Yield the public attributes and special methods that our code gives a class."""
    for owner in filter(is_ours, kind.__mro__):
        for name in vars(owner) if owner not in skipped else ():
            special = name.endswith("__") and inspect.isfunction(vars(owner)[name])
            if not name.startswith("_") or (special and name not in _BOOKKEEPING):
                yield name


def describe():
    found, described = {}, set()

    def add_members(path, kind):
        for name in members(kind, described):
            found[f"{path}.{name}"] = parameters(getattr(kind, name, None))
        described.add(kind)

    for path in MODULES:
        module = importlib.import_module(path)
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == path]
        names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
        classes = {}
        for name in [*names, *LAZY * (path == "hpctensor")]:
            found[f"{path}.{name}"] = parameters(value := getattr(module, name))
            if inspect.isclass(value) and is_ours(value):
                classes.setdefault(value, f"{path}.{name}")
        for kind in sorted(classes, key=lambda kind: len(kind.__mro__)):
            add_members(classes[kind], kind)
    for path, make in RETURNED.items():
        add_members(path, type(make(importlib.import_module("hpctensor"))))
    return found


def switches():
    """Return the flags of each command and example, and the environment variables that are read."""
    package, kernels = (
        Path(importlib.import_module(name).__file__).parent
        for name in ("hpctensor", "hpctensor_kernels")
    )

    def quoted(pattern, files):
        texts = (file.read_text(encoding="utf-8") for file in files)
        return sorted({word for text in texts for word in re.findall(f'"({pattern})"', text)})

    commands = [package / "cli" / "__init__.py", *package.glob("examples/*.py")]
    found = {}
    for file in commands:  # The examples of published models get some of theirs from one place.
        shares = "pretrained.parser_for(" in file.read_text(encoding="utf-8")
        files = [file, *[file.with_name("pretrained.py")] * shares]
        found[f"{file.parent.name}/{file.stem}"] = quoted(r"--[\w-]+", files)
    sources = [*package.rglob("*.py"), *kernels.rglob("*.py")]
    return {**found, "environment/": quoted("HPCTENSOR_[A-Z_]+", sources)}


def look_up(path):
    """Return what a name of ``describe`` stands for now."""
    head, _, name = path.rpartition(".")
    if head in RETURNED:
        return getattr(type(RETURNED[head](importlib.import_module("hpctensor"))), name)
    return getattr(importlib.import_module(head) if head in MODULES else look_up(head), name)


def breaks(old, new):
    """Tell why some call that fits the ``old`` parameters would fail, or differ, with the ``new``."""

    def positional(found):
        return [p for p in found if p[0] not in "*:"]

    def starred(found):
        return {p.count("*", 0, 2) for p in found if p[0] == "*"}

    def split(p):
        name, _, default = p.lstrip("/:").partition("=")
        return name, default

    if not starred(old) <= starred(new):
        return "it takes no *args or **options any more"
    before, now = positional(old), positional(new)
    if len(now) < len(before) or (1 in starred(old) and len(now) > len(before)):
        return "its number of positional parameters has changed"
    by_name = {split(p)[0]: p for p in new if p[0] not in "/*"}
    keywords = [(p, by_name.get(split(p)[0])) for p in old if p[0] == ":"]
    pairs = [*zip(before, now, strict=False), *keywords]
    for was, current in pairs:
        name, default = split(was)
        if current is None or (was[0] != "/" and by_name.get(name) != current):
            return f"{name} was moved, renamed or removed"
        if default and split(current)[1] != default:
            return f"the default of {name} has changed"
    added = [p for p in new if p[0] != "*" and p not in dict(pairs).values() and "=" not in p]
    return f"{added[0]} is new and has no default" if added else None


if __name__ == "__main__":
    everything = sorted((describe() | switches()).items())
    rows = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in everything)
    print("{\n" + ",\n".join(rows) + "\n}")
