"""How ``hpctensor.scipy`` refuses the names and arguments of SciPy's that it doesn't support."""

import importlib
from collections.abc import Callable
from typing import NoReturn

_ADVICE = "apply SciPy's to t.numpy(), which gathers the tensor, or to each rank's t.local"


def missing(module: str) -> Callable[[str], NoReturn]:
    """Return a module's ``__getattr__``, which says so if the name is one of SciPy's."""
    original = module.removeprefix("hpctensor.")

    def look_up(name: str) -> NoReturn:
        message = f"module {module!r} has no attribute {name!r}"
        if not name.startswith("_") and name in importlib.import_module(original).__all__:
            message += f". {original}.{name} is not supported on distributed tensors: {_ADVICE}."
        raise AttributeError(message)

    return look_up


def refuse(function: str, what: str, instead: str = _ADVICE) -> NoReturn:
    """Raise for an argument that SciPy's function takes, and ours doesn't."""
    raise NotImplementedError(
        f"{function}: {what} is not supported on distributed tensors: {instead}"
    )
