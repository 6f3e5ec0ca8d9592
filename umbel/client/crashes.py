"""Carrying an exception at a simulated site from a worker process to the user."""

import pickle
import traceback
from typing import NamedTuple, NoReturn, Self

from umbel.common.errors import RunError, UmbelError, describe


class SiteCrash(RunError):
    """The error that stops a simulation when code at a site raises. The original exception is its `__cause__`."""

    @classmethod
    def of(cls, site: str, error: Exception) -> Self:
        code = error.code if isinstance(error, UmbelError) else "exception"
        return cls(f"{site} failed: {describe(error)}", code=code)


class PackedCrash(NamedTuple):
    """A `SiteCrash` with its traceback as text, so that a worker process can send it to the main process."""

    message: str
    code: str
    trace: str
    cause: bytes

    @classmethod
    def of(cls, crash: SiteCrash) -> Self:
        cause = crash.__cause__
        try:
            pickle.loads(pickled := pickle.dumps(cause))
        except Exception:  # many exceptions can't be rebuilt from their arguments
            pickled = pickle.dumps(RuntimeError(repr(cause)))
        return cls(str(crash), crash.code, "".join(traceback.format_exception(cause)), pickled)

    def reraise(self) -> NoReturn:
        cause = pickle.loads(self.cause)
        cause.add_note(f"It was raised in a worker:\n{self.trace}")
        raise SiteCrash(self.message, code=self.code) from cause
