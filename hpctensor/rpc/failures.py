"""An exception on its way to another rank, where it is raised as nearly itself as can be."""

import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn


class Failure(NamedTuple):
    """An exception as plain values, which keep no frame alive.

    ``forms`` are pickles of it, the most faithful first. Many exceptions don't survive their own
    pickling, and the receiver may lack their class.
    """

    forms: tuple[bytes, ...]
    text: str
    notes: tuple[str, ...]

    @staticmethod
    def of(error: BaseException, rank: int) -> "Failure":
        """Describe an exception that was raised on a rank."""
        kind, text, forms = type(error), _text(error), []
        earlier = tuple(map(str, vars(error).pop("__notes__", ())))
        trace = traceback.format_exception(kind, error, error.__traceback__)
        named = f"{kind.__qualname__}: {text}"
        # SystemExit and KeyboardInterrupt would end the caller, who didn't ask for that.
        candidates: list[Any] = [(RuntimeError, (named,), {})]
        if isinstance(error, Exception):
            bases = [base for base in kind.__mro__[1:] if issubclass(base, Exception)]
            candidates = [error, (kind, error.args, vars(error)), (kind, (text,), {})]
            candidates += [(base, (named,), {}) for base in bases]
        for candidate in candidates:
            with suppress(Exception):
                forms.append(pickle.dumps(candidate))
        for note in earlier:  # The exception may be one that its owner raises again.
            error.add_note(note)
        return Failure(
            tuple(forms), text, (*earlier, f"On rank {rank}:\n{''.join(trace).rstrip()}")
        )

    def exception(self) -> Exception:
        """Return a new exception, with the remote rank and traceback as a note."""
        error = self._rebuilt()
        for note in self.notes:
            error.add_note(note)
        return error

    def throw(self) -> NoReturn:
        """Raise a new exception."""
        raise self.exception()

    def _rebuilt(self) -> Exception:
        for form in self.forms:
            with suppress(Exception):
                error = pickle.loads(form)
                if type(error) is tuple:
                    kind, args, attributes = error
                    error = kind.__new__(kind)
                    error.args = args
                    vars(error).update(attributes)
                    str(error)
                elif str(error) != self.text:  # Its constructor words the message anew.
                    continue
                if isinstance(error, Exception):
                    return error
        return RuntimeError(self.text)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message can't be printed)"
