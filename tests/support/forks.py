"""Killing a fork of this process at a chosen call into the file system."""

import os
import signal

from tests.support.files import before_file_call


def killed(number, work, calls=("rename",)):
    """Work in a child that gets SIGKILL before the n-th of some calls. Return whether it got that far."""
    if not (child := os.fork()):
        try:
            with before_file_call(number, lambda: os.kill(os.getpid(), signal.SIGKILL), calls):
                work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0
