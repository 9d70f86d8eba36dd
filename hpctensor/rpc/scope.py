"""What a remote call inherits from its caller: the autograd context and the grad mode."""

import threading
from typing import Any

from hpctensor.autograd.saved import SAVING
from hpctensor.core.state import STATE

Inherited = tuple[int | None, bool]


class _Scope(threading.local):
    context: int | None = None
    #: In the threads that serve calls, the agent that they serve.
    agent: Any = None


SCOPE = _Scope()


def inherited() -> Inherited:
    """Return this thread's context and grad mode."""
    return SCOPE.context, STATE.recording


def adopt(context: int | None, recording: bool) -> None:
    """Give this thread a context and a grad mode."""
    SCOPE.context, SAVING.contended, STATE.recording = context, context is not None, recording
